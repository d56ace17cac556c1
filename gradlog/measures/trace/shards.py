"""Adds up the norms of a sharded model's ranks, a batch at a time, off the training thread.

The norms travel as messages and not in a collective, so no rank can hang another.
"""

from __future__ import annotations

import io
import time

import numpy as np

from gradlog.capture.model import Exchange
from gradlog.format.sketch import Floats
from gradlog.format.trace import MISSING
from gradlog.measures.trace.rows import Row
from gradlog.notices import Notices

_Key = tuple[int, ...]
_MOST_EARLY = 4096  # rows that other ranks have sent and this one has not reached


class ShardMerger:
    FINAL_SECONDS = 10.0
    # A row that has waited this long is written without the sharded tensors.
    LONGEST_SECONDS = 60.0

    def __init__(self, exchange: Exchange, notices: Notices) -> None:
        self._exchange, self._notices = exchange, notices
        self._waiting: list[tuple[Row, float]] = []
        self._received: dict[_Key, dict[int, Floats]] = {}
        self._absent: set[int] = set()

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def merge(self, rows: list[Row], patience: float, final: bool) -> list[Row]:
        """The rows that are now whole. Only the writing rank gets any."""
        exchange = self._exchange
        if not exchange.is_writer:
            if rows:
                exchange.send(_packed(rows))
            return []
        now = time.monotonic()
        self._waiting += ((row, now) for row in rows)
        while True:
            self._receive()
            if not any(self._lacking(row) for row, _ in self._waiting[-1:]):
                break
            if time.monotonic() >= now + patience:
                break
            time.sleep(0.01)
        whole = []
        while self._waiting:
            row, since = self._waiting[0]
            if lacking := self._lacking(row):
                if not final and time.monotonic() - since < self.LONGEST_SECONDS:
                    break
                self._give_up_on(lacking)
            whole.append(self._added_up(self._waiting.pop(0)[0]))
        # The last row's parts are kept, as a later optimizer may add to that row.
        for key in {row.key for row in whole[:-1]} - {row.key for row in whole[-1:]}:
            self._received.pop(key, None)
        for unmatched in list(self._received)[: -len(self._waiting) - _MOST_EARLY]:
            del self._received[unmatched]
        return whole

    def _receive(self) -> None:
        for rank, message in self._exchange.receive():
            self._absent.discard(rank)
            file = io.BytesIO(message)
            while file.tell() < len(message):
                key, norms = np.load(file), np.load(file)
                self._received.setdefault(tuple(key.tolist()), {})[rank] = norms

    def _lacking(self, row: Row) -> set[int]:
        parts = self._received.get(row.key, {})
        own = (row.norms[0] != MISSING).sum()
        # A part that covers fewer tensors was sent before that rank's last optimizer stepped.
        arrived = {rank for rank, norms in parts.items() if (norms[0] != MISSING).sum() >= own}
        return set(self._exchange.senders) - arrived - self._absent

    def _give_up_on(self, ranks: set[int]) -> None:
        self._absent |= ranks
        self._notices.warn(
            "absent ranks",
            f"the norms of rank {min(ranks)} have not arrived, so the trace leaves out the tensors "
            "that it holds a part of. With all_ranks=True, every rank must stay attached.",
        )

    def _added_up(self, row: Row) -> Row:
        squares, is_missing = np.square(row.norms), row.norms[0] == MISSING
        parts = self._received.get(row.key, {})
        for rank, names in self._exchange.senders.items():
            counts = np.fromiter(map(names.__contains__, row.names), bool, len(row.names))
            norms = parts.get(rank)
            if norms is None or norms.shape != row.norms.shape:
                is_missing |= counts
            else:
                is_missing |= counts & (norms[0] == MISSING)
                squares += np.where(counts, np.square(norms), 0.0)
        return row._replace(norms=np.where(is_missing, MISSING, np.sqrt(squares)))


def _packed(rows: list[Row]) -> bytes:
    file = io.BytesIO()
    for row in rows:
        np.save(file, np.array(row.key, np.int64))
        np.save(file, row.norms)
    return file.getvalue()
