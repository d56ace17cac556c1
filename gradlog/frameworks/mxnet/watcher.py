"""Works out what the process-wide hooks of a Gluon loop mean for one block."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import mxnet as mx
import numpy as np

from gradlog.capture import events
from gradlog.capture.attachment import Attachment
from gradlog.capture.events import Keys, Scaling
from gradlog.capture.model import Parameter
from gradlog.capture.norms import Norms
from gradlog.frameworks.mxnet import loss_graph
from gradlog.frameworks.mxnet.activations import ActivationWatcher
from gradlog.frameworks.mxnet.arrays import (
    Rate,
    clipping_limit,
    is_fresh,
    keeps_copies,
    plain,
    sums_in_place,
    update_counts,
    wait_on_host,
)
from gradlog.frameworks.mxnet.forward import ForwardWatcher
from gradlog.frameworks.mxnet.gluon import GluonModel, arrays_of, parameters_of, trainer_of
from gradlog.frameworks.mxnet.hooks import audience, follow_steps_of, hooks, saving
from gradlog.frameworks.mxnet.layer_values import LayerValuesWatcher
from gradlog.frameworks.mxnet.skipper import GluonSkipper
from gradlog.frameworks.watcher import Hints, Watcher, never_raises
from gradlog.kernels.future import CERTAIN, NO, Future


class GluonWatcher(Watcher[GluonModel]):
    def __init__(self, attachment: Attachment, hints: Hints) -> None:
        super().__init__(attachment, hints)
        self._activations: ActivationWatcher | None = None
        self._keys: weakref.WeakKeyDictionary[Any, Keys] = weakref.WeakKeyDictionary()
        # For each parameter, its gradient arrays and the graph's name for each context's weight.
        self._variables: weakref.WeakKeyDictionary[Parameter, tuple[Any, list[str]]]
        self._variables = weakref.WeakKeyDictionary()
        self._reached: dict[int, set[int]] = {}  # in this cycle: contexts by parameter
        self._in_pass: list[tuple[Parameter, int]] = []
        self._is_updating = False
        self._rate: Rate | None = None
        self._references: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = (
            weakref.WeakKeyDictionary()
        )
        self._thread: int | None = None  # of the last pass that reached the block
        self._layer_values = LayerValuesWatcher(attachment)
        self._forward = ForwardWatcher(attachment, self.model)
        attachment.why_no_step = self._why_no_step
        if attachment.options.skip_reasons:
            attachment.recorder.skipper = GluonSkipper(self.model)

    def start(self) -> None:
        hooks.add(self)
        saving.add(self.attachment)
        audience.add(self)
        self._forward.start()
        self._layer_values.switch(self.model.checks_layers)
        for optimizer in self.hints.optimizers:
            follow_steps_of(optimizer)
        if self.attachment.options.activations is not False:
            self._activations = ActivationWatcher(self.attachment)

    def stop(self) -> None:
        audience.remove(self)
        hooks.remove(self)
        saving.remove(self.attachment)
        self._layer_values.stop()
        self._forward.stop()
        if self._activations is not None:
            self._activations.stop()

    def known_ids(self) -> set[int | str]:
        """A Trainer's parameters go by their ids, and a graph's by their variables."""
        variables = (name for _, names in list(self._variables.values()) for name in names)
        return {*self.model.plan.name_of, *variables}

    # Backward.

    def enter_backward(self, variables: set[str], heads: Any) -> bool:
        """True if `leave_backward` is to be called. Another model's pass changes nothing here."""
        reached = [
            (parameter, context)
            for parameter in self.model.named_parameters()[1]
            for context, name in enumerate(self._variables_of(parameter))
            if name in variables
        ]
        return bool(reached and self._enter_backward(reached, variables, heads))

    @never_raises
    def _enter_backward(
        self, reached: list[tuple[Parameter, int]], variables: set[str], heads: Any
    ) -> bool:
        if not self.attachment.recorder.wants_backward():
            return False
        self._in_pass = reached
        if self._is_overwriting():
            self._report_clearing(p for p, _ in reached if p.grad_req == "write")
        own = (self._variables_of(parameter)[context] for parameter, context in reached)
        other_leaves = lambda: self.model.other_leaves(variables.difference(own))  # noqa: E731
        look = functools.partial(loss_graph.look, heads)
        self.attachment.handle(events.BackwardBegins(self._were_cleared, other_leaves, look))
        return True

    @never_raises
    def leave_backward(self, heads: Any, weights: Any) -> None:
        if self._is_overwriting():
            self._reached = {}
        reached, self._in_pass = self._in_pass, []
        for parameter, context in reached:
            self._reached.setdefault(id(parameter), set()).add(context)
        for name, gradient in self._activations.collect() if self._activations else ():
            self.attachment.handle(events.LayerGradient(name, gradient))
        select = functools.cache(self.model.select_all)
        event = events.BackwardEnded(select, losses=self._losses(heads, weights))
        self._handle(event, self._reached_in_cycle)
        self._thread = threading.get_ident()
        self._layer_values.switch(self.model.checks_layers)

    def _losses(self, heads: Any, weights: Any) -> list[Any]:
        """Backward on a vector of losses, as is usual in Gluon, starts from their sum.

        With weights, only a value for each sample is a loss, and a layer's output is none.
        """
        if not self.attachment.options.reads_norms:
            return []
        heads, weights = (
            each if isinstance(each, (list, tuple)) else [each] for each in (heads, weights)
        )
        losses = []
        with mx.autograd.pause():
            for head, weight in itertools.zip_longest(heads, weights):
                terms = plain(head).astype("float64")
                if weight is None:
                    losses.append(terms.sum())
                    self.model.is_loss_summed |= terms.size > 1
                elif terms.size == max(terms.shape[:1], default=1):
                    losses.append((terms * plain(weight).astype("float64")).sum())
        wait_on_host(losses)
        return [each for loss in losses for each in (loss, 1.0)]

    def _reached_in_cycle(self, parameter: Parameter) -> list[bool]:
        contexts = self._reached.get(id(parameter), ())
        return [context in contexts for context in range(len(arrays_of(parameter)[0]))]

    def _variables_of(self, parameter: Parameter) -> list[str]:
        weights, gradients = arrays_of(parameter)
        known = self._variables.get(parameter)
        if gradients and (known is None or known[0] is not gradients):
            names = [mx.autograd.get_symbol(weight).name for weight in weights]
            known = self._variables[parameter] = gradients, names
        return known[1] if known and gradients else []

    def _is_overwriting(self) -> bool:
        """Whether the running pass writes over gradients that no update has used."""
        # A parameter that no Trainer holds may be left to its default, beside ones that add up.
        held = [each for each in self._in_pass if trainer_of(each[0]) is not None] or self._in_pass
        return any(p.grad_req == "write" and c in self._reached.get(id(p), ()) for p, c in held)

    def _were_cleared(self, last: Norms | None) -> Future[bool]:
        if self._is_overwriting():
            return CERTAIN
        gradients = [
            plain(arrays_of(parameter)[1][context])
            for parameter in (self.model.named_parameters()[1] if self._reached else ())
            for context in self._reached.get(id(parameter), ())
            if parameter.grad_req == "add" or not self._in_pass
        ]
        if not gradients:
            return NO
        if not self.model.on_host(gradients):
            return self.model.norms(gradients).then(lambda norms: not norms.any())
        with mx.autograd.pause():  # The first that is not zero settles it.
            smallest_first = sorted(gradients, key=lambda each: each.size)
            if any((each != 0).max().asscalar() for each in smallest_first):
                return NO
        self._reached = {}
        return CERTAIN

    def before_clearing(self, parameters: Iterable[Parameter]) -> None:
        if self.attachment.recorder.has_unused_gradients:
            self.attachment.run(self._report_clearing, parameters)

    def _report_clearing(self, parameters: Iterable[Parameter]) -> None:
        if keys := frozenset(filter(None, map(self.model.plan.name_of.get, map(id, parameters)))):
            self._handle(events.Clearing(keys), self._reached_in_cycle)

    # The update.

    @never_raises
    def gradients_ready(self, optimizer: Any, scaling: Scaling, passes: int) -> bool:
        """True if the update is to be left out."""
        if not (keys := self._keys_of(optimizer)):
            return False
        rate = self._rate = Rate(optimizer)
        event = events.UpdateBegins(
            keys,
            functools.partial(self.model.select_among, keys),
            scaling,
            lambda: [rate],
            lambda own: [functools.partial(rate, each.lr_mult) for each in own],
            passes=passes,
            keeps_copies=keeps_copies(optimizer),
            other_gradients=functools.partial(self._other_gradients, optimizer),
            can_be_left_out=True,
        )
        reached = None
        if isinstance(optimizer, mx.gluon.Trainer):
            self.model.warn_if_distributed(optimizer)
            event.optimizer = self._references.setdefault(optimizer, weakref.ref(optimizer))
            event.counts = functools.partial(update_counts, optimizer.optimizer)
            event.clips_at = clipping_limit(optimizer.optimizer)
            # A Trainer passes over the gradients that backward has not marked as fresh.
            reached = lambda parameter: list(map(is_fresh, arrays_of(parameter)[0]))  # noqa: E731
        self._is_updating = not event.is_skipped
        self._handle(event, reached)
        return bool(event.left_out)

    @never_raises
    def after_allreduce(self, trainer: Any) -> None:
        if sums_in_place(trainer) and (keys := self._keys_of(trainer)):
            self.model.summed = self.model.summed | keys if self.model.summed else keys

    @never_raises
    def after_update(self, optimizer: Any) -> None:
        keys, model = self._keys_of(optimizer), self.model
        if not keys:
            return
        model.summed = frozenset() if model.summed is keys else model.summed - keys
        name_of = model.plan.name_of
        self._reached = {
            key: on for key, on in self._reached.items() if name_of.get(key) not in keys
        }
        if self._rate is not None:
            self._rate.settle()
        if self._is_updating:
            self._is_updating = False
            self.attachment.handle(events.UpdateEnded())
        self._layer_values.switch(model.checks_layers)
        if self._activations is not None:
            self._activations.forget()

    def _handle(
        self, event: events.Event, reached: Callable[[Parameter], list[bool]] | None
    ) -> None:
        self.model.reached = reached
        try:
            self.attachment.handle(event)
        finally:
            self.model.reached = None

    def _other_gradients(self, optimizer: Any) -> list[Any]:
        known = self.model.plan.name_of
        return self.model.gradients([p for p in parameters_of(optimizer) if id(p) not in known])

    def _keys_of(self, optimizer: Any) -> Keys:
        """A Trainer's own list of parameters never changes."""
        model, is_named = self.model, self.hints.names(optimizer)
        if not isinstance(optimizer, mx.gluon.Trainer):
            return model.plan.keys if is_named else frozenset()
        if self.hints.optimizers and not is_named:
            return frozenset()
        if optimizer not in self._keys:
            model.refresh()
            names = map(model.plan.name_of.get, map(id, parameters_of(optimizer)))
            keys = frozenset(filter(None, names))
            self._keys[optimizer] = keys or (model.plan.keys if is_named else keys)
            if not self._keys[optimizer]:
                self._warn_if_copies(optimizer)
        return self._keys[optimizer]

    def _warn_if_copies(self, trainer: Any) -> None:
        model = self.model
        if not self.attachment.steps.may_have_no_optimizer or self._thread != threading.get_ident():
            return
        own = model.select_trainable().parameters
        theirs = [each for each in parameters_of(trainer) if each.grad_req != "null"]
        if [each.shape for each in own] != [each.shape for each in theirs]:
            return
        ours, copies = [model.norms(model.weights(each)) for each in (own, theirs)]
        has_own_trainer = model.optimizer_exists()

        def compare() -> None:
            are_copies = np.allclose(ours.result(), copies.result(), rtol=1e-3, atol=0)
            if are_copies and not has_own_trainer.result():
                model.notices.warn(
                    "a Trainer updates copies of this block's weights, and the block's own "
                    "gradients are logged. If they are master weights, pass optimizer= and "
                    "gradient= to attach.",
                )

        self.attachment.worker.call(compare)

    def _why_no_step(self) -> str | None:
        if self._keys and not any(self._keys.values()):
            return "an optimizer stepped, but not on this model's parameters; perhaps on a copy"
        return None
