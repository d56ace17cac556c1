"""Joins the sketches of the optimizers that share a step into one record."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gradlog.capture.counter import Step
from gradlog.capture.events import is_routine_overflow
from gradlog.capture.forward import first_readings
from gradlog.capture.model import Role
from gradlog.capture.norms import are_same_sums
from gradlog.capture.update import CapturedUpdate, Part, Read
from gradlog.capture.worker.assembly import Assembler
from gradlog.capture.worker.publisher import Publisher
from gradlog.diagnosis.origin import first_tensors
from gradlog.format.record import GRADIENT, WEIGHT, Record
from gradlog.format.rewinds import Rewinds
from gradlog.format.sketch import Floats
from gradlog.format.tags import DETAILS, HISTOGRAMS, OVERVIEW
from gradlog.format.trace import AS_NONFINITE, SKIPPED
from gradlog.kernels.future import Future
from gradlog.storage.summaries import encode


class _Alarm(NamedTuple):
    """Non-finite gradients as the guard first saw them, and where they began."""

    gradients: Part
    origin: list[str]


class _Entry(NamedTuple):
    """What one update adds to its step's record."""

    update: CapturedUpdate
    step: int
    when: str
    parts: Sequence[Part]  # none unless the step is logged
    alarm: _Alarm | None

    def is_scheduled(self) -> bool:
        """Whether it would be logged had there been no jump or NaN."""
        update, step = self.update, self.update.step.result()
        is_due = step.is_due and not (step.is_tentative and update.is_jump.result())
        return bool(self.parts) and (is_due or update.is_manual)


class _Last(NamedTuple):
    """The update before the one at hand."""

    step: Step
    has_optimizer: bool
    received: Floats | None  # by hand


class Records:
    def __init__(self, publisher: Publisher) -> None:
        self.written = 0
        self._publisher, self._options = publisher, publisher.model.options
        self._assembler = Assembler(publisher.name)
        self._rewinds = Rewinds(publisher.follows_another)
        self._last: _Last | None = None
        self._entries: list[_Entry] = []  # of its step
        self._has_news = False
        self._tentative: list[_Entry] = []  # of a first step that may turn out not to be due
        # The parameters that were updated in that step, and in the one before it.
        self._updated: list[frozenset[str]] = []
        self._last_updated: list[frozenset[str]] = []
        self._gradients_written = False
        self._first_empty: str | None = None
        self._last_alarm: tuple[int | None, list[str]] = None, []

    @property
    def is_waiting(self) -> bool:
        """Whether a record lacks an optimizer that may be about to step."""
        return self._has_news

    def add(self, update: CapturedUpdate, is_logged: bool) -> None:
        step, last = update.step.result(), self._last
        is_same_step = last is not None and last.step.number == step.number
        if not is_same_step:
            self.end_step()
        is_shared = last is not None and is_same_step and last.step.part == step.part
        if not (is_shared and update.keys and last and last.has_optimizer):
            self._last_updated, self._updated = self._updated, []
            if is_logged and not (last and last.has_optimizer and update.keys):
                self._entries = []  # it is the same step by hand, read again
        self._settle(step.first_was_due)
        received = update.gradients.received() if not update.keys else None
        self._last = _Last(step, bool(update.keys), received)
        is_covered = not update.is_inner and any(map(update.keys.issubset, self._updated))
        is_repeat = (
            update.is_repeat
            and not self._options.updates
            and (received is None or (last is not None and _are_same(last.received, received)))
        )
        entry = self._entry(update, step.number, is_logged)
        if not (is_covered or is_repeat) and (entry.parts or entry.alarm):
            # The first entry that has a name counts.
            is_after = bool(self._updated) and not update.is_inner
            self._entries.insert(len(self._entries) if is_after else 0, entry)
            self._has_news = True
        self._updated.append(update.keys)

    def end_step(self) -> None:
        self.write_news()
        self._last, self._entries = None, []

    def add_manual(self, update: CapturedUpdate) -> None:
        self.write_news()
        self._write([self._entry(update, update.step.result().number, is_logged=True)])

    def add_unused(self, update: CapturedUpdate, step: int) -> None:
        """No update used these gradients, so they are written only if they held NaN or inf."""
        if (entry := self._entry(update, step, is_logged=False)).alarm:
            self.write_news()
            self._write([entry])

    def write_if_whole(self) -> None:
        if self._has_news and (listing := self._entries[-1].update.listing) is not None:
            # A GAN may freeze one network for the other's update, and thaw it for its own.
            awaited = listing.trainable.union(*self._last_updated).difference(*self._updated)
            if not self._updated[-1] or awaited.isdisjoint(self._entries[-1].update.chosen):
                self.write_news()

    def write_news(self) -> None:
        """The record stays open. If another optimizer adds to it, it is written again."""
        has_news, self._has_news = self._has_news, False
        if not has_news:
            return
        last = self._entries[-1].update
        if last.step.result().is_tentative and not last.is_jump.result():
            self._tentative = self._entries[:]
        else:
            self._write(self._entries[:])

    def flush(self, final: bool) -> None:
        self.write_news()
        if final:
            self._settle(is_due=False)

    def why_empty(self) -> str | None:
        """Why no record so far has held a gradient, if that is so."""
        return None if self._gradients_written else self._first_empty

    def _settle(self, is_due: bool | None) -> None:
        if self._tentative and is_due is not None:
            entries, self._tentative = self._tentative, []
            self._write(entries if is_due else [each._replace(parts=()) for each in entries])

    def _entry(self, update: CapturedUpdate, step: int, is_logged: bool) -> _Entry:
        gradients, options = update.gradients, self._options
        if gradients.left_out.result() in (AS_NONFINITE, SKIPPED):  # as under a loss scaler
            return _Entry(update, step, "update", (), None)
        scaling, names = gradients.scaling.result(), frozenset(gradients.names)
        frozen = names - update.listing.trainable if update.listing else frozenset()

        def part(read: Read | None, scale: float) -> list[Part]:
            if read is None or read.sketch is None:
                return []
            return [Part(Future.of(read.sketch.unscaled(scale)), names, frozen)]

        early, late = (
            part(gradients.after_pass, scaling.loss_scale),
            part(gradients.at_update, scaling.divisor),
        )
        is_early = bool(early) and (options.when == "backward" or not late)
        when = "manual" if update.is_manual else "backward" if is_early else "update"
        # An update by hand is read again only where the pass left a gradient.
        own = early if is_early else late + early * gradients.by_hand
        is_empty = not (own and (names or not update.listing or not update.listing.trainable))
        parts = [*own, *update.parts, *_outputs(update)] if is_logged and not is_empty else []
        alarm = None
        if options.guard and not update.is_manual:
            alarm = _alarm(update, gradients.after_pass, early, ()) or _alarm(
                update, gradients.at_update, late, _spoilt_before_clipping(update)
            )
        return _Entry(update, step, when, parts, alarm)

    def _write(self, entries: Sequence[_Entry]) -> None:
        publisher, last = self._publisher, entries[-1].update
        alarm = next(filter(None, (each.alarm for each in entries)), None)
        parts = sorted((p for each in entries for p in each.parts), key=lambda p: p.is_fallback)
        is_logged, parts = bool(parts), parts or ([alarm.gradients] if alarm else [])
        if not parts or last.listing is None:
            return
        unseen = next(filter(None, (each.update.unseen for each in entries)), ())
        contents = last.listing.layout, unseen if is_logged else (), parts
        if publisher.role is None:
            publisher.elect(self._assembler.assemble(*contents, Role()).reading)

        def encoded(role: Role) -> bytes | None:
            reading, shards = self._assembler.assemble(*contents, role)
            step, scaling = entries[0].step, last.gradients.scaling.result()
            overflow = len(reading.nonfinite(GRADIENT)) if scaling.overflow is None else 0
            if is_routine_overflow(overflow, scaling.loss_scale) or (
                role.replica and not reading.layout.entries
            ):
                return None
            origin = [
                role.label(publisher.name, n, n in shards) for n in (alarm.origin if alarm else ())
            ]
            alarmed_step, last_origin = self._last_alarm
            if origin:
                self._last_alarm = step, origin
                # A run that stays non-finite is recorded where it turned, then on its schedule.
                if alarmed_step in (step - 1, step) and not is_logged:
                    return None
            elif alarmed_step == step:
                origin = last_origin  # the loop skipped the bad pass, whose record this replaces
            record = Record(
                step,
                min(each.update.wall_time for each in entries),
                reading.layout,
                reading.table(),
                publisher.name,
                rank=role.written_rank(shards),
                when=next((each.when for each in entries if each.parts), "backward"),
                loss_scale=scaling.loss_scale,
                overflows=last.step.result().overflows,
                origin=origin,
            )
            return self._encode(record, any(each.is_scheduled() for each in entries))

        if publisher.writes_records:
            publisher.write(encoded)

    def _encode(self, record: Record, is_scheduled: bool) -> bytes:
        self._note_emptiness(record)
        self._publisher.show(record)
        self.written += 1
        families = self._publisher.families(record.rank)
        if self._options.trace and record.when != "manual" and DETAILS not in families:
            families -= {OVERVIEW}  # the trace draws the norm of every step
        # TensorBoard draws all steps of a histogram on one axis, which one spike would stretch.
        event = encode(record, families if is_scheduled else families - HISTOGRAMS)
        if record.when == "manual":  # those steps may come in any order
            return event
        return self._rewinds.announced(record.wall_time, record.step, event, is_scheduled)

    def _note_emptiness(self, record: Record) -> None:
        self._gradients_written |= bool(len(record.layout.rows_of(GRADIENT)))
        if not self._gradients_written and self._first_empty is None:
            reasons = Counter(
                e.skip.reason for e in record.layout.entries if e.skip and e.kind == GRADIENT
            )
            if reasons:
                self._first_empty = (
                    f"no parameter had a gradient ({reasons.most_common(1)[0][0]}). If the "
                    "gradients are kept outside .grad, pass gradient= to attach"
                )


def _outputs(update: CapturedUpdate) -> list[Part]:
    calls = next(filter(None, (each.calls for each in update.gradients.counted())), ())
    return [Part(Future.of(each)) for each in first_readings(calls)]


def _are_same(first: Floats | None, second: Floats) -> bool:
    return (
        first is not None
        and first.shape == second.shape
        and bool(are_same_sums(first, second).all())
    )


def _alarm(
    update: CapturedUpdate, read: Read | None, parts: Sequence[Part], edited: Sequence[str]
) -> _Alarm | None:
    if read is None or not parts or not (bad := read.nonfinite(GRADIENT)):
        return None
    names, weights = parts[0].only or (), update.suspects.weights
    bad_weights = [name for name in (weights.nonfinite(WEIGHT) if weights else ()) if name in names]
    origin = first_tensors([name for name in bad if name in names], bad_weights, edited)
    return _Alarm(parts[0], origin) if origin else None


def _spoilt_before_clipping(update: CapturedUpdate) -> list[str]:
    return [
        name for clip in update.gradients.clips if clip.norms for name in clip.norms.nonfinite()
    ]
