"""Makes operators compute their inference values in a way that can be differentiated.

In predict mode some operators do not keep what their backward pass reads: with MKLDNN, max
pooling then gives wrong gradients and no error. So each runs in train mode, and those whose
values depend on the mode get the attributes that give the predict-mode value.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
from mxnet.ndarray import register

_BATCH_NORMS = ("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU")
_EMBEDDINGS = ("Embedding", "_contrib_SparseEmbedding")
_SPECIAL = (*_BATCH_NORMS, *_EMBEDDINGS, "Dropout", "RNN", "LeakyReLU", "Custom")


def inference_attributes(op: str, attributes: dict[str, Any]) -> dict[str, Any]:
    if op in _BATCH_NORMS:
        return attributes | {"use_global_stats": "True"}
    if op in ("Dropout", "RNN") and attributes.get("mode") != "always":
        return attributes | {"p": "0"}
    if op == "LeakyReLU" and attributes.get("act_type") == "rrelu":
        low, high = attributes.get("lower_bound", 0.125), attributes.get("upper_bound", 0.334)
        # Not rrelu with equal bounds: recording that operator crashes MXNet.
        return attributes | {"act_type": "leaky", "slope": str((float(low) + float(high)) / 2)}
    return attributes


@functools.cache
def _handle(op: str) -> int | None:
    """Private API: the generated functions know an operator by this number alone."""
    handle = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.NNGetOpHandle(op.encode(), ctypes.byref(handle)))
    return handle.value


def invoke(op: str, arrays: Sequence[Any], attributes: dict[str, str]) -> list[Any]:
    """Private API: the generated functions take Python values, not a saved graph's strings."""
    keys, values = list(attributes), list(attributes.values())
    outputs = register._imperative_invoke(
        _handle(op), arrays, keys, values, None, mx.util.is_np_array(), True
    )
    return list(outputs)


@contextlib.contextmanager
def differentiable_inference() -> Iterator[None]:
    """Records this thread's operators. Python code, custom operators included, sees predict mode.

    Private API: every operator call passes through this one function, and no hook sees them.
    """
    original = register._imperative_invoke
    thread = threading.get_ident()
    special = {_handle(op): op for op in _SPECIAL}

    def intercept(handle: int, arrays: Any, keys: Any, values: Any, *rest: Any) -> Any:
        op = special.get(handle, "")
        if threading.get_ident() != thread or op == "Custom":
            return original(handle, arrays, keys, values, *rest)
        if op in _EMBEDDINGS:  # token ids are often floats, and asking for their gradient raises
            arrays = [arrays[0].detach(), *arrays[1:]]
        asked = dict(zip(keys, values))
        attributes = inference_attributes(op, asked)
        with mx.autograd.train_mode():
            output = original(handle, arrays, list(attributes), list(attributes.values()), *rest)
        if op == "LeakyReLU" and asked.get("act_type") == "rrelu":  # which also returns its slopes
            [output] = output if isinstance(output, list) else [output]
            return [output, output.detach() * 0 + float(attributes["slope"])]
        return output

    register._imperative_invoke = intercept
    try:
        with mx.autograd.record(train_mode=False):
            yield
    finally:
        register._imperative_invoke = original
