"""Writes one model's events as its rank should, and warns of what the live rules find in them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from gradlog.capture.model import Model, Role
from gradlog.capture.reading import Reading
from gradlog.capture.worker.batches import KeptBatches, SavedBatch
from gradlog.capture.worker.earlier_setups import earlier_setups
from gradlog.diagnosis.finding import Finding, batch_in_words
from gradlog.diagnosis.further import FurtherFindings
from gradlog.diagnosis.live import LiveDiagnosis
from gradlog.diagnosis.rule import Item
from gradlog.format import observations, starts
from gradlog.format.locations import local_path
from gradlog.format.record import Layout
from gradlog.format.table import Table
from gradlog.format.tags import DETAILS, OVERVIEW
from gradlog.format.trace import TraceBatch
from gradlog.storage.directories import newest_files
from gradlog.storage.earlier import may_have_logged, place_among_models
from gradlog.storage.outbox import Outbox
from gradlog.storage.sinks import Sink

# Returns framed events, or None if this rank has nothing to write.
Job = Callable[[Role], bytes | None]
# Each has two cards in Scalars, above the user's own.
MODELS_IN_OVERVIEW = 2


class Publisher:
    def __init__(self, model: Model, name: str | None, outbox: Outbox, sink: Sink) -> None:
        options, directory = model.options, sink.directory
        self.model, self.name, self._directory = model, name, directory
        self.follows_another = may_have_logged(directory, name)
        self._diagnosis = LiveDiagnosis(directory, options.guard)
        self._further = FurtherFindings(self._diagnosis) if options.uses_findings else None
        self.for_the_loop = deque[Finding]()  # the training thread takes them
        self.batches = KeptBatches(model, name, sink.location) if options.keep_batches else None
        self._batch_names: set[str] = set()  # that the log has
        self.role: Role | None = None  # decided by the first gradients
        self.writes_records = True
        self.is_silent = False  # another rank writes all that this one could, and needs nothing
        self.findings: set[str] = set()  # the kinds that have been warned of
        # Writes the rows and the record that the worker still holds.
        self.write_held: Callable[[], None] = lambda: None
        self._outbox, self._is_remote = outbox, local_path(directory) is None
        self._early: list[Job] = []  # waiting for the role
        self._files = newest_files(directory, starts.MOST_FILES)  # for the first mark

    def write(self, job: Job) -> None:
        role = self.role or (None if self.model.has_other_ranks() else Role())
        if role is None:
            self._early.append(job)
        elif (not self.is_silent or self.model.uses_collectives) and (events := job(role)):
            self._outbox.add(events, self.name)

    def families(self, rank: int | None) -> frozenset[str]:
        """The stock tags to write. Further models and ranks are details."""
        families = self.model.options.families
        if OVERVIEW not in families or DETAILS in families:
            return families
        is_shown = not rank and place_among_models(self._directory, self.name) < MODELS_IN_OVERVIEW
        return families if is_shown else families - {OVERVIEW}

    def mark(self, start: starts.Start) -> None:
        start, self._files = start._replace(files=self._files), None

        def job(role: Role) -> bytes | None:
            shards = self.model.shard_names
            if role.replica and not shards:
                return None
            rank, ranks = role.written_rank(shards), self.model.rank_count()
            own = start._replace(job=role.job or starts.process_token(), own_rank=role.rank)
            return starts.encode(own._replace(model=self.name, rank=rank, ranks=ranks))

        self.write(job)

    def observe(
        self,
        kind: str,
        step: int,
        wall_time: float,
        values: Callable[[], observations.Values | None],
    ) -> None:
        def job(role: Role) -> bytes | None:
            if role.replica or (found := values()) is None:
                return None
            return self.observation(kind, step, wall_time, found, role)

        self.write(job)

    def observation(
        self, kind: str, step: int, wall_time: float, values: observations.Values, role: Role
    ) -> bytes:
        rank = role.written_rank(self.model.shard_names)
        observed = observations.observed(kind, step, wall_time, self.name, rank, values)
        for each in (*earlier_setups(observed, self._directory), observed):
            self.show(each)
        return observations.encode(observed)

    def show(self, item: TraceBatch | Item) -> None:
        """Gives the live rules what is being written."""
        self._diagnosis.add(item)
        if self._further:
            self._further.add(item)

    def warn(self, updates: int, final: bool = False) -> None:
        """At a URL the evidence goes at once, since a run in trouble may be killed soon."""
        findings = self._diagnosis.new_findings()
        if findings and self._is_remote:
            self.write_held()
            self._outbox.hurry()
            findings += self._diagnosis.new_findings()
        # Several ranks have yet to agree on whose batch it was.
        is_alone = final or self.model.rank_count() == 1
        for finding in findings:
            self.findings.add(finding.kind)
            file = self.keep_batch(finding.step) if is_alone else None
            # The warning may end in a command, which is copied up to the end of its line.
            more = f"\n{batch_in_words(file)}" if file else ""
            self.model.notices.warn(self._diagnosis.warning(finding) + more)
        if self._further:
            for finding in findings + self._further.new_findings(updates, findings, final):
                file = self.keep_batch(finding.step) if is_alone else None
                self.for_the_loop.append(finding.with_batch(file) if file else finding)

    def save_batch(self, step: int) -> SavedBatch | None:
        return self.batches.save(step, self.role or Role()) if self.batches else None

    def keep_batch(self, step: int, chosen: SavedBatch | None = None) -> str | None:
        """Names this rank's file in the log, or the `chosen` one, and says where it is."""
        if not (self.batches and (saved := chosen or self.save_batch(step))):
            return None
        if saved.name not in self._batch_names:
            self._batch_names.add(saved.name)
            self.observe(observations.BATCH, step, time.time(), lambda: {"file": saved.name})
        return self.batches.shown(saved.name)

    def elect(self, gradients: Reading | None) -> None:
        """With no gradients, as when every update was skipped, the ranks go by their names."""
        reading = gradients or Reading(Layout([]), Table.empty)
        role = self.model.elect(reading)
        self.writes_records = not role.replica or any(e.shard for e in reading.layout.entries)
        self.is_silent = not self.writes_records and self.model.replica_link is None
        self.role, early, self._early = role, self._early, []
        for job in early:
            self.write(job)

    def finish(self) -> None:
        if self._early:
            self.elect(None)
