"""Carries the norms of a sharded model's ranks to the one that writes, through their store."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from gradlog.frameworks.pytorch.replicas import default_store
from gradlog.frameworks.pytorch.shards import holders_of, is_dtensor

# A rank stops sending once this many of its messages have not been fetched.
_MOST_UNFETCHED = 256


class StoreExchange:
    def __init__(self, model: str | None, parameters: Mapping[str, Any]) -> None:
        self._rank = dist.get_rank()
        holders = {name: holders_of(each) for name, each in parameters.items() if is_dtensor(each)}
        writer = min((ranks[0] for ranks in holders.values()), default=self._rank)
        senders: dict[int, set[str]] = {}
        for name, (first, *others) in holders.items():
            for rank in others if first == writer else ():
                senders.setdefault(rank, set()).add(name)
        self.is_writer = self._rank == writer
        self.senders: Mapping[int, frozenset[str]] = {r: frozenset(n) for r, n in senders.items()}
        store = dist.PrefixStore(f"gradlog/norms/{model!r}", default_store())
        # The same processes may attach again, and then must not find the earlier run's messages.
        self._store = dist.PrefixStore(str(store.add(f"runs/{self._rank}", 1)), store)
        self._counts = dict.fromkeys(senders, 0)

    def send(self, message: bytes) -> None:
        rank, count = self._rank, self._counts.get(self._rank)
        with contextlib.suppress(dist.DistError):  # rank 0 has left, and taken the store with it
            if count is not None and not self._store.check([f"{rank}/{count - _MOST_UNFETCHED}"]):
                self._store.set(f"{rank}/{count}", message)  # type: ignore[arg-type]
                self._counts[rank] += 1

    def receive(self) -> Iterator[tuple[int, bytes]]:
        with contextlib.suppress(dist.DistError):
            for rank in self.senders:
                while self._store.check([key := f"{rank}/{self._counts[rank]}"]):
                    yield rank, self._store.get(key)
                    self._store.delete_key(key)
                    self._counts[rank] += 1
