"""How far the loss has come."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gradlog.diagnosis.history import History
from gradlog.format.sketch import Floats, Ints
from gradlog.format.trace import TraceBatch

# The loss falls fastest at first, so its first level is taken over fewer updates than its last.
MOST_FIRST, MOST_LAST = 5, 50
# A change is none if it is this small, or within the noise and no larger than the second share.
LEVEL, NOISY_LEVEL = 0.02, 0.1
# It is within the noise up to this many standard errors.
NOISE_ERRORS = 2
# A live run is judged on this many of its first updates.
KEPT_LIVE = 128


class Progress(NamedTuple):
    first: float
    last: float
    error: float  # of their difference, from the noise between updates
    updates: int

    @property
    def fall(self) -> float:
        """As a share of the first level."""
        return (self.first - self.last) / (abs(self.first) or abs(self.last) or 1.0)

    @property
    def is_level(self) -> bool:
        is_noise = abs(self.first - self.last) <= NOISE_ERRORS * self.error
        return abs(self.fall) <= (NOISY_LEVEL if is_noise else LEVEL)

    def __str__(self) -> str:
        if self.updates == 1:
            return f"the loss was {self.last:.3g}"
        if self.is_level:
            return f"the loss stayed near {_figure(self.last, 2)}"
        digits = 2 if abs(self.fall) > 0.1 else 3
        first, last = _figure(self.first, digits), _figure(self.last, digits)
        return f"the loss {'fell' if self.fall > 0 else 'rose'} from {first} to {last}"


def _figure(value: float, digits: int) -> str:
    return (
        f"{value:,.0f}"
        if 10**digits <= abs(value) + 0.5 < 1e6
        else f"{value:#.{digits}g}".rstrip(".")
    )


def progress_of(losses: Floats) -> Progress | None:
    """Of the finite ones. None if there are none."""
    losses = losses[np.isfinite(losses)]
    if not len(losses):
        return None
    first = losses[: min(max(len(losses) // 20, min(len(losses) // 4, 3), 1), MOST_FIRST)]
    last = losses[-min(max(len(losses) // 10, min(len(losses) // 4, 5), 1), MOST_LAST) :]
    with np.errstate(all="ignore"):
        noise = float(np.median(abs(np.diff(losses[:MOST_LAST])))) if len(losses) > 2 else 0.0
        error = noise * math.sqrt(1 / len(first) + 1 / len(last))
        return Progress(float(first.mean()), float(last.mean()), error, len(losses))


def losses_of(history: History) -> tuple[Ints, Floats]:
    """With their steps. A live run has its first ones alone."""
    if history.is_live:
        return history.scans[FirstLosses].series()
    return history.trace.steps, history.trace.loss


class FirstLosses:
    """A scan that keeps the losses of a live launch's first updates."""

    def __init__(self, is_live: bool) -> None:
        self.last_step = -1
        self._by_step: dict[int, float] = {}

    def feed(self, batch: TraceBatch) -> None:
        if len(batch.steps):
            self.last_step = int(batch.steps[-1])
        room = KEPT_LIVE - len(self._by_step)
        self._by_step.update(zip(batch.steps[:room].tolist(), batch.loss[:room].tolist()))

    def series(self) -> tuple[Ints, Floats]:
        return np.array([*self._by_step], np.int64), np.array([*self._by_step.values()])
