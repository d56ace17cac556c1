"""Taps on NDArrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd
from mxnet.ndarray import NDArray
from numpy.typing import NDArray as NumpyArray

from gradlog.kernels.mxnet import kernels
from gradlog.probing.taps import NOT_DENSE, Taps


class MXNetTaps(Taps):
    array_type = NDArray
    kernels = kernels

    def __init__(self, layers: Any, context: mx.Context, weights: Iterable[Any]) -> None:
        """NumPy inputs are put on `context`, and floating-point ones take the weights' dtype."""
        super().__init__(layers)
        self._context = context
        self._dtype = next((w.dtype for w in weights if self.differentiable(w)), np.float32)

    def differentiable(self, array: NDArray) -> bool:
        return bool(np.issubdtype(array.dtype, np.floating))

    def to_numpy(self, array: NDArray) -> NumpyArray[Any]:
        return np.asarray(array.asnumpy())

    def _own_input(self, array: Any) -> NDArray:
        if isinstance(array, NDArray):
            with autograd.pause():
                return array.copy()
        dtype = self._dtype if array.dtype.kind == "f" else array.dtype
        return (mx.np if mx.util.is_np_array() else mx.nd).array(
            array, ctx=self._context, dtype=dtype
        )

    def _tap(self, array: NDArray) -> tuple[NDArray, Any]:
        """Adds zeros that have a gradient. `attach_grad` on the array would cut the graph."""
        is_numpy = isinstance(array, mx.np.ndarray)
        if not is_numpy and array.stype != "default":
            return array, NOT_DENSE
        zeros = (mx.np if is_numpy else mx.nd).zeros(array.shape, ctx=array.ctx, dtype=array.dtype)
        zeros = zeros.detach()
        zeros.attach_grad()
        return array + zeros, zeros

    def _gradients(self, heads: Sequence[NDArray], points: Sequence[NDArray]) -> list[Any]:
        # Tapped so that each is recorded, even a constant.
        heads = [self._tap(head)[0] for head in heads]
        # autograd.grad raises for a variable that the heads do not depend on.
        used = {name for head in heads for name in autograd.get_symbol(head).list_inputs()}
        reached = [point for point in points if autograd.get_symbol(point).name in used]
        # Freeing the graph would also break any that the user has recorded on the same buffers.
        gradients = autograd.grad(heads, reached, retain_graph=True) if reached else []
        found = dict(zip(map(id, reached), gradients))
        return [found.get(id(point)) for point in points]
