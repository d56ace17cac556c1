"""A PyTorch model's tensors."""

from __future__ import annotations

import gc
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gradlog.capture.attachment import Attachment
from gradlog.capture.rows import Entry
from gradlog.capture.source import Item, Reading, Role, Source, known_finite
from gradlog.format.record import Skip, skip
from gradlog.frameworks.pytorch import hooks, names, shards
from gradlog.frameworks.pytorch.activations import ActivationWatcher
from gradlog.frameworks.pytorch.loop import LoopWatcher, parameters_of
from gradlog.frameworks.pytorch.replicas import Election, is_distributed, spans_all_ranks
from gradlog.kernels.pytorch import kernels

_FROZEN, _NO_GRADIENT = skip("frozen"), skip("no_gradient")


class TorchSource(Source):
    def __init__(self, model: nn.Module) -> None:
        is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
        self._is_replicated = is_ddp and spans_all_ranks(model.process_group)
        model = names.unwrap(model)
        super().__init__(model)
        is_container = type(model) in (nn.ModuleDict, nn.ModuleList, nn.Sequential)
        parts = model.named_children() if is_container else ()
        self._parts = {name: weakref.ref(each) for name, each in parts}
        self._watcher: LoopWatcher | None = None
        self._activations: ActivationWatcher | None = None
        self._election: Election | None = None
        self._under_deepspeed = False

    def model(self) -> Any:
        model = super().model()
        if model is not None or not self._parts:
            return model
        # In `attach(nn.ModuleDict(...))` the container is dropped at once, and its parts train on.
        stand_in = nn.Module()
        for name, part in self._parts.items():
            stand_in.add_module(name, part())
        return stand_in if all(part() is not None for part in self._parts.values()) else None

    def has_gradients(self) -> bool:
        return any(each.grad is not None for _, each in self.parameters())

    def prepare(self, all_ranks: bool, warn: Callable[[str, str], None]) -> None:
        super().prepare(all_ranks, warn)
        self.refresh()

    def refresh(self) -> None:
        """Notices sharding, which may be applied after `attach`."""
        if self.all_ranks and not self.in_lockstep:
            self.in_lockstep = any(shards.is_dtensor(each) for _, each in self.parameters())

    def parameters(self) -> list[tuple[str, nn.Parameter]]:
        model = self.model()
        return [] if model is None else names.named_parameters(model)

    def layers(self) -> list[tuple[str, Any, bool]]:
        model = self.model()
        modules = [] if model is None else names.named_modules(model)
        return [(name, module, names.is_layer(module)) for name, module in modules]

    def untrainable(self, parameter: nn.Parameter) -> Skip | None:
        return None if parameter.requires_grad else _FROZEN

    def gradient(self, parameter: nn.Parameter) -> torch.Tensor | Skip:
        gradient = parameter.grad
        if gradient is None:
            return skip("uninitialized") if nn.parameter.is_lazy(parameter) else _NO_GRADIENT
        return _readable(gradient)

    def weight(self, parameter: nn.Parameter) -> torch.Tensor | Skip:
        return skip("uninitialized") if nn.parameter.is_lazy(parameter) else _readable(parameter)

    def copy(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.detach().clone()

    def difference(self, weight: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        return copy.neg_().add_(weight.detach())

    def read(self, items: Sequence[Item], bins: int | None = None) -> Reading:
        with torch.no_grad():
            if is_distributed():
                return shards.read(items, bins, self.all_ranks, self.warn)
            return shards.read_whole(items, bins)

    def known_finite(self, items: Sequence[Item]) -> bool:
        if self.in_lockstep:
            return shards.known_finite_everywhere(items)
        tensors = [shards.local(item.value) for item in items if not isinstance(item.value, Skip)]
        return known_finite(kernels, tensors)

    def on_host(self, parameter: nn.Parameter) -> bool:
        return parameter.is_cpu

    def listen(self, attachment: Attachment) -> None:
        self._watcher = LoopWatcher(self, attachment)
        hooks.hook_optimizers()
        hooks.watchers.add(self._watcher)
        if attachment.options.activations:
            self._activations = ActivationWatcher(self._watcher)
        self.enrol()

    def stop(self) -> None:
        if self._watcher is not None:
            hooks.watchers.remove(self._watcher)
        if self._activations is not None:
            self._activations.stop()

    def enrol(self) -> None:
        """Makes this rank known to the others. The process group may start after `attach`."""
        if self._election is None and self._watcher is not None and is_distributed():
            attachment = self._watcher.attachment
            own = [name for name, _ in self.parameters()]
            self._election = Election(attachment.name, attachment.delivery.sink.directory, own)

    def elect(self, entries: Callable[[], list[Entry]]) -> Role:
        if self._election is not None:
            role = self._election.decide(entries(), self._is_replicated)
        elif is_distributed():  # `log` on a model that is not attached: whoever calls writes
            rank = torch.distributed.get_rank()
            role = Role(replica=self.all_ranks and self._is_replicated and rank > 0, rank=rank)
        else:
            return Role()
        if self.all_ranks and not all(shards.is_first_on_mesh(p) for _, p in self.parameters()):
            return Role(replica=True, rank=role.rank)
        return role

    def optimizer_exists(self) -> bool:
        keys = {id(each) for _, each in self.parameters()}
        return any(
            not keys.isdisjoint(map(id, parameters_of(each)))
            for each in gc.get_objects()
            if issubclass(type(each), torch.optim.Optimizer) and "param_groups" in vars(each)
        )

    def edited_since_backward(self, parameters: Mapping[int, nn.Parameter]) -> list[int] | None:
        assert self._watcher is not None
        edited = self._watcher.edited_since_backward(parameters)
        return [] if edited is None and self.in_lockstep else edited

    def why_unseen(self, layer: str) -> str:
        ran_in_python = self._activations is not None and layer in self._activations.called
        if ran_in_python:
            return "no gradient reached its output"
        return "it did not run, or ran inside a compiled or scripted region"

    def is_under_deepspeed(self) -> bool:
        """DeepSpeed keeps gradients in buffers of its own, so `.grad` would give wrong numbers."""
        if "deepspeed" in sys.modules:
            self._under_deepspeed |= _driven_by_deepspeed(self.parameters())
        if self._under_deepspeed:
            self.warn(
                "nothing to log",
                "DeepSpeed keeps gradients in its own buffers, so nothing is logged for this "
                "model: no gradient, weight or activation. DDP and FSDP2 are supported.",
            )
        return self._under_deepspeed


def _driven_by_deepspeed(parameters: list[tuple[str, nn.Parameter]]) -> bool:
    """Private API: ZeRO marks its parameters. Without ZeRO, the engine calls backward itself."""
    callers = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(name.startswith("deepspeed.") for name in callers) or any(
        hasattr(each, "_hp_mapping") or hasattr(each, "ds_id") for _, each in parameters
    )


def _readable(tensor: torch.Tensor) -> torch.Tensor | Skip:
    if tensor.is_meta:
        return skip("unreadable", "it is on the meta device")
    if type(tensor) not in (torch.Tensor, nn.Parameter) and not shards.has_plain_values(tensor):
        return skip("unreadable", f"{type(tensor).__name__} does not expose its values")
    return tensor if tensor.numel() else skip("empty")
