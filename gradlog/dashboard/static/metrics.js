// What a cell can show. The keys are those of METRICS in model.py.

import { factor, number, percent, whole } from "./format.js";

const size = (value) => number(value, 4);

export const METRICS = {
  rms: { label: "Gradient RMS", subject: "gradient", format: size },
  norm: { label: "Gradient norm", subject: "gradient", format: size },
  change: { label: "Change in norm", subject: "gradient", format: factor, isRatio: true },
  absmax: { label: "Largest magnitude", subject: "gradient", format: size },
  zero_share: { label: "Zero share", subject: "gradient", format: percent, share: true },
  update_ratio: { label: "Update ratio", subject: "update", format: size, option: "updates=True" },
  hidden: {
    label: "Hidden-layer gradient",
    subject: "output gradient",
    format: size,
    option: "activations=True",
  },
  weight: { label: "Weight RMS", subject: "weight", format: size, option: "weights=True" },
};

/** A metric in one run over the same in the other. */
export function asRatio({ label, subject, option }) {
  return { label: `${label} over the other run's`, subject, option, format: factor, isRatio: true };
}

/** Tooltip lines for the extremes of a cell. */
export function describeCell(
  { high, low, peak, nonfinite } = { high: NaN },
  { label, format },
  missing,
) {
  if (Number.isNaN(high)) return [[label, nonfinite === undefined ? missing : "holds NaN or inf"]];
  return [
    [label, low < high ? `${format(low)} to ${format(high)}` : format(high)],
    low < high && ["Highest at step", whole(peak)],
    nonfinite !== undefined && ["NaN or inf at step", whole(nonfinite)],
  ].filter(Boolean);
}
