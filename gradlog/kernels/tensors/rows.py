"""The device memory that the Triton and operator kernels fill: one row for each sketch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from gradlog.format.sketch import SLOTS
from gradlog.format.table import Table
from gradlog.kernels.future import Future
from gradlog.kernels.kernel import Group, Parts
from gradlog.kernels.rows import MAX_NARROW_COUNT
from gradlog.kernels.tensors.transfer import download

# About a thousand tensors. More than that take turns with the same device memory.
MAX_BYTES = 16 << 20

# Adds groups to zeroed counts and moments; the last argument is the number of bins, or 0.
Fill = Callable[[Sequence[Group], torch.Tensor, torch.Tensor, int], None]
Decode = Callable[[NDArray[Any], NDArray[Any]], Table]


def reduce(
    parts: Parts, bins: int, moment_type: torch.dtype, fill: Fill, decode: Decode
) -> Future[Table]:
    started = [
        _start(some, bins, count_type, moment_type, fill, decode)
        for count_type, some in _turns(parts.groups(), bins)
    ]
    return Future.gather(started).then(Table.concatenate)


def _turns(groups: Sequence[Group], bins: int) -> Iterator[tuple[torch.dtype, list[Group]]]:
    for count_type, alike in itertools.groupby(groups, _count_type):
        most = max(1, MAX_BYTES // ((SLOTS + bins) * count_type.itemsize + 32))
        while some := list(itertools.islice(alike, most)):
            yield count_type, some


def _count_type(group: Group) -> torch.dtype:
    return torch.int32 if sum(map(torch.Tensor.numel, group)) <= MAX_NARROW_COUNT else torch.int64


def _start(
    groups: Sequence[Group],
    bins: int,
    count_type: torch.dtype,
    moment_type: torch.dtype,
    fill: Fill,
    decode: Decode,
) -> Future[Table]:
    rows = len(groups)
    border = rows * 4 * moment_type.itemsize
    size = border + rows * (SLOTS + bins) * count_type.itemsize

    def parts(raw: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        counts, moments = raw[border:].view(count_type), raw[:border].view(moment_type)
        return counts.view(rows, -1), moments.view(rows, 4)

    raw = torch.zeros(size, dtype=torch.uint8, device=groups[0][0].device)
    fill(groups, *parts(raw), bins)
    return download(raw, lambda host: decode(*(part.numpy() for part in parts(host))))
