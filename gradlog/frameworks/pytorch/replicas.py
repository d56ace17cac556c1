"""Decides which ranks write, with no collective, since perhaps only one rank has attached.

Each attached rank leaves its parameter names in the process group's key-value store, and later a
digest of its first logged gradients. A rank whose digest a lower rank also has is a replica. That
holds for DDP and for hand-written data parallelism, and not for pipeline stages.
"""

from __future__ import annotations

import hashlib
import json
import time
from typing import Any

import numpy as np
import torch.distributed as dist

from gradlog.capture.model import Role
from gradlog.capture.reading import Reading
from gradlog.format.record import GRADIENT

PATIENCE_SECONDS = 5.0


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def spans_all_ranks(group: Any) -> bool:
    return bool(dist.get_world_size(group) == dist.get_world_size())


def default_store() -> Any:
    """Private API: the store that the ranks met through has no public accessor."""
    return dist.distributed_c10d._get_default_store()


class Election:
    def __init__(self, model: str | None, directory: str, names: list[str]) -> None:
        self._store = dist.PrefixStore(f"gradlog/{model!r}", default_store())
        self._rank = dist.get_rank()
        self._own: dict[str, Any] = {"directory": directory, "names": names, "digest": None}
        self._enrolled = self._post()

    def decide(self, first_record: Reading, is_replicated: bool) -> Role:
        entries = first_record.layout.sketched
        rows = [row for row, each in enumerate(entries) if each.kind == GRADIENT and not each.shard]
        table = first_record.table().take(np.array(rows, np.int64))
        digest = hashlib.sha256(repr([entries[row].name for row in rows]).encode())
        for column in (table.min, table.max, table.bucket_counts):
            digest.update(column.tobytes())
        self._own["digest"] = digest.hexdigest()
        try:
            self._post()
            return self._compare(is_replicated)
        except dist.DistError:  # rank 0 has already left, and taken the store with it
            return Role(replica=self._rank > 0, rank=self._rank)

    def _post(self) -> int:
        """Returns the time on a clock that all ranks share."""
        now: int = self._store.add("clock", 1)
        self._store.set(str(self._rank), json.dumps({**self._own, "time": now}))
        return now

    def _compare(self, is_replicated: bool) -> Role:
        """`is_replicated` says that all ranks are known to hold the same model."""
        deadline = time.monotonic() + (0 if is_replicated else PATIENCE_SECONDS)
        names = self._own["names"]
        partial = same_names = False
        for rank in range(self._rank):
            if not self._store.check([str(rank)]):
                continue
            peer = json.loads(self._store.get(str(rank)))
            if peer["names"] == names:
                while not peer["digest"] and time.monotonic() < deadline:
                    time.sleep(0.005)
                    peer = json.loads(self._store.get(str(rank)))
                if peer["digest"] and peer["time"] < self._enrolled:
                    continue  # left by an earlier run in the same processes
                if is_replicated or peer["digest"] in (None, self._own["digest"]):
                    return Role(replica=True, rank=self._rank)
            if peer["directory"] == self._own["directory"]:
                partial = True
                same_names |= not set(names).isdisjoint(peer["names"])
        return Role(rank=self._rank, partial=partial, same_names=same_names)
