"""Writes logs from NumPy arrays, for tests of the reader, the findings and the report."""

import time
from dataclasses import replace

import numpy as np

from gradlog.format.record import GRADIENT, Entry, Layout, Record, Skip
from gradlog.format.table import Table
from gradlog.format.tags import FAMILIES
from gradlog.format.trace import HAS_LOSS, TraceBatch, TraceEncoder
from gradlog.storage.sinks import open_sink
from gradlog.storage.summaries import encode
from tests.support.oracle import bucket_numbers


def sketch_of(values):
    """A table of one row."""
    values = np.asarray(values, np.float64).ravel()
    finite = values[np.isfinite(values)]
    buckets, counts = np.unique(bucket_numbers(finite[finite != 0]), return_counts=True)
    tallies = [int(mask.sum()) for mask in (values == 0, np.isnan(values), np.isinf(values))]
    extremes = finite.min(initial=np.inf), finite.max(initial=-np.inf)
    sums = finite.sum(), np.square(finite).sum()
    rows = np.array([[values.size, *tallies]]), np.array([extremes + sums])
    return Table.from_occupied(*rows, np.array([len(buckets)]), buckets, counts)


def with_bins(values, bins):
    values = np.asarray(values, np.float64)
    table, finite = sketch_of(values), values[np.isfinite(values)]
    inner = np.linspace(table.min[0], table.max[0], bins + 1)[1:-1] if finite.size else []
    return table.with_bins(np.bincount(np.searchsorted(inner, finite, "right"), None, bins)[None])


def entries(tensors, kind=GRADIENT, dtype="float32"):
    """Pairs of an entry and its sketch, from a dict of names to values or skips."""
    return [
        (Entry(kind, name, skip=values), None)
        if isinstance(values, Skip)
        else (Entry(kind, name, np.shape(values), dtype), sketch_of(values))
        for name, values in tensors.items()
    ]


def record(step, tensors, wall_time=None, **notes):
    listed = entries(tensors) if isinstance(tensors, dict) else tensors
    layout = Layout([entry for entry, _ in listed])
    table = Table.concatenate(sketch for _, sketch in listed if sketch is not None)
    return Record(step, wall_time or time.time(), layout, table, **notes)


def event(step, tensors, wall_time=None, **notes):
    return encode(record(step, tensors, wall_time, **notes), frozenset(FAMILIES))


def write(directory, steps, **notes):
    """Writes a dict of steps to tensors."""
    sink = open_sink(directory)
    for step, tensors in steps.items():
        sink.write(event(step, tensors, **notes))


def batch(norms, start=0, names=None, model=None, rank=None, **columns):
    """A batch of the trace from rows of norms. A column may be given as one number."""
    norms = np.array(norms, np.float64)
    rows, tensors = norms.shape
    usual = {
        "steps": start + np.arange(rows),
        "parts": 0,
        "wall_times": time.time(),
        "flags": HAS_LOSS if "loss" in columns else 0,
        "clip": 1.0,
        "loss": np.nan,
        "loss_scale": 1.0,
        "overflows": 0,
    }
    lr = np.array(columns.pop("lr", np.full(rows, 0.1))).reshape(rows, -1)
    filled = {name: np.broadcast_to(value, rows) for name, value in (usual | columns).items()}
    names = tuple(f"{n}.weight" for n in range(tensors)) if names is None else tuple(names)
    return TraceBatch(model, rank, names, norms=norms, lr=lr, **filled)


def split(whole, size):
    arrays = {name: a for name, a in vars(whole).items() if isinstance(a, np.ndarray)}
    return [
        replace(whole, **{name: a[start : start + size] for name, a in arrays.items()})
        for start in range(0, len(whole.steps), size)
    ]


def write_trace(directory, *batches):
    sink, encoder = open_sink(directory), TraceEncoder()
    for one in batches:
        sink.write(encoder.encode(one, scalars=True))
