// The figures of one tensor at one step, and their table.

import { lacksUnclipped } from "./captions.js";
import { html } from "./dom.js";
import { factor, number, percent, whole } from "./format.js";
import { runLabel, shortRunLabel } from "./labels.js";
import { valueText } from "./lines.js";
import { mergeNames } from "./rows.js";
import { seriesOf, valueAt } from "./timeline.js";

const FEW = 3;
export const EXACT = 7;
// The trace keeps a norm to one part in 8,192.
const TRACED_DIGITS = 4;
const ROUNDING = 1.002;
const CLIPPED_NORM = "Norm after clipping";

/** The figures in each of a layer's records. */
export function recordsOf({ figures }) {
  const record = (at) => Object.entries(figures).map(([key, values]) => [key, values[at]]);
  return [...figures.step.keys()]
    .filter((at) => figures.count[at] >= 0)
    .map((at) => Object.fromEntries(record(at)));
}

/** The most extreme record in each slot, and undefined where the tensor was not logged. */
export function recordsBySlot(records, timeline) {
  const rank = ({ nonfinite, absmax }) => (nonfinite ? Infinity : absmax);
  let at = 0;
  return timeline.map((slot) => {
    const [first, last] = timeline.steps(slot);
    let best;
    for (; records[at]?.step <= last; at++)
      if (records[at].step >= first && (!best || rank(records[at]) > rank(best)))
        best = records[at];
    return best;
  });
}

/** A tensor's traced norms as its RMS, if a record has told its size. */
export function rmsOf({ norm, size }) {
  const scaled = (norms) => norms.map((one) => one / Math.sqrt(size));
  return size && { ...norm, high: scaled(norm.high), low: scaled(norm.low) };
}

/** Whether a record differs from the gradient that backward left, whose norm the trace has. */
function isClipped(record, [low, high]) {
  if (Number.isNaN(high)) return false;
  if (record.clipped) return true;
  if (high === Infinity) return false;
  return record.nonfinite > 0 || record.norm * ROUNDING < low || record.norm > high * ROUNDING;
}

function elementLines(record, digits) {
  const share = (zeros) =>
    digits === EXACT ? `${whole(zeros)} of ${whole(record.count)}` : percent(zeros / record.count);
  return [
    ["Max", number(record.max, digits)],
    ["Min", number(record.min, digits)],
    ["Mean", number(record.mean, digits)],
    ["Zeros", Number.isNaN(record.zeros) ? "unknown" : share(record.zeros)],
  ];
}

const countLines = ({ nans, infs, nonfinite }) =>
  Number.isNaN(nans)
    ? [["NaN or inf", nonfinite ? "some" : "unknown"]]
    : [
        ["NaN", whole(nans)],
        ["Inf", whole(infs)],
      ];

/** Clipping spreads a NaN, so a count made after it says nothing of where the NaN was. */
function clippedLines(record, wasFinite, digits) {
  const counts = wasFinite ? countLines({ nans: 0, infs: 0 }) : [["NaN or inf", "some"]];
  if (record.nonfinite)
    return [...counts, [CLIPPED_NORM, wasFinite ? "NaN, spread by clipping" : "NaN or inf"]];
  return [...counts, [CLIPPED_NORM, number(record.norm, digits)], ...elementLines(record, digits)];
}

/**
 * What is known of a step, as pairs of a label and a value. With a trace, the RMS, the norm, the
 * change and the counts of NaN and inf are from before clipping at every step.
 */
export function stepLines(layer, lane, step, digits) {
  const { traced } = layer;
  const record = recordsOf(layer).find((one) => one.step === step);
  const norms = traced ? valueAt(traced.norm, step) : [NaN, NaN];
  const isTraced = !Number.isNaN(norms[1]);
  const clipped = record && isClipped(record, norms);
  const size = (value) => number(value, Math.min(digits, TRACED_DIGITS));
  const lines = [];
  const late = lacksUnclipped(lane) ? " after clipping" : "";
  if (record && !clipped && !(isTraced && record.nonfinite))
    lines.push(
      [`RMS${late}`, number(record.rms, digits)],
      [`Norm${late}`, number(record.norm, digits)],
    );
  else if (isTraced)
    lines.push(
      ["RMS", valueText(rmsOf(traced), step, size)],
      ["Norm", valueText(traced.norm, step, size)],
    );
  if (isTraced) lines.push(["Change", valueText(traced.change, step, factor)]);
  if (clipped) lines.push(...clippedLines(record, norms[1] < Infinity, digits));
  else if (record) lines.push(...elementLines(record, digits), ...countLines(record));
  if (record?.update_ratio >= 0) lines.push(["Update ratio", number(record.update_ratio, digits)]);
  return lines;
}

/** The picked step or else the last logged one that is drawn, with the view that knows it best. */
function pickedIn(layer) {
  const { step, axis } = layer.lane;
  const last = () => recordsOf(layer).findLast((record) => record.step < axis.end)?.step;
  return { step: step ?? last(), known: layer.exact ?? layer };
}

function linesOf(layer, panel, digits) {
  const { step, known } = pickedIn(layer);
  if (step === undefined) return [];
  const size = (value) => number(value, digits);
  const parts = {
    magnitudes: () => stepLines(known, layer.lane, step, digits),
    slices: () =>
      Array.from({ length: known.slices?.count ?? 0 }, (_, at) => [
        `Slice ${at}`,
        valueText(seriesOf(known.slices, at), step, size),
      ]),
    losses: () => (known.losses ?? []).map((line) => [line.label, valueText(line, step, size)]),
  };
  // A sample has one figure, whichever panel the other run's layer has opened.
  const { sample } = known;
  const lines = sample
    ? [[sample.label, valueText(sample, step, size)]]
    : (parts[panel] ?? parts.magnitudes)();
  return [["Step", whole(step)], ...lines];
}

/** Says what the figures in some columns mean. */
function notesOn(columns, labels) {
  const change = columns.map((column) => column.get("Change")).find((text) => /^[×÷]/.test(text));
  const side = change?.startsWith("÷") ? "below" : "above";
  return [
    labels.has("Change") &&
      (labels.has(CLIPPED_NORM)
        ? "Figures left of the line are from before clipping."
        : "RMS and Norm are from before clipping."),
    change &&
      `Change ${change}: the norm is ${change.slice(1)} times ${side} its mean in the last 32 steps.`,
  ].filter(Boolean);
}

/** One order for the labels of all columns, with those from after clipping last. */
function labelsOf(columns) {
  const rank = (column) => (column.has("Change") + column.has(CLIPPED_NORM)) * 1e6 + column.size;
  const ordered = columns.toSorted((a, b) => rank(b) - rank(a));
  return new Set(mergeNames(ordered.map((column) => [...column.keys()])));
}

/** The `table`, in which each figure has a value for each run, and `notes` that explain it. */
export function figureTable(tracks, panel, exact) {
  const columns = tracks.map(
    ({ layer }) => new Map(layer ? linesOf(layer, panel, exact ? EXACT : FEW) : []),
  );
  const labels = labelsOf(columns);
  const firstAfter = [...labels].find((label) => label.endsWith(" after clipping"));
  const heading = ({ run }) =>
    html("th", { scope: "col", class: "name", title: runLabel(run.name) }, shortRunLabel(run.name));
  const table = html(
    "table",
    { class: "figures" },
    tracks.length > 1 && html("tr", {}, html("td"), tracks.map(heading)),
    [...labels].map((label) =>
      html(
        "tr",
        { class: label === firstAfter && "after" },
        html("th", { scope: "row", title: label }, label),
        columns.map((column) => html("td", {}, column.get(label) ?? "–")),
      ),
    ),
  );
  return { table, notes: notesOn(columns, labels) };
}

/** If the picked step has no record, the nearest step in view that has one. */
export function nearestRecord(layer) {
  const { step, known } = pickedIn(layer);
  if (recordsOf(known).some((record) => record.step === step)) return undefined;
  const steps = recordsOf(layer)
    .map((record) => record.step)
    .filter((one) => layer.lane.axis.holds(one));
  return steps.sort((a, b) => Math.abs(a - step) - Math.abs(b - step))[0];
}
