"""The arrays of a symbolic `mxnet.module.Module`, and the moment of its update."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import mxnet as mx

from gradlog.capture.attachment import Attachment
from gradlog.capture.containment import contained
from gradlog.format.record import Skip, skip
from gradlog.frameworks.mxnet.arrays import ArraySource, NDArray, sums_in_place, total
from gradlog.frameworks.patches import Listeners


def _active(module: Any) -> Any:
    """Private API: a BucketingModule trains through the Module of its current bucket."""
    return getattr(module, "_curr_module", module)


def _names(module: Any) -> tuple[list[str], list[str]]:
    """Private API: the names of all parameters and states, and of those that do not train."""
    return module._param_names + module._aux_names, module._fixed_param_names + module._aux_names


def _arrays(module: Any, name: str) -> tuple[list[NDArray], list[NDArray | None]]:
    """Private API: a parameter's weights and gradients per context."""
    if not module.binded:
        return [], []
    group, index = module._exec_group, module._param_names.index(name)
    return group.param_arrays[index], group.grad_arrays[index] if module.for_training else []


def _are_equal(first: NDArray, second: NDArray) -> bool:
    return not (first != second.as_in_context(first.context)).max().asscalar()


class ModuleSource(ArraySource):
    """A parameter is its interned name, since a Module has no objects for them."""

    def __init__(self, module: Any) -> None:
        if not isinstance(module, (mx.module.Module, mx.module.BucketingModule)):
            raise TypeError(f"attach the Modules inside this {type(module).__name__}, one by one")
        super().__init__(module)
        self._before_update = False

    def parameters(self) -> list[tuple[str, str]]:
        module = _active(self.model())
        return [] if module is None else [(name, sys.intern(name)) for name in _names(module)[0]]

    def layers(self) -> list[tuple[str, Any, bool]]:
        return []

    def untrainable(self, parameter: str) -> Skip | None:
        return skip("grad_req_null") if parameter in _names(_active(self.model()))[1] else None

    def gradient(self, parameter: str) -> NDArray | Skip:
        module = _active(self.model())
        gradients = _arrays(module, parameter)[1]
        if not gradients or gradients[0] is None:
            return skip("no_gradient")
        # `log` may come before or after the update, which leaves the sum in every context.
        could_be_summed = sums_in_place(module) and not self._before_update
        is_summed = could_be_summed and all(_are_equal(gradients[0], g) for g in gradients[1:])
        return gradients[0] if is_summed else total(gradients)

    def weight(self, parameter: str) -> NDArray | Skip:
        weights = _arrays(_active(self.model()), parameter)[0]
        return weights[0] if weights else skip("uninitialized")

    def listen(self, attachment: Attachment) -> None:
        self.attachment = attachment
        _sources.add(self)
        if attachment.options.activations:
            self.warn("activations", "a Module's hidden layers are seen only by gradlog.probe.")

    def stop(self) -> None:
        _sources.remove(self)

    def optimizer_exists(self) -> bool:
        return True

    @contained
    def before_update(self, module: Any) -> None:
        self.warn_if_distributed(module)
        handles = [handle for _, handle in self.parameters()]
        self._before_update = True
        try:
            self.attachment.before_update(frozenset(map(id, handles)), lambda: handles)
        finally:
            self._before_update = False

    @contained
    def after_update(self) -> None:
        self.attachment.after_update(lambda: [handle for _, handle in self.parameters()])


def _wrap_update(update: Callable[[Any], None]) -> Callable[[Any], None]:
    def observed(module: Any) -> None:
        own = [source for source in _sources.all if _active(source.model()) is module]
        for source in own:
            source.before_update(module)
        update(module)
        for source in own:
            source.after_update()

    return observed


_sources: Listeners[ModuleSource] = Listeners([(mx.module.Module, "update", _wrap_update)])
