"""Turns a record into its one event: the tags of docs/format.md."""

from __future__ import annotations

import math

from gradlog.format import wire
from gradlog.format.record import ACTIVATION, GRADIENT, UPDATE, WEIGHT, Record, pack
from gradlog.writers.histogram import limits_and_counts

HISTOGRAM_TAGS = {GRADIENT: "gradients", WEIGHT: "weights", ACTIVATION: "activation_gradients"}


def encode(record: Record, *, weight_histograms: bool = True) -> bytes:
    """The framed event. Weights may be in a record only as the base of the update ratio."""
    # The record comes first, so that a reader finds it without walking the histograms.
    values = [wire.record_value(pack(record))]
    drawn = [
        (f"{HISTOGRAM_TAGS[entry.kind]}/{entry.name}", sketch)
        for entry, sketch in record.sketched()
        if sketch.finite and entry.kind != UPDATE and (weight_histograms or entry.kind != WEIGHT)
    ]
    for (tag, sketch), buckets in zip(drawn, limits_and_counts([sketch for _, sketch in drawn])):
        values.append(wire.histogram_value(tag, sketch, *buckets))
    values += (wire.scalar_value(tag, number) for tag, number in _scalars(record).items())
    return wire.summary_event(record.wall_time, record.step, values)


def _scalars(record: Record) -> dict[str, float]:
    sketched = record.sketched()
    gradients = {e.name: s for e, s in sketched if e.kind == GRADIENT}
    scalars = {f"grad_norm/{name}": s.norm for name, s in gradients.items() if s.finite}
    weight_norms = {e.name: s.norm for e, s in sketched if e.kind == WEIGHT}
    for entry, update in sketched:
        if entry.kind == UPDATE and update.finite and weight_norms.get(entry.name):
            scalars[f"update_ratio/{entry.name}"] = update.norm / weight_norms[entry.name]

    scope = f"/{record.model}" if record.model else ""
    scope += f"/rank{record.rank}" if record.rank is not None else ""
    if any(sketch.finite for sketch in gradients.values()):
        squares = sum(sketch.sum_squares for sketch in gradients.values())
        scalars[f"gradlog/global_norm{scope}"] = math.sqrt(squares)
    scalars[f"gradlog/nonfinite{scope}"] = sum(s.nonfinite for s in gradients.values())
    if record.overflows:
        scalars[f"gradlog/overflows{scope}"] = record.overflows
    return scalars
