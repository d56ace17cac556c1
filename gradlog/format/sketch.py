"""The mergeable summary of a tensor.

A value's bucket is the top 12 bits of its float32 form (sign, exponent, three mantissa bits),
renumbered so that buckets ascend with the value. The edges do not depend on the data, so one
pass makes a sketch and two sketches merge by adding integers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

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


@dataclass(slots=True)
class Sketch:
    """Counts and moments of one tensor. `min`, `max` and the sums cover its finite values."""

    buckets: Ints  # the occupied buckets of finite, non-zero values, ascending
    counts: Ints
    count: int
    zeros: int
    nans: int
    infs: int
    min: float  # inf and -inf when nothing is finite
    max: float
    sum: float
    sum_squares: float
    divisor: float = 1.0  # a loss scale: taken out of the moments, still in the bucket numbers
    bins: Ints | None = None  # equal-width counts from min to max, where asked for

    @property
    def finite(self) -> int:
        return self.count - self.nans - self.infs

    @property
    def nonfinite(self) -> int:
        return self.nans + self.infs

    @property
    def norm(self) -> float:
        return math.sqrt(self.sum_squares)

    def table(self) -> Ints:
        """The counts as a kernel keeps them: the inverse of `from_tables`."""
        table = np.zeros(SLOTS, np.int64)
        table[self.buckets] = self.counts
        table[INF_SLOT:] = self.infs, self.nans, self.zeros
        return table

    def unscaled(self, scale: float) -> Sketch:
        """The sketch of the same values divided by `scale`."""
        if scale == 1.0:
            return self
        return replace(
            self,
            min=self.min / scale,
            max=self.max / scale,
            sum=self.sum / scale,
            sum_squares=self.sum_squares / scale / scale,
            divisor=self.divisor * scale,
        )


def from_tables(tables: NDArray[np.integer], moments: NDArray[np.floating]) -> list[Sketch]:
    """Sketches from rows of SLOTS counts and rows of (min, max, sum, sum of squares)."""
    # Many times faster than np.nonzero on a matrix of integers.
    rows, buckets = np.divmod(np.flatnonzero(tables[:, :INF_SLOT] != 0), INF_SLOT)
    counts = tables[rows, buckets].astype(np.int64)
    ends = np.searchsorted(rows, np.arange(len(tables)), side="right")
    special = tables[:, INF_SLOT:].astype(np.int64)
    totals = np.diff(np.append(0, counts).cumsum()[ends], prepend=0) + special.sum(axis=1)
    return from_occupied(buckets, counts, np.column_stack([ends, totals, special]), moments)


def from_occupied(
    buckets: Ints, counts: Ints, tallies: Ints, moments: NDArray[np.floating]
) -> list[Sketch]:
    """Sketches from their occupied buckets laid end to end.

    A row of `tallies` is (where its buckets end, all values, infs, NaNs, zeros).
    """
    sketches = []
    start = 0
    for (end, count, infs, nans, zeros), row in zip(tallies.tolist(), moments.tolist()):
        sketches.append(
            Sketch(buckets[start:end], counts[start:end], count, zeros, nans, infs, *row)
        )
        start = end
    return sketches


def merge(parts: Sequence[Sketch]) -> Sketch:
    """The sketch of all the parts' values. Merge first, then unscale and add `bins`."""
    if len(parts) == 1:
        return parts[0]
    moments = [
        min((part.min for part in parts), default=math.inf),
        max((part.max for part in parts), default=-math.inf),
        sum(part.sum for part in parts),
        sum(part.sum_squares for part in parts),
    ]
    table = np.zeros((1, SLOTS), np.int64)
    for part in parts:
        table[0] += part.table()
    return from_tables(table, np.array([moments], np.float64))[0]


def bin_edges(low: float, high: float, bins: int) -> Floats:
    """Edges of `bins` equal-width bins. Each bin holds its left edge, and the last both edges."""
    edges = np.arange(bins + 1) * bin_width(low, high, bins) + low
    edges[-1] = high
    return edges


def bin_width(low: float, high: float, bins: int) -> float:
    width = (high - low) / bins
    return width if math.isfinite(width) else high / bins - low / bins


def add_zeros(sketch: Sketch, zeros: int) -> Sketch:
    """Counts the zeros that a sparse tensor does not store. `sketch` must hold one already."""
    if not zeros:
        return sketch
    bins = sketch.bins
    if bins is not None:
        bins = bins.copy()
        inner_edges = bin_edges(sketch.min, sketch.max, len(bins))[1:-1]
        bins[np.searchsorted(inner_edges, 0.0, side="right")] += zeros
    return replace(sketch, count=sketch.count + zeros, zeros=sketch.zeros + zeros, bins=bins)


_MIDPOINTS = np.abs(LOWER_EDGES + UPPER_EDGES) / 2
_OCTAVES = np.frexp(_MIDPOINTS)[1].astype(np.int64) - 1


def octave_counts(sketches: Sequence[Sketch]) -> tuple[Ints, Ints, Ints]:
    """Each sketch's first octave and number of octaves, and all their counts end to end.

    Octave k counts magnitudes in [2**k, 2**(k + 1)).
    """
    sizes = np.array([len(sketch.buckets) for sketch in sketches], np.int64)
    first, spans = np.zeros_like(sizes), np.zeros_like(sizes)
    if not sizes.any():
        return first, spans, np.empty(0, np.int64)
    buckets = np.concatenate([sketch.buckets for sketch in sketches])
    divisors = np.array([sketch.divisor for sketch in sketches])
    if (divisors == 1.0).all():
        octaves = _OCTAVES[buckets]
    else:
        octaves = np.frexp(_MIDPOINTS[buckets] / np.repeat(divisors, sizes))[1] - 1
    occupied = sizes > 0
    starts = (np.cumsum(sizes) - sizes)[occupied]
    first[occupied] = np.minimum.reduceat(octaves, starts)
    spans[occupied] = np.maximum.reduceat(octaves, starts) - first[occupied] + 1
    places = octaves + np.repeat(np.cumsum(spans) - spans - first, sizes)
    counts = np.bincount(places, np.concatenate([sketch.counts for sketch in sketches]))
    return first, spans, counts.astype(np.int64)
