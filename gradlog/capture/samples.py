"""A few values of each tensor, always from the same places."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradlog.capture.reading import Names
from gradlog.format.sketch import Floats
from gradlog.kernels.future import Future

SAMPLE_SIZE = 128
# A little under SAMPLE_SIZE, so that a step is not close to a whole number of rows.
_STEPS = 126.382


@functools.lru_cache(1024)
def places(size: int) -> range:
    """At most SAMPLE_SIZE flat indices, evenly spaced so that a view can hold them.

    A step that shared a factor with an axis would keep to a few of its columns.
    """
    least = 1 if size <= SAMPLE_SIZE else math.ceil(size / _STEPS)
    steps = range(least, least * 3 // 2 + 1)[:32]
    return range(0, size, min(steps, key=functools.partial(math.gcd, size)))


def as_rows(sizes: Sequence[int], rows: Sequence[int], values: Floats) -> Floats:
    """`values` has the samples of `rows` end to end. All else is zero."""
    lengths = np.zeros(len(sizes), np.int64)
    lengths[list(rows)] = np.take(sizes, rows)
    matrix = np.zeros((len(sizes), SAMPLE_SIZE))
    matrix[np.arange(SAMPLE_SIZE) < lengths[:, None]] = values
    return matrix


class Sample(NamedTuple):
    """A row for each name. A tensor that is missing, sparse or unreadable has a row of zeros."""

    names: Names
    rows: Future[Floats]

    def of(self, names: Names) -> Floats:
        """Waits for the device."""
        rows = self.rows.result()
        if names == self.names:
            return rows
        row_of = dict(zip(self.names, range(len(rows))))
        return np.vstack([rows, np.zeros(SAMPLE_SIZE)])[[row_of.get(name, -1) for name in names]]
