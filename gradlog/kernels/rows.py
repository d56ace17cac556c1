"""Turns the rows that a device kernel sends to the host into sketches."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from gradlog.format.sketch import SLOTS, Sketch, from_tables

# The most values that a row of 32-bit counts can hold.
MAX_NARROW_COUNT = 2**31 - 1


def from_rows(counts: NDArray[np.integer], moments: NDArray[np.floating]) -> list[Sketch]:
    """A row of `counts` is SLOTS counts, then the equal-width bins if any were asked for.

    A row of `moments` is (min, max, sum, sum of squares). The sketches share no memory with either.
    """
    sketches = from_tables(counts[:, :SLOTS], moments)
    for sketch, bins in zip(sketches, counts[:, SLOTS:]):
        if not sketch.finite:
            sketch.min, sketch.max = np.inf, -np.inf
        if bins.size:
            sketch.bins = bins.astype(np.int64)
            if sketch.min >= sketch.max:  # bins of no width, which a device need not get right
                sketch.bins[:-1], sketch.bins[-1] = 0, sketch.finite
    return sketches
