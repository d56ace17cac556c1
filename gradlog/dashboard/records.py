"""The records of one model, as arrays of its own logged steps by its own tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlog.dashboard.traced import change
from gradlog.format.record import ACTIVATION, ATTENTION, GRADIENT, OUTPUT, UPDATE, WEIGHT
from gradlog.format.sketch import Floats, Ints
from gradlog.runs.grid import Grid
from gradlog.runs.run import FORMULAS, RunData
from gradlog.runs.trace import Mask

# A sample is no kind of its own here: it stands in for the weight or the update.
SHOWN_KINDS = (GRADIENT, WEIGHT, UPDATE, ACTIVATION, OUTPUT, ATTENTION)
# More records than this in a row without a kind mean that it was switched off.
MOST_EXTRA_RECORDS = 8


def grid_of(run: RunData, kind: str) -> Grid:
    return run.grid(run.stored_kind(kind))


class Records:
    def __init__(self, run: RunData, models: Sequence[str | None]) -> None:
        self._run = run
        self._grids = {kind: grid_of(run, kind) for kind in SHOWN_KINDS}
        self.names = {
            kind: [name for name in run.names_of(kind) if grid.models[name] in models]
            for kind, grid in self._grids.items()
        }
        self._notes = {one.step: one for one in run.notes if one.model in models}
        self._places = np.flatnonzero(np.isin(run.steps, list(self._notes)))
        self.steps: Ints = run.steps[self._places]
        self._fields: dict[tuple[str, str], NDArray[Any]] = {}
        self._drawn: dict[str, Mask] = {}

    def is_sampled(self, kind: str) -> bool:
        """Whether only the RMS and the update ratio are known of this kind."""
        return self._run.stored_kind(kind) != kind and bool(self.names[kind])

    def drawn(self, kind: str) -> Mask:
        """Which `steps` get a column. A spike's extra record has no outputs, and leaves no hole."""
        if kind not in self._drawn:
            grid = self._grids[kind]
            lists_it = (grid.logged | (grid.skip_number >= 0))[self._places].any(axis=1)
            self._drawn[kind] = drawn = np.ones(len(self.steps), bool)
            for before, after in itertools.pairwise(np.flatnonzero(lists_it).tolist()):
                drawn[before + 1 : after] = after - before - 1 > MOST_EXTRA_RECORDS
        return self._drawn[kind]

    def stat(self, statistic: str, kind: str, tensors: slice = slice(None)) -> Floats:
        """`steps` by `names[kind]`, or by some of those."""
        if statistic == "change":
            return change(
                np.where(self.nonfinite(kind), np.nan, self.stat("norm", kind))[:, tensors]
            )
        if statistic not in FORMULAS:
            return self._field(statistic, kind)[:, tensors].astype(np.float64)
        with np.errstate(all="ignore"):
            return FORMULAS[statistic](lambda name: self._field(name, kind)[:, tensors])

    def of_tensor(self, statistic: str, kind: str, name: str) -> Floats:
        """By `steps`. It is NaN throughout for a tensor that has no record."""
        if name not in self.names[kind]:
            return np.full(len(self.steps), np.nan)
        place = self.names[kind].index(name)
        return self.stat(statistic, kind, slice(place, place + 1))[:, 0]

    def nonfinite(self, kind: str) -> Mask:
        return self._field("nonfinite", kind)

    def _field(self, name: str, kind: str) -> NDArray[Any]:
        """Gathering a field visits every record, so each is kept."""
        if (name, kind) not in self._fields:
            grid = self._grids[kind]
            whole: NDArray[Any]
            if name == "update_ratio":
                whole, names = self._run.stat(name, kind), self._run.names_of(kind)
            elif name == "nonfinite" and self.is_sampled(kind):
                # A sample does not count its NaNs, but they reach its sum.
                whole, names = grid.logged & ~np.isfinite(grid.field("sum_squares")), grid.names
            else:
                whole = grid.nonfinite if name == "nonfinite" else grid.field(name)
                names = grid.names
            columns = np.array(places_of(self.names[kind], names), np.int64)
            self._fields[name, kind] = whole[np.ix_(self._places, columns)]
        return self._fields[name, kind]

    @cached_property
    def wall_times(self) -> Floats:
        """By `steps`."""
        return np.array([self._notes[step].wall_time for step in self.steps.tolist()])

    @cached_property
    def loss_scales(self) -> Floats:
        """By `steps`."""
        return np.array([self._notes[step].loss_scale for step in self.steps.tolist()])

    @cached_property
    def moments(self) -> NDArray[np.str_]:
        """By `steps`: when the gradients were read, as the records' `when` says."""
        return np.array([self._notes[step].when for step in self.steps.tolist()], str)

    @cached_property
    def sizes(self) -> dict[str, float]:
        """Each gradient's number of elements."""
        counts = np.fmax.reduce(self.stat("count", GRADIENT), axis=0, initial=1)
        return dict(zip(self.names[GRADIENT], counts.tolist()))

    def octaves(self, kind: str, name: str) -> tuple[Ints, NDArray[Any]]:
        if name not in self.names[kind]:
            return np.zeros(0, np.int64), np.zeros((len(self.steps), 0))
        exponents, counts = self._run.octaves(name, kind)
        return exponents, counts[self._places]

    def slices(self, name: str) -> Floats | None:
        return self._run.slices(name)[self._places] if name in self._run.sliced else None

    @cached_property
    def loss_norms(self) -> dict[str, dict[str, Floats]]:
        """For each loss and tensor, the norm of its gradient by `steps`."""
        losses = self._run.losses
        squares = {name: losses.products(name, name)[self._places] for name in losses.names}
        return {name: dict(zip(losses.tensors, np.sqrt(one).T)) for name, one in squares.items()}


def places_of(names: list[str], among: list[str]) -> list[int]:
    """The index of each name, or -1."""
    places = {name: place for place, name in enumerate(among)}
    return [places.get(name, -1) for name in names]
