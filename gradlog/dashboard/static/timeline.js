// Lays steps across a width, and the columns of a series on those steps.
//
// A column is what the server sent: one step, or several merged. A slot is what is drawn: one
// column, or several where they would be too thin to see.

import { clamp } from "./scales.js";

const THINNEST = 2;

/** From step `start` to just before `end`. Neighbouring steps are at least `pace` apart. */
export class StepAxis {
  constructor(start, end, width, pace = 1) {
    Object.assign(this, { start, end, width, pace });
  }

  left(step) {
    return clamp(((step - this.start) / (this.end - this.start)) * this.width, 0, this.width);
  }

  middle(step) {
    return this.left(step + this.pace / 2);
  }

  stepAt(x) {
    const step = Math.floor(this.start + (x / this.width) * (this.end - this.start));
    return clamp(step, Math.floor(this.start), Math.ceil(this.end) - 1);
  }

  holds(step) {
    return step + 1 > this.start && step < this.end;
  }

  /** The indices of the columns that are in view. */
  columns({ firsts, lasts }) {
    return [...firsts.keys()].filter((at) => lasts[at] + 1 > this.start && firsts[at] < this.end);
  }
}

/**
 * A column is drawn as far as the next one, and the last as far as step `end`, unless `brief` maps
 * its step to an earlier end. A slot begins at step `firstNonfinite`, so that what led up to it
 * stays in sight.
 */
export class Timeline {
  constructor({ firsts, lasts }, { axis, end, brief, firstNonfinite }) {
    Object.assign(this, { firsts, lasts, width: axis.width, starts: [], edges: [] });
    const endOf = (column) => Math.min(firsts[column + 1] ?? end, brief.get(lasts[column]) ?? end);
    const columns = [...firsts.keys()].filter(
      (at) => Math.max(endOf(at), lasts[at] + 1) > axis.start && firsts[at] < axis.end,
    );
    const right = Math.max(Math.round(axis.left(end)), THINNEST);
    for (const column of columns) {
      const left = Math.min(Math.round(axis.left(firsts[column])), right - THINNEST);
      const isThin = () => left - this.edges.at(-1) < THINNEST;
      if (isThin() && firsts[column] === firstNonfinite && this.edges.length > 1)
        for (const bounds of [this.starts, this.edges]) bounds.pop();
      if (isThin()) continue;
      this.starts.push(column);
      this.edges.push(left);
    }
    this.slots = this.starts.length;
    this.starts.push(columns.at(-1) + 1);
    this.edges.push(right);
    this.rights = this.map((slot) => {
      const own = Math.round(axis.left(endOf(this.starts[slot + 1] - 1)));
      const next = this.edges[slot + 1];
      const least = Math.max(own, this.edges[slot] + THINNEST);
      return next - least < THINNEST ? next : least;
    });
  }

  /** The slot's first column, and the one after its last. */
  columns(slot) {
    return [this.starts[slot], this.starts[slot + 1]];
  }

  steps(slot) {
    const [start, end] = this.columns(slot);
    return [this.firsts[start], this.lasts[end - 1]];
  }

  left(slot) {
    return this.edges[slot];
  }

  right(slot) {
    return this.rights[slot];
  }

  map(visit) {
    return Array.from({ length: this.slots }, (_, slot) => visit(slot));
  }

  /** -1 where nothing is drawn. */
  slotAt(x) {
    const within = clamp(x, 0, this.width - 1);
    const slot = this.edges.findLastIndex((edge) => edge <= within);
    return within < this.rights[slot] ? slot : -1;
  }

  /** The last slot that begins at the step or before it, or -1. */
  slotOf(step) {
    return this.map((slot) => this.steps(slot)[0] <= step).lastIndexOf(true);
  }

  /**
   * A series in one slot: its finite extremes `high` and `low`, which are NaN if it has none, their
   * steps `peak` and `trough`, and the first step that was `nonfinite`.
   */
  extremes({ high, low, peaks, troughs }, slot) {
    const [start, end] = this.columns(slot);
    const cell = { high: NaN, low: NaN, peak: this.firsts[start] };
    for (let at = start; at < end; at++) {
      const first = this.firsts[at];
      if (high[at] === Infinity) cell.nonfinite ??= first + peaks[at];
      else if (!Number.isNaN(high[at])) {
        if (!(high[at] <= cell.high)) [cell.high, cell.peak] = [high[at], first + peaks[at]];
        if (!(low[at] >= cell.low)) [cell.low, cell.trough] = [low[at], first + troughs[at]];
      }
    }
    return cell;
  }
}

/** One series out of a view that holds several. */
export function seriesOf(view, place) {
  const { firsts, lasts } = view;
  const row = (key) => view[key].subarray(place * firsts.length, (place + 1) * firsts.length);
  const arrays = ["high", "low", "peaks", "troughs"].map((key) => [key, row(key)]);
  return { firsts, lasts, ...Object.fromEntries(arrays) };
}

/**
 * The stretches in which a line was not finite, each as its first and last step. A column gives only
 * its first such step, which lasts if the column has no finite value or the next goes on with it.
 */
export function nonfiniteSpans({ firsts, lasts, high, nonfinite = [] }) {
  let at = 0;
  return Array.from(nonfinite, (step, place) => {
    while (lasts[at] < step) at++;
    if (at + 1 < firsts.length && nonfinite[place + 1] === firsts[at + 1])
      return [step, firsts[at + 1] - 1];
    return [step, Number.isNaN(high[at]) ? lasts[at] : step];
  });
}

/**
 * What a series says of one step, as `[low, high]`. They differ where a page has merged the step
 * with others. Both are Infinity if it was not finite, and NaN if it was not logged.
 */
export function valueAt({ firsts, lasts, high, low, peaks, troughs, nonfinite }, step) {
  if (nonfinite?.includes(step)) return [Infinity, Infinity];
  const at = firsts.findLastIndex((first) => first <= step);
  if (!(step <= lasts[at])) return [NaN, NaN];
  const isMarked = high[at] === Infinity || nonfinite?.includes(firsts[at]);
  if (isMarked && Number.isNaN(low[at])) return [Infinity, Infinity];
  if (step === firsts[at] + peaks[at]) return [high[at], high[at]];
  return [low[at], step === firsts[at] + troughs[at] ? low[at] : high[at]];
}
