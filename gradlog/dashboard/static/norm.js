// The global norm, above the heat map and on its step axis. It is from the trace if there is one.

import { AXIS_HEIGHT, gridLines, linePath, sideLabels, stepAxis, stepMarker } from "./axis.js";
import { fill, html, nameText, svg } from "./dom.js";
import { counted, runLabel, stepRange } from "./format.js";
import { describeCell } from "./metrics.js";
import { followPointer } from "./pointer.js";
import { fullScale } from "./scales.js";

const TOP = 8;
const BOTTOM = 72;

const title = (flows) =>
  flows.every(({ norm }) => norm.traced) ? "Norm before clipping" : "Global norm";

export function drawNorm(element, { tracks, view }, change) {
  const scale = fullScale(
    tracks.flatMap(({ timeline, flow }) =>
      timeline.map((slot) => Object.values(timeline.extremes(flow.norm, slot))),
    ),
  );
  const y = (place) => BOTTOM - place * (BOTTOM - TOP);
  const ticks = scale.ticks(4).map(({ place, label }) => ({ y: y(place), label }));

  const chart = ({ run, timeline, flow }) => {
    const cells = timeline.map((slot) => timeline.extremes(flow.norm, slot));
    const point = (slot, value) => [timeline.middle(slot), y(scale.place(value))];
    const band = (slot, top, kind, bottom = BOTTOM) => {
      const x = timeline.left(slot);
      const width = timeline.left(slot + 1) - x;
      return svg("rect", { class: kind, x, width, y: top, height: bottom - top });
    };
    const line = cells.map(({ high }, slot) => (Number.isFinite(high) ? point(slot, high) : null));
    const plot = svg(
      "svg",
      {
        class: "plot",
        height: BOTTOM + AXIS_HEIGHT,
        role: "img",
        "aria-label": `Global norm of ${run.name}`,
      },
      gridLines(ticks, timeline.width),
      cells.map(({ high, low }, slot) =>
        high === Infinity
          ? band(slot, TOP, "nonfinite")
          : low < high && band(slot, y(scale.place(high)), "spread", y(scale.place(low))),
      ),
      svg("path", { class: "line", d: linePath(line) }),
      stepMarker(timeline, view.step, TOP, BOTTOM + 4),
      stepAxis(timeline, BOTTOM),
    );
    followPointer(plot, {
      timeline: () => timeline,
      describe(slot) {
        const [start, end] = timeline.columns(slot);
        return {
          title: runLabel(run.name),
          subtitle: stepRange(flow.norm.firsts[start], flow.norm.lasts[end - 1]),
          lines: describeCell(cells[slot], { label: title([flow]) }),
        };
      },
      pick: (slot) => change({ step: timeline.steps(slot)[0] }),
      change,
    });
    return plot;
  };

  const [titles, charts] = element.children;
  fill(
    titles,
    html("span"),
    tracks.map(({ run, timeline }) =>
      html(
        "h2",
        {},
        nameText(runLabel(run.name)),
        html(
          "small",
          {},
          timeline.slots ? counted(run.steps, "logged step") : "no steps in this range",
        ),
      ),
    ),
  );
  const side = html(
    "div",
    { class: "side" },
    html("h3", {}, title(tracks.map(({ flow }) => flow))),
    sideLabels([...ticks, { y: BOTTOM + 15.5, label: "step" }]),
  );
  fill(charts, side, tracks.map(chart));
}
