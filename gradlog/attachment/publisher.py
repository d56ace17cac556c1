"""Hands one model's records to the background writer, and speaks up about what is in them."""

from __future__ import annotations

from collections import Counter

from gradlog.attachment.assembly import Assembler
from gradlog.capture.model import Model, Role
from gradlog.capture.pending import Alarm, PendingRecord
from gradlog.capture.reading import Reading
from gradlog.format.record import GRADIENT, WEIGHT, Record
from gradlog.loop.events import is_routine_overflow
from gradlog.measures.nonfinite import find_origin
from gradlog.notices import listed
from gradlog.writers.background import BackgroundWriter
from gradlog.writers.summaries import encode


class Publisher:
    def __init__(self, model: Model, name: str | None, writer: BackgroundWriter) -> None:
        self.written = 0
        self.role: Role | None = None  # decided by the first record
        self.is_silent = False  # another rank writes all that this one could
        self._model, self._name, self._writer = model, name, writer
        self._assembler = Assembler(name)
        self._gradients_written = False
        self._first_empty: str | None = None
        self._last_alarm: tuple[int | None, list[str]] = None, []

    def publish(self, record: PendingRecord) -> None:
        if not (record.parts or record.checks):
            return
        role = self.role or self._elect(record)
        if not self.is_silent:
            self._writer.put(lambda: self._encode(record, role))

    def why_empty(self) -> str | None:
        """Why no record so far has held a gradient, if that is so."""
        return None if self._gradients_written else self._first_empty

    def _elect(self, record: PendingRecord) -> Role:
        def contents() -> Reading:
            alarm = None if record.parts else _alarm_of(record)
            parts = [alarm.gradients] if alarm else record.parts
            return self._assembler.assemble(record, parts, Role()).reading

        self.role = role = self._model.elect(contents)
        self.is_silent = role.replica and not any(e.shard for e in contents().layout.entries)
        return role

    def _encode(self, pending: PendingRecord, role: Role) -> bytes | None:
        """Runs on the writer's thread, in step order."""
        alarm = _alarm_of(pending)
        parts = pending.parts or ([alarm.gradients] if alarm else [])
        if not parts:
            return None
        reading, shards = self._assembler.assemble(pending, parts, role)
        spread = reading.nonfinite(GRADIENT)
        overflow = len(spread) if pending.overflow is None else pending.overflow()
        if is_routine_overflow(overflow, pending.loss_scale()):
            return None
        if role.replica and not reading.layout.entries:
            return None

        origin = [
            self._assembler.label(n, role, n in shards) for n in (alarm.origin if alarm else ())
        ]
        alarmed_step, last_origin = self._last_alarm
        if origin:
            self._last_alarm = pending.step, origin
            # A run that stays non-finite is recorded where it turned, then on its schedule.
            if alarmed_step in (pending.step - 1, pending.step) and not pending.parts:
                return None
        elif alarmed_step == pending.step:
            origin = last_origin  # the loop skipped the bad pass, whose record this one replaces
        record = Record(
            pending.step,
            pending.wall_time,
            reading.layout,
            reading.table(),
            self._name,
            rank=role.rank if shards or role.partial else None,
            when=pending.when if pending.parts else "backward",
            loss_scale=pending.loss_scale(),
            overflows=int(pending.overflows()),
            origin=origin,
        )
        self._note_emptiness(record)
        if origin or spread:
            self._warn_nonfinite(record, spread, reading.nonfinite(WEIGHT))
        self.written += 1
        return encode(record, weight_histograms=self._model.options.weights)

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

    def _warn_nonfinite(self, record: Record, spread: list[str], weights: list[str]) -> None:
        origin = record.origin or find_origin(spread, weights)
        last = [entry.name for entry in record.layout.sketched if entry.kind == GRADIENT][-1:]
        where = f"beginning in {listed(origin)}"
        if last and last[0] in origin and len(spread) > len(origin):
            where = f"from the last layer ({listed(origin)}) on, so the loss may be the cause"
        hint = "" if self._model.options.guard else " guard=True finds the first such step."
        self._model.notices.warn(
            f"nonfinite {self._name}",
            f"non-finite gradients (NaN or inf) at step {record.step}, {where}.{hint} "
            f"For more, run: gradlog report {self._writer.sink.directory!r}",
        )


def _alarm_of(record: PendingRecord) -> Alarm | None:
    return next(filter(None, (check() for check in record.checks)), None)
