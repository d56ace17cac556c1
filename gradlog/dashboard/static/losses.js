// The norm of the gradient that each loss gives a tensor.

import { linePanel } from "./line-panel.js";

export const LOSSES = linePanel({
  name: "losses",
  title: "Losses",
  axis: "Norm",
  caption: "of each loss's gradient, before clipping",
  description: "Norms by loss over time",
  ownLines: (layer) => layer.losses ?? [],
});
