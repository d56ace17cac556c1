"""The recent past of a run, in bounded memory, and how high a spike must be to stand out of it."""

from __future__ import annotations

import bisect
import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from gradlog.format.sketch import Floats, Ints

WINDOW = 64
# Nothing is judged until this many updates have been seen. Their median is the starting level.
START = 5
# A spike is this many times the window's median, and `ABOVE_HIGH` times its 90th percentile.
SPIKE = 8
ABOVE_HIGH = 4
# Until the window is full, it must be up to this many times higher still.
EARLY = 2
# It is also this many times every earlier ordinary norm, unlike a converged model's hard batch.
ABOVE_RECORD = 4
# Or it is the window's spread to this power, and at least `OF_START` of the starting level.
SPREADS = 3
OF_START = 0.1
# One tensor is judged once it has had this many non-zero gradients in its recent past.
TENSOR_USES = 10


class Window:
    """The last values of a series, also kept in order of size."""

    def __init__(self, length: int = WINDOW) -> None:
        self._length = length
        self._by_age: deque[float] = deque()
        self._by_size: list[float] = []

    def __len__(self) -> int:
        return len(self._by_size)

    def add(self, value: float) -> None:
        if len(self._by_age) == self._length:
            del self._by_size[bisect.bisect_left(self._by_size, self._by_age.popleft())]
        self._by_age.append(value)
        bisect.insort(self._by_size, value)

    def levels(self) -> tuple[float, float, float]:
        """The 10th, 50th and 90th percentiles."""
        values, count = self._by_size, len(self._by_size)
        return values[count // 10], values[count // 2], values[-1 - count // 10]


class NormPast:
    """Follows the global norm. The next one is a spike if it reaches `bar`."""

    def __init__(self) -> None:
        self.bar = self.usual = self.start = math.inf
        self._window = Window()
        self._record = 0.0

    def learn(self, norm: float) -> None:
        if not 0 < norm < math.inf:
            return
        if norm < self.bar:
            self._record = max(self._record, norm)
        self._window.add(norm)
        seen = len(self._window)
        if seen < START:
            return
        low, self.usual, high = self._window.levels()
        if seen == START:
            self.start = self.usual
        # The limit keeps the power inside the range of a float.
        out_of_calm = max(self.usual * min(high / low, 1e9) ** SPREADS, OF_START * self.start)
        bar = max(SPIKE * self.usual, ABOVE_HIGH * high)
        bar = max(bar, min(ABOVE_RECORD * self._record, out_of_calm))
        self.bar = bar * (EARLY - (EARLY - 1) * seen / WINDOW)


class TensorPast:
    """Each tensor's highest norm, and its non-zero ones counted, over one to two windows.

    It keeps the last whole window and the one being filled, so it holds no row of norms.
    """

    def __init__(self, tensors: int) -> None:
        self.peaks: Floats = np.zeros(tensors)
        self.uses: Ints = np.zeros(tensors, np.int64)
        self.room = WINDOW
        self._newer_peaks, self._newer_uses = self.peaks.copy(), self.uses.copy()

    def learn(self, peaks: Floats, uses: Ints | NDArray[np.bool_], rows: int) -> None:
        """Takes the highest norms and the uses of `rows` updates, which must fit in `room`."""
        np.maximum(self.peaks, peaks, out=self.peaks)
        np.maximum(self._newer_peaks, peaks, out=self._newer_peaks)
        self.uses += uses
        self._newer_uses += uses
        self.room -= rows
        if not self.room:
            self.peaks, self.uses, self.room = self._newer_peaks, self._newer_uses, WINDOW
            self._newer_peaks, self._newer_uses = np.zeros_like(peaks), np.zeros_like(self.uses)
