// Lines over the step axis. One that merges steps follows their peaks, over a band down to their
// troughs. A line is a series with its `lane`, `label` and `colour`.

import { linePath } from "./axis.js";
import { svg } from "./dom.js";
import { number, stepRange, whole } from "./format.js";
import { clamp } from "./scales.js";
import { nonfiniteSpans, valueAt } from "./timeline.js";

const COLOURS = 5; // as many as charts.css has
const NONFINITE_WIDTH = 4;
const DOT_RADIUS = 2.5;
// A step that is not finite loses a click to a point that is nearer than this.
const NONFINITE_DISTANCE = 6;
// The pointer is mostly aimed at a step, so height counts for less.
const HEIGHT_WEIGHT = 0.35;

/** The class that colours the line of one label. */
export const colourOf = (label, labels) => `colour${labels.indexOf(label) % COLOURS}`;

/** For each column in view its trough and its peak, as `{ step, value }`, or null if it has none. */
function extremesOf({ lane: { axis }, firsts, lasts, high, low, peaks, troughs }) {
  return axis.columns({ firsts, lasts }).map((at) => {
    const both = [
      { step: firsts[at] + troughs[at], value: low[at] },
      { step: firsts[at] + peaks[at], value: high[at] },
    ].filter(({ step, value }) => Number.isFinite(value) && axis.holds(step));
    return both.length ? [both[0], both.at(-1)] : null;
  });
}

const pointsOf = (line) => extremesOf(line).flatMap((both) => both ?? []);

export const valuesOf = (lines) => lines.flatMap(pointsOf).map(({ value }) => value);

/** The stretches in view in which a line was not finite. */
function nonfiniteOf(line) {
  const { start, end } = line.lane.axis;
  return nonfiniteSpans(line)
    .filter(([first, last]) => last + 1 > start && first < end)
    .map(([first, last]) => [Math.max(first, Math.floor(start)), last]);
}

/** `y` gives the height of a value, and marks for NaN and inf reach from 0 to `bottom`. */
export function drawLine(line, y, bottom) {
  const { axis } = line.lane;
  const columns = extremesOf(line);
  const at = (step, value) => [axis.middle(step), y(value)].map((part) => part.toFixed(1));
  const peaks = columns.map((both) => both && at(both[1].step, both[1].value));
  const lone = peaks.filter((point, i) => point && !peaks[i - 1] && !peaks[i + 1]);
  const troughs = columns.filter(Boolean).map(([trough, peak]) => at(peak.step, trough.value));
  const marks = nonfiniteOf(line).map(([first, last]) => {
    const [left, right] = [axis.left(first), axis.left(Math.max(first + axis.pace, last + 1))];
    // A mark too thin for its steps begins after them, clear of a spike just before.
    const x = left + (right - left < NONFINITE_WIDTH);
    const width = Math.max(right - left, NONFINITE_WIDTH);
    return `M${x},0h${width}v${bottom}h${-width}z`;
  });
  return svg(
    "g",
    { class: line.colour },
    marks.length > 0 && svg("path", { class: "nonfinite", d: marks.join("") }),
    svg("polygon", { class: "spread", points: [...peaks.filter(Boolean), ...troughs.reverse()] }),
    svg("path", { class: "line", d: linePath(peaks) }),
    lone.map(([cx, cy]) => svg("circle", { class: "dot", cx, cy, r: DOT_RADIUS })),
  );
}

/** A compared run's line, which follows its peaks. */
export function drawOtherLine(line, y) {
  const at = ({ step, value }) => [line.lane.axis.middle(step), y(value)].map((n) => n.toFixed(1));
  const peaks = extremesOf(line).map((both) => both && at(both[1]));
  return svg("path", { class: "other", d: linePath(peaks) });
}

/** The `line` and `step` of the point that is nearest to the pointer, and its `distance`. */
export function nearestPoint(lines, y, pointerX, pointerY) {
  let best;
  for (const line of lines) {
    const consider = (step, apart) => {
      const distance = Math.hypot(line.lane.axis.middle(step) - pointerX, apart * HEIGHT_WEIGHT);
      if (!(distance >= best?.distance)) best = { line, step, distance };
    };
    for (const { step, value } of pointsOf(line)) consider(step, y(value) - pointerY);
    for (const [first, last] of nonfiniteOf(line)) {
      const { pace } = line.lane.axis;
      const pointed = clamp(line.lane.axis.stepAt(pointerX), first, last);
      consider(pointed - ((pointed - first) % pace), NONFINITE_DISTANCE);
    }
  }
  return best;
}

/** A series' value at one step, or the range that it lies in. */
export function valueText(series, step, format = (value) => number(value, 4)) {
  const [low, high] = series ? valueAt(series, step) : [NaN, NaN];
  if (low === Infinity) return "NaN or inf";
  return low < high
    ? `${number(low, 2)} to ${high < Infinity ? number(high, 2) : "inf"}`
    : format(high);
}

/** Names a step, and the column that it was picked from if that has others. */
export function stepText({ firsts, lasts }, step) {
  const at = firsts.findLastIndex((first) => first <= step);
  const among = firsts[at] < lasts[at] ? ` of ${stepRange(firsts[at], lasts[at])}` : "";
  return `step ${whole(step)}${among}`;
}
