"""The recent past of a run, in bounded memory, and how high a spike must be to stand out of it."""

from __future__ import annotations

import bisect
import math
from collections import deque

import numpy as np

from gradlog.diagnosis.carriers import RISEN
from gradlog.format.sketch import Floats, Ints

# The usual norm is the median of this many latest updates.
WINDOW = 64
# The starting level is the median of this many first updates.
START = 5
# A spike is this many times the window's median.
SPIKE = 8
# It is also this many times the window's 90th percentile.
ABOVE_HIGH = 4
# In a noisy run, it is at least the window's spread to this power above the median.
LEAST_SPREADS = 1.5
# It is also this many times every earlier ordinary norm, unlike a converged model's hard batch.
ABOVE_RECORD = 4
# Or else it is the spread to this higher power above the median.
SPREADS = 3
# In that case it must reach this share of the starting level.
OF_START = 0.1
# Until the window is full, a spike must be up to this many times higher still.
EARLY = 2
# Growth is a norm this many times the lowest median so far.
GROWTH = 300
# It is also this many times the starting level.
ABOVE_START = 100
# This many norms before it must be above the usual ones too, unlike those before a hard batch.
CLIMB = 2
# A jump, which is worth a full record, is this share of the height of a spike.
JUMP = 0.75
# A tensor counts toward a spike of the global norm if it had a gradient in this share of the
# recent updates. One that has just been unfrozen, or has its turn now and then, does not.
REGULAR = 0.25
# One tensor is judged alone once it has had this many non-zero gradients in the recent updates.
TENSOR_USES = 10
# It jumps at this many times its recent peak.
TENSOR_JUMP = 10
# It must then have this share of the usual global norm, which rounding noise does not.
TENSOR_SHARE = 1e-3
# Under a mean loss, the noise of a batch with 1/n of the usual rows is n to the power of 0.5 times
# the usual, and one hard row in it weighs n times more. This power lies between the two.
SMALL_BATCH = 0.75


def batch_factor(rows: float, usual_rows: float) -> float:
    """How many times higher a batch's size alone may make its norm. 1 if either size is unknown."""
    if not (rows > 0 and usual_rows > 0):
        return 1.0
    # Under a summed loss, the norm grows with the rows.
    return float(max((usual_rows / rows) ** SMALL_BATCH, rows / usual_rows))


class Window:
    """The last values of a series, also kept in order of size."""

    def __init__(self) -> None:
        self._by_age: deque[float] = deque()
        self._by_size: list[float] = []

    def add(self, value: float) -> int:
        """Returns how many values it now holds."""
        if len(self._by_age) == WINDOW:
            del self._by_size[bisect.bisect_left(self._by_size, self._by_age.popleft())]
        self._by_age.append(value)
        bisect.insort(self._by_size, value)
        return len(self._by_age)

    def levels(self) -> tuple[float, float, float]:
        """The 10th, 50th and 90th percentiles."""
        values, count = self._by_size, len(self._by_size)
        return values[count // 10], values[count // 2], values[-1 - count // 10]


class SizePast:
    """Follows the batch's size."""

    def __init__(self) -> None:
        self._window, self._usual = Window(), math.nan

    def factors(self, sizes: Floats) -> Floats:
        """Each batch's `batch_factor` against the median of those before it. It learns them too."""
        factors = np.ones(len(sizes))
        for row, size in enumerate(sizes.tolist()):
            if size > 0:
                factors[row] = batch_factor(size, self._usual)
                self._window.add(size)
                self._usual = self._window.levels()[1]
        return factors


class NormPast:
    """Follows the global norm. The next one is a spike or growth if it reaches `bar`."""

    def __init__(self) -> None:
        self.bar = self.spike_bar = self.usual = self.high = self.start = math.inf
        self.calmest = math.inf  # the lowest median so far, but no lower than the start
        self._window = Window()
        self._record, self._lowest = 0.0, math.inf
        self._has_grown, self._climbed = False, 0

    def learn(self, norm: float) -> None:
        if not 0 < norm < math.inf:
            return
        if self._record < norm < self.spike_bar:
            self._record = norm
        # Growth is told once, or a run that stays high would be above the bar for good.
        self._has_grown |= self.bar < self.spike_bar and norm >= self.bar
        seen = self._window.add(norm)
        low, self.usual, self.high = self._window.levels()
        if seen <= START:
            self.start = self.usual
        self._lowest = min(self._lowest, self.usual)
        self.calmest = max(self._lowest, self.start)
        # The limit keeps the power inside the range of a float.
        spread = min(self.high / low, 1e9)
        out_of_calm = max(self.usual * spread**SPREADS, OF_START * self.start)
        unlike_past = min(ABOVE_RECORD * self._record, out_of_calm)
        bar = max(
            self.usual * max(SPIKE, spread**LEAST_SPREADS), ABOVE_HIGH * self.high, unlike_past
        )
        self.bar = self.spike_bar = bar * (EARLY - (EARLY - 1) * seen / WINDOW)
        self._climbed = self._climbed + 1 if norm >= RISEN * self.calmest else 0
        if not self._has_grown and self._climbed >= CLIMB:
            self.bar = min(self.bar, max(GROWTH * self._lowest, ABOVE_START * self.start))


class TensorPast:
    """Each tensor's highest norm, and its non-zero ones counted, over one to two windows.

    It keeps the last whole window and the one being filled, so it holds no row of norms.
    """

    def __init__(self, tensors: int) -> None:
        self.rows, self.room = 0, WINDOW
        self.older_peaks, self._newer_peaks = np.zeros((2, tensors))
        self._older_uses, self._newer_uses = np.zeros((2, tensors))

    @property
    def peaks(self) -> Floats:
        return np.maximum(self.older_peaks, self._newer_peaks)

    @property
    def uses(self) -> Floats:
        return self._older_uses + self._newer_uses

    def learn(self, peaks: Floats, uses: Floats | Ints, rows: int) -> None:
        """Takes the highest norms and the uses of `rows` updates, which must fit in `room`."""
        np.maximum(self._newer_peaks, peaks, out=self._newer_peaks)
        self._newer_uses += uses
        self.rows, self.room = self.rows + rows, self.room - rows
        if not self.room:
            self.older_peaks, self._older_uses = self._newer_peaks, self._newer_uses
            self._newer_peaks, self._newer_uses = np.zeros((2, len(peaks)))
            self.rows = self.room = WINDOW
