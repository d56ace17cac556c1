"""The record of one logged step, and its packed form. docs/format.md is the specification."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradlog.format.sketch import Sketch, octave_counts

PLUGIN_NAME = "gradlog"
RECORD_TAG = "gradlog/record"
MAGIC = b"GLOG"
FORMAT_VERSION = 1

GRADIENT, WEIGHT, UPDATE, ACTIVATION = "gradient", "weight", "update", "activation"

# Magic, version, then the byte lengths of the notes, layout, rows and octaves that follow.
HEADER = struct.Struct("<4sI4I")
ROW = np.dtype(
    [(name, "<i8") for name in ("count", "zeros", "nans", "infs")]
    + [(name, "<f8") for name in ("min", "max", "sum", "sum_squares")]
    + [("first_octave", "<i2"), ("octaves", "<u2")]
)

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
    """One tensor of a step: its sketch, or why there is none."""

    kind: str
    name: str
    outcome: Sketch | Skip
    shape: tuple[int, ...] = ()
    dtype: str = ""
    shard: bool = False  # only this rank's part of the tensor


@dataclass
class Record:
    step: int
    wall_time: float
    entries: list[Entry]  # in model order within each kind
    model: str | None = None  # the name given to attach, with which each entry's name starts
    rank: int | None = None  # set when other ranks log other parts of the model
    when: str = "update"
    loss_scale: float = 1.0  # in force during backward; already removed from the entries
    overflows: int = 0  # steps a loss scaler has skipped so far
    origin: list[str] = field(default_factory=list)  # where the guard saw non-finite values begin

    def sketched(self) -> list[tuple[Entry, Sketch]]:
        return [(e, e.outcome) for e in self.entries if isinstance(e.outcome, Sketch)]


def pack(record: Record) -> bytes:
    sketched = record.sketched()
    notes = {
        "model": record.model,
        "rank": record.rank,
        "when": record.when,
        "loss_scale": record.loss_scale,
        "overflows": record.overflows,
        "origin": record.origin,
    }
    # Kept apart from the notes because it rarely changes: a reader parses it once.
    layout = {
        "tensors": [(e.kind, e.name, e.shape, e.dtype) for e, _ in sketched],
        "skipped": [
            (e.kind, e.name, *e.outcome, position)
            for position, e in enumerate(record.entries)
            if isinstance(e.outcome, Skip)
        ],
    }
    first, spans, counts = octave_counts([sketch for _, sketch in sketched])
    rows = [
        (s.count, s.zeros, s.nans, s.infs, s.min, s.max, s.sum, s.sum_squares, octave, span)
        for (_, s), octave, span in zip(sketched, first.tolist(), spans.tolist())
    ]
    sections = [
        json.dumps(notes).encode(),
        zlib.compress(json.dumps(layout, separators=(",", ":")).encode(), 1),
        np.array(rows, ROW).tobytes(),
        zlib.compress(counts.astype("<i8").tobytes(), 1),
    ]
    return HEADER.pack(MAGIC, FORMAT_VERSION, *map(len, sections)) + b"".join(sections)
