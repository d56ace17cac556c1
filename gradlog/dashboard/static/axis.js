// Axis ticks: steps along the bottom of a chart, and magnitudes beside it.

import { html, svg } from "./dom.js";
import { whole } from "./format.js";

export const AXIS_HEIGHT = 20;
export const CHARACTER = 6.5;
const GAP = 34;

/** The first of 1, 2, 5, 10, 20 and so on that is at least `least`. */
function roundUnit(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return [1, 2, 5, 10].map((digit) => digit * power).find((unit) => unit >= least);
}

export function stepTicks(axis, top) {
  const { start, end, width, pace } = axis;
  const room = whole(Math.floor(end)).length * CHARACTER + GAP;
  const unit = roundUnit(((end - start) / width) * room);
  const ticks = [];
  for (let step = Math.ceil(start / unit) * unit; step + pace / 2 <= end; step += unit) {
    const x = axis.middle(step);
    const half = (whole(step).length * CHARACTER) / 2;
    const centre = Math.min(Math.max(x, half), width - half);
    ticks.push(
      svg("line", { class: "tick", x1: x, x2: x, y1: top, y2: top + 4 }),
      svg("text", { class: "step", x: centre, y: top + 15, "text-anchor": "middle" }, whole(step)),
    );
  }
  return ticks;
}

/** Labels for the column left of the charts, which share one scale. `ticks` have `y` and `label`. */
export function sideLabels(ticks) {
  return ticks.map(({ y, label }) =>
    html("span", { class: "side-label", style: `top:${y}px` }, label),
  );
}

export function gridLines(ticks, width) {
  return ticks.map(({ y }) => svg("line", { class: "grid", x1: 0, x2: width, y1: y, y2: y }));
}

/** A line through `[x, y]` points that breaks at each null. A lone point shows as a dot. */
export function linePath(points) {
  return points.map((point, i) => (point ? `${points[i - 1] ? "L" : "M"}${point}h0` : "")).join("");
}

/** Marks the step that is picked in a lane. */
export function stepMarker({ axis, step }, top, bottom) {
  if (!axis.holds(step)) return null;
  const x = axis.middle(step);
  return svg("line", { class: "marker", x1: x, x2: x, y1: top, y2: bottom });
}
