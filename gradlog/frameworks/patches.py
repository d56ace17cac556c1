"""Process-wide hooks, which exist only while a model is attached."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Listener = TypeVar("Listener")
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Listeners(Generic[Listener]):
    """The attached models of one framework, and the functions that are wrapped for them."""

    def __init__(self, targets: list[tuple[Any, str, Wrap]]) -> None:
        self.all: tuple[Listener, ...] = ()  # replaced, never changed, as hooks iterate over it
        self._targets = targets
        self._installed: dict[tuple[Any, str], tuple[Any, Any]] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "all", ()))

    def add(self, listener: Listener) -> None:
        self.all += (listener,)
        for owner, name, wrap in self._targets:
            if (owner, name) not in self._installed:
                original = getattr(owner, name)
                wrapper = functools.wraps(original)(wrap(original))
                self._installed[owner, name] = original, wrapper
                setattr(owner, name, wrapper)

    def remove(self, listener: Listener) -> None:
        self.all = tuple(each for each in self.all if each is not listener)
        if self.all:
            return
        for (owner, name), (original, wrapper) in list(self._installed.items()):
            # If someone has wrapped our wrapper since, it has to stay; it does nothing now.
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)
                del self._installed[owner, name]
