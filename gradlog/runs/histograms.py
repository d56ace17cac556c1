"""Gathers the plain histograms of a run, one event for each tensor, into a record for each step."""

from __future__ import annotations

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gradlog.format.plain import Buckets, Histogram
from gradlog.format.record import GRADIENT
from gradlog.format.unpack import Listed, Notes, Unpacked, UnpackedLayout
from gradlog.runs.buckets import FROM_HISTOGRAMS, rows_of
from gradlog.runs.globs import Naming
from gradlog.storage.event_file import EventFile

_NUMBER = re.compile(r"(\d+)")


class _Opening(NamedTuple):
    """The first histogram of the record that is being gathered."""

    file: EventFile
    step: int
    wall_time: float


class PlainHistograms:
    def __init__(self, naming: Naming) -> None:
        self._naming = naming
        self._names: dict[bytes, str | None] = {}  # by tag; None if no glob takes it
        self._tags: defaultdict[EventFile, dict[bytes, None]] = defaultdict(dict)
        self._layouts: dict[tuple[str, ...], UnpackedLayout] = {}
        self._open: dict[str, Buckets] = {}
        self._opening: _Opening | None = None
        self._records: list[tuple[Unpacked, EventFile]] = []

    def tags_in(self, files: Iterable[EventFile]) -> list[str]:
        """Those of their histograms, taken or not."""
        tags = dict.fromkeys(tag for file in files for tag in self._tags.get(file, ()))
        return [tag.decode(errors="replace") for tag in tags]

    def add(
        self, file: EventFile, tag: bytes, step: int, wall_time: float, histogram: Histogram
    ) -> None:
        self._tags[file][tag] = None
        if tag not in self._names:
            text = tag.decode(errors="replace")
            name = self._naming(text)
            # Two globs may leave the same name, as those of a generator and a critic do.
            self._names[tag] = text if name is not None and name in self._names.values() else name
        if (name := self._names[tag]) is None or not (buckets := histogram.buckets()).size > 0:
            return
        opening = self._opening
        if opening is None or (opening.file, opening.step) != (file, step) or name in self._open:
            self._close()
            self._opening = _Opening(file, step, wall_time)
        self._open[name] = buckets

    def new_records(self) -> list[tuple[Unpacked, EventFile]]:
        """The rest of a step that is still being written comes later, as a record of its own."""
        self._close()
        records, self._records = self._records, []
        return records

    def _close(self) -> None:
        if self._opening is None:
            return
        (file, step, wall_time), names = self._opening, tuple(self._open)
        if names not in self._layouts:
            listed = [Listed(name, row, None, None) for row, name in enumerate(names)]
            in_order = listed[::-1] if _runs_backward(names) else listed
            self._layouts[names] = UnpackedLayout(len(names), {GRADIENT: in_order})
        notes = Notes(step, wall_time, None, None, FROM_HISTOGRAMS, 1.0, 0, ())
        rows, octave_counts = rows_of(list(self._open.values()))
        self._records.append((Unpacked(notes, self._layouts[names], rows, octave_counts), file))
        self._open, self._opening = {}, None


def _runs_backward(names: tuple[str, ...]) -> bool:
    """Whether the layers' numbers mostly fall, as when a hook logs each gradient as it is made."""
    votes = 0
    for pair in itertools.pairwise(map(_NUMBER.split, names)):
        at = len(os.path.commonprefix(pair))  # noqa: RUF071 (lists of parts)
        if at % 2 and at < min(map(len, pair)):  # they first differ in a number
            votes += 1 if int(pair[1][at]) < int(pair[0][at]) else -1
    return votes > 0
