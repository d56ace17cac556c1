"""Cuts sketches into the buckets that stock TensorBoard draws, all tensors of a step at once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from gradlog.format.sketch import (
    FIRST_POSITIVE,
    FLOAT32_MAX,
    FLOAT32_TINIEST,
    LOWER_EDGES,
    UPPER_EDGES,
    Floats,
    Sketch,
    bin_edges,
)

# The Distributions tab draws these, and the minimum and maximum.
QUANTILES = np.array([0.0668, 0.1587, 0.3085, 0.5, 0.6915, 0.8413, 0.9332])
# Each kept bucket brings two edges, each even cut one: 2 * (7 + 1) + 44 + 1 stays within 64.
EVEN_CUTS = np.arange(1, 45) / 45
BATCH = 256

# Sketch buckets with a bucket for zero between the signs. Nudging the negative edges makes every
# bucket hold its left edge and not its right.
_ZERO = FIRST_POSITIVE
_LEFT = np.concatenate([np.nextafter(LOWER_EDGES[:_ZERO], 0), [0.0], LOWER_EDGES[_ZERO:]])
_LEFT[_ZERO] = np.nextafter(-FLOAT32_TINIEST, 0)
_RIGHT = np.append(_LEFT[1:], UPPER_EDGES[-1])


def limits_and_counts(sketches: Sequence[Sketch]) -> list[tuple[Floats, Floats]]:
    """Each histogram's right edges and exact counts. Every sketch must hold a finite value."""
    compact = [sketch for sketch in sketches if sketch.bins is None]
    cuts = (cut for at in range(0, len(compact), BATCH) for cut in _cut(compact[at : at + BATCH]))
    return [next(cuts) if sketch.bins is None else _equal_width(sketch) for sketch in sketches]


def _equal_width(sketch: Sketch) -> tuple[Floats, Floats]:
    assert sketch.bins is not None
    if sketch.min == sketch.max:
        return _cut([sketch])[0]
    limits = bin_edges(sketch.min, sketch.max, len(sketch.bins))[1:]
    return limits.clip(-FLOAT32_MAX, FLOAT32_MAX), sketch.bins.astype(np.float64)


def _cut(sketches: Sequence[Sketch]) -> list[tuple[Floats, Floats]]:
    # A key is a row number and a bucket number in one integer, so that one sorted array and one
    # running total serve every sketch.
    zeros, finite, divisors = np.array([(s.zeros, s.finite, s.divisor) for s in sketches]).T
    rows = np.arange(len(sketches)) << 13
    buckets = np.concatenate([sketch.buckets for sketch in sketches])
    keys = np.repeat(rows, [len(s.buckets) for s in sketches]) + buckets + (buckets >= _ZERO)
    counts = np.concatenate([sketch.counts for sketch in sketches])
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
