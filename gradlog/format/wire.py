"""The few protobuf messages of an event file, as bytes.

Written by hand because TensorBoard's and MXBoard's generated classes cannot share a process.
"""

from __future__ import annotations

import functools
import struct

import google_crc32c

from gradlog.format.record import PLUGIN_NAME, RECORD_TAG
from gradlog.format.sketch import FLOAT32_MAX

# The wire types, which are the low three bits of a field's key.
VARINT, DOUBLE, BYTES, FLOAT = 0, 1, 2, 5
_STRING_TYPE, _TENSOR_DATA_CLASS = 7, 2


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
    tensor = _integer(1, _STRING_TYPE) + _bytes(2, b"") + _bytes(8, packed)
    metadata = _bytes(1, _bytes(1, PLUGIN_NAME.encode())) + _integer(4, _TENSOR_DATA_CLASS)
    return _value(RECORD_TAG, _bytes(8, tensor) + _bytes(9, metadata))


def summary_event(wall_time: float, step: int, values: list[bytes]) -> bytes:
    return _event(wall_time, _integer(2, step) + _bytes(5, b"".join(values)))


def version_event(wall_time: float) -> bytes:
    return _event(wall_time, _bytes(3, b"brain.Event:2"))


def _event(wall_time: float, content: bytes) -> bytes:
    """An Event in TFRecord framing: length, checksum, bytes, checksum."""
    event = struct.pack("<Bd", 1 << 3 | DOUBLE, wall_time) + content
    length = struct.pack("<Q", len(event))
    return b"".join([length, checksum(length), event, checksum(event)])


def checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
