"""A step as one object per tensor."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradlog.format import record
from gradlog.format.record import Skip
from gradlog.format.table import Table


class Sketch:
    def __init__(self, table: Table, row: int = 0) -> None:
        self.table = table.take(np.array([row]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.table, name)[0].item()

    def unscaled(self, scale: float) -> Sketch:
        return Sketch(self.table.unscaled(scale))


def merge(parts: list[Sketch]) -> Sketch:
    return Sketch(Table.concatenate(p.table for p in parts).merged(np.zeros(len(parts), int), 1))


class Entry(NamedTuple):
    kind: str
    name: str
    outcome: Sketch | Skip
    shape: tuple[int, ...] = ()
    dtype: str = ""
    shard: bool = False


@dataclass
class Record:
    step: int
    wall_time: float
    entries: list[Entry]
    model: str | None = None
    rank: int | None = None
    when: str = "update"
    loss_scale: float = 1.0
    overflows: int = 0
    origin: list[str] = field(default_factory=list)

    def tabled(self) -> record.Record:
        notes = dict(vars(self))
        entries = notes.pop("entries")
        layout = record.Layout(
            [
                record.Entry(k, n, s, d, o if isinstance(o, Skip) else None)
                for k, n, o, s, d, _ in entries
            ]
        )
        tables = [e.outcome.table for e in entries if isinstance(e.outcome, Sketch)]
        return record.Record(layout=layout, table=Table.concatenate(tables), **notes)
