"""What a framework reports about one model, in the order of a training step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

# The names of the model's parameters that one optimizer holds.
Keys = frozenset[str]
# A float, or a one-element tensor that is still on its device.
Scalar = Any


class Scaling(NamedTuple):
    """A loss scaler's part in a backward pass or an update."""

    loss_scale: Scalar = 1.0  # what the loss was multiplied by
    divisor: Scalar = 1.0  # how much of that is still in the gradients
    overflow: Scalar | None = 0.0  # not zero if the update is skipped; None if nobody has checked

    @property
    def skips_update(self) -> bool:
        """Whether it is known, without waiting for a device, that this is a routine overflow."""
        overflow = self.overflow
        if not isinstance(overflow, float) or not overflow:
            return False
        return is_routine_overflow(overflow, float(self.loss_scale))


UNSCALED = Scaling()


def is_routine_overflow(overflow: float, loss_scale: float) -> bool:
    """Once the scale has fallen below 1, it cannot be the cause of an overflow."""
    return overflow != 0 and loss_scale >= 1


@dataclass(slots=True)
class GradientsCleared:
    """The gradients that earlier backward passes left are gone or overwritten."""


@dataclass(slots=True)
class LayerGradient:
    """The running backward pass has reached an output of this layer."""

    layer: str
    gradient: Any


@dataclass(slots=True)
class BackwardEnded:
    """A backward pass has added to the model's gradients."""

    scaling: Scaling = UNSCALED


@dataclass(slots=True)
class BackwardAbandoned:
    """A backward pass raised, or went through the layers and reached no parameter."""


@dataclass(slots=True)
class UpdateBegins:
    """An optimizer has its gradients, and has not changed a weight yet."""

    keys: Keys
    select: Callable[[], Any]  # lists the optimizer's tensors; called only if they are to be read
    scaling: Scaling = UNSCALED
    is_inner: bool = False  # the running update is being handed on to an inner optimizer
    during_backward: bool = False


@dataclass(slots=True)
class UpdateSkipped:
    """A loss scaler has found an overflow, and skips this optimizer's update."""

    keys: Keys


@dataclass(slots=True)
class UpdateEnded:
    select: Callable[[], Any]


Event = (
    GradientsCleared
    | LayerGradient
    | BackwardEnded
    | BackwardAbandoned
    | UpdateBegins
    | UpdateSkipped
    | UpdateEnded
)


def update_event(
    keys: Keys,
    select: Callable[[], Any],
    scaling: Scaling = UNSCALED,
    is_inner: bool = False,
    during_backward: bool = False,
) -> UpdateBegins | UpdateSkipped:
    if scaling is not UNSCALED and not is_inner and scaling.skips_update:
        return UpdateSkipped(keys)
    return UpdateBegins(keys, select, scaling, is_inner, during_backward)
