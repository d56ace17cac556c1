"""Which kernel serves a torch device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from gradlog.kernels import Pending
from gradlog.kernels.torch_pieces import Group


class Kernel(Protocol):
    """A kernel module. It may also have `all_finite(groups) -> bool`, if that needs no wait."""

    def sketch(self, groups: Sequence[Group], bins: int | None) -> Pending:
        """One sketch per group; all groups are on one device."""


def kernel_for(device: torch.device) -> Kernel:
    from gradlog.kernels import torch_numba

    return torch_numba
