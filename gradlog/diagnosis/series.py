"""Small measures over steps, shared by the rules. NaN stands for a missing value."""

from __future__ import annotations

import numpy as np

from gradlog.diagnosis.history import Mask
from gradlog.format.sketch import Floats, Ints

# A streak lasts if its last step is at least this far from its first.
LASTING_STEPS = 2
# The size of a gradient at the start, or at the end, is the median over this many logged steps.
END_RECORDS = 3


def median(values: Floats) -> Floats:
    """Each column's median, NaN where it has no value. Of two middle values, the greater."""
    ordered = np.sort(np.concatenate([values, np.full((1, values.shape[1]), np.nan)]), axis=0)
    middles = (~np.isnan(values)).sum(axis=0) // 2
    return np.asarray(ordered[middles, np.arange(values.shape[1])])


def highest(values: Floats, axis: int = 0) -> Floats:
    return np.asarray(np.fmax.reduce(values, axis=axis, initial=np.nan))


def last(values: Floats) -> Floats:
    """Each column's last value that is not NaN."""
    places = len(values) - 1 - (~np.isnan(values))[::-1].argmax(axis=0)
    return np.asarray(values[places, np.arange(values.shape[1])])


def final_streak(holds: Mask, counts: Mask) -> Mask:
    """The last steps of each column, as far back as `holds` is true wherever `counts` is."""
    broken = np.logical_or.accumulate((counts & ~holds)[::-1], axis=0)[::-1]
    return holds & counts & ~broken


def start_of_streak(holds: Mask, place: int) -> int:
    """How far back from `place` a series is true without a break."""
    breaks = np.flatnonzero(~holds[:place])
    return int(breaks[-1]) + 1 if len(breaks) else 0


def lasts(streak: Mask, steps: Ints) -> Mask:
    """Whether each column's streak has three logged steps, or two that are not neighbours."""
    first, last = streak.argmax(axis=0), len(steps) - 1 - streak[::-1].argmax(axis=0)
    return np.asarray(streak.any(axis=0) & (steps[last] - steps[first] >= LASTING_STEPS))
