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

export const percent = (share) => `${number(share * 100)}%`;

export const powerOfTen = (exponent) =>
  Math.abs(exponent) <= 2 ? number(10 ** exponent) : `1e${exponent}`;

export const stepRange = (first, last) =>
  first === last ? `step ${whole(first)}` : `steps ${whole(first)}–${whole(last)}`;

/** TensorBoard calls the run in the log directory itself ".". */
export const runLabel = (name) => (name === "." ? "(top directory)" : name);
