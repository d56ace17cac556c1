"""One attached model: turns the events that its framework reports into drafts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable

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
        self._probation: Probation | None = Probation(source, options.start_step)
        self._held = Held()
        self._draft: Draft | None = None
        self._role: Role | None = None
        self._silent = self._is_scaled = False
        self._had_gradients = source.has_gradients()

    @property
    def attachment(self) -> Attachment:
        return self

    @property
    def has_optimizer(self) -> bool:
        return self._probation is None

    @property
    def is_capturing(self) -> bool:
        return self._draft is not None

    @property
    def is_idle(self) -> bool:
        """Nothing can be written, and no other rank depends on this one reading."""
        return (self._silent or self.delivery.failed) and not self.source.in_lockstep

    def resume(self, step: int, overflows: int) -> None:
        self.steps.restart(step)
        self._collector.overflows = Overflows(overflows)
        if self._probation is not None:
            self._probation = Probation(self.source, step)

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
        in_logged_cycle = self._probation is not None and self._probation.is_scheduled
        return self.steps.next_may_be_logged() or in_logged_cycle

    def before_backward(self) -> bool:
        """Whether this backward pass is to be reported."""
        options = self.options
        if self._probation is not None or options.guard:
            return not self.is_idle
        if (options.when == "backward" or options.activations) and self.may_log_next():
            return True
        if self._held.unused:
            self._held = Held()  # the pass outdates it
        return False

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
        self._held.arriving.append(self.source.read(items))

    def backward_passed_by(self) -> None:
        """A backward pass ended that reached none of the parameters."""
        self._held.arriving = []

    def after_backward(self, scaling: Scaling = UNSCALED) -> None:
        """`scaling` matters only if no optimizer follows to tell it."""
        options, probation, held = self.options, self._probation, self._held
        if probation is not None and not probation.in_cycle:
            probation.in_cycle = True
            probation.is_scheduled = self.steps.advance() and self.steps.is_due()
        scheduled = probation is not None and probation.is_scheduled
        before_clipping = options.when == "backward" and self.may_log_next()
        if not (scheduled or before_clipping or options.guard or held.arriving):
            return
        held.step = self.steps.peek()
        listing, parameters = choose(self.source, options)
        self._collector.after_backward(held, listing, parameters, scheduled or before_clipping)
        if probation is not None and (scheduled or held.suspicion):
            self._draft = self._open(self.steps.upcoming - 1, scheduled)
            self._collector.add_cycle(self._draft, parameters, scaling, held)

    def before_update(
        self,
        keys: frozenset[int],
        parameters: Callable[[], Iterable[Parameter]],
        scaling: Scaling = UNSCALED,
        during_backward: bool = False,
    ) -> None:
        """An optimizer is about to update `parameters`, whose ids are `keys`."""
        self._is_scaled = scaling is not UNSCALED
        if self._probation is not None:
            self._end_probation(self._probation)
        overflows, held = self._collector.overflows, self._held
        if self._is_scaled and overflows.skips(scaling):
            overflows.on_host += self.steps.skip(keys)
        else:
            if self.steps.begins(keys):
                self._finish()
            scheduled = self.steps.claim(keys)
            if (scheduled or self.options.guard) and not self.is_idle:
                draft, own = self._draft_for(list(parameters()), scheduled)
                if own or not draft.listing.chosen:
                    usable = held.usable_for(own, during_backward)
                    self._collector.add_update(draft, own, scaling, usable, self.options.when)
        held.spend(keys)

    def after_update(self, parameters: Callable[[], Iterable[Parameter]]) -> None:
        draft = self._draft
        if draft is None:
            return
        if self.options.updates:
            draft.read_updates(self.source, {id(each): each for each in parameters()})
        if not draft.awaited and not draft.is_blank:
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
        probation = self._probation
        if probation is None:
            self._finish()
            self._report_unclaimed()
        elif final or self._draft is None or not probation.awaits_first_update():
            self._publish(probation.release(self.steps.upcoming))
            self._finish()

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
            why = "an optimizer stepped, but not on this model's parameters; perhaps on a copy"
        elif self.source.has_gradients() and not self._had_gradients:
            why = "the model has gradients, but no backward or optimizer was seen; call log(net)"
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

    def _end_probation(self, probation: Probation) -> None:
        self.steps.restart(probation.first_unwritten)
        self._probation = self._draft = None
        for draft in probation.held:  # passes that no update followed: only an alarm counts
            draft.scheduled, draft.readings = False, []
            draft.step = draft.step if self.options.step else self.steps.upcoming
        self._publish([] if self._is_scaled else probation.held)

    def _draft_for(
        self, parameters: list[Parameter], scheduled: bool
    ) -> tuple[Draft, dict[int, Parameter]]:
        """The draft that an update adds to, and those of its parameters that are chosen."""
        draft = self._draft
        if draft is not None:
            # A GAN may freeze one network for the other's update, and thaw it for its own.
            frozen = (each for each in parameters if id(each) in draft.listing.frozen)
            if draft.scheduled != scheduled or not all(map(self.source.untrainable, frozen)):
                self._finish()
        if self._draft is None:
            logged = self.steps.logged if scheduled else None
            others = (logged or set()).difference(map(id, parameters))
            self._draft = self._open(self.steps.upcoming - 1, scheduled, others)
        own = {id(each): each for each in parameters if id(each) in self._draft.listing.chosen}
        self._draft.awaited.difference_update(own)
        return self._draft, own

    def _open(self, step: int, scheduled: bool, logged_already: Collection[int] = ()) -> Draft:
        draft = Draft(step, choose(self.source, self.options, logged_already)[0], scheduled)
        draft.awaited.difference_update(logged_already)
        if scheduled:
            draft.expect_layers(self.source, list(choose_layers(self.source, self.options)))
        return draft

    def _report_unclaimed(self) -> None:
        """Checks gradients that no update followed: a loop may skip or raise on a bad step."""
        held = self._held
        # Under a loss scaler they may be a routine overflow.
        if held.suspicion is not None and held.unused and not self._is_scaled:
            draft = self._open(held.step, scheduled=False)
            names = {name for key, name in draft.listing.chosen.items() if key in held.unused}
            draft.checks.append(held.suspicion.check(names, one))
            self._publish([draft])

    def _finish(self) -> None:
        draft, self._draft = self._draft, None
        if draft is not None:
            self._publish([draft])

    def _publish(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            if draft.is_blank:
                continue
            if self._role is None:
                self._role = self.source.elect(draft.entries)
                self._silent = self._role.replica and not any(e.shard for e in draft.entries())
            if not self._silent:
                self._publisher.publish(draft, self._role)
