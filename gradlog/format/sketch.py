"""The mergeable summary of a tensor.

A value's bucket is the top 12 bits of its float32 form (sign, exponent, three mantissa bits),
renumbered so that buckets ascend with the value. The edges do not depend on the data, so one
pass makes a sketch and two sketches merge by adding integers.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

SLOTS = 4096
FIRST_POSITIVE = SLOTS // 2
# No finite value has an exponent of all ones, which frees these slots of a kernel's table.
INF_SLOT, NAN_SLOT, ZERO_SLOT = 4093, 4094, 4095

FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT32_TINIEST = 2.0**-149

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


def _bucket_edges() -> tuple[Floats, Floats]:
    bits = np.minimum(np.arange(FIRST_POSITIVE + 1, dtype=np.int64) << 20, 0x7F7FFFFF)
    magnitudes = bits.astype(np.int32).view(np.float32).astype(np.float64)
    magnitudes[0] = FLOAT32_TINIEST
    inner, outer = magnitudes[:-1], magnitudes[1:]
    return np.concatenate([-outer[::-1], inner]), np.concatenate([-inner[::-1], outer])


LOWER_EDGES, UPPER_EDGES = _bucket_edges()


def in_float32(numbers: Floats) -> Floats:
    """Clips to float32's range, in which TensorBoard keeps scalars and histogram edges."""
    return np.minimum(np.maximum(numbers, -FLOAT32_MAX), FLOAT32_MAX)


def bin_edges(low: float, high: float, bins: int) -> Floats:
    """Edges of `bins` equal-width bins. Each bin holds its left edge, and the last both edges."""
    edges: Floats = np.arange(bins + 1) * bin_width(low, high, bins) + low
    edges[-1] = high
    return edges


def bin_width(low: float | Floats, high: float | Floats, bins: int | Ints) -> Floats:
    with np.errstate(all="ignore"):
        width = np.subtract(high, low) / bins
        return np.where(np.isfinite(width), width, np.divide(high, bins) - np.divide(low, bins))
