"""The records of one run, as arrays of steps by tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gradlog.format.nonfinite import NonFiniteEvidence
from gradlog.format.observations import BATCH, LOSSES, SETUP, SLICES, Observed
from gradlog.format.record import (
    ACTIVATION,
    GRADIENT,
    KINDS,
    UPDATE,
    UPDATE_SAMPLE,
    WEIGHT,
    WEIGHT_SAMPLE,
)
from gradlog.format.sketch import Floats, Ints
from gradlog.format.starts import Start
from gradlog.format.trace import UnpackedBatch
from gradlog.format.unpack import Listed, Notes, Unpacked
from gradlog.notices import listed
from gradlog.runs.attempts import Attempt, Attempts, Contents
from gradlog.runs.event_store import EventStore, Piece
from gradlog.runs.grid import Grid
from gradlog.runs.losses import LossGradients
from gradlog.runs.scalars import Points, Scalars
from gradlog.runs.segments import RunSegment
from gradlog.runs.setups import Setup, setups_of
from gradlog.runs.trace import Trace
from gradlog.storage.event_file import EventFile

if TYPE_CHECKING:
    import pandas
    from typing_extensions import Self

_SAMPLES = {WEIGHT: WEIGHT_SAMPLE, UPDATE: UPDATE_SAMPLE}
Field = Callable[[str], Floats]
T = TypeVar("T")


def _finite(field: Field) -> Floats:
    return field("count") - field("nans") - field("infs")


def _of_finite_values(formula: Callable[[Field], Floats]) -> Callable[[Field], Floats]:
    return lambda field: np.where(_finite(field) > 0, formula(field), np.nan)


FORMULAS: dict[str, Callable[[Field], Floats]] = {
    "count": lambda field: field("count"),
    "zeros": lambda field: field("zeros"),
    "nans": lambda field: field("nans"),
    "infs": lambda field: field("infs"),
    "min": _of_finite_values(lambda field: field("min")),
    "max": _of_finite_values(lambda field: field("max")),
    "mean": lambda field: field("sum") / _finite(field),
    "norm": _of_finite_values(lambda field: np.sqrt(field("sum_squares"))),
    "rms": lambda field: np.sqrt(field("sum_squares") / _finite(field)),
    "absmax": _of_finite_values(lambda field: np.maximum(abs(field("min")), abs(field("max")))),
    "zero_share": lambda field: field("zeros") / field("count"),
}
METRICS = (*FORMULAS, "update_ratio")

# Shared, so that a run whose files were replaced never repeats a revision.
_revisions = itertools.count(1)


class RunData:
    """One attempt of a directory's records and trace. `revision` grows whenever they change."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.label = name  # the name to show, which for the top run is that of the directory
        self._index: int | None = None  # among the attempts; None stays with the last
        self._earlier: dict[tuple[Attempt, int], Self] = {}
        self.clear()

    def add(self, piece: Piece, file: EventFile | None = None) -> None:
        """Takes a record, the facts of a NaN or an observation."""
        self._store.add(piece, file)
        self._changed()

    def add_batch(self, batch: UnpackedBatch, file: EventFile, event: bytes) -> None:
        self._store.add_batch(batch, file, event)
        self._changed()

    def add_start(self, start: Start, file: EventFile) -> None:
        self._store.add_start(start, file)
        self._changed()

    def add_scalar(self, tag: bytes, step: int, wall_time: float, value: float) -> None:
        self.scalars.add(tag, step, wall_time, value)
        self.revision = next(_revisions)

    def clear(self) -> None:
        self._store, self.scalars, self._earlier = EventStore(), Scalars(), {}
        self._changed()

    def _changed(self) -> None:
        self._attempts: Attempts | None = None
        self._contents: Contents | None = None
        self._grids: dict[str, Grid] = {}
        self._steps: Ints | None = None
        self._slices: dict[str, Floats] | None = None
        self._trace: Trace | None = None
        self.revision = next(_revisions)

    def _place(self) -> tuple[Attempts, int]:
        """All the attempts, and this one's index."""
        if self._attempts is None:
            self._attempts = Attempts(self._store)
        return self._attempts, len(self._attempts) - 1 if self._index is None else self._index

    def _held(self) -> Contents:
        if self._contents is None:
            attempts, index = self._place()
            self._contents = attempts.contents(index)
        return self._contents

    def _pieces(self, kind: type[T]) -> list[T]:
        """In the order in which they were written."""
        return [piece for piece in self._held().pieces if isinstance(piece, kind)]

    def _view(self, index: int, run: Self | None = None) -> Self:
        """One attempt as it is now. `run` is an earlier view with the same contents, to reuse."""
        run = run or type(self)(self.name)
        run.label, run.scalars, run._store = self.label, self.scalars, self._store
        run._attempts, run._index = self._place()[0], index
        return run

    @property
    def attempt(self) -> Attempt:
        """Where and when this attempt began, and which of its steps the next one abandoned."""
        attempts, index = self._place()
        return attempts.described[index]

    @property
    def attempts(self) -> list[Self]:
        """The run as it stood before each restart, oldest first, and then this run itself."""
        attempts, index = self._place()
        # An attempt that has not changed stays the same object, and so keeps its findings.
        keys = zip(attempts.described[:index], attempts.sizes) if index else ()
        self._earlier = {
            key: self._view(earlier, self._earlier.get(key)) for earlier, key in enumerate(keys)
        }
        return [*self._earlier.values(), self]

    @property
    def segments(self) -> list[RunSegment]:
        """What each logger wrote, in any attempt, in the order in which they began."""
        return self._place()[0].segments

    def at_steps(self, steps: Ints) -> Self:
        """The part of the run that has these steps."""
        attempts, index = self._place()
        part = self._view(index)
        part._contents, part._trace = attempts.contents(index, steps), self.trace.at_steps(steps)
        return part

    def grid(self, kind: str = GRADIENT) -> Grid:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}; got {kind!r}")
        if kind not in self._grids:
            self._grids[kind] = Grid(self._pieces(Unpacked), self.steps, kind)
        return self._grids[kind]

    @property
    def steps(self) -> Ints:
        """The logged steps, ascending."""
        if self._steps is None:
            steps = [record.notes.step for record in self._pieces(Unpacked)]
            self._steps = np.unique(np.array(steps, np.int64))
            self._steps.flags.writeable = False
        return self._steps

    @property
    def trace(self) -> Trace:
        """A row for each update. It is empty if the log has none."""
        if self._trace is None:
            self._trace = Trace.of(self._store.batches, self._held().rows, self.observations(SETUP))
        return self._trace

    @property
    def unnamed_rows(self) -> int:
        """The rows left out of the trace because no batch gives the names of their tensors."""
        batches = self._store.batches
        batches.settle()
        unnamed = [stream for stream, source in enumerate(batches.sources) if not source]
        return int(np.isin(batches.streams, unnamed).sum())

    @property
    def nonfinite_facts(self) -> list[NonFiniteEvidence]:
        """What the logger saw when NaN or inf appeared, in the order it was written."""
        return self._pieces(NonFiniteEvidence)

    def observations(self, kind: str) -> list[Observed]:
        """By step."""
        found = (each for each in self._pieces(Observed) if each.kind == kind)
        return sorted(found, key=lambda each: each.step)

    @property
    def setups(self) -> list[Setup]:
        """What trains, the modes and the optimizers' groups, at each launch and each change."""
        return setups_of(self.observations(SETUP))

    @property
    def batches(self) -> dict[int, Path | str]:
        """The files that `keep_batches` saved, by step."""
        return {each.step: self.batch_file(each) for each in self.observations(BATCH)}

    def batch_file(self, saved: Observed) -> Path | str:
        return self._store.batch_files[saved]

    @property
    def sliced(self) -> list[str]:
        """The tensors that `slices` can be asked for."""
        return list(self._slice_norms())

    def slices(self, name: str) -> Floats:
        """The norms of a tensor's slices, as `steps` by slices. NaN where they were not logged."""
        if name not in self._slice_norms():
            raise KeyError(
                f"{name!r} was not sliced; the run has {listed(self.sliced) or 'no slices'}. "
                "Pass slices={glob: axis} to GradLogger"
            )
        return self._slice_norms()[name].copy()

    def _slice_norms(self) -> dict[str, Floats]:
        if self._slices is None:
            places, tables = (
                {step: at for at, step in enumerate(self.steps.tolist())},
                dict[str, Floats](),
            )
            for each in (each for each in self.observations(SLICES) if each.step in places):
                values = each.values
                for name, norms in zip(each.qualified(values), values.values()):
                    if name not in tables or tables[name].shape[1] != len(norms):
                        tables[name] = np.full((len(places), len(norms)), np.nan)
                    tables[name][places[each.step]] = norms
            self._slices = tables
        return self._slices

    @property
    def losses(self) -> LossGradients:
        """What `GradLogger.losses` recorded."""
        return LossGradients(self.steps, self.observations(LOSSES))

    @property
    def scalar_tags(self) -> list[str]:
        """The tags of the user's own scalars, sorted."""
        attempts, index = self._place()
        return self.scalars.tags(attempts.restarts, index)

    def scalar(self, tag: str) -> tuple[Ints, Floats]:
        """The steps of one of the user's own scalars, ascending, and its values."""
        points = self.scalar_points(tag)
        return points["step"].copy(), points["value"].copy()

    def scalar_points(self, tag: str) -> Points:
        """The same as one array, with the fields `step`, `wall_time` and `value`."""
        attempts, index = self._place()
        return self.scalars.series(tag, attempts.restarts, index)

    @property
    def span(self) -> tuple[int, int] | None:
        """The first and the last step of which anything is known, or None for an empty run."""
        return self._held().span

    @property
    def from_histograms(self) -> bool:
        """Whether any step was taken from plain histograms, which leave some figures unknown."""
        return self.grid().from_histograms

    @property
    def names(self) -> list[str]:
        """The tensors whose gradient was logged at least once, in model order."""
        return self.names_of(GRADIENT)

    @property
    def unreached(self) -> list[str]:
        """The trainable tensors that no logged step's backward pass reached, in model order."""
        grid = self.grid()
        missed = grid.skipped_as("no_gradient", "stale").any(axis=0)
        had_one = (grid.logged | grid.skipped_as("not_updated")).any(axis=0)
        return [grid.names[column] for column in np.flatnonzero(missed & ~had_one)]

    def stored_kind(self, kind: str) -> str:
        """A sample stands in for weights and updates that were not read whole."""
        is_sampled = kind in _SAMPLES and not len(self.grid(kind).ever_logged)
        return _SAMPLES[kind] if is_sampled else kind

    def names_of(self, kind: str) -> list[str]:
        grid = self.grid(self.stored_kind(kind))
        return [grid.names[column] for column in grid.ever_logged]

    @property
    def shapes(self) -> dict[str, tuple[int, ...] | None]:
        return self.shapes_of(GRADIENT)

    def shapes_of(self, kind: str) -> dict[str, tuple[int, ...] | None]:
        return {name: each.shape for name, each in self._described(kind).items()}

    @property
    def dtypes(self) -> dict[str, str | None]:
        return self.dtypes_of(GRADIENT)

    def dtypes_of(self, kind: str) -> dict[str, str | None]:
        return {name: each.dtype for name, each in self._described(kind).items()}

    def _described(self, kind: str) -> dict[str, Listed]:
        """A sample does not describe its tensor, which its gradient does."""
        described = self.grid(kind if self.stored_kind(kind) == kind else GRADIENT).described
        return {name: described.get(name, Listed(name)) for name in self.names_of(kind)}

    @property
    def skipped(self) -> dict[str, str]:
        """Why each parameter or layer was left out of the last step that lists it."""
        layers = self.skipped_of(ACTIVATION)
        parameters = self.skipped_of(GRADIENT)
        return parameters | {name: why for name, why in layers.items() if name not in parameters}

    def skipped_of(self, kind: str) -> dict[str, str]:
        return {name: skip.reason for name, skip in self.grid(kind).last_skips().items()}

    @property
    def notes(self) -> list[Notes]:
        """What each record says of its step, by step. Replaced records are left out."""
        records = self._pieces(Unpacked)
        latest = {(r.notes.step, r.notes.model, r.notes.rank): n for n, r in enumerate(records)}
        standing = set(latest.values())
        grid = self.grid()
        standing.update(np.unique(grid.holder[grid.logged]).tolist())
        notes = (records[number].notes for number in standing)
        return sorted(notes, key=lambda one: (one.step, one.wall_time))

    def stat(self, metric: str, kind: str = GRADIENT) -> Floats:
        """An array of `steps` by `names_of(kind)`, NaN where there is no value."""
        if metric == "update_ratio":
            names, is_exact = self.names_of(kind), self.stored_kind(UPDATE) == UPDATE
            weights, updates = (
                self._norms_of(each if is_exact else _SAMPLES[each], names)
                for each in (WEIGHT, UPDATE)
            )
            with np.errstate(all="ignore"):
                return updates / np.where(weights > 0, weights, np.nan)
        if metric not in FORMULAS:
            raise ValueError(f"metric must be one of {', '.join(METRICS)}; got {metric!r}")
        grid = self.grid(own := self.stored_kind(kind))
        with np.errstate(all="ignore"):
            values = FORMULAS[metric](grid.field)[:, grid.ever_logged]
        return values if own == kind or metric == "rms" else np.full_like(values, np.nan)

    def _norms_of(self, kind: str, names: list[str]) -> Floats:
        column = {name: column for column, name in enumerate(self.names_of(kind))}
        norms = np.column_stack([self.stat("norm", kind), np.full(len(self.steps), np.nan)])
        return norms[:, [column.get(name, -1) for name in names]]

    @property
    def global_norm(self) -> Floats:
        """The norm of all finite gradient values at each step, NaN where there are none."""
        return joint_norm(self.stat("norm"))

    def octaves(self, name: str, kind: str = GRADIENT) -> tuple[Ints, Ints | Floats]:
        """Exponents k, and for each step the count of magnitudes in [2**k, 2**(k + 1))."""
        grid = self.grid(kind)
        if name not in grid.column:
            raise KeyError(f"no {kind} named {name!r}; there are {listed(self.names_of(kind))}")
        return grid.octaves(grid.column[name])

    def to_pandas(self) -> pandas.DataFrame:
        """A row for each logged step of each tensor, with a column for each metric."""
        import pandas

        frames = []
        whole = (kind for kind in KINDS if kind not in _SAMPLES.values())
        for kind in [kind for kind in whole if len(self.grid(kind).ever_logged)] or [GRADIENT]:
            grid = self.grid(kind)
            places, columns = np.nonzero(grid.logged[:, grid.ever_logged])
            table: dict[str, Any] = {
                "run": self.name,
                "step": self.steps[places],
                "kind": kind,
                "name": np.array(self.names_of(kind), object)[columns],
            }
            table |= {metric: self.stat(metric, kind)[places, columns] for metric in METRICS}
            frames.append(pandas.DataFrame(table))
        counts = dict.fromkeys(["count", "zeros", "nans", "infs"], np.int64)
        # A plain histogram leaves some counts unknown, which takes floats.
        return pandas.concat(frames, ignore_index=True).astype(
            {} if self.from_histograms else counts
        )

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {len(self.steps)} steps, {len(self.names)} tensors>"


def joint_norm(norms: Floats) -> Floats:
    """The norm of each row of norms, NaN where the whole row is."""
    missing = np.isnan(norms)
    joint = np.hypot.reduce(np.where(missing, 0.0, norms), axis=1, initial=0.0)
    return np.where(missing.all(axis=1), np.nan, joint)
