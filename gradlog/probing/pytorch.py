"""Probes a PyTorch module."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradlog.format.record import skip
from gradlog.frameworks.pytorch.names import is_layer, named_modules, unwrap
from gradlog.kernels.pytorch import kernels
from gradlog.nesting import arrays, replace_arrays
from gradlog.probing.taps import NOT_DENSE, Taps, arguments
from gradlog.probing.target import Target


def probe_module(model: nn.Module, inputs: Any, target: Target, layers: Any) -> Taps:
    model = unwrap(model)
    modules = {name: module for name, module in named_modules(model) if name}
    modules = modules or {"output": model}
    taps = _TorchTaps(layers, model)
    taps.offer(
        {n: is_layer(m) and "parametrizations" not in n.split(".") for n, m in modules.items()}
    )

    with contextlib.ExitStack() as stack:
        stack.enter_context(_differentiable_inference(model))
        for name, module in modules.items():
            if isinstance(module, torch.jit.ScriptModule):
                taps.cannot_see([name], "it is scripted or traced")
            else:
                # Unwanted layers too: in a frozen model they start the graph.
                stack.enter_context(module.register_forward_pre_hook(taps.enter, with_kwargs=True))
                stack.enter_context(
                    module.register_forward_hook(functools.partial(taps.leave, name))
                )
        given = taps.tap_inputs(arguments(inputs))
        taps.differentiate(model(**given) if isinstance(given, dict) else model(*given), target)
    return taps


def _writes(tensor: Tensor) -> int:
    """Private API: nothing public tells whether a tensor was changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def _base(tensor: Tensor) -> Tensor | None:
    """Private API: nothing public gives the tensor that a view looks into."""
    return tensor._base


class _Point:
    """A tensor as it was when a layer returned it, whatever is done to it in place later.

    Writing to a view takes it out of the graph: autograd goes through its base from then on.
    """

    def __init__(self, tensor: Tensor, writes: int) -> None:
        self._tensor, self._writes = tensor, writes
        self._own_edge = get_gradient_edge(tensor)
        base = _base(tensor)
        usable = base is not None and base.grad_fn is not None and base.dtype == tensor.dtype
        self._base = (base, get_gradient_edge(base)) if base is not None and usable else None
        self._layout = tensor.shape, tensor.stride(), tensor.storage_offset()

    def edge(self) -> GradientEdge:
        """Where to ask for the gradient, once the forward pass is over."""
        if _writes(self._tensor) == self._writes:
            self._base = None
        return self._own_edge if self._base is None else self._base[1]

    def cut(self, gradient: Tensor) -> Tensor:
        """The tensor's own part of the gradient at `edge`."""
        if self._base is None:
            return gradient
        base, (shape, strides, offset) = self._base[0], self._layout
        laid_out = gradient.new_empty_strided(base.shape, base.stride()).copy_(gradient)
        return laid_out.as_strided(shape, strides, offset - base.storage_offset())


class _TorchTaps(Taps):
    array_type = Tensor
    kernels = kernels

    def __init__(self, layers: Any, model: nn.Module) -> None:
        super().__init__(layers)
        weights = (t for t in _tensors(model) if t.is_floating_point())
        self._like = next(weights, torch.empty(0))
        # For each layer that is running, how often each of its arguments had been written to.
        self._running: list[dict[int, int]] = []
        self._arguments: dict[int, int] = {}

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append({id(t): _writes(t) for t in arrays((args, kwargs), Tensor).values()})

    def leave(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        self._arguments = self._running.pop()
        return self.tap_layer(name, output)

    def differentiable(self, array: Tensor) -> bool:
        return array.is_floating_point() or array.is_complex()

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        wide = array.float() if array.dtype == torch.bfloat16 else array
        return np.array(wide.numpy(force=True), order="C")  # a copy: gradients can share memory

    def _own_input(self, array: Tensor | NDArray[Any]) -> Tensor:
        if isinstance(array, Tensor):
            return array.detach().clone()
        dtype = self._like.dtype if array.dtype.kind == "f" else None
        return torch.from_numpy(array.copy()).to(self._like.device, dtype)

    def _tap(self, array: Tensor) -> tuple[Tensor, Any]:
        if not torch.is_grad_enabled():
            return array, skip("unseen", "the model runs it with gradients off")
        if array.layout != torch.strided or array.is_nested:
            return array, NOT_DENSE
        writes = self._arguments.get(id(array))
        if not array.requires_grad:
            # Cloned, because a leaf may not be changed in place.
            array = array.clone().requires_grad_().clone()
            writes = None
        elif array.is_leaf or writes == _writes(array):
            # Passed through untouched. A view leaves out the argument's other uses.
            array = array.view_as(array)
        return array, _Point(array, _writes(array) if writes is None else writes)

    def _gradients(self, heads: Sequence[Tensor], points: Sequence[_Point]) -> list[Tensor | None]:
        heads = [head for head in heads if head.requires_grad]
        if not heads or not points:
            return [None] * len(points)
        gradients = torch.autograd.grad(
            heads,
            [point.edge() for point in points],
            [torch.ones_like(head) for head in heads],
            allow_unused=True,
        )
        return [g if g is None else p.cut(g.to_dense()) for p, g in zip(points, gradients)]


class _OrdinaryTensors(torch.overrides.TorchFunctionMode):
    """Copies tensors made in inference mode, such as labels, which autograd refuses to save."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = replace_arrays(
            (args, kwargs or {}), Tensor, lambda _, t: t.clone() if t.is_inference() else t
        )
        return func(*args, **kwargs)


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


@contextlib.contextmanager
def _differentiable_inference(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, uncompiled, with gradients on. Afterwards the model is as before."""
    devices = {t.device for t in _tensors(model) if t.device.type not in ("cpu", "meta")}
    kind = next((device.type for device in devices), "cuda")
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(_OrdinaryTensors())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(list(devices), device_type=kind))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # cuDNN refuses to run a recurrent layer backward in evaluation mode.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        for module in model.modules():
            stack.enter_context(_scratch_state(module))
            # Not eval(), which some modules override to merge weights.
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield


@contextlib.contextmanager
def _scratch_state(module: nn.Module) -> Iterator[None]:
    """Lends a module copies of what a forward pass may write to, and takes back what it stores.

    Private API: no public method lists the buffers that are None, or replaces one quietly.
    """
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        yield  # its first call builds it, which is not undone
        return
    stores: list[Any] = [module._buffers]
    if getattr(module, "max_norm", None) is not None:  # an Embedding that rescales its rows
        stores.append(module._parameters)
    saved = [(store, dict(store.items())) for store in [*stores, vars(module)]]
    try:
        for store in stores:
            for name, tensor in list(store.items()):
                store[name] = None if tensor is None else tensor.detach().clone()
        yield
    finally:
        for store, before in saved:
            for name in set(store.keys()) - before.keys():
                del store[name]
            for name, value in before.items():
                store[name] = value
