"""PyTorch's global module hooks. Hooks on the modules themselves would be pickled with them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from gradlog.patches import Hooks


def can_observe() -> bool:
    """Whether a forward pass is running eagerly, where a hook leaves no trace in any graph."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing())


class ModuleHook:
    def __init__(self, register: Callable[[], Any]) -> None:
        self._register = register
        self._handle: Any = None

    def install(self) -> None:
        handle = self._handle
        if handle is None:
            _quiet.add(self)
        if handle is None or handle.id not in handle.hooks_dict_ref():
            self._handle = self._register()

    def can_remove(self) -> bool:
        return True

    def remove(self) -> None:
        handle, self._handle = self._handle, None
        if handle is None:  # a signal handler has removed it already
            return
        handle.remove()
        # Private API: the handle leaves its entry among the hooks that take keyword arguments.
        torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)
        _quiet.remove(self)


class _Filter:
    """PyTorch warns that such hooks fire once more, for a wrapper that is none of our layers."""

    _added: list[Any] | None = None

    def install(self) -> None:
        if self._added is None:
            before = warnings.filters[:]
            warnings.filterwarnings(
                "ignore", r"Using `torch.compile\(module\)` when there are glob"
            )
            self._added = [each for each in warnings.filters if each not in before]

    def can_remove(self) -> bool:
        return True

    def remove(self) -> None:
        added, self._added = self._added or [], None
        warnings.filters[:] = [each for each in warnings.filters if each not in added]  # type: ignore[index]


_quiet: Hooks[ModuleHook] = Hooks(_Filter())
