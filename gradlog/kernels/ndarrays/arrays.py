"""What both MXNet kernels need to know about an array."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import mxnet as mx
import numpy as np

from gradlog.kernels.kernel import Array


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Nothing is recorded, and shapes mean what they do in NumPy, so that 0 is not "unknown".

    Bulking is off because it holds operators back where another thread cannot wait for them.
    """
    with mx.autograd.pause(), mx.np_shape(True), mx.engine.bulk(0):
        yield


def size_of(array: Array) -> int:
    return math.prod(array.shape)


def dtype_name(array: Array) -> str:
    dtype = np.dtype(array.dtype)
    return str(dtype.names[0] if dtype.names else dtype.name)  # bfloat16 is a one-field record


def as_float64(array: Array, out: Array = None) -> Array:
    if dtype_name(array) == "bfloat16":  # only this operator can read it
        array = mx.nd.amp_cast(array, dtype="float32")
    return mx.nd.cast(array, "float64", out=out)
