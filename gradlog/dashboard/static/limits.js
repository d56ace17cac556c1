// The smallest positive and the largest value of the narrow number formats.

import { showsLayer } from "./fields.js";

// fp8 e5m2 ends at 57,344, which on a log axis is where fp16 does. The largest come first.
const LIMITS = [
  ["float16", "fp16 max", 65504],
  ["float8_e4m3", "fp8 e4m3 max", 448],
  ["float8_e4m3", "fp8 e4m3 min", 2 ** -9],
  ["float8_e5m2", "fp8 e5m2 min", 2 ** -16],
  ["float16", "fp16 min", 2 ** -24],
];

/** Pairs of a name and a value: those of the formats that the runs use, or all if the view asks. */
export function limitsOf({ tracks, view }) {
  if (!showsLayer(view)) return [];
  const used = tracks.flatMap(({ formats }) => formats);
  const isWanted = ([format]) => view.limits || used.some((one) => one.startsWith(format));
  return LIMITS.filter(isWanted).map(([, name, value]) => [name, value]);
}
