"""Which kernel serves a torch device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

import torch

from gradlog.kernels import Pending, forced_kernel, selfcheck
from gradlog.kernels.choice import Choice, choose
from gradlog.kernels.torch_pieces import READABLE, Group
from gradlog.kernels.torch_transfer import selected, upload

# Best first. Triton reads CPU tensors under its interpreter.
SUITABLE = {"cpu": ("numba", "triton", "ops"), "cuda": ("triton", "ops")}


class Kernel(Protocol):
    """A kernel module. It may also have `all_finite(groups) -> bool`, if that needs no wait."""

    def sketch(self, groups: Sequence[Group], bins: int | None) -> Pending:
        """One sketch per group; all groups are on one device."""


def kernel_for(device: torch.device) -> Kernel:
    kernel: Kernel = choice_for(device).kernel()
    return kernel


def choice_for(device: torch.device) -> Choice:
    return _choice(device, forced_kernel())


@functools.cache
def _choice(device: torch.device, forced: str | None) -> Choice:
    def check(name: str, kernel: Kernel) -> None:
        # Triton compiles a program for each dtype. Other devices may have float32 alone.
        for dtype in READABLE if name == "triton" else [torch.float32]:
            tensors = [torch.from_numpy(values).to(dtype) for values in selfcheck.hard_inputs()]
            with selected(device):
                # Dropping the first value makes the address unaligned.
                groups = [(upload(tensor, device)[1:],) for tensor in tensors]
            sketches = kernel.sketch(groups, selfcheck.BINS)()
            selfcheck.compare(sketches, [tensor[1:].float().numpy() for tensor in tensors])

    return choose("torch", str(device), SUITABLE.get(device.type, ("ops",)), forced, check)
