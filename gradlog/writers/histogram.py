"""Cuts sketches into the buckets that stock TensorBoard draws, all tensors of a step at once."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from gradlog.format.sketch import (
    FIRST_POSITIVE,
    FLOAT32_MAX,
    FLOAT32_TINIEST,
    LOWER_EDGES,
    UPPER_EDGES,
    Floats,
    bin_edges,
)
from gradlog.format.table import Table

# The Distributions tab draws these, and the minimum and maximum.
QUANTILES = np.array([0.0668, 0.1587, 0.3085, 0.5, 0.6915, 0.8413, 0.9332])
# Each kept bucket brings two edges, each even cut one: 2 * (7 + 1) + 44 + 1 stays within 64.
EVEN_CUTS = np.arange(1, 45) / 45

# Sketch buckets with a bucket for zero between the signs. Nudging the negative edges makes every
# bucket hold its left edge and not its right.
_ZERO = FIRST_POSITIVE
_LEFT = np.concatenate([np.nextafter(LOWER_EDGES[:_ZERO], 0), [0.0], LOWER_EDGES[_ZERO:]])
_LEFT[_ZERO] = np.nextafter(-FLOAT32_TINIEST, 0)
_RIGHT = np.append(_LEFT[1:], UPPER_EDGES[-1])


def limits_and_counts(table: Table) -> list[tuple[Floats, Floats]]:
    """Each histogram's right edges and exact counts. Every row must hold a finite value."""
    cuts = _cut(table) if len(table) else []
    ends = table.binned.cumsum()
    for row in np.flatnonzero((table.binned > 0) & (table.min < table.max)):
        bins = table.bin_counts[ends[row] - table.binned[row] : ends[row]]
        limits = bin_edges(table.min[row], table.max[row], len(bins))[1:]
        cuts[row] = limits.clip(-FLOAT32_MAX, FLOAT32_MAX), bins.astype(np.float64)
    return cuts


def _cut(table: Table) -> list[tuple[Floats, Floats]]:
    zeros, finite, divisors = table.zeros, table.finite, table.divisor
    rows = np.arange(len(table)) << 13
    buckets, counts = table.buckets, table.bucket_counts
    keys = np.repeat(rows, table.occupied) + buckets + (buckets >= _ZERO)
    zero_keys = rows[zeros > 0] + _ZERO
    places = np.searchsorted(keys, zero_keys)
    keys, counts = np.insert(keys, places, zero_keys), np.insert(counts, places, zeros[zeros > 0])
    running = np.concatenate([[0], np.cumsum(counts)])

    starts = np.searchsorted(keys, rows)
    lowest, highest = keys[starts] - rows, keys[np.append(starts[1:], len(keys)) - 1] - rows
    ranks = running[starts, None] + (finite[:, None] * QUANTILES).astype(np.int64)
    kept = keys[np.searchsorted(running, ranks, side="right") - 1] - rows[:, None]
    kept = np.column_stack([kept, np.where(zeros > 0, _ZERO, highest)])
    evenly = _LEFT[lowest, None] + (_RIGHT[highest] - _LEFT[lowest])[:, None] * EVEN_CUTS
    lasts = np.column_stack([kept - 1, kept, np.searchsorted(_RIGHT, evenly), highest])
    ends = (np.sort(lasts.clip(lowest[:, None], highest[:, None])) + rows[:, None]).ravel()
    ends = ends[np.diff(ends, prepend=-1) > 0]

    merged = np.diff(running[np.searchsorted(keys, ends, side="right")], prepend=0).astype(float)
    limits = (_RIGHT[ends & 0x1FFF] / divisors[ends >> 13]).clip(-FLOAT32_MAX, FLOAT32_MAX)
    bounds = np.append(np.searchsorted(ends, rows), len(ends)).tolist()
    return [(limits[start:end], merged[start:end]) for start, end in pairwise(bounds)]
