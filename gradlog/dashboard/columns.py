"""Merges neighbouring steps into the columns of a chart, keeping their extremes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlog.format.sketch import FLOAT32_MAX, FLOAT32_TINIEST, Floats, Ints

Window = tuple[float, float]
ALL_STEPS: Window = (-math.inf, math.inf)


class Columns:
    """At most `most` columns over the steps in a window. Arrays have a row for every step."""

    def __init__(self, steps: Ints, window: Window, most: int) -> None:
        self._inside = np.flatnonzero((steps >= window[0]) & (steps <= window[1]))
        count = min(len(self._inside), most)
        edges = np.arange(count + 1) * len(self._inside) // max(count, 1)
        self._starts, self._ends = edges[:-1], edges[1:]
        self.span = {
            "firsts": steps[self._inside[self._starts]].astype(np.float64),
            "lasts": steps[self._inside[self._ends - 1]].astype(np.float64),
        }

    def highest(self, values: Floats) -> Floats:
        return np.fmax.reduceat(values[self._inside], self._starts)

    def extremes(self, values: Floats, nonfinite: NDArray[np.bool_]) -> dict[str, Any]:
        """`high` and `low`, columns last. `high` is inf if any step was non-finite.

        Both are NaN where nothing was logged.
        """
        high = self.highest(np.where(nonfinite, np.inf, np.minimum(values, FLOAT32_MAX)))
        low = np.minimum(np.fmin.reduceat(values[self._inside], self._starts), FLOAT32_MAX)
        return {"high": _narrow(high.T), "low": _narrow(low.T)}

    def peaks(self, values: Floats) -> Ints:
        """The row of each column's largest value."""
        inside = np.where(np.isnan(values), -np.inf, values)[self._inside]
        places = [
            start + inside[start:end].argmax() for start, end in zip(self._starts, self._ends)
        ]
        return self._inside[np.array(places, np.int64)]


def _narrow(values: Floats) -> NDArray[np.float32]:
    """As float32, in which a tiny value must not pass for zero."""
    return np.where(values > 0, np.maximum(values, FLOAT32_TINIEST), values).astype(np.float32)
