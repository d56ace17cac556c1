"""Where a PyTorch parameter's gradient lives: `.grad`, `main_grad`, or a master copy's `.grad`."""

from __future__ import annotations

import operator
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from gradlog.capture.model import Values
from gradlog.format.record import skip
from gradlog.frameworks.pytorch.shards import local

_NO_GRADIENT, _UNINITIALIZED = skip("no_gradient"), skip("uninitialized")
_SAMPLE = 64
_grad = operator.attrgetter("grad")


def dot_grad(parameters: Sequence[Tensor]) -> Values:
    gradients = list(map(_grad, parameters))
    if not any(map(operator.is_, gradients, repeat(None))):
        return gradients
    return [
        gradient if gradient is not None else _why_none(parameter)
        for parameter, gradient in zip(parameters, gradients)
    ]


def main_grad_or_dot_grad(parameters: Sequence[Tensor]) -> Values:
    """Megatron and its like add up gradients in a `main_grad` of higher precision."""
    gradients = dot_grad(parameters)
    if not has_main_grad(parameters):
        return gradients
    mains = map(getattr, parameters, repeat("main_grad"), repeat(None))
    return [gradient if main is None else main for gradient, main in zip(gradients, mains)]


def has_main_grad(parameters: Sequence[Tensor]) -> bool:
    return any(map(hasattr, parameters, repeat("main_grad")))


def _why_none(parameter: Tensor) -> Any:
    return _UNINITIALIZED if nn.parameter.is_lazy(parameter) else _NO_GRADIENT


@torch.no_grad()
def match_copies(
    weights: Mapping[str, Tensor], groups: Sequence[Sequence[Tensor]]
) -> dict[int, str]:
    """By id, the weight whose values each copy has once it is rounded. Waits for a device.

    Equal weights, such as biases that start at zero, are paired with their copies in order. That
    is a guess, so there is no answer unless each group of copies is in the model's order.
    """
    waiting: dict[Any, dict[Any, deque[str]]] = defaultdict(lambda: defaultdict(deque))
    shapes = {each.shape for group in groups for each in group if not nn.parameter.is_lazy(each)}
    for name, weight in weights.items():
        if not nn.parameter.is_lazy(weight) and weight.shape in shapes:
            waiting[weight.dtype][_fingerprint(weight, weight.dtype)].append(name)
    has_equals = any(len(names) > 1 for each in waiting.values() for names in each.values())
    position = {name: place for place, name in enumerate(weights)}
    matched: dict[int, str] = {}
    for group in groups:
        own = {}
        for copy in group:
            found = (
                names for t, each in waiting.items() if (names := each.get(_fingerprint(copy, t)))
            )
            if names := next(found, None):
                own[id(copy)] = names.popleft()
        if has_equals and sorted(own.values(), key=position.__getitem__) != list(own.values()):
            return {}
        matched |= own
    return matched


def _fingerprint(tensor: Tensor, dtype: torch.dtype) -> tuple[Any, ...] | None:
    if nn.parameter.is_lazy(tensor):
        return None
    flat = local(tensor).detach().reshape(-1)
    return tensor.shape, *flat[:: len(flat) // _SAMPLE + 1].to(dtype).tolist()
