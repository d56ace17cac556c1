"""Turns a record into its one event: the tags of docs/format.md."""

from __future__ import annotations

import math

import numpy as np

from gradlog.format import wire
from gradlog.format.record import ACTIVATION, GRADIENT, UPDATE, WEIGHT, Record, pack
from gradlog.writers.histogram import limits_and_counts

HISTOGRAM_TAGS = {GRADIENT: "gradients", WEIGHT: "weights", ACTIVATION: "activation_gradients"}


def encode(record: Record, *, weight_histograms: bool = True) -> bytes:
    """The framed event. Weights may be in a record only as the base of the update ratio."""
    # The record comes first, so that a reader finds it without walking the histograms.
    values = [wire.record_value(pack(record))]
    table, entries = record.table, record.layout.sketched
    wanted = [e.kind != UPDATE and (weight_histograms or e.kind != WEIGHT) for e in entries]
    rows = np.flatnonzero(np.array(wanted, bool) & (table.finite > 0))
    drawn = table.take(rows)
    for row, finite, moments, buckets in zip(
        rows, drawn.finite.tolist(), drawn.moments.tolist(), limits_and_counts(drawn)
    ):
        tag = f"{HISTOGRAM_TAGS[entries[row].kind]}/{entries[row].name}"
        values.append(wire.histogram_value(tag, finite, moments, *buckets))
    values += (wire.scalar_value(tag, number) for tag, number in _scalars(record).items())
    return wire.summary_event(record.wall_time, record.step, values)


def _scalars(record: Record) -> dict[str, float]:
    table, gradients = record.table, record.layout.rows_of(GRADIENT)
    rows = list(zip(record.layout.sketched, table.finite.tolist(), table.norm.tolist()))
    scalars = {f"grad_norm/{e.name}": norm for e, n, norm in rows if n and e.kind == GRADIENT}
    weight_norms = {e.name: norm for e, _, norm in rows if e.kind == WEIGHT}
    for entry, finite, norm in rows:
        if entry.kind == UPDATE and finite and weight_norms.get(entry.name):
            scalars[f"update_ratio/{entry.name}"] = norm / weight_norms[entry.name]

    scope = f"/{record.model}" if record.model else ""
    scope += f"/rank{record.rank}" if record.rank is not None else ""
    if table.finite[gradients].any():
        squares = sum(table.sum_squares[gradients].tolist())
        scalars[f"gradlog/global_norm{scope}"] = math.sqrt(squares)
    scalars[f"gradlog/nonfinite{scope}"] = int(table.nonfinite[gradients].sum())
    if record.overflows:
        scalars[f"gradlog/overflows{scope}"] = record.overflows
    return scalars
