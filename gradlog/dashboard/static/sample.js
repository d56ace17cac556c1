// A weight or an update of which only a sample was read. Its row of the heat map is all there is.

import { linePanel } from "./line-panel.js";
import { METRICS } from "./metrics.js";
import { seriesOf } from "./timeline.js";

/** The view's layer, with that row as its `sample`. Its figures only say which steps are known. */
export function sampledLayer(flow, { layer, metric }) {
  const series = seriesOf(flow, flow.names.indexOf(layer));
  const step = series.firsts.map((first, at) => first + series.peaks[at]);
  const nonfinite = step.filter((_, at) => series.high[at] === Infinity);
  return {
    sample: { ...series, nonfinite, label: METRICS[metric].label },
    figures: { step, count: series.high.map((value) => (Number.isNaN(value) ? NaN : 0)) },
  };
}

export const SAMPLE = linePanel({
  name: "sample",
  title: "Sample",
  axis: "Size",
  caption: "estimated from a sample",
  description: "The sample's size over time",
  ownLines: ({ sample }) => (sample ? [sample] : []),
});
