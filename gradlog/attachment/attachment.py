"""Passes each event of a model's loop to its step tracker and its measures."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gradlog.attachment.publisher import Publisher
from gradlog.attachment.turns import Turns
from gradlog.capture.model import LoopError, Model, Selection
from gradlog.capture.pending import PendingRecord
from gradlog.capture.reading import Number
from gradlog.format.sketch import Floats
from gradlog.kernels.future import Future
from gradlog.loop import events
from gradlog.loop.events import UNSCALED, Scalar, Scaling
from gradlog.loop.no_optimizer import NoOptimizerLoop
from gradlog.loop.tracker import State, Step, StepTracker
from gradlog.measures import measures_for
from gradlog.measures.measure import Backward, Update
from gradlog.writers.background import BackgroundWriter

# How long a flush from another thread lets the step in progress run before writing what it has.
STEP_PATIENCE_SECONDS = 0.5


class Attachment:
    """`handle` and the methods before it must be called through `run`."""

    def __init__(self, model: Model, name: str | None, writer: BackgroundWriter) -> None:
        self.model, self.name, self.writer = model, name, writer
        self.options = options = model.options
        self.notices = model.notices
        # Set by the framework: why no step was seen although training went on.
        self.why_no_step: Callable[[], str | None] = lambda: None
        own_step = options.step and functools.partial(_whole_step, options.step, model)
        self.tracker = StepTracker(options.every, options.start_step, own_step)
        self.publisher = Publisher(model, name, writer)
        self.thread = threading.current_thread()  # the one that last reported an event
        # Set until an optimizer is seen or named.
        self.no_optimizer: NoOptimizerLoop[PendingRecord] | None = None
        self._expect_no_optimizer(options.start_step)
        self._turns = Turns(self._abandon_step)
        self._measures = measures_for(model)
        self._uses_backward = any(each.uses_backward for each in self._measures)
        self._uses_every_step = any(each.uses_every_step for each in self._measures)
        self._record: PendingRecord | None = None  # of the step in progress
        self._tentative: list[PendingRecord] = []
        self._first_weights: Future[Floats] | None = None
        self._backward_step: int | None = None  # of a pass that no update has followed yet
        self._device_overflows: Scalar = 0.0
        self._is_scaled = False

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` for the training loop. An error becomes one warning and a None."""
        result = self._turns.run(function, *args)
        self.writer.hold_back()
        return result

    def request(self, action: Callable[[], object]) -> None:
        """Runs `action` between two events. Any thread, signal handler or finaliser may ask."""
        self._turns.request(action)

    @property
    def is_idle(self) -> bool:
        """Nothing can be written, and no other rank depends on this one reading."""
        return (self.publisher.is_silent or self.writer.failed) and not self.model.uses_collectives

    @property
    def uses_backward(self) -> bool:
        """Whether any backward pass may be wanted. It touches nothing, so any thread may ask."""
        return (self._uses_backward or self.no_optimizer is not None) and not self.is_idle

    @property
    def is_exploring(self) -> bool:
        """Whether the kind of loop is still unknown."""
        if self.no_optimizer is not None:
            return not self.no_optimizer.updates_by_hand
        return self.tracker.steps_begun < 2

    def may_log_next(self) -> bool:
        return not self.is_idle and self.tracker.may_log_next()

    def wants_backward(self) -> bool:
        """Whether the pass that is about to run is to be reported."""
        if self.no_optimizer is not None or self._uses_every_step or self.may_log_next():
            return True
        return any(each.is_holding() for each in self._measures)

    def expect_optimizer(self) -> None:
        """From now on only optimizers make steps."""
        loop, self.no_optimizer = self.no_optimizer, None
        if loop is None:
            return
        self._record = self._first_weights = None
        self._tentative = []
        self.tracker.restart(loop.first_unwritten)
        self.tracker.has_optimizer = True
        for record in [] if self._is_scaled else loop.take():
            # No update used these gradients, so write them only if they held NaN or inf.
            record.keep_only_alarms()
            record.step = record.step if self.options.step else self.tracker.upcoming
            self._publish(record)

    def distrust_backward(self) -> None:
        """The gradients that backward leaves are not those that train the model."""
        if self.no_optimizer is not None:
            self.no_optimizer.take()
            self.expect_optimizer()
        self.notices.explained = True

    def handle(self, event: events.Event) -> None:
        match event:
            case events.UpdateBegins():
                self._before_update(event)
            case events.UpdateEnded():
                self.tracker.feed(event)
                if self._record is not None:
                    self._after_update(self._record, event.select)
            case events.UpdateSkipped():
                self._is_scaled = True
                self.expect_optimizer()
                self.tracker.feed(event)
            case events.BackwardEnded():
                self._after_backward(event)
            case events.GradientsCleared():
                self._after_clearing(event)
            case events.LayerGradient():
                for measure in self._measures:
                    measure.on_layer_gradient(event.layer, event.gradient)
            case events.BackwardAbandoned():
                for measure in self._measures:
                    measure.after_abandoned_backward()

    # Requests from the logger.

    def resume(self, step: int, overflows: int) -> None:
        self.tracker.restart(step)
        self.tracker.overflows, self._device_overflows = overflows, 0.0
        self._record = None
        if self.no_optimizer is not None:
            self.tracker.feed(events.GradientsCleared())
            self._expect_no_optimizer(step)

    def counts(self) -> dict[str, int]:
        """The arguments of `resume` that continue from here. Waits for the device."""
        overflows = self.tracker.overflows + int(self._device_overflows)
        return {"step": self.tracker.upcoming, "overflows": overflows}

    def step_in_progress(self) -> int:
        """The step that the present gradients belong to, if they have not been used yet."""
        in_cycle = self.no_optimizer is not None and self.tracker.state is State.ACCUMULATING
        return self.tracker.upcoming - in_cycle

    def log_now(self, step: int) -> None:
        """Logs the gradients as they are, whatever the schedule says."""
        if self.no_optimizer is not None:
            self._record = None  # it holds the same gradients
        self.publish_held(final=False)
        record = PendingRecord(step, self.model.listing())
        record.when, selection = "manual", self.model.select_trainable()
        for measure in self._measures:
            measure.on_request(record, selection)
        self._publish(record)

    def release(self, final: bool) -> None:
        """Publishes every captured step, for a flush from anywhere."""
        record = self._record
        if self.thread is not threading.current_thread() and not final:
            deadline = time.monotonic() + STEP_PATIENCE_SECONDS
            while record is self._record and self._is_in_progress() and time.monotonic() < deadline:
                time.sleep(0.002)
        self.request(
            lambda: self.publish_held(final, in_progress_too=final or record is self._record)
        )

    def publish_held(self, final: bool, in_progress_too: bool = True) -> None:
        loop, record = self.no_optimizer, self._record if in_progress_too else None
        if loop is None:
            # A running update is about to finish its record.
            if record is not None and (final or self.tracker.state is not State.UPDATING):
                self._publish_news(record)
            self._check_unused_gradients()
        elif final or record is None or loop.cycles or not self.model.optimizer_exists():
            self._publish_cycles(loop)
            if record is not None:
                for measure in self._measures:
                    measure.after_update(record, self.model.select_trainable, is_certain=False)
                self._publish_news(record)
        if final:
            self._settle_tentative(is_due=False)

    # The events.

    def _before_update(self, event: events.UpdateBegins) -> None:
        scaling, tracker = event.scaling, self.tracker
        self._is_scaled, self._backward_step = scaling is not UNSCALED, None
        if self.no_optimizer is not None:
            self.expect_optimizer()
        if not (isinstance(scaling.overflow, float | None) or event.is_inner):
            # Waiting for the flag is not allowed, so it is counted on its device.
            self._device_overflows = (scaling.overflow > 0) + self._device_overflows
        is_first_use = event.is_inner or not tracker.was_updated(event.keys)
        step = tracker.feed(event)
        assert step is not None
        if step.is_new and (self._record is not None or self._tentative):
            self._finish_step()
        if not (step.is_due or self._uses_every_step) or self.is_idle:
            return
        self.thread = threading.current_thread()
        record = self._record = self._record or self._open(step)
        record.awaited -= event.keys
        selection = event.select()
        if selection.names or not record.listing.trainable:
            follows_backward = is_first_use and not event.during_backward
            self._measure(record, step, selection, scaling, follows_backward, event.during_backward)

    def _after_update(self, record: PendingRecord, select: Callable[[], Selection]) -> None:
        for measure in self._measures:
            measure.after_update(record, select, is_certain=True)
        if not record.awaited:
            self._publish_news(record)

    def _after_backward(self, event: events.BackwardEnded) -> None:
        self.thread = threading.current_thread()
        follows_update = self.tracker.was_updated()
        step = self.tracker.feed(event)
        self._backward_step = self.tracker.peek()
        may_be_logged = self.may_log_next() if step is None else step.is_due
        backward = Backward(functools.cache(self.model.select_all), may_be_logged, follows_update)
        for measure in self._measures:
            measure.after_backward(backward)
        if step is None:
            return
        if self._first_weights is None:
            self._first_weights = self._weight_norms()
        if self._tentative and step.is_new:
            self._settle_tentative(self.tracker.first_was_due)
        if step.is_due or self._uses_every_step:
            # This pass may be the cycle's last, so it is read as if an update followed at once.
            self._record = record = self._open(step)
            record.when = "backward"
            self._measure(record, step, self.model.select_trainable(), event.scaling, True)

    def _after_clearing(self, event: events.GradientsCleared) -> None:
        loop, record = self.no_optimizer, self._record
        if loop is None:
            self._check_unused_gradients()
        elif self.tracker.state is State.ACCUMULATING:
            self._record = None
            if record is not None:
                for measure in self._measures:
                    measure.after_update(record, self.model.select_trainable, is_certain=True)
            self.tracker.feed(event)
            if loop.end_cycle(record if record is not None and record.has_news else None):
                self._publish_cycles(loop)
        if self.tracker.state is not State.UPDATING:  # a closure clears in the middle of an update
            self.tracker.feed(event)
            self._forget()

    # The records.

    def _open(self, step: Step) -> PendingRecord:
        record = PendingRecord(step.number, self.model.listing())
        # A GAN may freeze one network for the other's update, and thaw it for its own.
        record.awaited |= self.model.plan.position.keys() & self.tracker.last_round
        record.is_tentative = step.is_tentative
        return record

    def _measure(
        self,
        record: PendingRecord,
        step: Step,
        selection: Selection,
        scaling: Scaling,
        follows_backward: bool,
        during_backward: bool = False,
    ) -> None:
        number = self.model.number
        record.loss_scale = number(scaling.loss_scale)
        record.overflow = None if scaling.overflow is None else number(scaling.overflow)
        record.overflows = _plus(self.tracker.overflows, number(self._device_overflows))
        divisor = number(scaling.divisor)
        update = Update(record, selection, step.is_due, divisor, follows_backward, during_backward)
        for measure in self._measures:
            measure.before_update(update)

    def _finish_step(self) -> None:
        record, self._record = self._record, None
        if record is not None:
            self._publish_news(record)
        self._settle_tentative(self.tracker.first_was_due)

    def _check_unused_gradients(self) -> None:
        """A loop may skip the update of a bad step, or raise."""
        step = self._backward_step
        # Under a loss scaler the gradients may be a routine overflow.
        if step is None or self._is_scaled:
            return
        opened: list[PendingRecord] = []

        def record() -> PendingRecord:
            opened[:] = opened or [PendingRecord(step, self.model.listing())]
            return opened[0]

        for measure in self._measures:
            measure.without_update(record)
        for each in opened:
            self._publish(each)

    def _publish_cycles(self, loop: NoOptimizerLoop[PendingRecord]) -> None:
        # Ranks flush at different moments, yet must agree on which steps are due.
        if not self.model.uses_collectives:
            loop.first_unwritten = self.step_in_progress()
        if loop.dropped:
            self.notices.warn(
                "idle optimizer",
                f"{loop.dropped} steps were not logged while waiting for an optimizer that holds "
                "these parameters but has not stepped. If you update them by hand, delete it.",
            )
        for record in loop.take():
            self._publish(record)

    def _publish_news(self, record: PendingRecord) -> None:
        if record.has_news:
            self._publish(record.snapshot())

    def _publish(self, record: PendingRecord) -> None:
        if record.is_tentative:
            self._tentative = [record]
            self._settle_tentative(self.tracker.first_was_due)
        else:
            self.publisher.publish(record)

    def _settle_tentative(self, is_due: bool | None) -> None:
        if self._tentative and is_due is not None:
            record = self._tentative.pop()
            if not is_due:
                record.keep_only_alarms()
            self.publisher.publish(record)

    def _is_in_progress(self) -> bool:
        return self._record is not None and self._record.has_news and self.thread.is_alive()

    def _expect_no_optimizer(self, first_step: int) -> None:
        self.no_optimizer = NoOptimizerLoop(first_step, self.model.optimizer_exists, self._moved)

    def _weight_norms(self) -> Future[Floats]:
        return self.model.norms(self.model.weights(self.model.select_trainable().parameters))

    def _moved(self) -> bool:
        first = self._first_weights
        return first is not None and not np.array_equal(
            first.result(), self._weight_norms().result()
        )

    def _forget(self) -> None:
        self._backward_step = None
        for measure in self._measures:
            measure.forget()

    def _abandon_step(self, error: Exception) -> None:
        self._record = None
        self._forget()
        self.handle(events.BackwardAbandoned())
        self.notices.explained = True
        if isinstance(error, LoopError) and error.__cause__ is not None:
            raise error.__cause__ from None
        self.notices.fault(error)


def _plus(count: int, more: Number) -> Number:
    return lambda: count + more()


def _whole_step(own_step: Callable[[], Any], model: Model) -> int:
    value = own_step()
    step = int(value)
    if step != value:
        model.notices.warn(
            "step",
            f"step returned {value!r}, which is not an integer. It is rounded toward zero, and "
            "updates that share a step get one record. Return a count, such as of batches.",
        )
    return step
