"""What is differentiated: the `output` and `loss` options."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gradlog.nesting import arrays, parts, subscript
from gradlog.notices import listed, warn

Key = int | str


class Framework(Protocol):
    """What a target needs to know about a framework's arrays."""

    array_type: type

    def differentiable(self, array: Any) -> bool: ...

    def to_numpy(self, array: Any) -> NDArray[Any]: ...


class Target:
    def __init__(
        self, loss: Callable[[Any], Any] | None, output: Key | tuple[Key, ...] | None
    ) -> None:
        if loss is not None and not callable(loss):
            raise TypeError(
                "loss must be a callable on the model's output, such as "
                f"`lambda out: criterion(out, labels)`; got {type(loss).__name__}"
            )
        keys = () if output is None else output if isinstance(output, tuple) else (output,)
        if not all(isinstance(key, (Integral, str)) for key in keys):
            raise TypeError(
                "output must be a key, a position or a class index, or a tuple of those; "
                f"got {output!r}. For anything else, pass loss=."
            )
        self._loss = loss
        self._keys = [key if isinstance(key, str) else int(key) for key in keys]
        self.chosen = loss is not None or bool(keys)
        self.sums_outputs = loss is None
        self.description = "the loss" if loss is not None else "the sum of the outputs"

    def heads(self, value: Any, framework: Framework) -> list[Any]:
        """The arrays whose elements add up to the target, given the model's output."""
        path = "output"
        for key in self._keys:
            value, path = _select(value, path, key, framework.array_type)
        if self._loss is not None:
            value = self._loss(value)
        elif self._keys:
            self.description = f"the sum of {path}"

        found = arrays(value, framework.array_type).values()
        heads = [a for a in found if framework.differentiable(a)]
        if not heads:
            raise TypeError(
                f"{path if self._loss is None else 'what loss returned'} holds no floating-point "
                f"{framework.array_type.__name__} to differentiate; got {type(value).__name__}"
            )
        if self.sums_outputs and all(_is_softmax(framework.to_numpy(head)) for head in heads):
            warn(
                "the outputs are probabilities that add up to 1, so the gradient of their sum "
                "is rounding noise. Pass a class index as output=, or loss=."
            )
        return heads


def _select(value: Any, path: str, key: Key, array_type: type) -> tuple[Any, str]:
    if isinstance(value, array_type):
        return _select_class(value, path, key)
    held = parts(value)
    if isinstance(value, (tuple, list)):
        names = getattr(value, "_fields", ())
        held |= dict(zip(names, value)) | dict(enumerate(value, -len(value)))
    if key in held:
        return held[key], path + subscript(key)
    inside = arrays(value, array_type)
    if isinstance(key, int) and len(inside) == 1 and 0 not in held:  # such as {"logits": ...}
        [(inner_path, array)] = inside.items()
        return _select_class(array, path + inner_path, key)
    choices = list(getattr(value, "_fields", None) or parts(value))
    raise ValueError(f"{path} has no {key!r}; it holds {listed(choices, 10) or 'nothing'}")


def _select_class(array: Any, path: str, index: Key) -> tuple[Any, str]:
    shape = tuple(array.shape)
    axis = _class_axis(shape)
    if isinstance(index, str) or not shape or not -shape[axis] <= index < shape[axis]:
        raise ValueError(f"{path} is one array of shape {shape}, which has no class {index!r}")
    everything = (slice(None),) * axis
    return array[(*everything, index % shape[axis])], f"{path}[{':, ' * axis}{index}]"


def _class_axis(shape: tuple[int, ...]) -> int:
    """Image-like outputs have their channels first; all others, their classes last."""
    return 1 if len(shape) > 3 else len(shape) - 1


def _is_softmax(values: NDArray[Any]) -> bool:
    axis = _class_axis(values.shape)
    if values.ndim < 2 or values.shape[axis] < 2 or not (values >= 0).all():
        return False
    return bool(np.allclose(values.sum(axis), 1, rtol=0, atol=1e-3))
