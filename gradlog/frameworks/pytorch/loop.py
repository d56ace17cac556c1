"""Works out what the process-wide events of a PyTorch loop mean for one model."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from gradlog.capture.attachment import Attachment
from gradlog.capture.containment import contained
from gradlog.capture.source import Scaling
from gradlog.frameworks.pytorch import hooks
from gradlog.frameworks.pytorch.shards import local

if TYPE_CHECKING:
    from gradlog.frameworks.pytorch.source import TorchSource


class _Mark(NamedTuple):
    """Changes when a gradient is replaced or written to, or its parameter is."""

    gradient: int
    gradient_version: int
    parameter_version: int


def _mark(parameter: torch.Tensor) -> _Mark | None:
    """Private API: version counters tell of in-place changes without a look at the values."""
    gradient = parameter.grad
    if gradient is None:
        return None
    return _Mark(id(gradient), gradient._version, parameter._version)


def parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class _Membership(NamedTuple):
    optimizer: weakref.ref[Any]
    shape: tuple[int, int]  # a cheap sign that the optimizer's parameters have changed
    keys: frozenset[int]


class LoopWatcher:
    def __init__(self, source: TorchSource, attachment: Attachment) -> None:
        self.attachment = attachment
        self.in_backward = False
        self._source = source
        self._memberships: dict[int, _Membership] = {}
        self._model_keys: tuple[int | None, set[int]] | None = None
        self._open_steps: list[tuple[int, frozenset[int]]] = []
        self._passes_in_step = 0
        self._read_too_early = False  # were a backward pass to follow within this step
        self._before: dict[int, _Mark | None] = {}
        self._after: dict[int, _Mark] = {}

    @contained
    def enter_step(self, optimizer: Any, has_closure: bool = False) -> bool:
        """True if `after_closure` is to be called."""
        keys = self._keys_of(optimizer)
        if self._open_steps:
            if hooks.steps_on_stack() < 2:  # an earlier step raised
                self._open_steps.clear()
            # A wrapper or subclass passes the same update on to an inner `step`.
            elif any(not keys.isdisjoint(outer) for _, outer in self._open_steps):
                keys = frozenset()
        if keys and not self._is_supported():
            keys = frozenset()
        self._passes_in_step = 0
        self._open_steps.append((id(optimizer), keys))
        if keys and not has_closure:
            self._gradients_ready(optimizer, keys)
        return has_closure and bool(keys)

    @contained
    def after_closure(self, optimizer: Any) -> None:
        self._gradients_ready(optimizer, self._keys_of(optimizer))

    def leave_step(self, optimizer: Any) -> None:
        while self._open_steps:
            identity, keys = self._open_steps.pop()
            if identity == id(optimizer):
                self._read_too_early &= not keys
                if keys and self.attachment.is_capturing:
                    self._after_update(optimizer)
                return

    def _gradients_ready(self, optimizer: Any, keys: frozenset[int]) -> None:
        self._read_too_early = not self._passes_in_step
        self.attachment.before_update(
            keys, lambda: parameters_of(optimizer), hooks.scaling_of(optimizer), hooks.in_backward()
        )

    @contained
    def _after_update(self, optimizer: Any) -> None:
        self.attachment.after_update(lambda: parameters_of(optimizer))

    @contained
    def enter_backward(self) -> bool:
        """True if `leave_backward` is to be called."""
        self._passes_in_step += 1
        if self._read_too_early and self._open_steps and hooks.steps_on_stack():
            self.attachment.notices.warn(
                "own backward",
                "the optimizer runs backward itself, outside its closure. What is logged is the "
                "gradient from before that pass.",
            )
        if not self.attachment.before_backward() or not self._is_supported():
            return False
        parameters = {id(each): each for _, each in self._source.parameters()}
        self._before = {key: _mark(each) for key, each in parameters.items()}
        if self._after and self._were_cleared(parameters):
            self._after = {}
            self.attachment.gradients_cleared()
        self.in_backward = True
        return True

    @contained
    def leave_backward(self, returned: bool, scaling: Scaling) -> None:
        self.in_backward = False
        marks = {id(each): mark for _, each in self._source.parameters() if (mark := _mark(each))}
        # Another model's backward pass leaves these gradients alone.
        reached = any(mark[:2] != (self._before.get(key) or ())[:2] for key, mark in marks.items())
        self._source.refresh()
        if returned and (reached or self._source.in_lockstep):
            # FSDP2 has other parameters in place until backward ends, so only now can we tell.
            was_hidden = self._after and self._before.keys().isdisjoint(self._after)
            if was_hidden and not self.attachment.has_optimizer and not self._were_added_to(marks):
                self.attachment.gradients_cleared()
            self._after = marks
            self.attachment.after_backward(scaling)
        else:
            self.attachment.backward_passed_by()

    def edited_since_backward(self, parameters: Mapping[int, torch.Tensor]) -> list[int] | None:
        writes = {}
        for key, parameter in parameters.items():
            then, now = self._after.get(key), _mark(parameter)
            if now is not None:
                replaced = then is None or then.gradient != now.gradient
                written = now.gradient_version - (then.gradient_version if then else 0)
                writes[key] = sys.maxsize if replaced else written
        if not any(writes.values()):
            return None
        # Clipping and unscaling write to every gradient alike.
        fewest = min(writes.values())
        return [key for key, count in writes.items() if count > fewest]

    def _were_cleared(self, parameters: Mapping[int, torch.nn.Parameter]) -> bool:
        known = [key for key in self._after if key in parameters]
        if not known:
            return False
        written = []
        for key in known:
            now, then = self._before[key], self._after[key]
            if now is None or now._replace(gradient_version=then.gradient_version) != then:
                return True
            if now != then:
                written.append(key)
        if self._source.in_lockstep:  # ranks must agree, and their values differ
            return bool(written)
        if written:  # zeroed, or only clipped; on a device it is not worth a wait to tell
            return not parameters[written[0]].is_cpu or self._are_zero(parameters, written, True)
        # `grad.data.zero_()` leaves no mark.
        return not self.attachment.has_optimizer and self._are_zero(parameters, known, False)

    def _were_added_to(self, marks: Mapping[int, _Mark]) -> bool:
        pairs = ((then, marks.get(key)) for key, then in self._after.items())
        return any(now and now.gradient == then.gradient and now > then for then, now in pairs)

    def _are_zero(
        self, parameters: Mapping[int, torch.nn.Parameter], keys: list[int], if_sparse: bool
    ) -> bool:
        """The first gradient that is not zero settles it, so the smallest go first."""
        gradients = (self._source.gradient(parameters[key]) for key in keys)
        dense = [local(g) for g in gradients if getattr(g, "layout", None) == torch.strided]
        return not any(g.any() for g in sorted(dense, key=torch.numel)) if dense else if_sparse

    def _keys_of(self, optimizer: Any) -> frozenset[int]:
        """The ids of this model's parameters in the optimizer, cached for unlogged steps."""
        groups = optimizer.param_groups
        shape = (len(groups), len(groups[-1]["params"]) if groups else 0)
        known = self._memberships.get(id(optimizer))
        if known is not None and known.shape == shape and known.optimizer() is optimizer:
            return known.keys
        own = set(map(id, parameters_of(optimizer)))
        # With an optimizer per parameter, one walk of the model serves them all.
        step = self.attachment.steps.current
        if (
            self._model_keys is None
            or self._model_keys[0] != step
            or not own <= self._model_keys[1]
        ):
            self._model_keys = step, {id(each) for _, each in self._source.parameters()}
            self._source.refresh()
        keys = frozenset(own & self._model_keys[1])
        self.attachment.saw_foreign_optimizer |= not keys
        memberships, identity = self._memberships, id(optimizer)
        reference = weakref.ref(optimizer, lambda _: memberships.pop(identity, None))
        memberships[identity] = _Membership(reference, shape, keys)
        return keys

    def _is_supported(self) -> bool:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self.attachment.notices.warn(
                "CUDA graph",
                "steps inside a CUDA graph are not logged, as its replays run no Python. "
                "Call logger.log(model, step) after a replay.",
            )
            return False
        if self.attachment.has_optimizer:
            return True
        self._source.enrol()
        return self._source.model() is not None and not self._source.is_under_deepspeed()
