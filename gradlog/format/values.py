"""The summary values of many tensors at once, as protobuf bytes made with array operations.

Protobuf allows fields in any order, and a length may be padded to four bytes. So each value is a
head of fixed size, followed by its numbers and then its tag.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlog.format import wire
from gradlog.format.sketch import Floats, Ints, in_float32
from gradlog.format.table import Table

_OPENING = np.dtype([("key", "u1"), ("length", "<u4")])
_DOUBLE = np.dtype([("key", "u1"), ("number", "<f8")])
_SCALAR_HEAD = np.dtype([("value", _OPENING), ("key", "u1"), ("number", "<f4")])
_HISTOGRAM_HEAD = np.dtype(
    [("value", _OPENING), ("histogram", _OPENING), ("moments", _DOUBLE, 5), ("limits", _OPENING)]
)

# One of each with its keys in place. A key is the field's number in TensorBoard's summary.proto.
_VALUE, _HISTOGRAM, _LIMITS, _COUNTS = ((field << 3 | wire.BYTES, 0) for field in (1, 5, 6, 7))
_MOMENTS = [(field << 3 | wire.DOUBLE, 0.0) for field in range(1, 6)]
_BLANK_SCALAR = np.array([(_VALUE, 2 << 3 | wire.FLOAT, 0.0)], _SCALAR_HEAD)
_BLANK_HISTOGRAM = np.array([(_VALUE, _HISTOGRAM, _MOMENTS, _LIMITS)], _HISTOGRAM_HEAD)
_BLANK_COUNTS = np.array([_COUNTS], _OPENING)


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
    heads = _BLANK_SCALAR.repeat(len(numbers))
    heads["value"]["length"] = _padded(tags.lengths + (heads.itemsize - _OPENING.itemsize))
    heads["number"] = in_float32(numbers)
    return _interleaved([(None, heads), tags])


def histograms(tags: Tags, table: Table, lengths: Ints, limits: Floats, counts: Floats) -> bytes:
    """`limits` and `counts` hold the buckets of all rows end to end, and `lengths` how many."""
    heads, middles = _BLANK_HISTOGRAM.repeat(len(table)), _BLANK_COUNTS.repeat(len(table))
    histogram = 16 * lengths + (5 * _DOUBLE.itemsize + 2 * _OPENING.itemsize)
    padded = _padded(
        np.array([histogram + tags.lengths + _OPENING.itemsize, histogram, 8 * lengths])
    )
    heads["value"]["length"], heads["histogram"]["length"] = padded[0], padded[1]
    heads["limits"]["length"] = middles["length"] = padded[2]
    moments = heads["moments"]["number"]
    moments[:, :2] = in_float32(table.moments[:, :2])
    moments[:, 2], moments[:, 3:] = table.finite, table.moments[:, 2:]
    return _interleaved(
        [(None, heads), (lengths, limits), (None, middles), (lengths, counts), tags]
    )


def _padded(lengths: Ints) -> Ints:
    """Each length as four groups of seven bits. The top bit of a byte says that more follow."""
    halves = lengths & 0x3FFF | lengths >> 14 << 16
    return halves + (halves & 0x3F803F80) | 0x808080


def _interleaved(parts: list[tuple[Ints | None, NDArray[Any]]]) -> bytes:
    """Row after row, the bytes of each part's items. A part says how many a row has; None is 1."""
    sizes = [items.itemsize * (1 if lengths is None else lengths) for lengths, items in parts]
    totals = np.asarray(sum(sizes))
    ends = totals.cumsum() - totals
    joined = np.empty(sum(items.nbytes for _, items in parts), np.uint8)
    if not len(joined):
        return b""
    for (lengths, items), size in zip(parts, sizes):
        width, places, ends = items.itemsize, ends, ends + size
        if lengths is not None:
            places = (ends - width * lengths.cumsum()).repeat(lengths)
            places += np.arange(0, items.nbytes, width)
        kind = np.dtype((np.void, width)) if items.dtype.names else items.dtype
        # In this view an item starts at every byte.
        np.ndarray(len(joined) - width + 1, kind, joined, 0, (1,))[places] = items.view(kind)
    return joined.tobytes()
