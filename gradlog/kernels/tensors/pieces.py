"""Cuts strided torch tensors into the flat pieces that every kernel reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from gradlog.kernels.kernel import Group

READABLE = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float64: "float64",
}
MAX_VIEW = 1 << 30  # elements; keeps a piece's counts within 32 bits
MAX_COPY = 1 << 19  # elements of a piece that has to be copied to be read
MAX_COPIED_BYTES = 8 << 20  # per batch


def batches(groups: Sequence[Group], max_pieces: int) -> Iterator[list[tuple[int, torch.Tensor]]]:
    """Lists of (group index, piece). A piece is contiguous, not empty and of a READABLE dtype.

    Pieces are views where the layout allows. The copies in a batch are bounded, and are freed when
    the next batch is asked for.
    """
    batch: list[tuple[int, torch.Tensor]] = []
    copied_bytes = 0
    for owner, group in enumerate(groups):
        for tensor in group:
            for piece, copied in _pieces(tensor):
                batch.append((owner, piece))
                copied_bytes += piece.nbytes if copied else 0
                if len(batch) == max_pieces or copied_bytes >= MAX_COPIED_BYTES:
                    yield batch
                    batch.clear()
                    copied_bytes = 0
    if batch:
        yield batch


def address_of(piece: torch.Tensor) -> int:
    address = piece.data_ptr()
    # A view of a storage that has no memory gives its offset as its address.
    if address > piece.storage_offset() * piece.itemsize:
        return address
    raise TypeError(f"this {type(piece).__name__} has no memory of its own to read")


def _pieces(tensor: torch.Tensor) -> Iterator[tuple[torch.Tensor, bool]]:
    size = tensor.numel()
    if size == 0:
        return
    if not tensor.is_contiguous():
        # Order does not matter to a sketch, so channels-last and transposed need no copy.
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    in_place = tensor.dtype in READABLE and tensor.is_contiguous() and not tensor.is_neg()
    if size > (MAX_VIEW if in_place else MAX_COPY):
        outermost = next(dim for dim, length in enumerate(tensor.shape) if length > 1)
        for half in tensor.chunk(2, outermost):
            yield from _pieces(half)
    elif in_place:
        yield tensor, False
    else:
        real = tensor.abs() if tensor.is_complex() else tensor.resolve_neg()
        yield (real if real.dtype in READABLE else real.float()).contiguous(), True
