"""The scalars and histograms that other programs write: torch, tensorboardX, MXBoard, TensorFlow.

The field numbers are those of TensorBoard's event.proto, summary.proto and tensor.proto.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlog.format.wire import TAG_START, fields, signed

_VARINT = rb"[\x80-\xff]{0,9}[\0-\x7f]"
# An event's wall time, its step, and the opening of its summary. Every summary of gradlog's starts
# with one of its own tags, and the stock tags that follow are not the user's.
_HEAD = re.compile(
    rb"(?:\x09(.{8}))?(?:\x10(%b))?(\x2a%b(?!\x0a%b\x0a%b%b))?" % (*[_VARINT] * 4, TAG_START),
    re.DOTALL,
)
_NUMBERS = {4: struct.Struct("<f"), 8: struct.Struct("<d")}
_TAG, _SIMPLE_VALUE, _HISTOGRAM, _TENSOR, _METADATA = 1, 2, 5, 8, 9
# By a tensor's dtype: the type of its numbers, and the field that lists them.
_TENSOR_TYPES = {b"\x01": ("<f4", 5), b"\x02": ("<f8", 6)}
_SCALARS, _HISTOGRAMS = b"scalars", b"histograms"

# The scalars of one step are written together.
_step = functools.lru_cache(maxsize=16)(signed)

MALFORMED = (IndexError, KeyError, ValueError, struct.error)


class Buckets(NamedTuple):
    """A decoded histogram. A bucket reaches from the limit of the one before it to its own."""

    min: float
    max: float
    size: float
    sum: float
    sum_squares: float
    limits: NDArray[Any]
    counts: NDArray[Any]


class Histogram(NamedTuple):
    """A histogram as it was written. Most are never decoded."""

    content: bytes
    is_tensor: bool

    def buckets(self) -> Buckets:
        """Raises one of `MALFORMED`."""
        return _of_tensor(self.content) if self.is_tensor else _of_message(self.content)


# Tags, each with what it holds.
Values = list[tuple[bytes, float | Histogram]]


class Summaries:
    """Decodes the events of one run, since a writer may name a tag's plugin only once."""

    def __init__(self) -> None:
        self._plugins: dict[bytes, bytes] = {}
        # For summaries of one scalar: the tag, the bytes before, the number's type, those after.
        self._templates: dict[bytes, tuple[bytes, bytes, struct.Struct, bytes]] = {}

    def decode(self, event: bytes) -> tuple[int, float, Values]:
        """The step, the wall time and the user's values. Raises one of `MALFORMED`."""
        head = _HEAD.match(event)
        assert head is not None  # every part is optional
        time, step, has_summary = head.groups()
        wall_time = _NUMBERS[8].unpack(time)[0] if time else 0.0
        values = self._values(event[head.end() :]) if has_summary else []
        return _step(step or b""), wall_time, values

    def _values(self, summary: bytes) -> Values:
        # Nearly every event is one scalar, and differs from the last of its tag only in the number.
        key = summary[: summary[3] + 4]  # the lengths and the tag
        if known := self._templates.get(key):
            tag, before, number, after = known
            fits = len(summary) == len(before) + number.size + len(after)
            if fits and summary.startswith(before) and summary.endswith(after):
                return [(tag, number.unpack_from(summary, len(before))[0])]
        values = list(self._parsed(summary))
        match values:
            case [(tag, bytes(packed))] if summary.find(packed) == summary.rfind(packed):
                before, _, after = summary.partition(packed)
                self._templates[key] = tag, before, _NUMBERS[len(packed)], after
        return [
            (tag, _NUMBERS[len(value)].unpack(value)[0] if isinstance(value, bytes) else value)
            for tag, value in values
        ]

    def _parsed(self, summary: bytes) -> Iterator[tuple[bytes, bytes | Histogram]]:
        """Each tag, with a histogram or the bytes of a number."""
        for _, packed in fields(summary):
            value = dict(fields(packed))
            tag = value.get(_TAG, b"")
            if _SIMPLE_VALUE in value:
                yield tag, value[_SIMPLE_VALUE]
            elif _HISTOGRAM in value:
                yield tag, Histogram(value[_HISTOGRAM], False)
            elif _TENSOR in value:
                if tag not in self._plugins and _METADATA in value:
                    self._plugins[tag] = _first(_first(value[_METADATA], 1), 1)
                if self._plugins.get(tag) == _HISTOGRAMS:
                    yield tag, Histogram(value[_TENSOR], True)
                elif self._plugins.get(tag) == _SCALARS and len(one := _numbers(value[_TENSOR])):
                    yield tag, one[:1].tobytes()


def _first(message: bytes, number: int) -> bytes:
    return next((content for field, content in fields(message) if field == number), b"")


def _all(message: bytes, number: int) -> bytes:
    """A repeated field of fixed width, packed or not."""
    return b"".join(content for field, content in fields(message) if field == number)


def _numbers(tensor: bytes) -> NDArray[Any]:
    """The values of a float tensor. It is empty for another type."""
    dtype, listed = _TENSOR_TYPES.get(_first(tensor, 1), ("<f8", None))
    content = b"" if listed is None else _first(tensor, 4) or _all(tensor, listed)
    return np.frombuffer(content, dtype)


def _of_message(message: bytes) -> Buckets:
    moments = [0.0] * 5
    arrays: dict[int, list[bytes]] = {6: [], 7: []}
    for number, content in fields(message):
        if number in arrays:
            arrays[number].append(content)
        else:
            (moments[number - 1],) = _NUMBERS[8].unpack(content)
    limits, counts = (np.frombuffer(b"".join(parts), "<f8") for parts in arrays.values())
    if len(limits) != len(counts):
        raise ValueError("its limits and counts differ in number")
    low, high, size, total, squares = moments
    return Buckets(low, high, size, total, squares, limits, counts)


def _of_tensor(tensor: bytes) -> Buckets:
    """TensorFlow 2 writes each bucket's edges and count, and no sums.

    The squares are estimated from the middles of the buckets. The one that holds zero is left out,
    since most of a sparse gradient is there.
    """
    left, right, counts = _numbers(tensor).astype(np.float64).reshape(-1, 3).T
    with np.errstate(all="ignore"):
        middles = np.where((left <= 0) & (right >= 0), 0.0, (left + right) / 2)
        return Buckets(left[0], right[-1], counts.sum(), np.nan, counts @ middles**2, right, counts)
