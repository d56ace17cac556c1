// The exact figures of one tensor at one step.

import { number, percent, whole } from "./format.js";

/** For each slot, the figures of the picked step, else of its most extreme one; null if none. */
export function figuresBySlot({ figures }, timeline, picked) {
  const { step, count, nans, infs, absmax } = figures;
  const rank = (at) => (step[at] === picked ? Infinity : nans[at] + infs[at] ? Number.MAX_VALUE : absmax[at]);
  let at = 0;
  return timeline.map((slot) => {
    const [first, last] = timeline.steps(slot);
    let best = null;
    for (; step[at] <= last; at++) {
      if (step[at] >= first && count[at] >= 0 && (best === null || rank(at) > rank(best))) best = at;
    }
    return best === null ? null : Object.fromEntries(Object.entries(figures).map(([key, values]) => [key, values[best]]));
  });
}

export const FIGURES = [
  ["RMS", (one, digits) => number(one.rms, digits)],
  ["Norm", (one, digits) => number(one.norm, digits)],
  ["Max", (one, digits) => number(one.max, digits)],
  ["Min", (one, digits) => number(one.min, digits)],
  ["Mean", (one, digits) => number(one.mean, digits)],
  ["Zeros", (one, digits) => (digits > 3 ? `${whole(one.zeros)} of ${whole(one.count)}` : percent(one.zeros / one.count))],
  ["NaN", (one) => whole(one.nans)],
  ["Inf", (one) => whole(one.infs)],
];
