"""The process-wide hooks, which pass each event to every attached model.

Whatever keeps count runs under `torch.compiler.disable`, or a compiled step would be compiled
again each time a counter moved.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradlog.capture.source import UNSCALED, Scaling
from gradlog.frameworks.patches import Listeners

if TYPE_CHECKING:
    from gradlog.frameworks.pytorch.loop import LoopWatcher

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_OWN_HOOK = "gradlog"


def in_backward() -> bool:
    """Private API: nothing public says whether the autograd engine is running this code."""
    return torch._C._current_graph_task_id() != -1


def _own_pre_hooks(optimizer: Optimizer) -> Any:
    """Private API: an optimizer's own hooks run after the global ones, and may clip."""
    return getattr(optimizer, "_optimizer_step_pre_hooks", {})


def _scaler_state(scaler: Any, optimizer: Any) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Private API: the scale and the overflow flags, without the wait of `get_scale()`."""
    return scaler._scale, list(scaler._found_inf_per_device(optimizer).values())


def steps_on_stack() -> int:
    """How many `Optimizer.step` calls this thread is inside."""
    wrapper = Optimizer.profile_hook_step(lambda: None).__code__
    frame, found = sys._getframe(), 0
    while frame := frame.f_back:  # type: ignore[assignment]
        code = frame.f_code
        found += code.co_filename == wrapper.co_filename and "profile_name" in code.co_varnames
    return found


def _number(value: Any, default: float) -> Any:
    """A float if that takes no wait, else the tensor."""
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value
    return default if value is None else float(value)


class _ScalerStep:
    """The `GradScaler.step` call in progress."""

    current: _ScalerStep | None = None

    def __init__(self, scaler: Any, optimizer: Any) -> None:
        self.scaler, self.optimizer = scaler, optimizer
        self.reached_optimizer = False


def scaling_of(optimizer: Any) -> Scaling:
    # A fused optimizer gets the gradients still scaled, with these two set for the call.
    divisor, overflow = (
        getattr(optimizer, "grad_scale", None),
        getattr(optimizer, "found_inf", None),
    )
    call = _ScalerStep.current
    if call is None:
        if overflow is None:
            return UNSCALED
        return Scaling(_number(divisor, 1.0), _number(divisor, 1.0), _number(overflow, 0.0))
    scale, flags = _scaler_state(call.scaler, call.optimizer)
    if not call.reached_optimizer:  # the scaler has waited for the flags already
        overflow = sum(float(flag) for flag in flags)
    return Scaling(_number(scale, 1.0), _number(divisor, 1.0), _number(overflow, 0.0))


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
    if not watchers.all:
        return None
    own_hooks = _own_pre_hooks(optimizer)
    if own_hooks:
        own_hooks.pop(_OWN_HOOK, None)
        own_hooks[_OWN_HOOK] = _after_own_hooks
        return None
    return _open_step(optimizer, args, kwargs)


def _open_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
    if _ScalerStep.current is not None:
        _ScalerStep.current.reached_optimizer = True
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        for watcher in watchers.all:
            watcher.enter_step(optimizer)
        return None
    updating = [watcher for watcher in watchers.all if watcher.enter_step(optimizer, True)]
    if not updating:
        return None

    # The gradients do not exist until the closure has run. LBFGS runs it again at trial points.
    @functools.wraps(closure)
    def observed(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        _after_closure(optimizer, updating)
        return loss

    if len(args) > 1:
        return (args[0], observed, *args[2:]), kwargs
    return args, {**kwargs, "closure": observed}


_after_own_hooks = torch.compiler.disable(_open_step)


@torch.compiler.disable
def _after_closure(optimizer: Optimizer, updating: list[LoopWatcher]) -> None:
    while updating:
        updating.pop().after_closure(optimizer)


@torch.compiler.disable
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _own_pre_hooks(optimizer).pop(_OWN_HOOK, None)
    for watcher in watchers.all:
        watcher.leave_step(optimizer)


@torch.compiler.disable
def _enter_scaler(scaler: Any, optimizer: Any) -> None:
    _ScalerStep.current = _ScalerStep(scaler, optimizer) if scaler.is_enabled() else None


@torch.compiler.disable
def _leave_scaler(returned: bool) -> None:
    call = _ScalerStep.current
    if returned and call is not None and not call.reached_optimizer:
        # An overflow, or an optimizer that is no torch.optim.Optimizer and so has no hooks.
        for watcher in watchers.all:
            watcher.enter_step(call.optimizer)
            watcher.leave_step(call.optimizer)
    _ScalerStep.current = None


# The scale of the loss that the next backward pass is to start from, if it has one.
_unspent_scale: list[torch.Tensor] = []


def _wrap_scaler_scale(scale: Callable[..., Any]) -> Callable[..., Any]:
    """Private API, as `_scaler_state`."""

    def observed(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if not torch.compiler.is_compiling() and scaler.is_enabled():
            _unspent_scale[:] = [scaler._scale]
        return scaled

    return observed


def _wrap_scaler_step(step: Callable[..., Any]) -> Callable[..., Any]:
    def observed(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        _enter_scaler(scaler, optimizer)
        returned = False
        try:
            result = step(scaler, optimizer, *args, **kwargs)
            returned = True
        finally:
            _leave_scaler(returned)
        return result

    return observed


@torch.compiler.disable
def _enter_backward(accumulates: bool) -> list[LoopWatcher]:
    # Reentrant checkpointing runs backward passes inside a backward pass.
    if not accumulates or in_backward():
        return []
    return [watcher for watcher in watchers.all if watcher.enter_backward()]


@torch.compiler.disable
def _leave_backward(watching: list[LoopWatcher], returned: bool) -> None:
    if in_backward():
        return
    scale = _unspent_scale.pop() if _unspent_scale else None
    scaling = UNSCALED if scale is None or not watching else Scaling(_number(scale, 1.0))
    for watcher in watching:
        watcher.leave_backward(returned, scaling)


def _wrap_engine(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Private API: the one function behind every spelling of `backward`.

    It returns after DDP's and FSDP's reductions, and needs no hook on any parameter.
    """

    def observed(*args: Any, **kwargs: Any) -> Any:
        watching = _enter_backward(kwargs.get("accumulate_grad", False))
        returned = False
        try:
            result = run_backward(*args, **kwargs)
            returned = True
        finally:
            _leave_backward(watching, returned)
        return result

    skip_code(observed.__code__)  # Dynamo passes over this frame, as it does over torch's own
    return observed


watchers: Listeners[LoopWatcher] = Listeners(
    [
        (torch.autograd, "_engine_run_backward", _wrap_engine),
        (torch.amp.GradScaler, "scale", _wrap_scaler_scale),
        (torch.amp.GradScaler, "step", _wrap_scaler_step),
    ]
)


@functools.cache
def hook_optimizers() -> None:
    """These two stay for good: removing a global hook during a step raises."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
