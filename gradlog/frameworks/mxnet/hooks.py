"""Gluon has no hooks for backward or the update, so these wrap its methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import mxnet as mx

from gradlog.capture.source import UNSCALED, Scaling
from gradlog.frameworks.mxnet.arrays import updates_on_kvstore
from gradlog.frameworks.patches import Listeners

if TYPE_CHECKING:
    from gradlog.frameworks.mxnet.activations import ActivationWatcher
    from gradlog.frameworks.mxnet.loop import LoopWatcher

Function = Callable[..., Any]


def parameters_of(trainer: Any) -> list[Any]:
    """Private API: a Trainer does not expose its parameters."""
    return getattr(trainer, "_params", [])


def _amp_state(trainer: Any) -> tuple[Any, Scaling]:
    """Private API: AMP keeps its scaler, and the factor it has yet to undo, on the Trainer."""
    scaler = getattr(trainer, "_amp_loss_scaler", None)
    if scaler is None:
        return None, UNSCALED
    return scaler, Scaling(float(scaler.loss_scale), trainer._amp_original_scale / trainer._scale)


def _gradients_ready(trainer: Any, scaling: Scaling) -> None:
    for watcher in watchers.all:
        watcher.gradients_ready(trainer, scaling)


def _wrap_allreduce(allreduce: Function) -> Function:
    """Private API: on the kvstore, the weights change here rather than in `_update`."""

    def observed(trainer: Any) -> None:
        if updates_on_kvstore(trainer):
            _gradients_ready(trainer, _amp_state(trainer)[1])
        allreduce(trainer)
        for watcher in watchers.all:
            watcher.after_allreduce(trainer)

    return observed


def _wrap_update(update: Function) -> Function:
    """Private API: the one method behind `step` and `update`, after the user's clipping."""

    def observed(trainer: Any, *args: Any, **kwargs: Any) -> None:
        scaler, scaling = _amp_state(trainer)
        if updates_on_kvstore(trainer):
            update(trainer, *args, **kwargs)
        elif scaler is None:
            _gradients_ready(trainer, scaling)
            update(trainer, *args, **kwargs)
        else:
            has_overflow = scaler.has_overflow

            # `_update` begins with this check, whose answer saves us a pass of our own.
            def checked(parameters: Any) -> bool:
                overflow: bool = has_overflow(parameters)
                _gradients_ready(trainer, scaling._replace(overflow=float(overflow)))
                return overflow

            scaler.has_overflow = checked
            try:
                update(trainer, *args, **kwargs)
            finally:
                del scaler.has_overflow
        for watcher in watchers.all:
            watcher.after_update(trainer)

    return observed


def _wrap_backward(backward: Function) -> Function:
    def observed(*args: Any, **kwargs: Any) -> None:
        watching = [watcher for watcher in watchers.all if watcher.enter_backward()]
        try:
            backward(*args, **kwargs)
        finally:
            for watcher in reversed(watching):  # each restores what the one before it saw
                watcher.leave_backward()

    return observed


def _wrap_call(call: Function) -> Function:
    def observed(block: Any, *args: Any, **kwargs: Any) -> Any:
        output = call(block, *args, **kwargs)
        for watcher in activation_watchers.all:
            tapped = watcher.tap(block, output)
            output = output if tapped is None else tapped
        return output

    return observed


watchers: Listeners[LoopWatcher] = Listeners(
    [
        (mx.gluon.Trainer, "_allreduce_grads", _wrap_allreduce),
        (mx.gluon.Trainer, "_update", _wrap_update),
        (mx.nd.NDArray, "backward", _wrap_backward),
        (mx.autograd, "backward", _wrap_backward),
    ]
)
activation_watchers: Listeners[ActivationWatcher] = Listeners(
    [(mx.gluon.Block, "__call__", _wrap_call)]
)
