"""Hands one model's drafts to the writer thread, and speaks up about what is in them."""

from __future__ import annotations

from collections import Counter

from gradlog.capture.draft import Draft
from gradlog.capture.guard import find_origin, nonfinite_names
from gradlog.capture.rows import Record, Sketch
from gradlog.capture.source import Role
from gradlog.format.record import GRADIENT, Skip
from gradlog.notices import Notices, listed
from gradlog.options import Options
from gradlog.writers.delivery import Delivery
from gradlog.writers.summaries import encode


class Publisher:
    def __init__(
        self, model: str | None, options: Options, delivery: Delivery, notices: Notices
    ) -> None:
        self.model = model
        self.written = 0
        self._options, self._delivery, self._notices = options, delivery, notices
        self._gradients_written = False
        self._first_empty: str | None = None
        self._last_alarm: tuple[int | None, list[str]] = None, []

    def publish(self, draft: Draft, role: Role) -> None:
        self._delivery.submit(lambda: self._encode(draft, role))

    def why_empty(self) -> str | None:
        """Why no record so far has held a gradient, if that is so."""
        return None if self._gradients_written else self._first_empty

    def _encode(self, draft: Draft, role: Role) -> bytes | None:
        """Runs on the writer thread, in step order."""
        record = draft.resolve(self.model, role)
        if record is None:
            return None
        alarmed_step, origin = self._last_alarm
        if record.origin:
            self._last_alarm = record.step, record.origin
            # A run that stays non-finite is recorded where it turned, then on its schedule.
            if alarmed_step in (record.step - 1, record.step) and not draft.scheduled:
                return None
        elif alarmed_step == record.step:
            record.origin = origin  # the loop skipped the bad pass, whose record this replaces
        self._review(record)
        self.written += 1
        return encode(record.tabled(), weight_histograms=self._options.weights)

    def _review(self, record: Record) -> None:
        gradients = [entry for entry in record.entries if entry.kind == GRADIENT]
        reasons = Counter(e.outcome.reason for e in gradients if isinstance(e.outcome, Skip))
        if reasons.total() < len(gradients):
            self._gradients_written = True
        elif reasons and self._first_empty is None:
            self._first_empty = f"no parameter had a gradient ({reasons.most_common(1)[0][0]})"

        spread = nonfinite_names(gradients, GRADIENT)
        if record.origin or spread:
            origin = record.origin or find_origin(record.entries)
            logged = [entry.name for entry in gradients if isinstance(entry.outcome, Sketch)]
            where = f"beginning in {listed(origin)}"
            if logged and logged[-1] in origin and len(spread) > len(origin):
                where = f"from the last layer ({listed(origin)}) on, so the loss may be the cause"
            hint = "" if self._options.guard else " guard=True finds the first such step."
            self._notices.warn(
                f"nonfinite {self.model}",
                f"non-finite gradients (NaN or inf) at step {record.step}, {where}.{hint} "
                f"For more, run: gradlog report {self._delivery.sink.directory!r}",
            )
