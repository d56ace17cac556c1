"""Merges neighbouring steps into the columns of a chart, keeping their extremes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlog.format.sketch import FLOAT32_MAX, FLOAT32_TINIEST, Floats, Ints

View = dict[str, Any]
Window = tuple[float, float]
ALL_STEPS: Window = (-math.inf, math.inf)


class Columns:
    """At most `most` columns over the ascending `steps` that are in a window.

    Each covers an equal range of steps, and empty ones are left out. The first few steps of
    `alone` get columns of their own.
    """

    def __init__(self, steps: Ints, window: Window, most: int, alone: Sequence[int] = ()) -> None:
        self.rows = rows_in(steps, window)
        inside = steps[self.rows]
        starts = _stretches(inside)
        if len(starts) > most:
            own = np.array([step for step in alone if inside[0] <= step <= inside[-1]], np.int64)
            own = own[: most // 4]
            even = np.linspace(inside[0], inside[-1] + 1, most - 2 * len(own), endpoint=False)
            edges = np.concatenate([np.ceil(even).astype(np.int64), own, own + 1])
            starts = np.unique(np.searchsorted(inside, edges[edges <= inside[-1]]))
        # Each column's first row, counted from the window's.
        self.starts: Ints = starts
        self.span = _span(inside[starts], np.maximum.reduceat(inside, starts))

    def highest(self, values: Floats) -> Floats:
        return np.fmax.reduceat(values[self.rows], self.starts)


class Cells(NamedTuple):
    """Some series in columns. Every array has a row for each column.

    `high` is inf if any step was non-finite, and both extremes are NaN where nothing is known.
    `peaks` and `troughs` are the first steps at which the extremes were reached.
    """

    firsts: Ints
    lasts: Ints
    high: NDArray[Any]
    low: NDArray[Any]
    peaks: Ints
    troughs: Ints

    @classmethod
    def of(cls, steps: Ints, values: Floats, nonfinite: NDArray[np.bool_] | None = None) -> Cells:
        """A column for each step. `values` is steps by series."""
        high = values if nonfinite is None else np.where(nonfinite, np.inf, values)
        at = np.broadcast_to(steps[:, None], values.shape)
        return cls(steps, steps, high, values, at, at)

    @classmethod
    def joined(cls, parts: Iterable[Cells]) -> Cells:
        """The columns of all the parts, in the order of their steps."""
        whole = cls(*map(np.concatenate, zip(*parts)))
        ordered = (np.diff(whole.firsts) >= 0).all()
        return whole if ordered else whole.at(np.argsort(whole.firsts, kind="stable"))

    def at(self, columns: slice | NDArray[Any]) -> Cells:
        return Cells(*(array[columns] for array in self))

    def series(self, places: Sequence[int]) -> Cells:
        """The chosen series. A place of -1 gives one of which nothing is known."""
        chosen = np.array(places, np.int64)

        def taken(array: NDArray[Any], unknown: Any) -> NDArray[Any]:
            found = np.empty((len(array), len(chosen)), array.dtype)
            found[:] = unknown
            found[:, chosen >= 0] = array[:, chosen[chosen >= 0]]
            return found

        values = (taken(array, np.nan) for array in (self.high, self.low))
        steps = (taken(array, self.firsts[:, None]) for array in (self.peaks, self.troughs))
        return Cells(self.firsts, self.lasts, *values, *steps)

    def merged(self, starts: Ints) -> Cells:
        """One column for each stretch of columns that begins at one of `starts`."""
        if len(starts) == len(self.firsts):
            return self
        high, peaks = _extreme(np.fmax, self.high, self.peaks, starts)
        low, troughs = _extreme(np.fmin, self.low, self.troughs, starts)
        lasts = np.maximum.reduceat(self.lasts, starts)
        return Cells(self.firsts[starts], lasts, high, low, peaks, troughs)

    def grouped(self, groups: Ints) -> Cells:
        """Merges the neighbouring columns whose numbers in `groups` are the same."""
        return self.merged(_stretches(groups))

    def reduced(self, window: Window, most: int, alone: Sequence[int] = ()) -> Cells:
        columns = Columns(self.firsts, window, most, alone)
        return self.at(columns.rows).merged(columns.starts)

    def scaled(self, factors: Floats) -> Cells:
        high = np.where(self.high == np.inf, np.inf, self.high * factors)
        return self._replace(high=high, low=self.low * factors)

    def narrowed(self) -> Cells:
        return self._replace(high=narrow(self.high), low=narrow(self.low))

    def view(self) -> View:
        """Series by columns. Peaks and troughs are counted from their column's first step."""
        widest = int((self.lasts - self.firsts).max(initial=0))
        # JavaScript reads 64-bit integers as a type that does not mix with numbers.
        dtype = np.min_scalar_type(widest) if widest < 2**32 else np.dtype(np.float64)
        steps = {"peaks": self.peaks, "troughs": self.troughs}
        offsets = {key: (at.T - self.firsts).astype(dtype) for key, at in steps.items()}
        return _span(self.firsts, self.lasts) | {"high": self.high.T, "low": self.low.T} | offsets


def rows_in(steps: Ints, window: Window) -> slice:
    first = int(np.searchsorted(steps, window[0]))
    return slice(first, max(first, int(np.searchsorted(steps, window[1], "right"))))


def reaching_back(steps: Ints, window: Window) -> Window:
    """Widened to the last of `steps` before it, which is drawn as far as the next."""
    before = int(np.searchsorted(steps, window[0], "right"))
    return (float(steps[before - 1]), window[1]) if before else window


def narrow(values: NDArray[Any]) -> NDArray[np.float32]:
    """As float32, in which a tiny value must not pass for zero, nor a huge one for inf."""
    sizeable = (values > 0) & (values < np.inf)
    return np.where(sizeable, values.clip(FLOAT32_TINIEST, FLOAT32_MAX), values).astype(np.float32)


def _stretches(numbers: Ints) -> Ints:
    """Where each stretch of equal numbers begins."""
    return np.flatnonzero(np.diff(numbers, prepend=numbers[:1] - 1))


def _span(firsts: Ints, lasts: Ints) -> View:
    return {"firsts": firsts.astype(np.float64), "lasts": lasts.astype(np.float64)}


def _extreme(pick: np.ufunc, values: NDArray[Any], steps: Ints, starts: Ints) -> tuple[Any, Ints]:
    """Each stretch's extreme value, and the first of `steps` that goes with it."""
    extremes, rows = values[starts], np.zeros((len(starts), values.shape[1]), np.int64)
    # Along this axis a loop is several times quicker than `reduceat`.
    for column, (start, end) in enumerate(itertools.pairwise([*starts.tolist(), len(values)])):
        if end - start > 1:
            extremes[column] = extreme = pick.reduce(values[start:end])
            rows[column] = (values[start:end] == extreme).argmax(axis=0)
    return extremes, np.take_along_axis(steps, starts[:, None] + rows, axis=0)
