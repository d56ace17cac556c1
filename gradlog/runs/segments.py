"""Cuts what each process wrote of a model into segments, within which the steps never go back.

A logger marks where each begins. In a log without such marks, the steps themselves show it.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlog.format.record import ATTENTION, OUTPUT
from gradlog.format.sketch import Floats, Ints
from gradlog.format.starts import UNKNOWN_JOB, Start
from gradlog.format.unpack import Listed, Unpacked, UnpackedLayout
from gradlog.runs.buckets import FROM_HISTOGRAMS
from gradlog.runs.event_store import EventStore, Items, Kind, Writer

_OF_RANK = re.compile(r"/(shard_)?rank\d+$")


class RunSegment:
    """`numbers` are those of its items, in the order of their wall times."""

    def __init__(
        self, store: EventStore, items: Items, process: int, start: Start, numbers: Ints
    ) -> None:
        self.process, self.start, self.numbers = process, start, numbers
        self.place = start.model, start.rank or 0
        self._store, self._items = store, items

    @cached_property
    def steps(self) -> Ints:
        return self._items.steps[self.numbers]

    @cached_property
    def trained_steps(self) -> Ints:
        """Those that a training loop has written, ascending."""
        return np.sort(self.steps[self._items.kinds[self.numbers] <= Kind.FACTS], kind="stable")

    @cached_property
    def progress(self) -> tuple[Ints, Floats]:
        """The steps and the wall times of all but its observations, which `close` may write."""
        numbers = self.numbers[self._items.kinds[self.numbers] != Kind.OBSERVATION]
        return self._items.steps[numbers], self._items.wall_times[numbers]

    @cached_property
    def last_step(self) -> int:
        return int(self.progress[0].max(initial=self.start.step))

    @cached_property
    def _row_numbers(self) -> Ints:
        is_row = self._items.kinds[self.numbers] == Kind.ROW
        return np.asarray(self.numbers[is_row] - len(self._store.pieces))

    def rows(self, first: int, last: int) -> tuple[NDArray[Any], Floats]:
        """Its numbered rows of the trace from one step to another, and their global norms."""
        batches, steps = self._store.batches, self.row_steps
        chosen = self._row_numbers[(first <= steps) & (steps <= last)]
        return batches.rows[chosen], batches.totals(chosen)

    @cached_property
    def row_steps(self) -> Ints:
        return np.asarray(self._store.batches.rows["step"][self._row_numbers])

    @cached_property
    def norms(self) -> dict[int, float]:
        """The global norm by step: the trace's, or else that of the records' finite values."""
        if len(self.row_steps):
            totals = self._store.batches.totals(self._row_numbers)
            return dict(zip(self.row_steps.tolist(), totals.tolist()))
        return {
            record.notes.step: float(np.sqrt(record.rows["sum_squares"].sum()))
            for record in self._records_among(self.numbers)
        }

    @property
    def files(self) -> Iterable[str]:
        """The names of those that its process wrote."""
        return self._store.files[self.process].keys()

    def written_before(self, other: RunSegment) -> float | None:
        """The last wall time that its process had written when the other's logger attached."""
        is_same_process = self.start.job == other.start.job and not self.is_peer_of(other)
        # Plain histograms are taken in only once their file has been read to its end.
        if self._store is not other._store or is_same_process or self.is_from_histograms:
            return None
        return self._store.written_before(other.start, self.process)

    def is_peer_of(self, other: RunSegment) -> bool:
        """Whether two ranks of one job wrote them."""
        own, others = self.start, other.start
        if own.own_rank == others.own_rank or own.job is None or others.job is None:
            return False
        is_unknown = UNKNOWN_JOB in (own.job, others.job)
        return own.ranks == others.ranks if is_unknown else own.job == others.job

    @property
    def is_manual(self) -> bool:
        # An attached logger of the same process may go on writing after another's `log` call.
        return self.start.is_manual and not len(self.trained_steps)

    @cached_property
    def rising_steps(self) -> list[int]:
        """The steps of its calls of `log` if those never go back, as in a loop. Else none."""
        records = self._records_among(self.numbers) if self.is_manual else []
        steps = [record.notes.step for record in records if record.notes.when == "manual"]
        return sorted(set(steps)) if steps == sorted(steps) else []

    @cached_property
    def is_from_histograms(self) -> bool:
        first = self._records_among(self.numbers[:1])
        return any(record.notes.when == FROM_HISTOGRAMS for record in first)

    @cached_property
    def last_time(self) -> float:
        times = self._items.wall_times[self.numbers[-1:]]
        return float(times.max(initial=self.start.wall_time))

    @cached_property
    def _layouts(self) -> set[UnpackedLayout]:
        return self._layouts_among(self.numbers)

    def _layouts_among(self, numbers: Ints) -> set[UnpackedLayout]:
        return {record.layout for record in self._records_among(numbers)}

    def _records_among(self, numbers: Ints) -> list[Unpacked]:
        pieces = self._store.pieces
        own = (pieces[number] for number in numbers[numbers < len(pieces)].tolist())
        return [piece for piece in own if isinstance(piece, Unpacked)]

    def logged_at(self, step: int) -> set[str]:
        return set().union(*map(_logged_in, self._layouts_among(self.numbers[self.steps == step])))

    @cached_property
    def logged(self) -> set[str]:
        """Its tensors. The trace tells them if there is no record."""
        if self._layouts:
            return set().union(*map(_logged_in, self._layouts))
        batches, rows = self._store.batches, self.numbers - len(self._store.pieces)
        sources, streams = batches.sources, np.unique(batches.streams[rows[rows >= 0]]).tolist()
        return {name for stream in streams if (one := sources[stream]) for name in one.names}

    @cached_property
    def whole_tensors(self) -> set[str]:
        """Those that it logs, whole or in part."""
        return {_OF_RANK.sub("", name) for name in self.logged}

    @cached_property
    def listed(self) -> set[str]:
        """Its model's tensors, including those that it left out."""
        return {each.name for one in self._layouts for each in _tensors_in(one)}


def segments(store: EventStore, items: Items) -> list[RunSegment]:
    """In the order in which they began."""
    marked = defaultdict(list)
    for number, start in store.starts:
        marked[number].append(start)
    order = np.argsort(items.writers, kind="stable")
    edges = np.searchsorted(items.writers[order], range(len(store.writers) + 1))
    found = []
    for writer, number in store.writers.items():
        own = order[edges[number] : edges[number + 1]]
        own = own[np.argsort(items.wall_times[own], kind="stable")]
        times, starts = items.wall_times[own], sorted(marked[number], key=lambda one: one.wall_time)
        unmarked = own[: np.searchsorted(times, starts[0].wall_time)] if starts else own
        starts[:0] = _inferred_starts(store, items, writer, unmarked) if len(unmarked) else []
        parts = np.split(own, np.searchsorted(times, [each.wall_time for each in starts[1:]]))
        found += [RunSegment(store, items, writer.process, *pair) for pair in zip(starts, parts)]
    return sorted(found, key=lambda each: each.start.wall_time)


def _inferred_starts(store: EventStore, items: Items, writer: Writer, numbers: Ints) -> list[Start]:
    kinds, steps, times = items.kinds[numbers], items.steps, items.wall_times
    rows, records = numbers[kinds == Kind.ROW], numbers[kinds == Kind.RECORD]
    turns = [*_turns_of_rows(store, items, rows), *_turns_of_records(store, items, records)]
    turn_times = [float(times[numbers[0]])]
    for before, after in sorted(turns, key=lambda turn: times[turn[1]]):
        # The trace and the records each show the same restart.
        if times[before] >= turn_times[-1] and times[after] > times[before]:
            turn_times.append(float(times[after]))
    starts = []
    edges = np.searchsorted(times[numbers], turn_times[1:])
    for time, part, own in zip(turn_times, np.split(numbers, edges), np.split(kinds, edges)):
        trained = part[(own <= Kind.FACTS) | (own == Kind.UNNUMBERED_ROW)]
        step = steps[trained].min() if len(trained) else steps[part[0]]
        starts.append(Start(int(step), time, writer.model, writer.rank, not len(trained)))
    return starts


def _turns_of_rows(store: EventStore, items: Items, rows: Ints) -> Iterator[tuple[int, int]]:
    """The pairs of rows between which the steps went back, or a step was taken again."""
    moves = np.diff(items.steps[rows])
    places = np.flatnonzero(moves <= 0)
    before, after = rows[places], rows[places + 1]
    # Updates that share the user's step count up its parts.
    is_first_part = store.batches.rows["part"][after - len(store.pieces)] == 0
    is_turn = (moves[places] < 0) | is_first_part
    return zip(before[is_turn].tolist(), after[is_turn].tolist())


def _turns_of_records(store: EventStore, items: Items, records: Ints) -> Iterator[tuple[int, int]]:
    """Judged by tensor, since the plain histograms of two models may each count their own steps."""
    steps = items.steps
    if (np.diff(steps[records]) >= 0).all():
        return
    names: dict[UnpackedLayout, set[str]] = {}
    latest: dict[UnpackedLayout, int] = {}
    for number in records.tolist():
        record = store.pieces[number]
        assert isinstance(record, Unpacked)
        if record.layout not in names:
            names[record.layout] = _logged_in(record.layout)
        for layout, before in latest.items():
            if steps[before] > steps[number] and names[layout] & names[record.layout]:
                yield before, number
                latest = {}
                break
        latest[record.layout] = number


def _logged_in(layout: UnpackedLayout) -> set[str]:
    return {each.name for each in _tensors_in(layout) if each.skip is None}


def _tensors_in(layout: UnpackedLayout) -> Iterator[Listed]:
    """Loggers of different parameters see the same outputs, so those do not tell them apart."""
    kinds = (own for kind, own in layout.kinds.items() if kind not in (OUTPUT, ATTENTION))
    return itertools.chain.from_iterable(kinds)
