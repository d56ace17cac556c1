// The norm of each slice of a tensor, as a heat map of its own.

import { AXIS_HEIGHT, stepMarker, stepTicks } from "./axis.js";
import { recordMoment } from "./captions.js";
import { cellAt, paintCells } from "./cells.js";
import { html, svg } from "./dom.js";
import { stepRange } from "./format.js";
import { legend } from "./legend.js";
import { describeCell, METRICS } from "./metrics.js";
import { colourScale } from "./scales.js";
import { seriesOf, Timeline } from "./timeline.js";

const LABEL_HEIGHT = 14;

function chart({ slices, lane }, scale, band) {
  const timeline = new Timeline(slices, lane);
  const series = Array.from({ length: slices.count }, (_, at) => ({
    ...seriesOf(slices, at),
    timeline,
  }));
  const canvas = html("canvas");
  paintCells(canvas, timeline.width, band, series, scale);
  const element = html(
    "div",
    { class: "slices" },
    canvas,
    svg(
      "svg",
      { height: band + AXIS_HEIGHT, role: "img", "aria-label": "Norms of slices over time" },
      stepMarker(lane, 0, band + 4),
      stepTicks(lane.axis, band),
    ),
  );
  function at(x, y) {
    const { member, slot, cell, step } = cellAt(x, Math.min(y, band - 1), band, series, scale);
    const metric = { ...METRICS.norm, label: `Norm of slice ${member}, ${recordMoment([lane])}` };
    return (
      cell && {
        step,
        steps: stepRange(...timeline.steps(slot)),
        lines: describeCell(cell, metric, "not logged"),
      }
    );
  }
  return { element, at };
}

export const SLICES = {
  title: "Slices",
  axis: "Slice",
  caption: "coloured by its norm",
  followsClipping: true,
  has: (layer) => Boolean(layer.slices),
  draw(layers, height) {
    const scale = colourScale(layers.map(({ slices }) => slices.high));
    const band = height - AXIS_HEIGHT;
    const { count } = layers[0].slices;
    const stride = Math.ceil((count * LABEL_HEIGHT) / band);
    const labelled = Array.from({ length: Math.ceil(count / stride) }, (_, at) => at * stride);
    return {
      chart: (layer) => chart(layer, scale, band),
      labels: labelled.map((at) => ({ y: ((at + 0.5) / count) * band, label: String(at) })),
      key: legend(scale, "not logged"),
    };
  },
};
