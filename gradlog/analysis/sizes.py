"""Some layers' output or update size at one step, side by side over runs: a width check."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from gradlog.format.names import layer_of
from gradlog.format.record import OUTPUT, UPDATE
from gradlog.format.sketch import Ints
from gradlog.notices import listed
from gradlog.runs.grid import merged_order
from gradlog.runs.order import by_name
from gradlog.runs.run import RunData

SIZES = OUTPUT, UPDATE
_OPTIONS = {OUTPUT: "outputs", UPDATE: "updates"}


class NothingToCompare(ValueError):
    """Its message says why, and what to ask for instead."""


class LayerSizes(NamedTuple):
    kind: str
    step: int
    runs: list[str]
    # Each layer's RMS in each run: None if it was not logged, and NaN if it held NaN or inf.
    layers: dict[str, list[float | None]]
    lacking: dict[str, str]  # why a run has no figure at all

    def as_data(self) -> dict[str, Any]:
        """For strict JSON, where a run that did not log a layer is left out and NaN is None."""
        layers = {
            layer: {
                run: value if math.isfinite(value) else None
                for run, value in zip(self.runs, values)
                if value is not None
            }
            for layer, values in self.layers.items()
        }
        about = {"size": self.kind, "step": self.step, "runs": self.runs}
        return about | {"layers": layers, "lacking": self.lacking}


class _Chosen:
    """The layers of one run that match."""

    def __init__(self, run: RunData, kind: str, globs: Sequence[str]) -> None:
        self._run, self._kind, self._globs = run, kind, globs
        self._grid = grid = run.grid(run.stored_kind(kind))
        self.all_names = run.names_of(kind)
        self._places = [at for at, name in enumerate(self.all_names) if self._matches(name)]
        self.names = [self.all_names[at] for at in self._places]
        self._columns = grid.ever_logged[self._places]
        self.steps: Ints = run.steps[grid.logged[:, self._columns].any(axis=1)]

    def _matches(self, name: str) -> bool:
        """An update is a parameter's, and its layer's name finds it too."""
        names = (name, layer_of(name)) if self._kind == UPDATE else (name,)
        return any(fnmatchcase(each, glob) for each in names for glob in self._globs)

    def at(self, step: int) -> dict[str, float]:
        if step not in self.steps:
            return {}
        row = int(np.searchsorted(self._run.steps, step))
        values = self._run.stat("rms", self._kind)[row, self._places]
        # The RMS of the finite values alone would pass for a healthy one.
        values[self._grid.nonfinite[row, self._columns] | np.isinf(values)] = np.nan
        logged = self._grid.logged[row, self._columns]
        return {name: float(value) for name, value, has in zip(self.names, values, logged) if has}

    def why_none(self, step: int | None = None) -> str:
        if step is not None and len(self.steps):
            nearest = self.steps[abs(self.steps - step).argmin()]
            return f"step {step} has no {self._kind} size; the nearest that has is {nearest}"
        skipped = self._run.skipped_of(self._kind)
        if reasons := [why for name, why in skipped.items() if self._matches(name)]:
            return reasons[0]
        if self.all_names:
            globs = " or ".join(map(repr, self._globs))
            return f"no {self._kind} matches {globs}; there are {listed(self.all_names)}"
        if skipped:
            return next(iter(skipped.values()))
        return f"no {self._kind} size was logged; see GradLogger's option {_OPTIONS[self._kind]}"


def sizes(
    runs: Iterable[RunData], kind: str, globs: Sequence[str], step: int | None = None
) -> LayerSizes:
    """At `step`, or else at the last that the runs share. They go in the order of their names."""
    ordered = sorted(runs, key=lambda run: by_name(run.label))
    chosen = {run.name: _Chosen(run, kind, globs) for run in ordered}
    step = _last_shared(chosen.values()) if step is None else step
    found = {name: {} if step is None else own.at(step) for name, own in chosen.items()}
    lacking = {name: own.why_none(step) for name, own in chosen.items() if not found[name]}
    if step is None or len(lacking) == len(chosen):
        raise NothingToCompare(_joined(lacking))
    names = merged_order(list(own) for own in found.values())
    layers = {name: [own.get(name) for own in found.values()] for name in names}
    return LayerSizes(kind, step, list(chosen), layers, lacking)


def _last_shared(chosen: Iterable[_Chosen]) -> int | None:
    """Among the runs that have any figure."""
    steps = [own.steps for own in chosen if len(own.steps)]
    if not steps:
        return None
    if not len(shared := functools.reduce(np.intersect1d, steps)):
        raise NothingToCompare("the runs have no logged step in common; choose one with --step")
    return int(shared[-1])


def _joined(lacking: dict[str, str]) -> str:
    runs: dict[str, list[str]] = {}
    for name, why in lacking.items():
        runs.setdefault(why, []).append(name)
    if len(runs) == 1:
        return next(iter(runs))
    return ". ".join(f"In {listed(names)}: {why}" for why, names in runs.items())
