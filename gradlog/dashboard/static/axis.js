// Axis ticks: steps along the bottom of a chart, and magnitudes beside it.

import { html, svg } from "./dom.js";
import { whole } from "./format.js";

export const AXIS_HEIGHT = 25;
const CHARACTER = 6.5;
const GAP = 14;
const TICK_SPACING = 50;

/** The first of 1, 2, 5, 10, 20 and so on that is at least `least`. */
function roundUnit(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return [1, 2, 5, 10].map((digit) => digit * power).find((unit) => unit >= least);
}

/** The round step that falls in a slot or just before it, for the pace of logging there. */
function tickAt(timeline, slot) {
  const [first, last] = timeline.steps(slot);
  const x = timeline.middle(slot);
  if (slot === 0) return { step: first, x, unit: Number.MAX_VALUE };
  const previous = timeline.steps(slot - 1)[1];
  const back = Math.max(0, slot - 16);
  const pace = (last - timeline.steps(back)[1]) / (x - timeline.middle(back));
  const unit = roundUnit(
    pace * (TICK_SPACING + whole(timeline.steps(timeline.slots - 1)[1]).length * 2),
  );
  const step = Math.floor(last / unit) * unit;
  if (step <= previous) return [];
  const early = Math.max(0, (first - step) / (first - previous));
  return { step, unit, x: x - early * (x - timeline.middle(slot - 1)) };
}

/** Where the slots are wide each is labelled. Elsewhere the roundest steps claim room first. */
export function stepAxis(timeline, top) {
  const wide = timeline.width / timeline.slots >= TICK_SPACING;
  const own = (slot) => ({ step: timeline.steps(slot)[0], x: timeline.middle(slot), unit: 1 });
  const candidates = timeline.map((slot) => (wide ? own(slot) : tickAt(timeline, slot))).flat();
  const ticks = [];
  for (const { step, x } of candidates.sort((a, b) => b.unit - a.unit)) {
    const half = (whole(step).length * CHARACTER) / 2;
    const centre = Math.min(Math.max(x, half), timeline.width - half);
    if (ticks.every((tick) => Math.abs(tick.centre - centre) > tick.half + half + GAP)) {
      ticks.push({ step, x, centre, half });
    }
  }
  return ticks.map(({ step, x, centre }) => [
    svg("line", { class: "tick", x1: x, x2: x, y1: top, y2: top + 4 }),
    svg("text", { class: "step", x: centre, y: top + 19, "text-anchor": "middle" }, whole(step)),
  ]);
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

export function stepMarker(timeline, step, top, bottom) {
  const slot = timeline.slotOf(step);
  if (slot < 0) return null;
  const x = timeline.middle(slot);
  return svg("line", { class: "marker", x1: x, x2: x, y1: top, y2: bottom });
}
