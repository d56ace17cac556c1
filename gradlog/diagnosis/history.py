"""One model's part of a run, in the form that the rules read."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, wraps
from typing import Any, SupportsInt, TypeVar

import numpy as np
from numpy.typing import NDArray

from gradlog.diagnosis.finding import UNNAMED, Finding
from gradlog.diagnosis.scans import Scans
from gradlog.diagnosis.sizes import Moments, Shape, Sizes
from gradlog.format.names import SHARD, is_bias, layer_numbers
from gradlog.format.nonfinite import NonFiniteEvidence
from gradlog.format.observations import LOSSES, Observed
from gradlog.format.record import (
    ATTENTION,
    GRADIENT,
    OUTPUT,
    UPDATE,
    UPDATE_SAMPLE,
    WEIGHT,
    WEIGHT_SAMPLE,
)
from gradlog.format.sketch import Floats, Ints
from gradlog.format.unpack import Listed
from gradlog.runs.losses import LossGradients
from gradlog.runs.run import RunData
from gradlog.runs.trace import Trace

Mask = NDArray[np.bool_]

_SCALE = re.compile(r"gamma$|(norm|\bln|\bbn)[^./]*[./_]weight$", re.IGNORECASE)

T = TypeVar("T")


class History:
    """Arrays of steps by tensors, with shards joined and NaN where a tensor was not logged."""

    def __init__(
        self,
        run: RunData,
        model: str | None,
        places: Ints,
        kind: str = GRADIENT,
        scans: Scans | None = None,
    ) -> None:
        self._run, self.model, self._places = run, model, places
        self.run_name = run.name
        self.scans = scans or Scans()
        self.results: dict[object, Any] = {}  # of the functions marked `once`
        self._grid = grid = run.grid(kind)
        self.from_histograms = grid.from_histograms
        self.steps: Ints = run.steps[places]
        parts: dict[str, list[int]] = {}
        for column, name in enumerate(grid.names):
            if grid.models[name] == model:
                parts.setdefault(SHARD.sub("", name), []).append(column)
        self.names = list(parts)
        self._columns = np.array([c for columns in parts.values() for c in columns], np.int64)
        self._starts = np.cumsum([0, *map(len, parts.values())])[:-1]
        described = {SHARD.sub("", name): entry for name, entry in grid.described.items()}
        entries = [described.get(name, Listed(name)) for name in parts]
        self.shapes = [entry.shape or () for entry in entries]
        self.dtypes = [entry.dtype or "" for entry in entries]

    def of_kind(self, kind: str) -> History:
        return History(self._run, self.model, self._places, kind, self.scans)

    def at(self, kept: Mask) -> History:
        """The gradients of the chosen steps."""
        if kept.all():
            return self
        return History(self._run, self.model, self._places[kept], scans=self.scans)

    @property
    def is_live(self) -> bool:
        """Whether the run is training. It then has its scans and a few items, and no trace."""
        return self.scans.is_live

    @cached_property
    def trace(self) -> Trace:
        """The model's whole trace, with shards joined. `at` does not narrow it."""
        return self._run.trace.of_model(self.model).with_shards_joined()

    @property
    def nonfinite_facts(self) -> list[NonFiniteEvidence]:
        return [facts for facts in self._run.nonfinite_facts if facts.model == self.model]

    def observations(self, kind: str) -> list[Observed]:
        return [each for each in self._run.observations(kind) if each.model == self.model]

    @cached_property
    def slices(self) -> dict[str, Floats]:
        """For each sliced tensor, its norms as steps by slices."""
        sliced = (name for name in self._run.sliced if name in self.names)
        return {name: self._run.slices(name)[self._places] for name in sliced}

    @cached_property
    def sizes(self) -> list[Sizes]:
        """For each logged step that has outputs or updates. A live run is given its own."""
        is_exact = bool(self.of_kind(UPDATE).names)
        kinds = (WEIGHT, UPDATE) if is_exact else (WEIGHT_SAMPLE, UPDATE_SAMPLE)
        weights, updates, outputs, logits = map(self.of_kind, (*kinds, OUTPUT, ATTENTION))
        names = tuple(filter(set(weights.names).__contains__, updates.names))
        shape = Shape(
            dict(zip(self.names, self.shapes)),
            bool(self.skipped_as("frozen")[:1].any()),
            self.names,
            names,
            dict(zip(outputs.names, outputs.shapes)),
            logits.names,
        )
        own, moves = (each._rms_of(names) for each in (weights, updates))
        start = own[(own >= 0).argmax(axis=0), np.arange(len(names))] if len(own) else own
        rows = zip(own, moves, outputs._moments(), logits._moments())
        has_any = np.asarray(updates.logged.any(axis=1) | outputs.logged.any(axis=1))
        by_step = zip(self.steps.tolist(), rows, has_any)
        return [shape.sizes(step, start, *row) for step, row, is_kept in by_step if is_kept]

    def _rms_of(self, names: Iterable[str]) -> Floats:
        column = {name: at for at, name in enumerate(self.names)}
        finite = self.count - self.nans - self.infs
        return np.asarray((self.norm / np.sqrt(finite))[:, [column[name] for name in names]])

    def _moments(self) -> Iterator[Moments]:
        ends = (
            abs(self._grid.field(end)[self._places][:, self._columns]) for end in ("min", "max")
        )
        absmax = self._joined(np.fmax(*ends), np.fmax)
        return map(Moments, self._rms_of(self.names), self.mean, absmax)

    @cached_property
    def losses(self) -> LossGradients:
        return LossGradients(self.steps, self.observations(LOSSES))

    def _joined(self, values: NDArray[np.generic], join: np.ufunc) -> NDArray[np.generic]:
        if len(self._columns) == len(self.names):
            return values
        return join.reduceat(values, self._starts, axis=1)

    def _any(self, mask: Mask) -> Mask:
        chosen = mask[np.ix_(self._places, self._columns)]
        return self._joined(chosen, np.logical_or).astype(bool)

    def _sum(self, values: Floats) -> Floats:
        """Adds up the shards. `values` has this history's steps and the grid's columns."""
        values = values[:, self._columns]
        values[~self._grid.logged[np.ix_(self._places, self._columns)]] = 0.0
        return np.where(self.logged, self._joined(values, np.add), np.nan)

    def _field(self, name: str) -> Floats:
        return self._sum(self._grid.field(name)[self._places])

    @cached_property
    def logged(self) -> Mask:
        return self._any(self._grid.logged)

    @property
    def ever_logged(self) -> Mask:
        return np.asarray(self.logged.any(axis=0))

    def skipped_as(self, *codes: str) -> Mask:
        return self._any(self._grid.skipped_as(*codes)) & ~self.logged

    @cached_property
    def count(self) -> Floats:
        return self._field("count")

    @cached_property
    def _zeros(self) -> Floats:
        zeros = self._field("zeros")
        return np.fmax(zeros, self._field("likely_zeros")) if self.from_histograms else zeros

    @cached_property
    def nonzero(self) -> Floats:
        """The values that are not known to be zero."""
        return self.count - np.nan_to_num(self._zeros)

    @property
    def zero_share(self) -> Floats:
        return self._zeros / self.count

    @property
    def nans(self) -> Floats:
        return self._field("nans")

    @property
    def infs(self) -> Floats:
        return self._field("infs")

    @cached_property
    def nonfinite(self) -> Mask:
        return self._any(self._grid.nonfinite)

    @property
    def bad_steps(self) -> Mask:
        """Those with NaN or inf."""
        return np.asarray(self.nonfinite.any(axis=1) | np.isin(self.steps, list(self.origins)))

    @property
    def mean(self) -> Floats:
        return self._field("sum") / self.count

    @cached_property
    def norm(self) -> Floats:
        return np.sqrt(self._field("sum_squares"))

    @cached_property
    def size(self) -> Floats:
        """The RMS of the non-zero values, so that an embedding's unused rows do not dilute it."""
        return np.where(self.norm > 0, self.norm / np.sqrt(self.nonzero), np.nan)

    def count_below(self, exponents: Floats | float) -> Floats:
        """The non-zero magnitudes under 2**exponent, with one exponent or one for each step."""
        by_step = np.broadcast_to(exponents, len(self._places))
        return self._sum(self._grid.count_below(self._places, by_step))

    @cached_property
    def loss_scale(self) -> Floats:
        scales = {n.step: n.loss_scale for n in self._run.notes if n.model == self.model}
        return np.array([scales.get(step, 1.0) for step in self.steps.tolist()])

    @cached_property
    def origins(self) -> dict[int, list[str]]:
        """By step, where the guard saw non-finite values begin."""
        origins: dict[int, list[str]] = {}
        for notes in self._run.notes:
            if notes.model == self.model and notes.origin:
                origins.setdefault(notes.step, []).extend(SHARD.sub("", n) for n in notes.origin)
        return origins

    @cached_property
    def is_bias(self) -> Mask:
        return np.array([*map(is_bias, self.names)], bool)

    @cached_property
    def is_matrix(self) -> Mask:
        """Weights with two or more axes.

        The rules on size judge only these. A bias before a normalisation, or on attention keys,
        has a gradient that is zero by construction and shows as rounding noise.
        """
        if self.from_histograms:
            return ~self.is_bias & ~self._seems_a_scale
        matrices = np.array([len(shape) > 1 for shape in self.shapes], bool) & ~self.is_bias
        # Flat shards have lost their axes, so then every tensor but a bias counts.
        return matrices if matrices.any() else ~self.is_bias

    @property
    def _seems_a_scale(self) -> Mask:
        """Without shapes, a normalisation's weight shows by its name, or by its bias's size."""
        pairs = list(zip(self.layers.tolist(), np.fmax.reduce(self.count, initial=0).tolist()))
        biases = {pair for pair, is_bias in zip(pairs, self.is_bias) if is_bias}
        return np.array(
            [pair in biases or bool(_SCALE.search(name)) for name, pair in zip(self.names, pairs)],
            bool,
        )

    @cached_property
    def layers(self) -> Ints:
        """For each tensor, the number of its layer."""
        return layer_numbers(self.names)

    def named(self, chosen: Mask) -> tuple[str, ...]:
        return tuple(self.names[column] for column in np.flatnonzero(chosen))

    def affected_by(self, findings: Iterable[Finding]) -> Mask:
        return np.isin(self.names, [name for each in findings for name in each.tensors])

    def finding(
        self,
        kind: str,
        severity: str,
        step: SupportsInt,
        tensors: tuple[str, ...],
        message: str,
        advice: str,
        evidence: Mapping[str, Any],
        name: str | None = None,
        phase: str | None = None,
    ) -> Finding:
        """It is named for the first tensor unless `name` is given."""
        name = next(iter(tensors), self.model or UNNAMED) if name is None else name
        numbers = {key: np.asarray(number).item() for key, number in evidence.items()}
        details = int(step), message, advice, numbers, tensors, phase
        return Finding(kind, severity, self.run_name, name, *details)


def once(function: Callable[[History], T]) -> Callable[[History], T]:
    """Keeps a result with its history, for the other rules that build on it."""

    @wraps(function)
    def kept(history: History) -> T:
        if function not in history.results:
            history.results[function] = function(history)
        result: T = history.results[function]
        return result

    return kept


@once
def finite(history: History) -> History:
    """The steps with a gradient, and with no NaN or inf."""
    return history.at(~history.bad_steps & history.logged.any(axis=1))


def histories(run: RunData) -> Iterator[History]:
    """One for each model of the run, over the steps at which it has a record, if there are any."""
    steps: dict[str | None, list[int]] = {}
    for notes in run.notes:
        steps.setdefault(notes.model, []).append(notes.step)
    for model in [*run.trace.models, *(facts.model for facts in run.nonfinite_facts)]:
        steps.setdefault(model, [])
    for model, own in steps.items():
        yield History(run, model, np.searchsorted(run.steps, np.unique(own)))
