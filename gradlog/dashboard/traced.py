"""The norms of a trace in columns, without reading all of a long one for each view."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlog.dashboard.columns import ALL_STEPS, Cells, Columns, Window
from gradlog.diagnosis.scans import UNSETTLED_UPDATES
from gradlog.format.sketch import Floats, Ints
from gradlog.runs.trace import Mask, Prefix, Trace

# A tensor's change is measured against this many steps before.
PAST = 32
# A wide window is drawn from a summary of the whole trace in this many columns.
SUMMARY_COLUMNS = 4000


class Norms(NamedTuple):
    norm: Cells
    change: Cells


class Settled(NamedTuple):
    """The summary of a trace's first updates, which a later state of a live run can build on."""

    prefix: Prefix
    norms: Norms
    recent: dict[tuple[Window, int], Norms]  # the last views of windows among those updates


def change(norms: Floats) -> Floats:
    """Each norm over the geometric mean of the positive, finite ones in the PAST rows before it."""
    with np.errstate(all="ignore"):
        # Single precision is three times as quick, and still finer than the trace.
        logs = np.log(norms.astype(np.float32))
        usable = np.isfinite(logs)
        if usable.all():
            return np.asarray(norms / np.exp(_past_sums(logs) / _past_sums(usable[:, :1])))
        counts = _past_sums(usable)
        past = np.exp(_past_sums(np.where(usable, logs, 0)) / np.where(counts, counts, np.nan))
        return np.where(norms == 0, 0.0, norms / past)


def _past_sums(values: NDArray[Any]) -> NDArray[np.float32]:
    sums = np.zeros(values.shape, np.float32)
    sums[1:] = values[:-1]
    sums[PAST + 1 :] -= values[: max(len(values) - PAST - 1, 0)]
    return np.cumsum(sums, axis=0, out=sums)


def overflowed(trace: Trace) -> Mask:
    """The updates that a loss scaler skipped. They are routine, and are not drawn as trouble."""
    return trace.skipped & trace.any_nonfinite


class TracedNorms:
    """Each tensor's norm before clipping and its change, by `trace.names`."""

    def __init__(self, trace: Trace, alone: Sequence[int], earlier: Settled | None = None) -> None:
        self._trace, self._alone = trace, alone
        if earlier is not None and not trace.starts_with(earlier.prefix):
            earlier = None
        self._recent: dict[tuple[Window, int], Norms] = dict(earlier.recent) if earlier else {}
        self.summary = (
            self._extended(earlier) if earlier else self._read(ALL_STEPS, SUMMARY_COLUMNS)
        )

    def _extended(self, earlier: Settled) -> Norms:
        steps = self._trace.steps
        most = math.ceil(SUMMARY_COLUMNS * (1 - earlier.prefix.updates / (len(steps) + 1)))
        added = self._read((earlier.norms.norm.lasts.max(initial=steps[0] - 1) + 1, math.inf), most)
        both = Norms(*map(Cells.joined, zip(earlier.norms, added)))
        if len(both.norm.firsts) < 2 * SUMMARY_COLUMNS:
            return both
        return Norms(*(cells.reduced(ALL_STEPS, SUMMARY_COLUMNS, self._alone) for cells in both))

    def settled(self) -> Settled | None:
        steps, firsts = self._trace.steps, self.summary.norm.firsts
        if not len(firsts):
            return None
        end = steps[max(len(steps) - UNSETTLED_UPDATES, 0)]
        columns = max(int(np.searchsorted(firsts, end, "right")) - 1, 0)
        updates = int(np.searchsorted(steps, firsts[columns])) if columns else 0
        norms = Norms(*(cells.at(slice(columns)) for cells in self.summary))
        recent = {key: view for key, view in self._recent.items() if key[0][1] < steps[updates]}
        return Settled(self._trace.prefix(updates), norms, recent)

    def within(self, window: Window, most: int) -> Norms:
        """The last two answers are kept, since a view asks for its window and its picked step."""
        norms = self._recent.pop((window, most), None) or self._reduced(window, most)
        self._recent = dict(list(self._recent.items())[-1:]) | {(window, most): norms}
        return norms

    def _reduced(self, window: Window, most: int) -> Norms:
        firsts, lasts = self.summary.norm.firsts, self.summary.norm.lasts
        inside = np.flatnonzero((firsts >= window[0]) & (lasts <= window[1]))
        if len(inside) <= most // 2:  # the summary is too coarse
            return self._read(window, most)
        before = self._read((window[0], firsts[inside[0]] - 1), 1)
        after = self._read((lasts[inside[-1]] + 1, window[1]), 1)
        middle = (cells.at(slice(inside[0], inside[-1] + 1)) for cells in self.summary)
        joined = map(Cells.joined, zip(before, middle, after))
        return Norms(*(cells.reduced(window, most, self._alone) for cells in joined))

    def _read(self, window: Window, most: int) -> Norms:
        steps = self._trace.steps
        columns = Columns(steps, window, most, self._alone)
        edges = steps[columns.rows][columns.starts]

        def merged(cells: Cells) -> Cells:
            return cells.grouped(np.searchsorted(edges, cells.firsts, "right"))

        nothing = Cells.of(steps[:0], np.empty((0, len(self._trace.names)), np.float32))
        pieces = [(nothing, nothing)]
        for at, norms, changes, nonfinite in self._blocks(columns.rows):
            norm, changed = (merged(Cells.of(at, one, nonfinite)) for one in (norms, changes))
            pieces.append((norm.narrowed(), changed.narrowed()))
        return Norms(*(merged(Cells.joined(parts)) for parts in zip(*pieces)))

    def _blocks(self, rows: slice) -> Iterator[tuple[Ints, Floats, Floats, Mask | None]]:
        """Some steps at a time: their norms and changes, and which were not finite."""
        trace, drawn = self._trace, ~overflowed(self._trace)
        past = np.empty((0, len(trace.names)))
        for block, norms in trace.blocks(slice(max(rows.start - PAST, 0), rows.stop)):
            nonfinite = ~np.isfinite(norms)
            np.putmask(norms, nonfinite | (norms < 0), np.nan)
            with_past = np.concatenate([past, norms])
            changes, past = change(with_past)[len(past) :], with_past[-PAST:]
            kept = drawn[block] & (np.arange(block.start, block.stop) >= rows.start)
            at = slice(None) if kept.all() else kept
            bad = nonfinite[at] if nonfinite.any() else None
            yield trace.steps[block][at], norms[at], changes[at], bad
