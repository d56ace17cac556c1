// Lays a run's logged steps across a width. Each gets the same room, however far apart they are.
//
// A column is what the server sent: one step, or several merged. A slot is what is drawn: one
// column, or several where they would be too thin to see.

import { clamp } from "./scales.js";

const THINNEST = 2;

export class Timeline {
  constructor({ firsts, lasts }, { from = -Infinity, to = Infinity }, width) {
    Object.assign(this, { firsts, lasts, width });
    this.start = lasts.filter((step) => step < from).length;
    this.columnCount = Math.max(0, firsts.filter((step) => step <= to).length - this.start);
    this.slots = Math.min(this.columnCount, Math.floor(width / THINNEST));
  }

  /** The slot's first column, and the one after its last. */
  columns(slot) {
    const edge = (at) => this.start + Math.floor((at * this.columnCount) / this.slots);
    return [edge(slot), edge(slot + 1)];
  }

  steps(slot) {
    const [start, end] = this.columns(slot);
    return [this.firsts[start], this.lasts[end - 1]];
  }

  left(slot) {
    return Math.round((slot * this.width) / this.slots);
  }

  middle(slot) {
    return (this.left(slot) + this.left(slot + 1)) / 2;
  }

  map(visit) {
    return Array.from({ length: this.slots }, (_, slot) => visit(slot));
  }

  slotAt(x) {
    return clamp(Math.floor(((x + 0.5) / this.width) * this.slots), 0, this.slots - 1);
  }

  /** The slot that holds the step or else the next logged one; -1 if the step is out of view. */
  slotOf(step) {
    if (!this.slots || step < this.steps(0)[0]) return -1;
    return this.map((slot) => this.steps(slot)[1] >= step).indexOf(true);
  }

  /** The slot's extremes in a series. `high` is Infinity for non-finite and NaN for missing. */
  extremes({ high, low }, slot) {
    const [start, end] = this.columns(slot);
    const cell = { high: NaN, low: NaN };
    for (let column = start; column < end; column++) {
      if (Number.isNaN(cell.high) || high[column] > cell.high) cell.high = high[column];
      if (Number.isNaN(cell.low) || low[column] < cell.low) cell.low = low[column];
    }
    return cell;
  }
}
