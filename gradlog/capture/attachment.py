"""One attached model: turns the events that its framework reports into drafts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

from gradlog.capture.collect import Collector, Held
from gradlog.capture.containment import contained
from gradlog.capture.draft import Draft
from gradlog.capture.overflows import Overflows
from gradlog.capture.probation import Probation
from gradlog.capture.publisher import Publisher
from gradlog.capture.readings import one
from gradlog.capture.selection import choose, choose_layers
from gradlog.capture.source import (
    UNSCALED,
    Item,
    LoopError,
    Parameter,
    Role,
    Scaling,
    Source,
)
from gradlog.capture.steps import Steps
from gradlog.notices import Notices
from gradlog.options import Options
from gradlog.writers.delivery import Delivery


class Attachment:
    def __init__(
        self,
        source: Source,
        name: str | None,
        options: Options,
        delivery: Delivery,
        notices: Notices,
    ) -> None:
        self.source, self.name, self.options = source, name, options
        self.delivery, self.notices = delivery, notices
        self.lock = threading.RLock()
        self.steps = Steps(options, options.start_step)
        self.saw_foreign_optimizer = False
        self._collector = Collector(source, options)
        self._publisher = Publisher(name, options, delivery, notices)
        self._probation: Probation | None = Probation(options.start_step)
        self._held = Held()
        self._draft: Draft | None = None
        self._role: Role | None = None
        self._silent = self._is_scaled = False

    @property
    def attachment(self) -> Attachment:
        return self

    @property
    def has_optimizer(self) -> bool:
        return self._probation is None

    @property
    def is_idle(self) -> bool:
        """Nothing can be written, and no other rank depends on this one reading."""
        return (self._silent or self.delivery.failed) and not self.source.in_lockstep

    def resume(self, step: int, overflows: int) -> None:
        self.steps.restart(step)
        self._collector.overflows = Overflows(overflows)
        if self._probation is not None:
            self._probation = Probation(step)

    def counts(self) -> dict[str, int]:
        """The arguments of `resume` that continue from here."""
        return {"step": self.steps.upcoming, "overflows": self._collector.overflows.total()}

    def step_in_progress(self) -> int:
        """The step that the present gradients belong to, if they have not been used yet."""
        return self.steps.upcoming - (self._probation is not None and self._probation.in_cycle)

    # Events, in the order of a training step.

    def may_log_next(self) -> bool:
        """Whether the gradients now being computed may end up in a record."""
        if self.is_idle:
            return False
        draft = self._draft
        return (draft is not None and draft.scheduled) or self.steps.next_may_be_due()

    def watches_backward(self) -> bool:
        options = self.options
        if self._probation is not None or options.guard:
            return not self.is_idle
        return (options.when == "backward" or options.activations) and self.may_log_next()

    def gradients_cleared(self) -> None:
        """The gradients that earlier backward passes left are gone or spent."""
        if self._probation is None:
            self._report_unclaimed()
        elif self._probation.in_cycle:
            draft, self._draft = self._draft, None
            if draft is not None and self.options.updates:
                draft.read_updates(self.source, choose(self.source, self.options)[1])
            self._publish(self._probation.end_cycle(draft, self.steps.upcoming))
        self._held = Held()

    def activation(self, items: list[Item]) -> None:
        self._held.activations.append(self.source.read(items))

    def after_backward(self) -> None:
        options, source, probation = self.options, self.source, self._probation
        scheduled = False
        if probation is not None:
            if probation.in_cycle:
                scheduled = self._draft is not None and self._draft.scheduled
            else:
                scheduled = self.steps.advance() and options.is_due(self.steps.upcoming - 1)
            probation.in_cycle = True
        before_clipping = options.when == "backward" and self.may_log_next()
        if not (scheduled or before_clipping or options.guard):
            return
        listing, parameters = choose(source, options)
        held = self._held
        self._collector.after_backward(held, listing, parameters, scheduled or before_clipping)
        if probation is not None and (scheduled or held.suspicion):
            self._draft = self._open(self.steps.upcoming - 1, scheduled)
            self._collector.add_update(self._draft, parameters, UNSCALED, held, "backward")

    def before_update(
        self,
        keys: frozenset[int],
        parameters: Callable[[], Iterable[Parameter]],
        scaling: Scaling = UNSCALED,
        during_backward: bool = False,
    ) -> None:
        """An optimizer is about to update `parameters`, whose ids are `keys`."""
        if self._probation is not None:
            self.steps.restart(self._probation.first_unwritten)
            self._probation = self._draft = None
        self._is_scaled = scaling is not UNSCALED
        if self._is_scaled and self._collector.overflows.note(scaling):
            self._held = Held()
            return
        options, held = self.options, self._held
        if self.steps.begins(keys):
            self._finish()
            if options.is_due(self.steps.upcoming - 1) and not self.is_idle:
                self._draft = self._open(self.steps.upcoming - 1)
        if self._draft is None and options.guard and not self.is_idle:
            self._draft = self._open(self.steps.upcoming - 1, scheduled=False)
        draft = self._draft
        if draft is not None:
            own = {id(each): each for each in parameters() if id(each) in draft.awaited}
            draft.awaited.difference_update(own)
            # What backward left counts only if it came after these parameters' last update.
            if during_backward or not held.unused.issuperset(own):
                usable = Held(activations=held.activations)
            else:
                usable = held
            if own:
                self._collector.add_update(draft, own, scaling, usable, options.when)
        if held.unused or held.activations:
            held.unused -= keys
            held.activations = []

    def after_update(self, parameters: Callable[[], Iterable[Parameter]]) -> None:
        draft = self._draft
        if draft is None:
            return
        if self.options.updates:
            draft.read_updates(self.source, {id(each): each for each in parameters()})
        if not draft.awaited:
            self._finish()

    # Requests from the logger.

    def log_now(self, step: int) -> None:
        """Logs the gradients as they are, whatever the schedule says."""
        if self._probation is not None:
            self._draft = None  # the same gradients, read after backward
        self.release(False)
        listing, parameters = choose(self.source, self.options)
        draft = Draft(step, listing)
        self._collector.add_present(draft, parameters)
        self._publish([draft])

    @contained
    def release(self, final: bool) -> None:
        """Publishes every captured step, for a flush."""
        probation, draft = self._probation, self._draft
        if probation is None:
            self._finish()
            if final or not self._is_scaled:  # or the scaler may yet call it an overflow
                self._report_unclaimed()
            if draft is not None and draft.awaited and not final:
                # Another optimizer may still add to this step, in an event of its own.
                self._draft = Draft(draft.step, draft.listing, draft.scheduled)
                self._draft.awaited = draft.awaited
            return
        is_first = draft is not None and draft.step == probation.first_unwritten
        if is_first and not (final or probation.cycles_ended) and self.source.optimizer_exists():
            return  # a flush between the first backward and the first update
        self._publish(probation.release(self.steps.upcoming))
        if draft is not None:
            self._finish()
            self._draft = Draft(draft.step, draft.listing, draft.scheduled)

    def explain_silence(self) -> None:
        """Warns if training went on and no gradient was logged. Call after a flush."""
        if self.is_idle or (self._role is not None and self._role.replica):
            return
        if self._publisher.written:
            why = self._publisher.why_empty()
        elif self.counts()["overflows"] and (self._role is not None or self.steps.current is None):
            why = "the loss scaler skipped every step that was due because of an overflow"
        elif self.steps.current is not None:
            every = self.options.every or "'auto'"
            why = f"no step up to {self.steps.current} was due under every={every}"
        elif self.saw_foreign_optimizer:
            why = "an optimizer stepped, but not on this model's parameters: was the model copied?"
        else:
            why = None
        if why and not self.notices.explained:
            self.notices.warn("nothing to log", f"nothing was logged: {why}.")

    def abandon_step(self, error: Exception) -> None:
        self._draft, self._held = None, Held()
        self.notices.explained = True
        if isinstance(error, LoopError) and error.__cause__ is not None:
            raise error.__cause__ from None
        self.notices.fault(error)

    def _open(self, step: int, scheduled: bool = True) -> Draft:
        draft = Draft(step, choose(self.source, self.options)[0], scheduled)
        if scheduled:
            draft.expect_layers(self.source, list(choose_layers(self.source, self.options)))
        return draft

    def _report_unclaimed(self) -> None:
        """Checks gradients that no update followed: a loop may skip or raise on a bad step."""
        held = self._held
        if held.suspicion is not None and held.unused and self.source.model() is not None:
            draft = self._open(self.steps.peek(), scheduled=False)
            names = {name for key, name in draft.listing.chosen.items() if key in held.unused}
            draft.checks.append(held.suspicion.check(names, one))
            self._publish([draft])

    def _finish(self) -> None:
        draft, self._draft = self._draft, None
        if draft is not None:
            self._publish([draft])

    def _publish(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            if not (draft.readings or draft.checks):
                continue
            if self._role is None:
                self._role = self.source.elect(draft.entries)
                self._silent = self._role.replica and not any(e.shard for e in draft.entries())
            if not self._silent:
                self._publisher.publish(draft, self._role)
