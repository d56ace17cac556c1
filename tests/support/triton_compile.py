"""Compiles the shipped Triton programs for a card that need not be present."""

import functools
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from gradlog.format.sketch import SLOTS
from gradlog.kernels.triton import programs
from gradlog.kernels.triton import pytorch as torch_triton


def launches(tensors, capability, bins=0, count_type=torch.int32):
    """The compiled kernel of each launch. Triton handles the real arguments, but runs nothing."""
    card = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton caches its target by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    kernels = []

    def compile_only(program, *arguments, warmup, **options):
        kernels.append(triton.JITFunction.run(program, *arguments, warmup=True, **options))

    sketch, binning = programs.sketch_spans, programs.bin_spans
    counts = torch.zeros(len(tensors), SLOTS + bins, dtype=count_type)
    moments = torch.zeros(len(tensors), 4, dtype=torch.float64)
    with (
        mock.patch.object(triton.runtime.driver, "_active", card),
        mock.patch.object(sketch, "run", functools.partial(compile_only, sketch)),
        mock.patch.object(binning, "run", functools.partial(compile_only, binning)),
    ):
        torch_triton._fill([(tensor,) for tensor in tensors], counts, moments, bins)
    return kernels
