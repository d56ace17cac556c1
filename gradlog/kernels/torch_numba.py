"""Hands the memory of torch CPU tensors to the Numba kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from gradlog.kernels import Pending, numba_cpu
from gradlog.kernels.torch_pieces import READABLE, Group, address_of, batches

MAX_PIECES = 256


def sketch(groups: Sequence[Group], bins: int | None) -> Pending:
    sketches = numba_cpu.sketch(lambda: _spans(groups), len(groups), bins, torch.get_num_threads())
    return lambda: sketches


def all_finite(groups: Sequence[Group]) -> bool:
    return numba_cpu.all_finite(lambda: _spans(groups), torch.get_num_threads())


def _spans(groups: Sequence[Group]) -> Iterator[list[numba_cpu.Span]]:
    for batch in batches(groups, MAX_PIECES):
        yield [
            numba_cpu.Span(owner, address_of(piece), piece.numel(), READABLE[piece.dtype])
            for owner, piece in batch
        ]
