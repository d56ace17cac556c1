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
def match_copies(weights: Mapping[str, Tensor], copies: Mapping[int, Tensor]) -> dict[str, int]:
    """For each weight, the copy that has its values once rounded to its type. Waits for a device.

    Equal weights, such as biases that start at zero, are paired with their copies in order.
    """
    waiting: dict[Any, dict[Any, deque[str]]] = defaultdict(lambda: defaultdict(deque))
    shapes = {copy.shape for copy in copies.values() if not nn.parameter.is_lazy(copy)}
    for name, weight in weights.items():
        if not nn.parameter.is_lazy(weight) and weight.shape in shapes:
            waiting[weight.dtype][_fingerprint(weight, weight.dtype)].append(name)
    matched = {}
    for key, copy in copies.items():
        for dtype, by_fingerprint in waiting.items():
            if names := by_fingerprint.get(_fingerprint(copy, dtype)):
                matched[names.popleft()] = key
                break
    return matched


def _fingerprint(tensor: Tensor, dtype: torch.dtype) -> tuple[Any, ...] | None:
    if nn.parameter.is_lazy(tensor):
        return None
    flat = local(tensor).detach().reshape(-1)
    return tensor.shape, *flat[:: len(flat) // _SAMPLE + 1].to(dtype).tolist()
