"""Finds the packed records in an event file, which also holds the user's own events."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gradlog.format.record import RECORD_TAG
from gradlog.format.wire import checksum

MAX_EVENT_BYTES = 512 << 20

_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_TAG = RECORD_TAG.encode()
# The tag is at most this far into its frame: header, time, step and three field openings.
_TAG_REACH = 64
_SEARCH_BYTES = 1 << 20
_FIXED_WIDTHS = {1: 8, 5: 4}


class PackedRecord(NamedTuple):
    step: int
    wall_time: float
    content: memoryview


class EventFile:
    """One file and how far it has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.problems: dict[str, None] = {}  # an ordered set
        self.tail: str | None = None  # why reading stopped early; a writer may yet mend it
        self._last_footer = b""

    def was_rewritten(self) -> bool:
        """Whether the file is gone, or no longer holds what has been read from it."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset - len(self._last_footer))
                return file.read(len(self._last_footer)) != self._last_footer
        except OSError:
            return self.offset > 0

    def new_events(self) -> Iterator[bytes]:
        """The whole events after `offset`, with their checksums verified."""
        self.tail = None
        try:
            with self.path.open("rb") as file:
                yield from self._events_in(file, os.fstat(file.fileno()).st_size)
        except OSError as error:
            self.tail = f"cannot be read: {error.strerror}"

    def _events_in(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        while self.offset < size:
            try:
                event = _read_frame(file, self.offset, size)
            except _BadFrame as fault:
                # A write that failed on a full disk leaves part of an event with whole ones after.
                resumed = _next_record_frame(file, self.offset + 1, size)
                if resumed is None:
                    self.tail = f"{fault} at byte {self.offset:,}; what comes before it was read"
                    return
                lost = f"{fault} at byte {self.offset:,}; reading went on at byte {resumed:,}"
                self.problems[lost] = None
                self.offset = resumed
                event = _read_frame(file, resumed, size)
            self.offset += _HEADER_BYTES + len(event) + _FOOTER_BYTES
            file.seek(self.offset - _FOOTER_BYTES)
            self._last_footer = file.read(_FOOTER_BYTES)
            yield event


class _BadFrame(Exception):
    pass


def _read_frame(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    header = file.read(_HEADER_BYTES)
    if len(header) < _HEADER_BYTES:
        raise _BadFrame("an event is cut short")
    if checksum(header[:8]) != header[8:]:
        raise _BadFrame("an event is corrupt")
    length = int.from_bytes(header[:8], "little")
    if length > MAX_EVENT_BYTES:
        raise _BadFrame(
            f"an event that claims {length:,} bytes (the limit is {MAX_EVENT_BYTES >> 20} MiB) "
            "was refused"
        )
    if offset + _HEADER_BYTES + length + _FOOTER_BYTES > size:
        raise _BadFrame("an event is cut short")
    event = file.read(length)
    if checksum(event) != file.read(_FOOTER_BYTES):
        raise _BadFrame("an event is corrupt")
    return event


def _next_record_frame(file: BinaryIO, start: int, size: int) -> int | None:
    """The offset of the first whole frame from `start` on that holds a record's tag."""
    for base in range(start, size, _SEARCH_BYTES):
        file.seek(base)
        block = file.read(_SEARCH_BYTES + _TAG_REACH + len(_TAG))
        tag_at = -1
        while (tag_at := block.find(_TAG, tag_at + 1)) >= 0:
            for offset in range(base + max(tag_at - _TAG_REACH, 0), base + tag_at):
                try:
                    _read_frame(file, offset, size)
                except _BadFrame:
                    continue
                return offset
    return None


def packed_record(event: bytes) -> PackedRecord | None:
    """The record that is an Event's first summary value, or None for any other event."""
    if _TAG not in event[: _TAG_REACH + len(_TAG)]:
        return None
    try:
        message = memoryview(event)
        value = field(field(message, 5), 1)
        if field(value, 1) != _TAG:
            return None
        step = _varint(field(message, 2) or memoryview(b"\0"), 0)[0]
        (wall_time,) = struct.unpack("<d", field(message, 1) or bytes(8))
        signed_step = (step + 2**63) % 2**64 - 2**63
        return PackedRecord(signed_step, wall_time, field(field(value, 8), 8))
    except (IndexError, KeyError, struct.error):  # not a protobuf message
        return None


def field(message: memoryview, number: int) -> memoryview:
    """The bytes of a protobuf field's first occurrence; none if it is absent."""
    at = 0
    while at < len(message):
        key, start = _varint(message, at)
        if key & 7 == 0:
            at = _varint(message, start)[1]
        elif key & 7 == 2:
            length, start = _varint(message, start)
            at = start + length
        else:
            at = start + _FIXED_WIDTHS[key & 7]
        if key >> 3 == number:
            return message[start:at]
    return message[:0]


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for place in range(10):
        number |= (message[at + place] & 0x7F) << 7 * place
        if message[at + place] < 0x80:
            break
    return number, at + place + 1
