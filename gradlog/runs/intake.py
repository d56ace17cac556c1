"""Decodes the events of one run, and hands the run what they hold."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Generic, TypeVar

from gradlog.format import nonfinite, observations, starts
from gradlog.format.framing import HEADER_BYTES
from gradlog.format.plain import MALFORMED, Summaries
from gradlog.format.record import RECORD_TAG
from gradlog.format.trace import TRACE_TAG, unpack_batch
from gradlog.format.unpack import Unreadable, unpack
from gradlog.format.wire import PackedRecord, packed_record
from gradlog.runs.globs import Naming
from gradlog.runs.histograms import PlainHistograms
from gradlog.runs.run import RunData
from gradlog.storage.event_file import EventFile

T = TypeVar("T")
RunType = TypeVar("RunType", bound=RunData, covariant=True)

_TAGS = _RECORD, _TRACE, _FACTS, _START, _OBSERVATION = (
    RECORD_TAG.encode(),
    TRACE_TAG.encode(),
    nonfinite.FACTS_TAG.encode(),
    starts.START_TAG.encode(),
    observations.OBSERVATION_TAG.encode(),
)


class Intake(Generic[RunType]):
    """Plain histograms count only before gradlog's first step, so that no gradient counts twice.

    They also count in the file of a later launch, which has gone back to `add_histogram`.
    """

    def __init__(self, run: RunType, naming: Naming) -> None:
        self.run = run
        self.histograms = PlainHistograms(naming)
        self._summaries = Summaries()
        self._first_own_step = math.inf
        self._own_files: set[EventFile] = set()
        self._last_own_time = -math.inf
        # For each file: the time of its earliest plain event, and the last step taken from it.
        self._openings: dict[EventFile, float] = {}
        self._last_plain_steps: dict[EventFile, int] = {}

    @property
    def counts_twice(self) -> bool:
        """Whether gradlog's own events have come for steps that were taken from histograms."""
        return not all(self._counts(*each) for each in self._last_plain_steps.items())

    @property
    def unread_tags(self) -> list[str]:
        """Those of the histograms of a run, or of a later launch, of which nothing is read."""
        later = list(filter(self._is_later, self._openings))
        is_read = any(file in self._last_plain_steps for file in later)
        return (
            [] if is_read else self.histograms.tags_in(later if self.run.span else self._openings)
        )

    def _counts(self, file: EventFile, step: int) -> bool:
        return step < self._first_own_step or self._is_later(file)

    def _is_later(self, file: EventFile) -> bool:
        """Whether the file was begun after all that gradlog wrote."""
        return file not in self._own_files and self._openings[file] > self._last_own_time

    def take(self, file: EventFile, event: bytes, until: float) -> None:
        """`event` is the last that `file` gave. It is passed over from the wall time `until` on."""
        packed = packed_record(event, _TAGS)
        try:
            if packed is None:
                self._take_plain(file, event, until)
            elif not packed.wall_time >= until:
                self._take_own(packed, file, event)
        except Unreadable as reason:
            file.problems[str(reason)] = None

    def settle(self) -> None:
        """Called when every file has been read to its end."""
        for record, file in self.histograms.new_records():
            if self._counts(file, step := record.notes.step):
                self._last_plain_steps[file] = max(self._last_plain_steps.get(file, step), step)
                self.run.add(record, file)

    def _take_own(self, packed: PackedRecord, file: EventFile, event: bytes) -> None:
        if packed.tag == _RECORD:
            self.run.add(unpack(packed), file)
        elif packed.tag == _TRACE:
            batch = unpack_batch(packed.step, packed.wall_time, packed.content)
            self.run.add_batch(batch, file, event)
        elif packed.tag == _FACTS:
            self.run.add(_unpacked(nonfinite.unpack, packed, "what was seen at a NaN"), file)
        elif packed.tag == _START:
            self.run.add_start(_unpacked(starts.unpack, packed, "the start of a logger"), file)
        else:
            observed = _unpacked(observations.unpack, packed, "an observation")
            if observed.kind == observations.LOST:
                raise Unreadable(observations.describe_loss(observed))
            self.run.add(observed, file)
        self._first_own_step = min(self._first_own_step, packed.step)
        self._last_own_time = max(self._last_own_time, packed.wall_time)
        self._own_files.add(file)

    def _take_plain(self, file: EventFile, event: bytes, until: float) -> None:
        try:
            step, wall_time, values = self._summaries.decode(event)
        except MALFORMED:  # TensorBoard passes over it too
            return
        if wall_time >= until:
            return
        self._openings[file] = min(self._openings.get(file, wall_time), wall_time)
        if not values and file.start_of(event) == HEADER_BYTES:
            self.run.scalars.openings.append(wall_time)
        for tag, value in values:
            if isinstance(value, float):
                self.run.add_scalar(tag, step, wall_time, value)
                continue
            try:
                self.histograms.add(file, tag, step, wall_time, value)
            except MALFORMED as error:
                raise Unreadable(f"a malformed histogram was left out ({error})") from error


def _unpacked(unpack: Callable[[int, float, bytes], T], packed: PackedRecord, what: str) -> T:
    try:
        return unpack(packed.step, packed.wall_time, bytes(packed.content))
    except ValueError as error:
        raise Unreadable(f"{what} was left out ({error})") from error
