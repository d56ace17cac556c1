"""Hands the memory of PyTorch's CPU tensors to the Numba kernel."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from gradlog.format.sketch import Floats, Ints
from gradlog.format.table import Table
from gradlog.kernels.cpu import loops, spans
from gradlog.kernels.future import Future
from gradlog.kernels.kernel import Parts
from gradlog.kernels.tensors.pieces import READABLE, address_of, batches

MAX_PIECES = 256

_FORMATS = {dtype: loops.FORMATS[name] for dtype, name in READABLE.items()}


def sketch(parts: Parts, bins: int | None) -> Future[Table]:
    return Future.of(spans.sketch(lambda: _spans(parts), parts.rows, bins, torch.get_num_threads()))


def norms(parts: Parts) -> Future[Floats]:
    return Future.of(spans.norms(lambda: _spans(parts), parts.rows, torch.get_num_threads()))


def _spans(parts: Parts) -> Iterator[Ints]:
    for batch in batches(parts.groups(), MAX_PIECES):
        yield np.array([(address_of(p), p.numel(), _FORMATS[p.dtype], owner) for owner, p in batch])
