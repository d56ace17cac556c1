"""Reads event files back with stock protobuf classes, checking the framing on the way."""

import json
import re
import struct
import sys
import zlib
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import google_crc32c
import numpy as np


def _event_class():
    # The two packages' classes cannot share a process, and the MXNet tests load MXBoard's.
    if "mxboard" in sys.modules:
        from mxboard.proto.event_pb2 import Event
    else:
        from tensorboard.compat.proto.event_pb2 import Event
    return Event


def _masked_crc(content):
    crc = google_crc32c.value(content)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32


def _in_order_of_making(path):
    """PyTorch ends a name in a count, which may gain a digit between two files of one second."""
    return path.with_name(re.sub(r"(?<=\.)\d+$", lambda count: count[0].zfill(9), path.name))


def events(logdir):
    for path in sorted(Path(logdir).rglob("*tfevents*"), key=_in_order_of_making):
        content, at = path.read_bytes(), 0
        while at < len(content):
            length, crc = struct.unpack_from("<QI", content, at)
            assert crc == _masked_crc(content[at : at + 8])
            body = content[at + 12 : at + 12 + length]
            assert struct.unpack_from("<I", content, at + 12 + length) == (_masked_crc(body),)
            yield _event_class().FromString(body)
            at += 16 + length


@dataclass
class Logged:
    """One gradlog event. The record is unpacked here from docs/format.md, not by gradlog."""

    step: int
    histograms: dict = field(default_factory=dict)
    scalars: dict = field(default_factory=dict)
    notes: dict = field(default_factory=dict)
    rows: dict = field(default_factory=dict)  # gradients only, by name
    skipped: dict = field(default_factory=dict)  # name: reason

    def gradient(self, name):
        return self.histograms[f"gradients/{name}"]

    def norm(self, name=None):
        """Of one gradient, or of them all."""
        rows = self.rows.values() if name is None else [self.rows[name]]
        return sum(row["sum_squares"] for row in rows) ** 0.5

    def names(self, prefix="gradients"):
        return [tag.partition("/")[2] for tag in self.histograms if tag.startswith(f"{prefix}/")]

    def unpack(self, packed):
        magic, version, *sizes = struct.unpack_from("<4sI4I", packed)
        assert (magic, version) == (b"GLOG", 1)
        ends = np.cumsum([24, *sizes])
        notes, layout, rows, octaves = (packed[a:b] for a, b in pairwise(ends))
        self.notes, layout = json.loads(notes), json.loads(zlib.decompress(layout))
        self.skipped = {name: reason for _, name, _, reason, _ in layout["skipped"]}
        counts = iter(np.frombuffer(zlib.decompress(octaves), "<i8"))
        fields = ("count", "zeros", "nans", "infs", "min", "max", "sum", "sum_squares")
        for (kind, name, *_), row in zip(layout["tensors"], struct.iter_unpack("<4q4dhH", rows)):
            by_octave = {row[8] + i: next(counts) for i in range(row[9])}
            if kind == "gradient":
                self.rows[name] = dict(zip(fields, row), octaves=by_octave)


def logged(logdir):
    """Every gradlog event under `logdir`, in file order."""
    found = []
    for event in events(logdir):
        one = Logged(event.step)
        tags = [value.tag for value in event.summary.value]
        assert len(tags) == len(set(tags))
        for value in event.summary.value:
            if value.tag == "gradlog/record":
                one.unpack(value.tensor.string_val[0])
                found.append(one)
            elif value.HasField("histo"):
                one.histograms[value.tag] = value.histo
            else:
                one.scalars[value.tag] = value.simple_value
    return found


def steps(logdir):
    return [one.step for one in logged(logdir)]


def assert_histogram(histogram, values, rtol=0.0, atol=0.0):
    """The histogram is that of the finite `values`; exactly so unless a tolerance is given."""
    values = np.asarray(values, np.float64).ravel()
    values = values[np.isfinite(values)]
    assert histogram.num == sum(histogram.bucket) == values.size
    np.testing.assert_allclose(
        [histogram.min, histogram.max, np.sqrt(histogram.sum_squares)],
        [values.min(), values.max(), np.linalg.norm(values)],
        rtol=max(rtol, 1e-6),
        atol=atol,
    )
    if not rtol and not atol:
        assert (histogram.min, histogram.max) == (values.min(), values.max())
        edges = [histogram.min, *histogram.bucket_limit[:-1], histogram.max]
        np.testing.assert_array_equal(histogram.bucket, np.histogram(values, edges)[0])
