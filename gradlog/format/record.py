"""The record of one logged step, and its packed form. docs/format.md is the specification."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradlog.format.sketch import LOWER_EDGES, UPPER_EDGES, Ints
from gradlog.format.table import Table

T = TypeVar("T")

PLUGIN_NAME = "gradlog"
RECORD_TAG = "gradlog/record"
MAGIC = b"GLOG"
FORMAT_VERSION = 1

GRADIENT, WEIGHT, UPDATE, ACTIVATION = "gradient", "weight", "update", "activation"
# A module's output, and a few rows of the attention logits that were made inside a module.
OUTPUT, ATTENTION = "output", "attention"
# A fixed sample of a weight's values, and of their change in the update.
WEIGHT_SAMPLE, UPDATE_SAMPLE = "weight_sample", "update_sample"
KINDS = (GRADIENT, WEIGHT, UPDATE, ACTIVATION, OUTPUT, ATTENTION, WEIGHT_SAMPLE, UPDATE_SAMPLE)

# Magic, version, then the byte lengths of the notes, layout, rows and octaves that follow.
HEADER = struct.Struct("<4sI4I")
ROW = np.dtype(
    [(name, "<i8") for name in ("count", "zeros", "nans", "infs")]
    + [(name, "<f8") for name in ("min", "max", "sum", "sum_squares")]
    + [("first_octave", "<i2"), ("octaves", "<u2")]
)
_ROW_BY_PARTS = np.dtype([("tallies", "<i8", 4), ("moments", "<f8", 4), *ROW.descr[-2:]])

# Why a tensor was left out. The key is stored beside the text, for programs to match on.
REASONS = {
    "frozen": "frozen: requires_grad is False",
    "grad_req_null": "frozen: grad_req is 'null'",
    "filtered": "left out by include or exclude",
    "tied": "tied: the same parameter as {}",
    "uninitialized": "not initialised yet",
    "no_gradient": "no gradient: the backward pass did not reach it",
    "stale": "stale gradient: the backward pass did not reach it",
    "not_updated": "no optimizer updated it in this step",
    "empty": "has no elements",
    "integer": "no gradient: it holds integers or booleans",
    "unreadable": "cannot be read: {}",
    "unseen": "output not seen: {}",
}


class Skip(NamedTuple):
    code: str
    reason: str


def skip(code: str, *details: str) -> Skip:
    return Skip(code, REASONS[code].format(*details))


def names_by_reason(skipped: Mapping[str, str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, reason in skipped.items():
        grouped.setdefault(reason, []).append(name)
    return grouped


class Entry(NamedTuple):
    """One tensor of a step. It has a row in the step's table unless it has a `skip`."""

    kind: str
    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    skip: Skip | None = None
    shard: bool = False  # only this rank's part of the tensor; not written


class Layout:
    """The tensors of a step, in model order within each kind. It never changes.

    Use one object for as long as the model stays the same: what follows from the layout alone is
    worked out once, and lives as long as the layout does.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = tuple(entries)
        self._sketched = tuple(entry for entry in self._entries if entry.skip is None)
        self._derived: dict[tuple[Any, ...], Any] = {}

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self._entries

    @property
    def sketched(self) -> tuple[Entry, ...]:
        """The entry of each row of the table."""
        return self._sketched

    def rows_of(self, kind: str) -> Ints:
        return self.derived(_rows_of, kind)

    def derived(self, derive: Callable[..., T], *arguments: Any) -> T:
        """`derive(layout, *arguments)`, kept for next time. It must not refer to the layout."""
        key = derive, *arguments
        if key not in self._derived:
            self._derived[key] = derive(self, *arguments)
        result: T = self._derived[key]
        return result


def _rows_of(layout: Layout, kind: str) -> Ints:
    rows = np.flatnonzero([entry.kind == kind for entry in layout.sketched])
    rows.flags.writeable = False
    return rows


@dataclass
class Record:
    step: int
    wall_time: float
    layout: Layout
    table: Table  # a row for each of `layout.sketched`
    model: str | None = None  # the name given to attach, with which each entry's name starts
    rank: int | None = None  # set when other ranks log other parts of the model
    when: str = "update"
    loss_scale: float = 1.0  # in force during backward; already removed from the table
    overflows: int = 0  # steps a loss scaler has skipped so far
    origin: list[str] = field(default_factory=list)  # where the guard saw non-finite values begin


def pack(record: Record) -> bytes:
    table = record.table
    if len(table) != len(record.layout.sketched):
        raise ValueError(f"{len(table)} rows do not fit a layout of {len(record.layout.sketched)}")
    notes = {
        "model": record.model,
        "rank": record.rank,
        "when": record.when,
        "loss_scale": record.loss_scale,
        "overflows": record.overflows,
        "origin": record.origin,
    }
    rows = np.empty(len(table), _ROW_BY_PARTS)
    rows["tallies"], rows["moments"] = table.tallies, table.moments
    rows["first_octave"], rows["octaves"], counts = _octave_counts(table)
    sections = [
        json.dumps(notes).encode(),
        record.layout.derived(_packed_layout),
        rows.tobytes(),
        zlib.compress(counts.astype("<i8").tobytes(), 1),
    ]
    return HEADER.pack(MAGIC, FORMAT_VERSION, *map(len, sections)) + b"".join(sections)


def _packed_layout(layout: Layout) -> bytes:
    """Kept apart from the notes because it rarely changes, so a reader parses it once."""
    content = {
        "tensors": [(e.kind, e.name, e.shape, e.dtype) for e in layout.sketched],
        "skipped": [
            (e.kind, e.name, *e.skip, position)
            for position, e in enumerate(layout.entries)
            if e.skip is not None
        ],
    }
    return zlib.compress(json.dumps(content, separators=(",", ":")).encode(), 1)


_MIDPOINTS = np.abs(LOWER_EDGES + UPPER_EDGES) / 2
_OCTAVES = np.frexp(_MIDPOINTS)[1].astype(np.int64) - 1


def _octave_counts(table: Table) -> tuple[Ints, Ints, Ints]:
    """Each row's first octave and number of octaves, and all their counts end to end.

    Octave k counts magnitudes in [2**k, 2**(k + 1)).
    """
    sizes = table.occupied
    first, spans = np.zeros((2, len(sizes)), np.int64)
    if not len(table.buckets):
        return first, spans, np.empty(0, np.int64)
    if (table.divisor == 1.0).all():
        octaves = _OCTAVES.take(table.buckets)
    else:
        octaves = np.frexp(_MIDPOINTS[table.buckets] / table.divisor.repeat(sizes))[1] - 1
    occupied = sizes > 0
    starts = (sizes.cumsum() - sizes)[occupied]
    first[occupied] = np.minimum.reduceat(octaves, starts)
    spans[occupied] = np.maximum.reduceat(octaves, starts) - first[occupied] + 1
    places = octaves + (spans.cumsum() - spans - first).repeat(sizes)
    return first, spans, np.bincount(places, table.bucket_counts).astype(np.int64)
