"""Hands the memory of PyTorch's CPU tensors to the Numba kernel."""

from __future__ import annotations

import array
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
    """First the tensors that can be read whole where they lie, then the pieces of the others."""
    tensors = parts.arrays
    columns = [
        *map(Tensor.data_ptr, tensors),
        *map(Tensor.numel, tensors),
        *map(_FORMATS.get, map(_DTYPE, tensors), repeat(-1)),
        *map(Tensor.storage_offset, tensors),
        *map(Tensor.is_contiguous, tensors),
        *map(Tensor.is_neg, tensors),
    ]
    facts = np.frombuffer(array.array("q", columns), np.int64).reshape(6, -1)
    whole, others = loops.whole_spans(facts, parts.owners)
    if len(whole):
        yield whole
    for batch in batches([(tensors[index],) for index in others.tolist()], MAX_PIECES):
        yield np.array(
            [
                (address_of(piece), piece.numel(), _FORMATS[piece.dtype], parts.owners[others[at]])
                for at, piece in batch
            ]
        )
