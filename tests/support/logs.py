"""Writes logs from NumPy arrays, for tests of the reader, the findings and the report."""

import time

import numpy as np

from gradlog.format.record import GRADIENT, Entry, Record, Skip
from gradlog.format.sketch import Sketch
from gradlog.writers.sinks import open_sink
from gradlog.writers.summaries import encode
from tests.support.oracle import bucket_numbers


def sketch_of(values):
    values = np.asarray(values, np.float64).ravel()
    finite = values[np.isfinite(values)]
    buckets, counts = np.unique(bucket_numbers(finite[finite != 0]), return_counts=True)
    tallies = [int(mask.sum()) for mask in (values == 0, np.isnan(values), np.isinf(values))]
    extremes = finite.min(initial=np.inf), finite.max(initial=-np.inf)
    sums = finite.sum(), np.square(finite).sum()
    return Sketch(buckets, counts, values.size, *tallies, *map(float, extremes + sums))


def entries(tensors, kind=GRADIENT, dtype="float32"):
    """Entries from a dict of names to values or skips."""
    return [
        Entry(kind, name, values)
        if isinstance(values, Skip)
        else Entry(kind, name, sketch_of(values), np.shape(values), dtype)
        for name, values in tensors.items()
    ]


def event(step, tensors, wall_time=None, **notes):
    listed = entries(tensors) if isinstance(tensors, dict) else tensors
    return encode(Record(step, wall_time or time.time(), listed, **notes))


def write(directory, steps, **notes):
    """Writes a dict of steps to tensors."""
    sink = open_sink(directory)
    for step, tensors in steps.items():
        sink.write(event(step, tensors, **notes))
