"""Sketches any list of torch tensors: dense or sparse, on any number of devices."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradlog.format.sketch import Sketch, add_zeros
from gradlog.kernels import Pending
from gradlog.kernels.torch_choice import kernel_for
from gradlog.kernels.torch_pieces import Group


@torch.no_grad()
def sketch(tensors: Sequence[torch.Tensor], bins: int | None = None) -> Pending:
    """Starts one sketch per tensor. The tensors may be overwritten as soon as this returns."""
    sizes = [tensor.numel() for tensor in tensors]
    started = [
        (indices, kernel_for(device).sketch([stored(tensors[i]) for i in indices], bins))
        for device, indices in _by_device(tensors).items()
    ]

    def finish() -> list[Sketch]:
        found = {i: s for indices, pending in started for i, s in zip(indices, pending())}
        return [add_zeros(found[i], size - found[i].count) for i, size in enumerate(sizes)]

    return finish


@torch.no_grad()
def known_finite(tensors: Sequence[torch.Tensor]) -> bool:
    """True if no value is NaN or inf; False if one is, or if telling would wait for a device."""
    for device, indices in _by_device(tensors).items():
        all_finite = getattr(kernel_for(device), "all_finite", None)
        if all_finite is None or not all_finite([stored(tensors[i]) for i in indices]):
            return False
    return True


def stored(tensor: torch.Tensor) -> Group:
    """A tensor's stored values. One zero stands for all that a sparse tensor leaves out."""
    if tensor.layout == torch.strided:
        return (tensor,)
    if tensor.is_mkldnn:
        return (tensor.to_dense(),)
    values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return (values, values.new_zeros(1)) if values.numel() < tensor.numel() else (values,)


def _by_device(tensors: Sequence[torch.Tensor]) -> dict[torch.device, list[int]]:
    indices: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(tensors):
        indices.setdefault(tensor.device, []).append(index)
    return indices
