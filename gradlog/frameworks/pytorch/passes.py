"""Finds the models that a backward pass reaches, so that it touches no other."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from gradlog.loop.events import Scalar, Scaling


class PassListener(Protocol):
    def follows_passes(self) -> bool: ...

    def is_exploring(self) -> bool:
        """Whether it wants every leaf of every pass."""

    def known_ids(self) -> Any:
        """The ids of its parameters when they were last listed."""

    def consider(self, leaves: set[int]) -> bool:
        """Takes the ids of all the pass's leaves, and says whether the pass may reach it."""

    def enter_backward(self, roots: Sequence[Any]) -> bool | None:
        """True if `leave_backward` is to be called."""


class Start(NamedTuple):
    """What a pass started from."""

    scaling: Scaling
    losses: Sequence[Scalar]
    losses_are_scaled: bool


def in_backward() -> bool:
    """Private API: nothing public says whether the autograd engine is running this code."""
    return torch._C._current_graph_task_id() != -1


def running_node() -> Any:
    """Private API: on a GPU the engine has threads of its own, and only this names their graph."""
    return torch._C._current_autograd_node()


class BackwardPass:
    def __init__(self, listeners: Iterable[Any]) -> None:
        self.waiting = list(listeners)  # not reached so far
        self.watching: list[Any] = []
        self.nodes: set[Any] = set()

    def extend(self, roots: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Follows a graph that is about to run. Reentrant checkpointing adds more on the way."""
        for each in self.watching:
            each.enter_nested_backward(roots)
        waiting: list[PassListener] = self.waiting
        if not waiting:
            return
        needs_all = any(each.is_exploring() for each in waiting)
        unseen = {each: each.known_ids() for each in waiting}
        leaves = set()
        for leaf in map(id, _leaves_among(inputs) if inputs else self._leaves(roots)):
            leaves.add(leaf)
            unseen = {each: ids for each, ids in unseen.items() if leaf not in ids}
            # The last layer is a few nodes from the loss, so the usual search ends at once.
            if not unseen and not needs_all:
                break
        is_whole = needs_all or bool(unseen)
        reached = [each for each in waiting if not is_whole or each.consider(leaves)]
        self.waiting = [each for each in waiting if each not in reached]
        self.watching += [each for each in reached if each.enter_backward(roots)]

    def _leaves(self, roots: Sequence[Any]) -> Iterator[Any]:
        yield from (root for root in roots if _node_of(root) is None)
        for node in nodes_behind(roots, self.nodes):
            if (leaf := getattr(node, "variable", None)) is not None:
                yield leaf


def nodes_behind(roots: Sequence[Any], seen: set[Any]) -> Iterator[Any]:
    """Breadth first."""
    queue = list(map(_node_of, roots))
    for node in queue:
        if node is not None and node not in seen:
            seen.add(node)
            queue += [edge[0] for edge in node.next_functions]
            yield node


def _node_of(root: Any) -> Any:
    return root.grad_fn if isinstance(root, torch.Tensor) else root.node


def _leaves_among(inputs: Sequence[Any]) -> Iterator[Any]:
    """`backward(inputs=...)` adds to those alone. An input may be given as a graph's edge."""
    return (getattr(getattr(each, "node", None), "variable", each) for each in inputs)
