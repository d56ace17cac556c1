// The exact figures of one tensor at one step.

import { number, percent, whole } from "./format.js";

/** Where `figures` has the picked step, or else the most extreme, from `first` to `last`. */
export function peakAmong({ step, count, nans, infs, absmax }, first, last, picked) {
  const rank = (at) =>
    step[at] === picked ? Infinity : nans[at] + infs[at] ? Number.MAX_VALUE : absmax[at];
  let best = null;
  for (let at = 0; step[at] <= last; at++) {
    if (step[at] >= first && count[at] >= 0 && (best === null || rank(at) > rank(best))) best = at;
  }
  return best;
}

/** The figures of one step for each slot, and null where the tensor was not logged. */
export function figuresBySlot({ figures }, timeline, picked) {
  return timeline.map((slot) => {
    const at = peakAmong(figures, ...timeline.steps(slot), picked);
    return at === null
      ? null
      : Object.fromEntries(Object.entries(figures).map(([key, values]) => [key, values[at]]));
  });
}

export const FIGURES = [
  ["RMS", (one, digits) => number(one.rms, digits)],
  ["Norm", (one, digits) => number(one.norm, digits)],
  ["Max", (one, digits) => number(one.max, digits)],
  ["Min", (one, digits) => number(one.min, digits)],
  ["Mean", (one, digits) => number(one.mean, digits)],
  [
    "Zeros",
    (one, digits) =>
      digits > 3 ? `${whole(one.zeros)} of ${whole(one.count)}` : percent(one.zeros / one.count),
  ],
  ["NaN", (one) => whole(one.nans)],
  ["Inf", (one) => whole(one.infs)],
];
