"""Which kernel serves an MXNet context."""

from __future__ import annotations

import functools
from typing import Any

import mxnet as mx

from gradlog.kernels import forced_kernel, selfcheck
from gradlog.kernels.choice import Choice, choose
from gradlog.kernels.mxnet_arrays import undisturbed


def choice_for(context: mx.Context) -> Choice:
    return _choice(context, forced_kernel())


@functools.cache
def _choice(context: mx.Context, forced: str | None) -> Choice:
    def check(_: str, kernel: Any) -> None:
        inputs = selfcheck.hard_inputs()
        with undisturbed():
            groups = [(mx.nd.array(values, context, "float32"),) for values in inputs]
            selfcheck.compare(kernel.sketch(groups, selfcheck.BINS)(), inputs)

    suitable = ("numba", "ops") if context.device_type.startswith("cpu") else ("ops",)
    return choose("mxnet", str(context), suitable, forced, check)
