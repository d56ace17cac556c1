"""A Gluon block's arrays."""

from __future__ import annotations

import gc
from typing import Any

import mxnet as mx

from gradlog.capture.attachment import Attachment
from gradlog.format.record import Skip, skip
from gradlog.frameworks.mxnet import hooks, names
from gradlog.frameworks.mxnet.activations import ActivationWatcher
from gradlog.frameworks.mxnet.arrays import (
    ArraySource,
    NDArray,
    is_fresh,
    plain,
    sums_in_place,
    total,
)
from gradlog.frameworks.mxnet.loop import LoopWatcher, arrays_of, trainer_of

Parameter = Any


class GluonSource(ArraySource):
    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self._watcher: LoopWatcher | None = None

    def parameters(self) -> list[tuple[str, Parameter]]:
        block = self.model()
        return [] if block is None else names.named_parameters(block)

    def layers(self) -> list[tuple[str, Any, bool]]:
        block = self.model()
        blocks = [] if block is None else names.named_blocks(block)
        return [(name, each, names.is_layer(each)) for name, each in blocks]

    def untrainable(self, parameter: Parameter) -> Skip | None:
        return skip("grad_req_null") if parameter.grad_req == "null" else None

    def gradient(self, parameter: Parameter) -> NDArray | Skip:
        weights, gradients = arrays_of(parameter)
        if not gradients:
            return skip("uninitialized")
        watcher, trainer = self._watcher, trainer_of(parameter)
        reached = watcher.reached(parameter) if watcher else None
        if reached is not None and not any(reached):
            return skip("stale")
        if len(gradients) > 1 and trainer is not None and sums_in_place(trainer):
            just_summed = watcher is not None and id(parameter) in watcher.summed
            if just_summed or not any(map(is_fresh, weights)):  # an update leaves the sum behind
                return plain(gradients[0])
        return total([g for i, g in enumerate(gradients) if reached is None or reached[i]])

    def weight(self, parameter: Parameter) -> NDArray | Skip:
        weights, _ = arrays_of(parameter)
        if not weights:
            return skip("uninitialized")
        if weights[0].stype != "default":
            return skip("unreadable", "a sparse weight lives on the kvstore")
        return plain(weights[0])

    def listen(self, attachment: Attachment) -> None:
        activations = ActivationWatcher(attachment) if attachment.options.activations else None
        self._watcher = LoopWatcher(self, attachment, activations)
        hooks.watchers.add(self._watcher)
        if activations is not None:
            hooks.activation_watchers.add(activations)

    def stop(self) -> None:
        if self._watcher is not None:
            hooks.watchers.remove(self._watcher)
            if self._watcher.activations is not None:
                hooks.activation_watchers.remove(self._watcher.activations)

    def optimizer_exists(self) -> bool:
        keys = {id(each) for _, each in self.parameters()}
        return any(
            not keys.isdisjoint(map(id, hooks.parameters_of(each)))
            for each in gc.get_objects()
            if issubclass(type(each), mx.gluon.Trainer)
        )

    def why_unseen(self, layer: str) -> str:
        return "it did not run, ran inside a hybridized block, or no gradient reached its output"
