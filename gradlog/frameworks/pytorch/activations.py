"""Gradients at the outputs of a PyTorch model's layers.

One global forward hook puts a tensor hook on each output. Hooks on the modules would be pickled
with them, and `register_full_backward_hook` changes the graph.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from gradlog.capture.containment import contained
from gradlog.capture.selection import LayerNames
from gradlog.capture.source import Item
from gradlog.format.record import ACTIVATION
from gradlog.frameworks.pytorch.loop import LoopWatcher
from gradlog.frameworks.pytorch.shards import local


def tensors_in(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, (Mapping, list, tuple)):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(part)


def _whole_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Private API: the tensor of which this is a view, if they have the same elements."""
    base = tensor._base
    is_whole = base is not None and base.numel() == tensor.numel() and base.grad_fn is not None
    return base if is_whole else None


class ActivationWatcher:
    def __init__(self, loop: LoopWatcher) -> None:
        self.attachment = loop.attachment
        self.called: set[str] = set()
        self._loop = loop
        self._names = LayerNames(self.attachment.source, self.attachment.options)
        # It warns that such hooks fire once more, for the wrapper, which is not one of our layers.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        self._handle = nn.modules.module.register_module_forward_hook(self._on_forward)

    def stop(self) -> None:
        self._handle.remove()

    def _on_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if not self.attachment.delivery.is_inherited:
            self._watch(module, output)

    @contained
    def _watch(self, module: nn.Module, output: Any) -> None:
        attachment = self.attachment
        if torch.jit.is_tracing() or not attachment.may_log_next():
            return
        name = self._names.find(module, attachment.steps.upcoming)
        if name is not None:
            self.called.add(name)
            for tensor in {id(each): each for each in tensors_in(output)}.values():
                if tensor.requires_grad:
                    self._hook(name, tensor)

    def _hook(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.grad_fn is None:  # a leaf outlives the step, and so would its hook
            return
        reached_view = False

        def on_output(gradient: torch.Tensor | None) -> None:
            nonlocal reached_view
            reached_view = True
            self._take(name, gradient)

        def on_base(gradient: torch.Tensor | None) -> None:
            nonlocal reached_view
            if not reached_view:
                self._take(name, gradient)
            reached_view = False

        tensor.register_hook(on_output)
        # A later in-place change takes a view's hook out of the graph, but not its base's.
        base = _whole_base(tensor)
        if base is not None:
            base.register_hook(on_base)

    @contained
    def _take(self, name: str, gradient: torch.Tensor | None) -> None:
        # `autograd.grad`, as for a gradient penalty, also runs hooks but trains nothing.
        if gradient is not None and self._loop.in_backward:
            self.attachment.activation([Item(ACTIVATION, name, local(gradient))])
