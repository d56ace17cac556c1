"""Works out a run's attempts: which segments restart it, and what each restart abandons."""

from __future__ import annotations

import bisect
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlog.format.sketch import Ints
from gradlog.format.starts import Start
from gradlog.runs.event_store import EventStore, Kind, Piece
from gradlog.runs.scalars import Restart
from gradlog.runs.segments import RunSegment, segments

_NEVER = np.iinfo(np.int32).max

# With fewer steps than this, a logger that is called by hand only looks at a finished run.
FEWEST_STEPS_BY_HAND = 3

Span = tuple[int, int]


class Attempt(NamedTuple):
    """Describes one of `run.attempts`. Times are in seconds since 1970."""

    number: int  # counts from 1
    first_step: int  # where it began; its steps before that are the earlier attempt's
    began: float
    ended: float  # when it last wrote
    abandoned: Span | None  # the first and last of its steps that the next attempt gave up

    def __str__(self) -> str:
        written = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.began))
        text = f"attempt {self.number}, begun at step {self.first_step:,} on {written}"
        if self.abandoned is None:
            return text
        first, last = self.abandoned
        steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        return f"{text}; {steps} abandoned"


class Contents(NamedTuple):
    """What one attempt holds."""

    pieces: list[Piece]  # in the order of their wall times
    rows: Ints  # of the trace
    span: Span | None


class _Standing:
    """The part of a segment that no restart has abandoned so far: its steps up to `reach`."""

    def __init__(self, segment: RunSegment, attempt: int) -> None:
        self.segment, self.attempt = segment, attempt
        self.reach = int(segment.steps.max())

    def is_written_again_by(self, new: RunSegment) -> bool:
        old, step = self.segment, new.start.step
        if old.is_manual or new.is_manual:
            # Steps that are logged by hand may come in any order, so only the same step counts.
            if not (old.is_manual and new.is_manual and step in old.steps):
                return False
            # Loggers that take turns at each step write other tensors, and neither is ahead.
            return step < self.reach or not old.logged_at(step).isdisjoint(new.logged_at(step))
        # A segment in which a loss scaler skipped every update has no trained step.
        at = np.searchsorted(old.trained_steps, step)
        return old.start.step >= step or bool((old.trained_steps[at : at + 1] <= self.reach).any())

    def follows_restart_by(self, new: RunSegment) -> bool:
        """Whether it loses its later steps to a restart that another segment has shown."""
        # What was logged by hand at the very step of the restart may be the new attempt's own.
        is_prelude = self.segment.is_manual and self.segment.start.step == new.start.step
        return (self.segment.is_manual or not new.is_manual) and not is_prelude


class Attempts:
    """Attempts are indexed from 0. It does not change when more is written."""

    def __init__(self, store: EventStore) -> None:
        self._items = items = store.items()
        self._pieces = store.pieces[:]
        # For each item: the first attempt that holds it, and the first that no longer does.
        self._joins = np.full(len(items.steps), _NEVER, np.int32)
        self._leaves = self._joins.copy()
        self._restarts: list[Start] = []
        standing: defaultdict[str | None, list[_Standing]] = defaultdict(list)
        is_shown = items.kinds != Kind.OBSERVATION
        first_step = items.steps.min(where=is_shown, initial=np.iinfo(np.int64).max)
        self.segments = segments(store, items)
        for segment in self.segments:
            # A rerun that has logged nothing yet would leave no run by which to reach the old one.
            if segment.start.step > first_step or is_shown[segment.numbers].any():
                self._add(segment, standing[segment.start.model])

    def __len__(self) -> int:
        return len(self._restarts) + 1

    def _add(self, new: RunSegment, standing: list[_Standing]) -> None:
        """`standing` has the earlier segments of the same model, in the order of their reach."""
        rerun = _rerun_by_hand(new, standing)
        step = min([new.start.step, *(each.segment.start.step for each in rerun)])
        first = bisect.bisect_left(standing, step, key=_reach)
        # However late a rank begins, it does not restart another rank of its own job.
        others = (each for each in standing[first:] if not each.segment.is_peer_of(new))
        rivals = [each for each in others if _are_rivals(each.segment, new)]
        if repeated := rerun | {each for each in rivals if each.is_written_again_by(new)}:
            lost = repeated | {each for each in rivals if each.follows_restart_by(new)}
            # The models and ranks of a job restart one after another, and make one attempt.
            if any(each.attempt == len(self._restarts) for each in lost):
                self._restarts.append(new.start)
            elif step < self._restarts[-1].step:
                self._restarts[-1] = self._restarts[-1]._replace(step=step)
            standing[first:] = [each for each in standing[first:] if each not in lost]
            for each in lost:
                steps = each.segment.steps
                abandoned = each.segment.numbers[(step <= steps) & (steps <= each.reach)]
                self._leaves[abandoned] = len(self._restarts)
                if len(kept := steps[steps < step]):
                    each.reach = int(kept.max())
                    bisect.insort(standing, each, key=_reach)
        if len(new.numbers):
            self._joins[new.numbers] = len(self._restarts)
            bisect.insort(standing, _Standing(new, len(self._restarts)), key=_reach)

    def _held_by(self, index: int) -> NDArray[np.bool_]:
        return (self._joins <= index) & (index < self._leaves)

    def contents(self, index: int, steps: Ints | None = None) -> Contents:
        """`steps` narrows it to those."""
        items, count, held = self._items, len(self._pieces), self._held_by(index)
        if steps is not None:
            held &= np.isin(items.steps, steps)
        numbers = np.flatnonzero(held[:count])
        numbers = numbers[np.argsort(items.wall_times[numbers], kind="stable")]
        pieces = [self._pieces[number] for number in numbers.tolist()]
        span = _span(items.steps[held & (items.kinds != Kind.OBSERVATION)])
        return Contents(pieces, np.flatnonzero(held[count:]), span)

    @cached_property
    def sizes(self) -> list[int]:
        """How many items each attempt holds."""
        joined, left = (map(len, self._by_attempt(each)) for each in (self._joins, self._leaves))
        return list(np.cumsum([*joined]) - np.cumsum([*left]))

    def _by_attempt(self, attempts: NDArray[np.int32]) -> list[Ints]:
        """For each attempt, the numbers of the items that name it."""
        order = np.argsort(attempts, kind="stable")
        return np.split(order, np.searchsorted(attempts[order], range(1, len(self) + 1)))[:-1]

    @cached_property
    def described(self) -> list[Attempt]:
        return list(self._describe())

    def _describe(self) -> Iterator[Attempt]:
        steps, times = self._items.steps, self._items.wall_times
        abandoned = [_span(steps[each]) for each in self._by_attempt(self._leaves)[1:]]
        for index, own in enumerate(self._by_attempt(self._joins)):
            if index:
                restart = self._restarts[index - 1]
                step, began = restart.step, restart.wall_time
            else:
                step, began = (steps[own].min(), times[own].min()) if len(own) else (0, 0.0)
            ended = float(times[own].max(initial=began))
            lost = abandoned[index] if index < len(abandoned) else None
            yield Attempt(index + 1, int(step), float(began), ended, lost)

    @cached_property
    def restarts(self) -> list[Restart]:
        """The wall times by which the user's own scalars follow the attempts."""
        if not self._restarts:
            return []
        times, found = self._items.wall_times, []
        for index, lost in enumerate(self._by_attempt(self._leaves)[1:]):
            resumed = self._restarts[index].wall_time
            is_rerun = len(lost) == self.sizes[index]
            first = -math.inf if is_rerun else float(times[lost].min(initial=resumed))
            found.append(Restart(first, float(times[lost].max(initial=first)), resumed))
        return found


def _rerun_by_hand(new: RunSegment, standing: list[_Standing]) -> set[_Standing]:
    """What a loop that calls `log` replaces, by going over a finished run from its beginning."""
    if len(steps := new.rising_steps) < FEWEST_STEPS_BY_HAND:
        return set()
    rivals = {
        each
        for each in standing
        if each.segment.last_time <= new.start.wall_time
        and not each.segment.is_peer_of(new)
        and _are_rivals(each.segment, new)
    }
    if not any(np.isin(steps[1:], each.segment.steps).any() for each in rivals):
        return set()
    # A loop that logs every tenth step may leave out the first ten.
    beginning = min(each.segment.start.step for each in rivals)
    return rivals if steps[0] - beginning <= steps[1] - steps[0] else set()


def _reach(standing: _Standing) -> int:
    return standing.reach


def _span(steps: Ints) -> Span | None:
    return (int(steps.min()), int(steps.max())) if len(steps) else None


def _are_rivals(old: RunSegment, new: RunSegment) -> bool:
    """Whether two segments of a model are accounts of the same thing, and not parts of a whole."""
    if new.is_from_histograms and not old.is_from_histograms:
        return old.last_time <= new.start.wall_time
    rank = old.start.rank or 0
    # A rank that has not learnt of the lower ones gives no rank, and may have given one before.
    is_same_rank = old.start.own_rank == new.start.own_rank > 0
    if rank != (new.start.rank or 0) and not is_same_rank:
        # A job that comes back on fewer ranks takes over the tensors of those that are gone.
        is_gone = new.start.ranks is not None and rank >= new.start.ranks
        return is_gone and not old.whole_tensors.isdisjoint(new.whole_tensors)
    if not (old.logged and new.logged and old.logged.isdisjoint(new.logged)):
        return True
    # Other tensors are another architecture's, unless both ran at once or share one model's list.
    return old.last_time <= new.start.wall_time and old.listed.isdisjoint(new.logged)
