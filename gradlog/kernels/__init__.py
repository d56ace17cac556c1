"""Tensor to sketch. `torch_dispatch` and `mxnet_dispatch` pick a kernel for each device."""

from __future__ import annotations

import os
from collections.abc import Callable

from gradlog.format.sketch import Sketch

KERNEL_NAMES = ("numba", "triton", "ops")

# Work that may still be running on a device. Calling it, from any thread, waits for the sketches.
Pending = Callable[[], list[Sketch]]


def forced_kernel() -> str | None:
    name = os.environ.get("GRADLOG_KERNEL") or None
    if name is not None and name not in KERNEL_NAMES:
        raise ValueError(f"GRADLOG_KERNEL must be one of {', '.join(KERNEL_NAMES)}; got {name!r}")
    return name
