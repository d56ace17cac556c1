"""Asks the garbage collector what could update a model that no optimizer has stepped yet."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

# An optimizer keeps its parameters in a list, in a group, in a list, in its own dictionary.
_DEPTH, _MOST_HOLDERS = 5, 16


def parameters_of(optimizer: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    for group in getattr(optimizer, "param_groups", ()):
        tensors += group["params"]
    return tensors


def optimizers() -> list[Optimizer]:
    """Not `gc.get_objects`, which breaks a tuple that another thread is in the middle of making."""
    referrers = gc.get_referrers(*_with_subclasses(Optimizer))
    return [each for each in referrers if issubclass(type(each), Optimizer)]


def stepping_holders(parameter: Tensor) -> list[Any]:
    """The objects that hold `parameter` and have a `step` method, but are no `Optimizer`."""
    found, holders, seen = [], [parameter], set()
    for _ in range(_DEPTH):
        seen.add(id(holders))
        referrers = [each for each in gc.get_referrers(*holders) if id(each) not in seen]
        seen.update(map(id, referrers), [id(referrers)])
        found += [each for each in referrers if _steps(type(each))]
        holders = [each for each in referrers if type(each) in (list, tuple, dict)][:_MOST_HOLDERS]
    return found


def _steps(kind: type) -> bool:
    return callable(getattr(kind, "step", None)) and not issubclass(kind, (Optimizer, nn.Module))


def _with_subclasses(kind: type[Any]) -> Iterator[type]:
    yield kind
    for each in kind.__subclasses__():
        yield from _with_subclasses(each)
