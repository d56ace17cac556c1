"""Hands the memory of PyTorch's CPU tensors to the Numba kernel."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from itertools import repeat
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from gradlog.format.sketch import Floats, Ints
from gradlog.format.table import Table
from gradlog.kernels.cpu import loops, spans
from gradlog.kernels.future import Future
from gradlog.kernels.kernel import Parts
from gradlog.kernels.tensors.pieces import READABLE, address_of, batches

MAX_PIECES = 256

_DTYPE = attrgetter("dtype")
_FORMATS = {dtype: loops.FORMATS[name] for dtype, name in READABLE.items()}


def sketch(parts: Parts, bins: int | None) -> Future[Table]:
    return Future.of(spans.sketch(lambda: _spans(parts), parts.rows, bins, torch.get_num_threads()))


def norms(parts: Parts) -> Future[Floats]:
    return Future.of(spans.norms(lambda: _spans(parts), parts.rows, torch.get_num_threads()))


def _spans(parts: Parts) -> Iterator[Ints]:
    """Tensors that must be cut or copied come first, so that one that raises wastes no work."""
    tensors = parts.arrays
    facts = struct.pack(
        f"{6 * len(tensors)}q",
        *map(Tensor.data_ptr, tensors),
        *map(Tensor.numel, tensors),
        *map(_FORMATS.get, map(_DTYPE, tensors), repeat(-1)),
        *map(Tensor.storage_offset, tensors),
        *map(Tensor.is_contiguous, tensors),
        *map(Tensor.is_neg, tensors),
    )
    whole, others = loops.whole_spans(np.ndarray((6, len(tensors)), np.int64, facts), parts.owners)
    if len(others):
        yield from _pieces([tensors[index] for index in others.tolist()], parts.owners[others])
    if len(whole):
        yield whole


def _pieces(tensors: list[Tensor], owners: Ints) -> Iterator[Ints]:
    for tensor in filter(Tensor.numel, tensors):
        address_of(tensor)  # raises where copying would crash
    for batch in batches([(tensor,) for tensor in tensors], MAX_PIECES):
        yield np.array(
            [(address_of(p), p.numel(), _FORMATS[p.dtype], owners[index]) for index, p in batch]
        )
