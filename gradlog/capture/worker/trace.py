"""Writes the rows of the trace in batches, adds up the ranks' shards and compares replicas."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Iterator

from gradlog.capture.model import Role
from gradlog.capture.reading import Names
from gradlog.capture.update import CapturedUpdate
from gradlog.capture.worker.publisher import Publisher
from gradlog.capture.worker.replicas import ReplicaCheck
from gradlog.capture.worker.rows import Row, RowMaker, key_of, trace_batch
from gradlog.capture.worker.shards import ShardMerger
from gradlog.format.locations import local_path
from gradlog.format.tags import DETAILS, OVERVIEW
from gradlog.format.trace import ONE_RANK, SUMMED, TraceBatch, TraceEncoder

MOST_ROWS, MOST_CELLS = 256, 1 << 17
# A killed process must leave every row that is a quarter of a second old. An upload waits anyway.
SECONDS, SECONDS_AT_URL = 0.1, 2.0
# A row that another optimizer may add to is complete after this long.
GROWING_SECONDS = 2.0
# The live rules cost more for a batch than writing it does, so they take larger ones.
JUDGING_SECONDS = 1.0


class TraceWriter:
    def __init__(self, publisher: Publisher, directory: str) -> None:
        self._publisher, self._model = publisher, publisher.model
        draws_clip = DETAILS in self._model.options.families
        self._maker, self._encoder = RowMaker(), TraceEncoder(publisher.follows_another, draws_clip)
        self._rows: list[Row] = []  # not written yet
        self._unjudged: list[Row] = []  # written, and not yet given to the live rules
        self._judged_at = time.monotonic()
        self._last: Row | None = None  # which another optimizer may add to
        self.last_weight = math.nan
        self._count = 0  # of the rows so far
        self._optimizers, self._most_optimizers = 0, 1  # in that row, and in any
        # A row that is to be replaced, and has not been written as it stands.
        self._preview: CapturedUpdate | Row | None = None
        self.seconds = SECONDS if local_path(directory) else SECONDS_AT_URL  # that a row may wait
        self._merger: ShardMerger | None = None
        self._replicas: ReplicaCheck | None = None

    @property
    def is_waiting(self) -> bool:
        if self._rows or self._preview or self._unjudged:
            return True
        return any(each and each.is_waiting for each in (self._merger, self._replicas))

    def add(self, update: CapturedUpdate) -> None:
        last = self._last
        if last is not None and (last.key != key_of(update.step.result()) or not update.keys):
            last = None
        if last is not None and self._rows and self._rows[-1] is last:
            self._rows.pop()  # if it has been written already, the reader replaces it
        elif len(self._rows) >= _most_rows(update.chosen):
            self._write(len(self._rows))
        self._rows.append(self._maker.add(last, update))
        self._last = self._preview = self._rows[-1] if update.keys else None
        self._count, self.last_weight = self._count + (last is None), self._rows[-1].weight
        self._optimizers = 1 if last is None else self._optimizers + (not update.is_inner)
        self._most_optimizers = max(self._most_optimizers, self._optimizers)

    def expect(self, update: CapturedUpdate) -> None:
        """Takes the gradients that the loop is about to apply by hand, or has applied."""
        self._preview = update

    def end_row(self) -> None:
        self._last = None

    def judge_now(self) -> None:
        self._judged_at = -math.inf
        self.write_settled()

    def write_settled(self) -> None:
        """A row that may still change is written for a kill's sake, but not drawn or judged."""
        preview, self._preview, last = self._preview, None, self._last
        is_growing = (
            last is not None
            and bool(self._rows)
            and (self._optimizers < self._most_optimizers or self._count == 1)
            and 0 <= time.time() - last.wall_time < GROWING_SECONDS
        )
        self._write(len(self._rows) - is_growing)
        if isinstance(preview, CapturedUpdate):
            preview = RowMaker().add(None, preview)
        elif not is_growing:
            return
        # One rank's shards alone would make a wrong row.
        if preview is not None and not self._model.uses_collectives:
            self._publisher.write(functools.partial(self._encode_preview, preview))

    def flush(self, final: bool) -> None:
        patience = ShardMerger.FINAL_SECONDS if final else ShardMerger.FLUSH_SECONDS
        self._preview = None
        self._write(len(self._rows), patience, final)

    def _write(self, count: int, patience: float = 0.0, final: bool = False) -> None:
        """`patience` is how long to wait for other ranks. Only a flush has any."""
        model = self._model
        if self._merger is None and count and (exchange := model.shard_exchange()):
            self._merger = ShardMerger(exchange, model.notices)
        if count or self._unjudged or self._merger or model.replica_link:
            rows, self._rows = self._rows[:count], self._rows[count:]
            self._publisher.write(lambda role: self._encode(rows, role, patience, final))

    def _encode(self, own: list[Row], role: Role, patience: float, final: bool) -> bytes:
        publisher, events = self._publisher, []
        rows = own if self._merger is None else self._merger.merge(own, patience, final)
        batches = list(self._batches(rows, role))
        for batch in batches:
            events.append(self._encoder.encode(batch, OVERVIEW in publisher.families(batch.rank)))
        self._unjudged = waiting = self._unjudged + rows
        is_many = bool(waiting) and len(waiting) >= _most_rows(waiting[-1].names)
        if patience or is_many or time.monotonic() - self._judged_at >= JUDGING_SECONDS:
            self._unjudged, self._judged_at = [], time.monotonic()
            for batch in batches if len(waiting) == len(rows) else self._batches(waiting, role):
                publisher.show(batch)
        if self._replicas is None and (link := self._model.replica_link):
            self._replicas = ReplicaCheck(link, role.rank)
        for found in self._replicas.compare(own, final) if self._replicas else ():
            events.append(publisher.observation(*found, role))
        return b"".join(events)

    def _encode_preview(self, row: Row, role: Role) -> bytes:
        return b"".join(self._encoder.encode(each, False) for each in self._batches([row], role))

    def _batches(self, rows: list[Row], role: Role) -> Iterator[TraceBatch]:
        name, shards = self._publisher.name, self._model.shard_names
        rank = role.written_rank(shards)
        flags = ONE_RANK * (self._model.rank_count() > 1) | SUMMED * self._model.is_loss_summed
        for names, group in itertools.groupby(rows, lambda row: row.names):
            own = list(group)
            if role.replica:  # a lower rank writes the whole tensors
                columns = [column for column, each in enumerate(names) if each in shards]
                names = tuple(names[column] for column in columns)
                own = [row._replace(norms=row.norms[:, columns]) for row in own]
            if name or shards or role.same_names:
                names = tuple(role.label(name, each, each in shards) for each in names)
            if names:
                yield trace_batch(own, name, rank, names, flags)


def _most_rows(names: Names) -> int:
    return min(MOST_ROWS, MOST_CELLS // (len(names) + 1) + 1)
