"""What Gluon blocks and Modules share: reading NDArrays without disturbing a recording."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx

from gradlog.capture.source import Item, LoopError, Reading, Source, known_finite, start_reading
from gradlog.format.record import Skip
from gradlog.kernels.mxnet import Sum, kernels

NDArray = Any


def plain(array: NDArray) -> NDArray:
    """NumPy-mode arrays reject the `nd` operators."""
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def total(per_context: Sequence[NDArray]) -> NDArray | Sum:
    first, *others = map(plain, per_context)
    if not others:
        return first
    if first.stype == "default":
        return Sum([first, *others])
    with mx.autograd.pause():
        return mx.nd.add_n(first, *(each.as_in_context(first.context) for each in others))


def is_fresh(array: NDArray) -> bool:
    """Private API: backward sets this flag on the arrays that it reaches; an update clears it."""
    return bool(array._fresh_grad)


def set_fresh(array: NDArray, fresh: bool) -> None:
    """Private API, as `is_fresh`."""
    array._fresh_grad = fresh


def sums_in_place(updater: Any) -> bool:
    """Private API: whether a Trainer or Module leaves the contexts' sum in every context."""
    return bool(updater._kvstore) and not updater._update_on_kvstore


def updates_on_kvstore(updater: Any) -> bool:
    """Private API: whether the weights change as the gradients are pushed."""
    return bool(updater._kvstore) and bool(updater._update_on_kvstore)


def _arrays_when_ready(items: Sequence[Item]) -> list[NDArray]:
    """MXNet raises an operator's error once, to whoever waits first, so we must pass it on."""
    arrays = [item.value for item in items if not isinstance(item.value, Skip)]
    try:
        for array in arrays:
            for part in array.addends if isinstance(array, Sum) else [array]:
                if part.context.device_type != "gpu":
                    part.wait_to_read()
    except mx.MXNetError as error:
        raise LoopError from error
    return arrays


class ArraySource(Source):
    def copy(self, weight: NDArray) -> NDArray:
        with mx.autograd.pause():
            return plain(weight).copy()

    def difference(self, weight: NDArray, copy: NDArray) -> NDArray:
        with mx.autograd.pause():
            return mx.nd.elemwise_sub(plain(weight), copy, out=copy)

    def read(self, items: Sequence[Item], bins: int | None = None) -> Reading:
        _arrays_when_ready(items)
        return start_reading(items, bins, kernels.sketch, kernels.dtype_name)

    def known_finite(self, items: Sequence[Item]) -> bool:
        return known_finite(kernels, _arrays_when_ready(items))

    def on_host(self, parameter: Any) -> bool:
        weight = self.weight(parameter)
        return isinstance(weight, Skip) or weight.context.device_type != "gpu"

    def warn_if_distributed(self, updater: Any) -> None:
        """Private API: the kvstore of a Trainer or Module is not public."""
        if updater._kvstore and "dist" in updater._kvstore.type:
            self.warn(
                "distributed kvstore",
                "with a distributed kvstore, every attached worker writes, and what it logs may "
                "be its own gradient: the sum over workers is not logged when the update runs on "
                "the servers. Attach on one worker, or give each a directory.",
            )
