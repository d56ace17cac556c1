"""The few protobuf messages of an event file, to bytes and back.

Written by hand because TensorBoard's and MXBoard's generated classes cannot share a process.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple, TypeVar

from gradlog.format.framing import frame
from gradlog.format.record import PLUGIN_NAME, RECORD_TAG
from gradlog.format.sketch import FLOAT32_MAX

# The wire types, which are the low three bits of a field's key.
VARINT, DOUBLE, BYTES, FLOAT = 0, 1, 2, 5
_STRING_TYPE, _TENSOR_DATA_CLASS = 7, 2
_FIXED_WIDTHS = {DOUBLE: 8, FLOAT: 4}

TAG_START = f"{PLUGIN_NAME}/".encode()
# The first tag is at most this far into its frame: header, time, step and three field openings.
TAG_REACH = 64

Message = TypeVar("Message", bytes, memoryview)


class PackedRecord(NamedTuple):
    """The string tensor that is an event's first value. `tag` says what it holds."""

    step: int
    wall_time: float
    content: memoryview
    tag: bytes


def varint(number: int) -> bytes:
    if number < 0x80:
        return bytes((number,))
    return bytes((number & 0x7F | 0x80,)) + varint(number >> 7)


@functools.lru_cache(maxsize=4096)
def _opening(field: int, length: int) -> bytes:
    return varint(field << 3 | BYTES) + varint(length)


def _bytes(field: int, content: bytes) -> bytes:
    return _opening(field, len(content)) + content


def _integer(field: int, number: int) -> bytes:
    return varint(field << 3 | VARINT) + varint(number % 2**64)


def tag_field(tag: str) -> bytes:
    return _bytes(1, tag.encode(errors="backslashreplace"))


def _value(tag: str, content: bytes) -> bytes:
    return _bytes(1, tag_field(tag) + content)


def _in_float32(number: float) -> float:
    """TensorBoard keeps scalars and histogram edges as float32."""
    if -FLOAT32_MAX <= number <= FLOAT32_MAX:
        return number
    return min(max(number, -FLOAT32_MAX), FLOAT32_MAX)


def scalar_value(tag: str, number: float) -> bytes:
    return _value(tag, struct.pack("<Bf", 2 << 3 | FLOAT, _in_float32(number)))


def record_value(packed: bytes) -> bytes:
    return tensor_value(RECORD_TAG, packed)


def tensor_value(tag: str, packed: bytes) -> bytes:
    """A string tensor of the gradlog plugin. The reader looks only at an event's first value."""
    tensor = _integer(1, _STRING_TYPE) + _bytes(2, b"") + _bytes(8, packed)
    metadata = _bytes(1, _bytes(1, PLUGIN_NAME.encode())) + _integer(4, _TENSOR_DATA_CLASS)
    return _value(tag, _bytes(8, tensor) + _bytes(9, metadata))


def summary_event(wall_time: float, step: int, values: list[bytes]) -> bytes:
    return _event(wall_time, _integer(2, step), _opening(5, sum(map(len, values))), *values)


def version_event(wall_time: float, version: int = 2) -> bytes:
    return _event(wall_time, _bytes(3, b"brain.Event:%d" % version))


def _event(wall_time: float, *fields: bytes) -> bytes:
    return frame([struct.pack("<Bd", 1 << 3 | DOUBLE, wall_time), *fields])


def packed_record(
    event: bytes, tags: Collection[bytes] = (RECORD_TAG.encode(),)
) -> PackedRecord | None:
    """An Event's first summary value if it has one of the tags, or None for any other event."""
    at = event.find(TAG_START, 0, TAG_REACH + len(TAG_START))
    # A tag's length comes just before it. This passes over other events without parsing them.
    if at < 1 or event[at : at + event[at - 1]] not in tags:
        return None
    try:
        message = memoryview(event)
        value = field(field(message, 5), 1)
        if (tag := bytes(field(value, 1))) not in tags:
            return None
        (wall_time,) = struct.unpack("<d", field(message, 1) or bytes(8))
        return PackedRecord(signed(field(message, 2)), wall_time, field(field(value, 8), 8), tag)
    except (IndexError, KeyError, struct.error):  # not a protobuf message
        return None


def field(message: memoryview, number: int) -> memoryview:
    """The bytes of a protobuf field's first occurrence; none if it is absent."""
    return next((content for found, content in fields(message) if found == number), message[:0])


def fields(message: Message) -> Iterator[tuple[int, Message]]:
    """The number and the bytes of each field of a protobuf message."""
    at = 0
    while at < len(message):
        key, start = _read_varint(message, at)
        if key & 7 == VARINT:
            at = _read_varint(message, start)[1]
        elif key & 7 == BYTES:
            length, start = _read_varint(message, start)
            at = start + length
        else:
            at = start + _FIXED_WIDTHS[key & 7]
        yield key >> 3, message[start:at]


def signed(varint: bytes | memoryview) -> int:
    """The int64 that a field holds. An absent field is 0."""
    number = 0
    for byte in reversed(varint):
        number = number << 7 | byte & 0x7F
    return number if number < 2**63 else (number + 2**63) % 2**64 - 2**63


def _read_varint(message: bytes | memoryview, at: int) -> tuple[int, int]:
    if message[at] < 0x80:
        return message[at], at + 1
    number = 0
    for place in range(10):
        number |= (message[at + place] & 0x7F) << 7 * place
        if message[at + place] < 0x80:
            break
    return number, at + place + 1
