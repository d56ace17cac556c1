"""What both MXNet kernels need to know about an array."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np

Array = Any  # an mx.nd.NDArray, one of its subclasses, or a mxnet_sums.Sum
# Dense, non-empty arrays in one context that are to make a single sketch.
Group = Sequence[Array]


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


def stored(array: Array) -> Group:
    """A non-empty array's stored values. One zero stands for all that a sparse one leaves out."""
    if isinstance(array, mx.np.ndarray):
        return (array.as_nd_ndarray(),)
    if not isinstance(array, mx.nd.sparse.BaseSparseNDArray):
        return (array,)
    values = array.data
    if size_of(values) == size_of(array):
        return (values,)
    zero = mx.nd.zeros(1, array.context, array.dtype)
    return (values, zero) if size_of(values) else (zero,)
