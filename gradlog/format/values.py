"""The summary values of many tensors at once, as protobuf bytes made with array operations.

Protobuf allows fields in any order, and a length may be padded to four bytes. So each value is a
head of fixed size, followed by its numbers and then its tag.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlog.format import wire
from gradlog.format.sketch import FLOAT32_MAX, Floats, Ints
from gradlog.format.table import Table

_OPENING = np.dtype([("key", "u1"), ("length", "<u4")])
_DOUBLE = np.dtype([("key", "u1"), ("number", "<f8")])
_SCALAR_HEAD = np.dtype([("value", _OPENING), ("key", "u1"), ("number", "<f4")])
# The openings are those of the value, its histogram, and after the moments its limits.
_HISTOGRAM_HEAD = np.dtype([("outer", _OPENING, 2), ("moments", _DOUBLE, 5), ("limits", _OPENING)])
_MOMENT_KEYS = np.arange(1, 6) << 3 | wire.DOUBLE


class Tags(NamedTuple):
    """Encoded tag fields, laid end to end."""

    lengths: Ints
    content: NDArray[np.uint8]

    @classmethod
    def of(cls, tags: Iterable[str]) -> Tags:
        fields = list(map(wire.tag_field, tags))
        lengths = np.array(list(map(len, fields)), np.int64)
        return cls(lengths, np.frombuffer(b"".join(fields), np.uint8))

    def where(self, kept: NDArray[np.bool_]) -> Tags:
        if kept.all():
            return self
        return Tags(self.lengths[kept], self.content[kept.repeat(self.lengths)])


def scalars(tags: Tags, numbers: Floats) -> bytes:
    heads = np.empty(len(numbers), _SCALAR_HEAD)
    _open(heads["value"], 1, tags.lengths + (_SCALAR_HEAD.itemsize - _OPENING.itemsize))
    heads["key"], heads["number"] = 2 << 3 | wire.FLOAT, numbers.clip(-FLOAT32_MAX, FLOAT32_MAX)
    return _interleaved([(None, heads), tags])


def histograms(tags: Tags, table: Table, lengths: Ints, limits: Floats, counts: Floats) -> bytes:
    """`limits` and `counts` hold the buckets of all rows end to end, and `lengths` how many."""
    heads, middles = np.empty(len(table), _HISTOGRAM_HEAD), np.empty(len(table), _OPENING)
    histogram = 16 * lengths + (5 * _DOUBLE.itemsize + 2 * _OPENING.itemsize)
    _open(heads["outer"][:, 0], 1, histogram + tags.lengths + _OPENING.itemsize)
    _open(heads["outer"][:, 1], 5, histogram)
    _open(middles, 6, 8 * lengths)
    heads["limits"] = middles
    middles["key"] = 7 << 3 | wire.BYTES
    heads["moments"]["key"] = _MOMENT_KEYS
    moments = heads["moments"]["number"]
    moments[:, :2] = table.moments[:, :2].clip(-FLOAT32_MAX, FLOAT32_MAX)
    moments[:, 2], moments[:, 3:] = table.finite, table.moments[:, 2:]
    return _interleaved(
        [(None, heads), (lengths, limits), (None, middles), (lengths, counts), tags]
    )


def _open(openings: NDArray[Any], field: int, lengths: Ints) -> None:
    """Writes each length as four groups of seven bits. The top bit of a byte says more follow."""
    halves = lengths & 0x3FFF | lengths >> 14 << 16
    openings["key"] = field << 3 | wire.BYTES
    openings["length"] = halves + (halves & 0x3F803F80) | 0x808080


def _interleaved(parts: list[tuple[Ints | None, NDArray[Any]]]) -> bytes:
    """Row after row, the bytes of each part's items. A part says how many a row has; None is 1."""
    sizes = [items.itemsize * (1 if lengths is None else lengths) for lengths, items in parts]
    totals = functools.reduce(np.add, sizes)
    starts = totals.cumsum() - totals
    joined = np.empty(sum(items.nbytes for _, items in parts), np.uint8)
    for (lengths, items), size in zip(parts, sizes):
        width, places = items.itemsize, starts
        if lengths is not None:
            places = (starts + size - np.cumsum(size)).repeat(lengths)
            places += np.arange(0, items.nbytes, width)
        if len(items):
            # In this view an item starts at every byte.
            kind = np.dtype(f"V{width}") if items.dtype.names else items.dtype
            np.ndarray(len(joined) - width + 1, kind, joined, 0, (1,))[places] = items.view(kind)
        starts = starts + size
    return joined.tobytes()
