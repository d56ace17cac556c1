"""Follows the batches of a trace, in bounded memory, for a change of range and for repetition."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from gradlog.format.trace import UNNUMBERED, TraceBatch

# A batch's range is judged against at least this many updates before it, and at most this many.
FEWEST_BEFORE, WINDOW = 10, 64
# It has left that range at this many times the highest, or under the lowest by as much.
BEYOND = 10
# The range must have been within this factor, unlike that of a noise level or a time.
STEADY = 10
# It is a shift once this many batches in a row are outside.
LASTING = 5
# A cycle of batches may be this long. It is stuck after this many updates and this many turns.
LONGEST_CYCLE, STUCK_UPDATES, STUCK_TURNS = 256, 20, 3
# There must have been this many times as many different batches before, and it must last this many
# times as long as any earlier one, unlike the epochs of a data set or of a rollout.
OUT_OF = 4
# A rate this many times the last update's begins a new stage.
NEW_STAGE = 10
# This many batches far above the usual range are remembered, to explain their spikes.
MOST_OUTLIERS = 64


class Outside(NamedTuple):
    step: int
    usual: float
    absmax: float


class Cycle(NamedTuple):
    step: int
    batches: int
    before: int  # the different batches that came earlier


class InputScan:
    def __init__(self, is_live: bool) -> None:
        # The largest magnitudes of the first batches: of all inputs, and of the floats.
        self.first: list[tuple[float, float]] = []
        self.shift: Outside | None = None
        self.outliers: dict[int, Outside] = {}  # by step, batches far above the usual range
        self.cycle: Cycle | None = None
        self._usual: deque[float] = deque(maxlen=WINDOW)
        self._low, self._high = math.inf, 0.0
        self._outside: list[Outside] = []
        self._rows: dict[int, int] = {}  # by digest, where it was last seen
        self._row = self._new = self._period = self._streak = self._longest = 0
        self._began, self._size, self._rate = 0, 0.0, math.inf

    def feed(self, batch: TraceBatch) -> None:
        seen = (batch.flags & UNNUMBERED == 0) & (batch.batch_size > 0)
        rates = np.fmax.reduce(batch.lr, axis=1, initial=0.0)
        magnitudes = batch.input_absmax, batch.float_absmax
        columns = np.broadcast_arrays(
            batch.steps, batch.batch, batch.batch_size, rates, *magnitudes
        )
        for step, digest, size, rate, absmax, floats in zip(*(c[seen].tolist() for c in columns)):
            # A new stage, as with L-BFGS after Adam, may keep to one batch on purpose.
            self._new, self._rate = 0 if rate > NEW_STAGE * self._rate else self._new, rate
            if len(self.first) < FEWEST_BEFORE:
                self.first.append((absmax, floats))
            if self.shift is None and floats < math.inf:
                self._follow_range(step, floats)
            if self.cycle is None and digest:
                self._follow_digests(step, digest, size)

    def _follow_range(self, step: int, absmax: float) -> None:
        usual = self._usual
        # The bounds only widen between looks at the window, which spares most rows that look.
        if not self._low <= absmax <= self._high or self._outside:
            self._low, self._high = min(usual, default=absmax), max(usual, default=absmax)
            is_steady = len(usual) >= FEWEST_BEFORE and 0 < self._high <= STEADY * self._low
            if is_steady and not self._low / BEYOND < absmax < BEYOND * self._high:
                self._leave(Outside(step, sorted(usual)[len(usual) // 2], absmax))
                return
            self._outside = []
        usual.append(absmax)

    def _leave(self, outside: Outside) -> None:
        self._outside.append(outside)
        if outside.absmax > outside.usual and len(self.outliers) < MOST_OUTLIERS:
            self.outliers[outside.step] = outside
        if len(self._outside) == LASTING:
            self.shift = self._outside[0]

    def _follow_digests(self, step: int, digest: int, size: float) -> None:
        self._row += 1
        period = self._row - self._rows.pop(digest, self._row)
        self._rows[digest] = self._row
        if len(self._rows) > LONGEST_CYCLE:
            del self._rows[next(iter(self._rows))]
        if period != self._period or not period:
            self._longest = max(self._longest, self._streak)
            self._period, self._streak, self._began = period, 0, step
        if not period:
            # A stage on the whole data set begins with a larger batch than any.
            self._new = self._new + 1 if size <= self._size else 1
            self._size = max(self._size, size)
            return
        self._streak += 1
        needed = max(STUCK_UPDATES, STUCK_TURNS * period, OUT_OF * self._longest)
        if self._streak >= needed and self._new >= max(OUT_OF * period, FEWEST_BEFORE):
            self.cycle = Cycle(self._began, period, self._new)
