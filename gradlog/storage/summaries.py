"""Turns a record into its one event: the tags of docs/format.md."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from gradlog.format import values, wire
from gradlog.format.record import (
    ACTIVATION,
    GRADIENT,
    UPDATE,
    WEIGHT,
    Layout,
    Record,
    pack,
)
from gradlog.format.sketch import Ints
from gradlog.format.tags import DEFAULT_FAMILIES, DETAILS, OVERVIEW, scope_of
from gradlog.format.values import Tags
from gradlog.storage.histogram import histograms

HISTOGRAM_TAGS = {GRADIENT: "gradients", WEIGHT: "weights", ACTIVATION: "activation_gradients"}
# Histograms are made this many at a time, which bounds the memory that their arrays take.
BATCH = 512


def encode(record: Record, families: frozenset[str] = DEFAULT_FAMILIES) -> bytes:
    """The framed event, with the stock tags of these families."""
    with np.errstate(all="ignore"):
        # The record comes first, so that a reader finds it without walking the histograms.
        summary = [wire.record_value(pack(record)), *_histograms(record, families)]
        for family, scalars in _SCALARS.items():
            if family in families:
                summary += scalars(record)
    return wire.summary_event(record.wall_time, record.step, summary)


def _histograms(record: Record, families: frozenset[str]) -> Iterator[bytes]:
    batches = record.layout.derived(_drawn, families)
    for table, (rows, tags) in zip(record.table.split(BATCH), batches):
        shown = table.finite[rows] > 0
        if shown.any():
            drawn = table.take(rows[shown])
            yield values.histograms(tags.where(shown), drawn, *histograms(drawn))


def _norm_scalars(record: Record) -> Iterator[bytes]:
    rows, tags = record.layout.derived(_norms)
    shown = record.table.finite[rows] > 0
    yield values.scalars(tags.where(shown), record.table.norm[rows[shown]])


def _ratio_scalars(record: Record) -> Iterator[bytes]:
    updates, weights, tags = record.layout.derived(_ratios)
    if len(updates):
        norm = record.table.norm
        shown = (record.table.finite[updates] > 0) & (norm[weights] != 0)
        yield values.scalars(tags.where(shown), (norm[updates] / norm[weights])[shown])


def _global_norm(record: Record) -> Iterator[bytes]:
    table, rows = record.table, record.layout.rows_of(GRADIENT)
    if table.finite[rows].any():
        norm = math.sqrt(table.sum_squares[rows].sum())
        yield wire.scalar_value(f"gradlog/global_norm{scope_of(record.model, record.rank)}", norm)


def _counts(record: Record) -> Iterator[bytes]:
    table, rows = record.table, record.layout.rows_of(GRADIENT)
    scope = scope_of(record.model, record.rank)
    yield wire.scalar_value(f"gradlog/nonfinite{scope}", int(table.nonfinite[rows].sum()))
    if record.overflows:
        yield wire.scalar_value(f"gradlog/overflows{scope}", record.overflows)


_SCALARS = {
    "grad_norm": _norm_scalars,
    "update_ratio": _ratio_scalars,
    OVERVIEW: _global_norm,
    DETAILS: _counts,
}


def _drawn(layout: Layout, families: frozenset[str]) -> list[tuple[Ints, Tags]]:
    """For each batch, which of its rows get a histogram, and their tags."""
    kinds = {kind for kind, family in HISTOGRAM_TAGS.items() if family in families}
    batches = []
    for start in range(0, len(layout.sketched), BATCH):
        entries = layout.sketched[start : start + BATCH]
        tags = Tags.of(f"{HISTOGRAM_TAGS[e.kind]}/{e.name}" for e in entries if e.kind in kinds)
        batches.append((np.flatnonzero([entry.kind in kinds for entry in entries]), tags))
    return batches


def _norms(layout: Layout) -> tuple[Ints, Tags]:
    rows = layout.rows_of(GRADIENT)
    return rows, Tags.of(f"grad_norm/{layout.sketched[row].name}" for row in rows.tolist())


def _ratios(layout: Layout) -> tuple[Ints, Ints, Tags]:
    """The rows of the updates whose weights are in the layout, those weights' rows, and tags."""
    names = [entry.name for entry in layout.sketched]
    weight_rows = {names[row]: row for row in layout.rows_of(WEIGHT).tolist()}
    updates = [row for row in layout.rows_of(UPDATE).tolist() if names[row] in weight_rows]
    weights = [weight_rows[names[row]] for row in updates]
    tags = Tags.of(f"update_ratio/{names[row]}" for row in updates)
    return np.array(updates, np.int64), np.array(weights, np.int64), tags
