"""Works out what the process-wide events of a Gluon loop mean for one block."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import mxnet as mx

from gradlog.capture.attachment import Attachment
from gradlog.capture.containment import contained
from gradlog.capture.source import Scaling
from gradlog.frameworks.mxnet.activations import ActivationWatcher
from gradlog.frameworks.mxnet.arrays import NDArray, is_fresh, plain, set_fresh, sums_in_place
from gradlog.frameworks.mxnet.hooks import parameters_of

if TYPE_CHECKING:
    from gradlog.frameworks.mxnet.gluon import GluonSource

Parameter = Any


def arrays_of(parameter: Parameter) -> tuple[list[NDArray], list[NDArray]]:
    """Private API: the weights and gradients per context. The public getters raise too often."""
    return parameter._data or [], parameter._grad or []


def trainer_of(parameter: Parameter) -> Any:
    """Private API: the Trainer that was last given this parameter."""
    trainer = parameter._trainer
    return trainer() if isinstance(trainer, weakref.ref) else trainer


class LoopWatcher:
    def __init__(
        self, source: GluonSource, attachment: Attachment, activations: ActivationWatcher | None
    ) -> None:
        self.attachment, self.activations = attachment, activations
        self.summed: frozenset[int] = frozenset()  # between a Trainer's allreduce and its update
        self._source = source
        self._keys: weakref.WeakKeyDictionary[Any, frozenset[int]] = weakref.WeakKeyDictionary()
        self._reached: dict[int, set[int]] = {}  # in this cycle: contexts by parameter
        self._saved_flags: list[tuple[Parameter, int, NDArray, bool]] = []
        self._reach: Callable[[Parameter], list[bool]] | None = None

    def reached(self, parameter: Parameter) -> list[bool] | None:
        """Per context, whether the gradient is new. None outside the loop's own events."""
        return None if self._reach is None else self._reach(parameter)

    @contained
    def gradients_ready(self, trainer: Any, scaling: Scaling) -> None:
        keys = self._keys_of(trainer)
        if not keys:
            return
        self._source.warn_if_distributed(trainer)
        self._reach = lambda parameter: list(map(is_fresh, arrays_of(parameter)[0]))
        try:
            self.attachment.before_update(keys, lambda: parameters_of(trainer), scaling)
        finally:
            self._reach = None

    @contained
    def after_allreduce(self, trainer: Any) -> None:
        if sums_in_place(trainer):
            keys = self._keys_of(trainer)
            self.summed = self.summed | keys if self.summed else keys

    @contained
    def after_update(self, trainer: Any) -> None:
        keys = self._keys_of(trainer)
        if keys:
            self.summed = frozenset() if self.summed is keys else self.summed - keys
            self._reached = {key: on for key, on in self._reached.items() if key not in keys}
            self.attachment.after_update(lambda: parameters_of(trainer))
            if self.activations is not None:
                self.activations.forget()

    @contained
    def enter_backward(self) -> bool:
        """True if `leave_backward` is to be called."""
        if not self.attachment.before_backward():
            return False
        parameters = {id(each): each for _, each in self._source.parameters()}
        if self._were_zeroed(parameters):
            self._end_cycle()
        # Lowering the flags shows which arrays this very pass reaches.
        self._saved_flags = [
            (parameter, context, array, is_fresh(array))
            for parameter in parameters.values()
            if parameter.grad_req != "null"
            for context, array in enumerate(arrays_of(parameter)[0])
        ]
        for _, _, array, _ in self._saved_flags:
            set_fresh(array, False)
        return True

    @contained
    def leave_backward(self) -> None:
        saved, self._saved_flags = self._saved_flags, []
        reached = [(each, context) for each, context, array, _ in saved if is_fresh(array)]
        for _, _, array, was_fresh in saved:
            if was_fresh:
                set_fresh(array, True)
        hidden = self.activations.collect() if self.activations is not None else []
        if not reached:
            return
        if any(p.grad_req == "write" and c in self._reached.get(id(p), ()) for p, c in reached):
            self._end_cycle()  # the last gradients have been overwritten
        for parameter, context in reached:
            self._reached.setdefault(id(parameter), set()).add(context)
        if hidden:
            self.attachment.activation(hidden)
        self._reach = lambda each: [
            context in self._reached.get(id(each), ()) for context in range(len(arrays_of(each)[0]))
        ]
        try:
            self.attachment.after_backward()
        finally:
            self._reach = None

    def _end_cycle(self) -> None:
        self._reached = {}
        self.attachment.gradients_cleared()

    def _were_zeroed(self, parameters: dict[int, Parameter]) -> bool:
        """Whether the gradients that add up were cleared. The first that is not zero settles it."""
        gradients = [
            plain(arrays_of(parameters[key])[1][context])
            for key, contexts in self._reached.items()
            if key in parameters and parameters[key].grad_req == "add"
            for context in contexts
        ]
        if self.attachment.has_optimizer and any(g.context.device_type == "gpu" for g in gradients):
            return False  # not worth a wait
        with mx.autograd.pause():
            smallest_first = sorted(gradients, key=lambda each: each.size)
            return bool(gradients) and not any((g != 0).max().asscalar() for g in smallest_first)

    def _keys_of(self, trainer: Any) -> frozenset[int]:
        """The ids of this block's parameters in the Trainer, whose own list never changes."""
        if trainer not in self._keys:
            own = {id(each) for _, each in self._source.parameters()}
            self._keys[trainer] = frozenset(own.intersection(map(id, parameters_of(trainer))))
            self.attachment.saw_foreign_optimizer |= not self._keys[trainer]
        return self._keys[trainer]
