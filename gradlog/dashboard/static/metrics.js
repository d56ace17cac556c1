// What a cell can show. The keys are those of METRICS in views.py.

import { number, percent } from "./format.js";

export const METRICS = {
  rms: { label: "Gradient RMS", subject: "gradient" },
  norm: { label: "Gradient norm", subject: "gradient" },
  absmax: { label: "Largest magnitude", subject: "gradient" },
  zero_share: { label: "Zero share", subject: "gradient", share: true },
  update_ratio: { label: "Update ratio", subject: "update", option: "updates=True" },
  hidden: {
    label: "Hidden-layer gradient",
    subject: "output gradient",
    option: "activations=True",
  },
  weight: { label: "Weight RMS", subject: "weight", option: "weights=True" },
};

/** Tooltip lines for the extremes of a cell. */
export function describeCell({ high, low } = { high: NaN }, { label, share }) {
  const format = share ? percent : (value) => number(value, 4);
  if (Number.isNaN(high)) return [[label, "not logged"]];
  if (high === Infinity) return [[label, "holds NaN or inf"]];
  return [[label, low < high ? `${format(low)} to ${format(high)}` : format(high)]];
}
