"""Captures the steps of a loop in which no optimizer has been seen."""

from __future__ import annotations

import numpy as np

from gradlog.attachment.recorder import Recorder
from gradlog.attachment.starts import Starts
from gradlog.capture.model import Model
from gradlog.capture.pending import PendingRecord
from gradlog.format.sketch import Floats
from gradlog.kernels.future import Future
from gradlog.loop.events import NeverStepped, Scaling
from gradlog.loop.no_optimizer import CYCLES_WITH_IDLE_OPTIMIZER, NoOptimizerLoop
from gradlog.loop.tracker import State, Step, StepTracker

# An optimizer that has not stepped after this many backward passes may have been forgotten.
FEWEST_UNMOVED = 20


class Cycles:
    def __init__(
        self, model: Model, tracker: StepTracker, recorder: Recorder, starts: Starts
    ) -> None:
        self.loop: NoOptimizerLoop[PendingRecord] = NoOptimizerLoop(
            tracker.upcoming, model.optimizer_exists, self._weights_moved
        )
        self._model, self._tracker, self._recorder, self._starts = model, tracker, recorder, starts
        self._first_weights: Future[Floats] | None = None
        self._passes, self._is_suspect, self._has_moved = 0, False, False

    def step_in_progress(self) -> int:
        return self._tracker.upcoming - (self._tracker.state is State.ACCUMULATING)

    def after_backward(self, step: Step, scaling: Scaling) -> None:
        """Any pass may be the cycle's last, so each is read as if an update followed at once."""
        recorder = self._recorder
        if self._first_weights is None:
            self._first_weights = self._weight_norms()
        self._passes += 1
        if self._passes == FEWEST_UNMOVED and not self.loop.updates_by_hand:
            # The optimizer may have been freed by the end, when this is judged.
            self._is_suspect = not self._weights_moved() and self.loop.optimizer_exists()
        self._starts.note_step(step.number)
        recorder.settle_tentative(self._tracker.first_was_due)
        if step.is_due or recorder.uses_every_step:
            record = recorder.record = recorder.open(step)
            record.when, record.is_provisional = "backward", True
            update = recorder.update_of(record, step, self._model.select_trainable(), scaling)
            update.follows_backward = True
            recorder.before_update(update)

    def end_cycle(self) -> None:
        recorder = self._recorder
        recorder.after_update(self._model.select_trainable)
        record, recorder.record = recorder.record, None
        news = record if record is not None and record.has_news else None
        if self.loop.end_cycle(news, is_large=bool(news and (news.parts or news.checks))):
            if self.loop.cycles == CYCLES_WITH_IDLE_OPTIMIZER:
                self._check_movement()
            self._publish_held(self._tracker.upcoming)

    def release(self, final: bool, in_progress_too: bool) -> None:
        record = self._recorder.record if in_progress_too else None
        if record and not (final or self.loop.cycles) and self.loop.optimizer_exists():
            return  # the first update is still to come
        if final:
            self._check_movement()
        self._publish_held(self.step_in_progress())
        if record is not None:
            self._recorder.after_update(self._model.select_trainable, is_certain=False)
            record.confirm(was_used=True)
            self._recorder.publish_news()

    def give_way(self, report_alarms: bool) -> None:
        """An optimizer has stepped after all, so the cycles were no steps."""
        self._recorder.drop()
        self._starts.drop()
        self._tracker.restart(self.loop.first_unwritten)
        for record in self.loop.take() if report_alarms else ():
            # No update used these gradients, so write them only if they held NaN or inf.
            record.keep_only_alarms()
            record.step = record.step if self._model.options.step else self._tracker.upcoming
            record.identity = None
            record.confirm(was_used=False)
            self._recorder.publish(record)

    def _check_movement(self) -> None:
        is_suspect, self._is_suspect = self._is_suspect, False
        if is_suspect and not self._weights_moved():
            for measure in self._recorder.measures:
                measure.notice(NeverStepped(self._tracker.peek(), self._passes))

    def _publish_held(self, first_unwritten: int) -> None:
        # Ranks flush at different moments, yet must agree on which steps are due.
        if not self._model.uses_collectives:
            self.loop.first_unwritten = first_unwritten
        if self.loop.dropped:
            self._model.notices.warn(
                "idle optimizer",
                f"{self.loop.dropped} steps were not logged while waiting for an optimizer that "
                "holds these parameters but has not stepped. If you update them by hand, "
                "delete it.",
            )
        self._starts.publish()
        for record in self.loop.take():
            record.confirm(was_used=True)
            self._recorder.publish(record)

    def _weight_norms(self) -> Future[Floats]:
        return self._model.norms(self._model.weights(self._model.select_trainable().parameters))

    def _weights_moved(self) -> bool:
        """Once the model has been freed, the last look stands."""
        first = self._first_weights
        if first is not None and self._model.get() is not None:
            self._has_moved = not np.array_equal(first.result(), self._weight_norms().result())
        return self._has_moved
