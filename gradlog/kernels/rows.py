"""Turns the rows that a device kernel sends to the host into a table."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from gradlog.format.sketch import SLOTS
from gradlog.format.table import Table

# The most values that a row of 32-bit counts can hold.
MAX_NARROW_COUNT = 2**31 - 1


def from_rows(counts: NDArray[np.integer], moments: NDArray[np.floating]) -> Table:
    """A row of `counts` is SLOTS counts, then the equal-width bins if any were asked for.

    A row of `moments` is (min, max, sum, sum of squares). The table shares no memory with either.
    """
    table = Table.from_dense(counts[:, :SLOTS], moments)
    if counts.shape[1] == SLOTS:
        return table
    bins = counts[:, SLOTS:].astype(np.int64)
    flat = table.min >= table.max  # a device need not get bins of no width right
    bins[flat], bins[flat, -1] = 0, table.finite[flat]
    return table.with_bins(bins)
