"""The sketch from PyTorch's own operators, for any device.

None of them reads a value back, and all are allowed in deterministic mode, which rules out
`bincount`, `histc` and boolean indexing. Sums are of values divided by about their largest
magnitude, so float32 neither overflows nor vanishes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gradlog.format.sketch import (
    FIRST_POSITIVE,
    FLOAT32_MAX,
    INF_SLOT,
    NAN_SLOT,
    SLOTS,
    ZERO_SLOT,
    Floats,
)
from gradlog.format.table import Table
from gradlog.kernels.future import Future
from gradlog.kernels.kernel import Group, Parts, joined_norms, norms_of
from gradlog.kernels.rows import from_rows
from gradlog.kernels.tensors import rows
from gradlog.kernels.tensors.pieces import batches
from gradlog.kernels.tensors.transfer import download_floats, widest_float

CHUNK = 1 << 19
# A device may widen a whole chunk to float64 to find its norm.
NORM_CHUNK = 1 << 22
MAX_PIECES = 1024
LANES = 32
SCALES = 2.0**-100, 2.0**100  # their reciprocals are normal float32 values too


def sketch(parts: Parts, bins: int | None) -> Future[Table]:
    return rows.reduce(parts, bins or 0, widest_float(parts.arrays[0].device), _fill, _decode)


def norms(parts: Parts) -> Future[Floats]:
    """Squares in float64, which has room for those of any float32."""
    if widest_float(parts.arrays[0].device) != torch.float64:
        return sketch(parts, None).then(norms_of)
    owners: list[int] = []
    found = [parts.arrays[0].new_zeros(1, dtype=torch.float64)]  # in case all are empty
    for batch in batches(parts.groups(), MAX_PIECES):
        chunks = [(owner, c) for owner, piece in batch for c in piece.view(-1).split(NORM_CHUNK)]
        owners += (owner for owner, _ in chunks)
        found.append(torch.stack(_wide_norms([chunk for _, chunk in chunks])))
    count, groups = parts.rows, np.array([0, *owners])
    return download_floats(torch.cat(found)).then(lambda each: joined_norms(each, groups, count))


def _wide_norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Private API: the public `vector_norm` takes a launch and a Python call for each tensor."""
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float64))


def _fill(groups: Sequence[Group], counts: torch.Tensor, moments: torch.Tensor, bins: int) -> None:
    for group, row, own in zip(groups, counts, moments):
        for index, values in enumerate(_chunks(group)):
            row[:SLOTS].add_(_count(_slots(values), SLOTS))
            more = _moments(values)
            own.copy_(_merged(torch.stack([own, more.to(own.dtype)])) if index else more)
        if bins:
            edges = _right_edges(own[0], own[1], bins)
            for values in _chunks(group):
                places = torch.bucketize(values.to(edges.dtype), edges, right=True)
                places.clamp_(max=bins - 1).masked_fill_(~values.isfinite(), bins)
                row[SLOTS:].add_(_count(places, bins + 1)[:bins])


def _chunks(group: Group) -> Iterator[torch.Tensor]:
    for ((_, piece),) in batches([group], 1):
        for chunk in piece.view(-1).split(CHUNK):
            yield chunk if chunk.dtype == torch.float64 else chunk.float()


def _slots(values: torch.Tensor) -> torch.Tensor:
    narrow = values.clamp(-FLOAT32_MAX, FLOAT32_MAX).float() if values.itemsize > 4 else values
    top_bits = narrow.view(torch.int32) >> 20
    slots = torch.where(top_bits < 0, -1 - top_bits, top_bits + FIRST_POSITIVE)
    slots.masked_fill_(values == 0, ZERO_SLOT).masked_fill_(values.isinf(), INF_SLOT)
    return slots.masked_fill_(values.isnan(), NAN_SLOT).long()


def _count(places: torch.Tensor, length: int) -> torch.Tensor:
    """Neighbours count into different columns, so that equal values do not queue on one address."""
    lanes = math.gcd(len(places), LANES) if len(places) >= length * LANES else 1
    places = places.view(-1, lanes)
    table = places.new_zeros((length, lanes), dtype=torch.int32)
    table.scatter_add_(0, places, table.new_ones(()).expand_as(places))
    return table.sum(1, dtype=torch.int32)


def _moments(values: torch.Tensor) -> torch.Tensor:
    """The min and max of the finite values, and their scaled sum and sum of squares."""
    low = values.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    scaled = values.nan_to_num(0.0, 0.0, 0.0).div_(_scale(low, high))
    return torch.stack([low, high, scaled.sum(), scaled.square_().sum()])


def _merged(moments: torch.Tensor) -> torch.Tensor:
    lows, highs, totals, squares = moments.unbind(1)
    low, high = lows.amin(), highs.amax()
    ratios = _scale(lows, highs) / _scale(low, high)
    return torch.stack([low, high, (totals * ratios).sum(), (squares * ratios * ratios).sum()])


def _scale(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    return torch.maximum(-low, high).clamp_(*SCALES)


def _right_edges(low: torch.Tensor, high: torch.Tensor, bins: int) -> torch.Tensor:
    steps = torch.arange(1, bins + 1, dtype=low.dtype, device=low.device)
    divisor = steps[-1]  # CUDA would multiply by the reciprocal of a Python number, inexactly
    width = (high - low) / divisor
    return steps * torch.where(width.isfinite(), width, high / divisor - low / divisor) + low


def _decode(counts: NDArray[Any], scaled: NDArray[Any]) -> Table:
    low, high, total, squares = scaled.astype(np.float64).T
    scale = np.maximum(-low, high).clip(*SCALES)
    with np.errstate(over="ignore", under="ignore"):
        moments = np.column_stack([low, high, total * scale, squares * scale * scale])
    return from_rows(counts, moments)
