// One run's series over the other's, on the first one's columns.

import { HUGE_RATIO } from "./format.js";

/** For each column, the range of the other's columns that cover the same steps. */
function overlaps({ firsts, lasts }, other, otherLast) {
  let start = 0;
  return Array.from(firsts, (first, at) => {
    while (other.firsts[start + 1] <= first) start++;
    let end = start;
    while (other.firsts[end] <= lasts[at] && first <= otherLast) end++;
    return [start, end];
  });
}

/** A column's peak is set against the other run's peak, or its last value before those steps. */
export function ratioOf(own, other) {
  const high = new Float32Array(own.high.length).fill(NaN);
  if (other)
    overlaps(own, other, other.lane.last).forEach(([start, end], at) => {
      const theirs = other.high.subarray(start, end).filter(Number.isFinite);
      const [mine, most] = [own.high[at], Math.max(...theirs)];
      if (mine === Infinity) high[at] = mine;
      else if (theirs.length) high[at] = mine === most ? 1 : Math.min(mine / most, HUGE_RATIO);
    });
  return { ...own, high, low: high, troughs: own.peaks };
}
