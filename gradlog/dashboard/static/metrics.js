// What a cell can show. The keys are those of METRICS in model.py.

import { factor, number, percent, whole } from "./format.js";

const size = (value) => number(value, 4);

const GRADIENT = { subject: "gradient", format: size };

// `meaning` completes the heat map's caption. Those that are `traced` exist at every step.
export const METRICS = {
  rms: { ...GRADIENT, label: "Gradient RMS", meaning: "the gradient's RMS", traced: true },
  norm: { ...GRADIENT, label: "Gradient norm", meaning: "the gradient's L2 norm", traced: true },
  change: {
    ...GRADIENT,
    label: "Change in norm",
    meaning: "the norm over its mean in the 32 steps before (÷2 is half, ×2 double)",
    traced: true,
    format: factor,
    isRatio: true,
  },
  absmax: { ...GRADIENT, label: "Largest magnitude", meaning: "the gradient's largest magnitude" },
  zero_share: {
    ...GRADIENT,
    label: "Zero share",
    meaning: "the gradient's share of exact zeros",
    format: percent,
    share: true,
  },
  update_ratio: {
    label: "Update ratio",
    subject: "update",
    meaning: "the update's norm over the weight's",
    format: size,
    option: "updates=True",
  },
  output: {
    label: "Output size",
    subject: "output",
    meaning: "the RMS of the module's output",
    format: size,
    ofModules: true,
  },
  attention: {
    label: "Largest attention logit",
    subject: "attention logits",
    meaning: "the largest magnitude among the attention logits",
    format: size,
    ofModules: true,
  },
  hidden: {
    label: "Hidden-layer gradient",
    subject: "output gradient",
    meaning: "the RMS of the gradient at the module's output",
    format: size,
    option: "activations=True",
  },
  weight: {
    label: "Weight RMS",
    subject: "weight",
    meaning: "the weight's RMS",
    format: size,
    option: "weights=True",
  },
};

/** A metric in one run over the same in the other. */
export function asRatio({ label, share, ...rest }) {
  return { ...rest, label: `${label} over the other run's`, format: factor, isRatio: true };
}

/** The reasons that the runs give for the rows that a metric lacks. */
export const reasonsFor = (name, tracks) => [
  ...new Set(tracks.flatMap(({ reasons }) => reasons[name] ?? [])),
];

/** The menu's pairs of a name and a text. What no run has and no option would add is left out. */
export function metricChoices({ tracks, view }) {
  return Object.entries(METRICS).flatMap(([name, { label, ofModules }]) => {
    if (tracks.some(({ run }) => run.metrics.includes(name))) return [[name, label]];
    if (reasonsFor(name, tracks).length) return [[name, `${label} (not seen)`]];
    return ofModules && name !== view.metric ? [] : [[name, `${label} (not logged)`]];
  });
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
