"""Works out what the process-wide hooks of a PyTorch loop mean for one model."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradlog.attachment.attachment import Attachment
from gradlog.capture.model import Values
from gradlog.capture.reading import Number
from gradlog.frameworks.pytorch import search, sources
from gradlog.frameworks.pytorch.activations import ActivationWatcher
from gradlog.frameworks.pytorch.backward import BackwardEvents
from gradlog.frameworks.pytorch.calls import StepCall
from gradlog.frameworks.pytorch.hooks import follow_steps_of, hooks
from gradlog.frameworks.pytorch.model import TorchModel
from gradlog.frameworks.pytorch.optimizers import Membership, Optimizers, Relation
from gradlog.frameworks.pytorch.passes import in_backward
from gradlog.frameworks.watcher import Hints, Watcher, never_raises
from gradlog.loop import events
from gradlog.loop.events import Scaling

# Gradients that differ by less are taken for the same, rounded to another type.
_SAME_NORM = 0.01


class _Update:
    """One model's part in one call of `step`."""

    __slots__ = ("event", "is_handed_on", "is_super_call", "membership", "outer", "scaling")

    def __init__(self, membership: Membership, scaling: Scaling, outer: _Update | None) -> None:
        self.membership, self.scaling, self.outer = membership, scaling, outer
        self.is_super_call = outer is not None and outer.membership is membership
        self.event: events.UpdateBegins | events.UpdateSkipped | None = None  # that this call ends
        self.is_handed_on = False  # to an inner optimizer


class TorchWatcher(Watcher[TorchModel]):
    def __init__(self, attachment: Attachment, hints: Hints) -> None:
        super().__init__(attachment, hints)
        self._optimizers = Optimizers(self.model, hints)
        self._backward = BackwardEvents(attachment, self.model)
        self._activations: ActivationWatcher | None = None
        self._had_gradients = self.model.has_gradients()
        self._under_deepspeed = False
        # For loops in which what backward leaves may not be what is applied.
        self._backward_norm: Number | None = None
        self._suspects: set[int] | None = None
        attachment.why_no_step = self._why_no_step

    def start(self) -> None:
        hooks.add(self)
        for optimizer in self.hints.optimizers:
            follow_steps_of(optimizer)
        if self.attachment.options.activations is not False:
            self._activations = ActivationWatcher(self.attachment, self.model, self._backward)
        self._enrol()

    def stop(self) -> None:
        hooks.remove(self)
        if self._activations is not None:
            self._activations.stop()

    # Backward. Any thread may call the first four, which touch no tensor.

    def follows_passes(self) -> bool:
        return self.attachment.uses_backward or self.is_exploring()

    def is_exploring(self) -> bool:
        return self.attachment.is_exploring and not self.attachment.is_idle

    def known_ids(self) -> Any:
        return self.model.plan.name_of

    def consider(self, leaves: set[int]) -> bool:
        if self.is_exploring():
            self._optimizers.leaves.append(leaves)
        parameters = self.model.named_parameters()[1]
        if not leaves.isdisjoint(map(id, parameters)):
            return True
        self.model.plan_changed(parameters)
        return self.model.is_sharded

    @never_raises
    def enter_backward(self) -> bool:
        attachment = self.attachment
        if not (attachment.uses_backward and attachment.wants_backward() and self._is_supported()):
            return False
        self._backward.enter()
        loop = attachment.no_optimizer
        if loop is not None and loop.updates_by_hand and self._suspects is None:
            self._find_suspects()
        return True

    @never_raises
    def leave_backward(self, returned: bool, scaling: Scaling) -> None:
        attachment, self._backward_norm = self.attachment, None
        is_in_doubt = self.is_exploring() or self._suspects or not self._optimizers.updates
        if self._backward.leave(returned, scaling) and is_in_doubt and attachment.may_log_next():
            gradients = self.model.gradients(self.model.named_parameters()[1])
            self._backward_norm = self._joint_norm(gradients, scaling.loss_scale)

    def passed_by(self) -> None:
        if self._activations is not None:
            self._activations.passed_by()

    # The update.

    def enter_step(self, call: StepCall, scaling: Callable[[], Scaling]) -> None:
        optimizer, hints = call.optimizer, self.hints
        if hints.optimizers:
            is_wanted = hints.names(optimizer)
        else:
            is_wanted = call.through_scaler or isinstance(optimizer, torch.optim.Optimizer)
        if is_wanted or id(optimizer) in (self._suspects or ()):
            self._enter_step(call, scaling, is_wanted)

    @never_raises
    def _enter_step(self, call: StepCall, scaling: Callable[[], Scaling], is_wanted: bool) -> None:
        if not is_wanted:
            self._check_suspect(call.optimizer)
            return
        outer = self._outer_update(call)
        has_backward = self._backward.thread == threading.get_ident()
        may_hold_copies = has_backward and self.attachment.is_exploring
        membership = self._optimizers.membership(call.optimizer, may_hold_copies, outer is not None)
        if membership.relation is Relation.UNCLEAR and self.hints.gradients is None:
            self._check_unclear(call.optimizer, scaling())
        if not membership.keys or not self._is_supported():
            return
        if not membership.steps_alone and not membership.steps_handed_on:
            follow_steps_of(call.optimizer)
        if outer is not None and outer.membership.keys.isdisjoint(membership.keys):
            outer = None
        call.updates[self] = _Update(membership, scaling(), outer)

    @never_raises
    def gradients_ready(self, call: StepCall) -> None:
        update: _Update = call.updates[self]
        membership, overflow = update.membership, update.scaling.overflow
        # An optimizer that is known to hand its update on is read at the inner step alone.
        waits = membership.steps_handed_on and not update.is_super_call
        if update.is_handed_on or (waits and not (isinstance(overflow, float) and overflow)):
            return
        begun, ender, outer = None, update, update.outer
        while outer is not None:
            outer.is_handed_on |= membership.keys >= outer.membership.keys
            ender = outer if outer.is_handed_on else ender
            begun, outer = begun or outer.event, outer.outer
        if isinstance(begun, events.UpdateSkipped):
            return
        self._optimizers.updates += 1
        select = functools.partial(self._optimizers.select, call.optimizer, membership)
        event = events.update_event(
            membership.keys, select, update.scaling, begun is not None, in_backward()
        )
        if begun is None:
            ender.event = event
        self.attachment.handle(event)

    @never_raises
    def leave_step(self, call: StepCall) -> None:
        update: _Update = call.updates[self]
        membership, event = update.membership, update.event
        if isinstance(event, events.UpdateSkipped):
            return
        if event is not None:
            self.attachment.handle(events.UpdateEnded(event.select))
        if not update.is_super_call:
            membership.steps_handed_on += update.is_handed_on
            membership.steps_alone += not update.is_handed_on
        if call.backward_passes or membership.steps_handed_on:
            self._review(call, update)

    def _outer_update(self, call: StepCall) -> _Update | None:
        outer = call.outer
        while outer is not None and self not in outer.updates:
            outer = outer.outer
        return None if outer is None else outer.updates[self]

    # Setups in which the right gradient cannot be told.

    def _review(self, call: StepCall, update: _Update) -> None:
        membership, warn = update.membership, self.attachment.notices.warn
        name = type(call.optimizer).__name__
        if membership.steps_handed_on and membership.steps_alone:
            warn(
                "optimizer",
                f"{name}.step does not always call its inner optimizer. From now on only the "
                "inner one's steps are logged. To choose, pass optimizer= to attach.",
            )
        elif update.is_handed_on or call.backward_passes == call.passes_when_ready:
            return
        elif not call.passes_when_ready:
            warn(
                "optimizer",
                "the optimizer runs backward itself, outside its closure. What is logged is the "
                "gradient from before that pass. If it applies the gradient through another "
                "optimizer, pass that one as optimizer= to attach.",
            )
        elif not isinstance(call.optimizer, torch.optim.LBFGS):
            warn(
                "optimizer",
                f"{name}.step runs its closure more than once, and the first gradient is logged. "
                "If it applies a later one through another optimizer, pass that one as "
                "optimizer= to attach.",
            )

    def _check_unclear(self, optimizer: Any, scaling: Scaling) -> None:
        if self.hints.names(optimizer):
            gradients = self.model.gradients(self.model.named_parameters()[1])
            ours = (
                self._joint_norm(gradients, scaling.divisor)
                if self.attachment.may_log_next()
                else None
            )
        else:
            ours = self._backward_norm if self.attachment.no_optimizer else None
        theirs = sources.dot_grad(search.parameters_of(optimizer))
        if ours is not None and _differ(ours(), self._joint_norm(theirs, scaling.divisor)()):
            self.attachment.distrust_backward()
            self._optimizers.ignore(optimizer)
            self.attachment.notices.warn(
                "optimizer",
                f"{type(optimizer).__name__} updates tensors that are not this model's "
                "parameters, with other gradients than the model's own, so nothing is logged. If "
                "they are master weights, pass optimizer= and gradient= to attach.",
            )

    def _find_suspects(self) -> None:
        """An object that is no `Optimizer` may be making the updates that seem made by hand."""
        trainable = self.model.select_trainable().parameters
        wanted = trainable and self.attachment.options.when == "update"
        suspects = search.stepping_holders(trainable[-1]) if wanted else []
        self._suspects = set(map(id, suspects))
        for each in suspects:
            follow_steps_of(each)

    def _check_suspect(self, suspect: Any) -> None:
        ours, self._backward_norm = self._backward_norm, None
        if ours is None or self.attachment.no_optimizer is None:
            return
        now = self._joint_norm(self.model.gradients(self.model.named_parameters()[1]), 1.0)()
        if now and _differ(ours(), now):
            self.attachment.notices.warn(
                "optimizer",
                f"the gradients are changed between backward and {type(suspect).__name__}.step, "
                "and are logged as backward left them. To log what that step receives, pass "
                "optimizer= to attach.",
            )

    def _joint_norm(self, gradients: Values, scale: events.Scalar) -> Number:
        # A tied parameter is listed under each of its names.
        norms = self.model.norms(list({id(each): each for each in gradients}.values()))
        divisor = self.model.number(scale)
        return lambda: float(np.linalg.norm(norms.result())) / (divisor() or 1.0)

    def _is_supported(self) -> bool:
        warn = self.attachment.notices.warn
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            warn(
                "CUDA graph",
                "steps inside a CUDA graph are not logged, as its replays run no Python. "
                "Call logger.log(model, step) after a replay.",
            )
            return False
        if self._optimizers.updates:
            return True
        self._enrol()
        self._under_deepspeed |= self.model.is_under_deepspeed()
        if self._under_deepspeed:
            warn(
                "nothing to log",
                "DeepSpeed keeps gradients in its own buffers, so nothing is logged for this "
                "model: no gradient, weight or activation. DDP and FSDP2 are supported.",
            )
        return self.model.get() is not None and not self._under_deepspeed

    def _enrol(self) -> None:
        self.model.enrol(self.attachment.name, self.attachment.writer.sink.directory)

    def _why_no_step(self) -> str | None:
        if self._optimizers.saw_foreign:
            return "an optimizer stepped, but not on this model's parameters; perhaps on a copy"
        if self._had_gradients or not self.model.has_gradients():
            return None
        if self.hints.optimizers:
            return "the model has gradients, but what was passed as optimizer= has not stepped"
        return "the model has gradients, but no backward or optimizer was seen; call log(net)"


def _differ(first: float, second: float) -> bool:
    """An overflow is no difference."""
    return math.isfinite(first + second) and not math.isclose(first, second, rel_tol=_SAME_NORM)
