// Numbers as people read them.

export const whole = (value) => value.toLocaleString("en-US");

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function number(value, digits = 3) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  if (size === 0) return "0";
  if (size >= 0.01 && size < 1e4) return String(Number(value.toPrecision(digits)));
  return value.toExponential(digits - 1).replace("+", "");
}

/** A loss scale is known by all its digits, such as 65,536. */
export const lossScale = (value) =>
  Number.isInteger(value) && value < 1e7 ? whole(value) : number(value);

export const percent = (share) => (Number.isNaN(share) ? "–" : `${number(share * 100)}%`);

// Stands for any larger ratio, and for a value over zero. Infinity means NaN or inf in a gradient.
export const HUGE_RATIO = 3e38;

export function factor(ratio) {
  if (!(ratio > 0 && ratio < Infinity)) return number(ratio);
  if (ratio >= HUGE_RATIO) return "over ×1e38";
  return ratio < 1 ? `÷${number(1 / ratio)}` : `×${number(ratio)}`;
}

export const powerOfTen = (exponent) =>
  Math.abs(exponent) <= 2 ? number(10 ** exponent) : `1e${exponent}`;

export const stepRange = (first, last) =>
  first === last ? `step ${whole(first)}` : `steps ${whole(first)}–${whole(last)}`;

export const kindLabel = (kind) =>
  kind === "nonfinite" ? "NaN or inf" : kind.replaceAll("_", " ");
