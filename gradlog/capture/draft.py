"""A step while it is being captured. Nothing here waits for a device until `resolve`."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gradlog.capture.overflows import is_handled
from gradlog.capture.readings import Number, one, zero
from gradlog.capture.rows import Entry, Record
from gradlog.capture.selection import Listing
from gradlog.capture.source import Parameter, Reading, Role, Source, Tensor
from gradlog.format.record import ACTIVATION, GRADIENT, UPDATE, WEIGHT, Skip, skip

_KIND_ORDER = {GRADIENT: 0, WEIGHT: 1, UPDATE: 2, ACTIVATION: 3}


class Alarm(NamedTuple):
    """Non-finite gradients as the guard first saw them."""

    entries: list[Entry]
    origin: list[str]


class Draft:
    def __init__(self, step: int, listing: Listing, scheduled: bool = True) -> None:
        self.step = step
        self.wall_time = time.time()
        self.listing = listing
        self.scheduled = scheduled  # if not, it is written only if the guard raises an alarm
        self.awaited = set(listing.chosen)  # parameters that no optimizer has updated yet
        self.when = "update"
        self.readings: list[Reading] = []
        self.unseen: list[Entry] = []  # one skip per layer, which a reading replaces
        self.checks: list[Callable[[], Alarm | None]] = []
        self.loss_scale: Number = one
        self.overflow: Number = zero
        self.overflows: Number = zero
        self._copies: dict[int, Tensor] = {}

    @property
    def is_blank(self) -> bool:
        return not (self.readings or self.checks)

    def expect_layers(self, source: Source, layers: Sequence[str]) -> None:
        self.unseen = [
            Entry(ACTIVATION, name, skip("unseen", source.why_unseen(name))) for name in layers
        ]

    def copy_weights(self, source: Source, parameters: Mapping[int, Parameter]) -> None:
        for key, parameter in parameters.items():
            weight = source.weight(parameter)
            if not isinstance(weight, Skip):
                self._copies[key] = source.copy(weight)

    def read_updates(self, source: Source, parameters: Mapping[int, Parameter]) -> None:
        """Sketches how far the weights have moved since `copy_weights`."""
        copies, self._copies = self._copies, {}
        moved = {key: each for key, each in parameters.items() if key in copies}
        if moved:
            items = self.listing.items(
                UPDATE, moved, lambda each: source.difference(source.weight(each), copies[id(each)])
            )
            self.readings.append(source.read(items))

    def alarm(self) -> Alarm | None:
        return next(filter(None, (check() for check in self.checks)), None)

    def entries(self) -> list[Entry]:
        """Waits for the device. The first reading of a name counts."""
        alarm = None if self.scheduled else self.alarm()
        found = alarm.entries if alarm else [entry for each in self.readings for entry in each()]
        by_name = {entry[:2]: entry for entry in reversed(found)}
        ordered = [by_name.pop(e[:2], e) for e in self.listing.entries + self.unseen]
        if not by_name:
            return ordered
        # What is left are weights and updates, which follow the parameters' order.
        names = [entry.name for entry in self.listing.entries]
        rest = [(kind, name) for kind in (WEIGHT, UPDATE) for name in names]
        ordered += [by_name[key] for key in rest if key in by_name]
        return sorted(ordered, key=lambda entry: _KIND_ORDER[entry.kind])

    def resolve(self, model: str | None, role: Role) -> Record | None:
        """The record that this rank writes, if any. Waits for the device."""
        alarm = self.alarm()
        if is_handled(self.overflow(), self.loss_scale()) or not (self.scheduled or alarm):
            return None
        entries = self.entries()
        shards = {entry.name for entry in entries if entry.shard}
        if role.replica:
            entries = [entry for entry in entries if entry.shard]
            if not entries:
                return None

        def label(name: str) -> str:
            part = "/shard_rank" if name in shards else "/rank" if role.same_names else ""
            return (f"{model}/" if model else "") + name + (f"{part}{role.rank}" if part else "")

        if model or shards or role.same_names:
            entries = [entry._replace(name=label(entry.name)) for entry in entries]
        return Record(
            self.step,
            self.wall_time,
            entries,
            model,
            rank=role.rank if shards or role.partial else None,
            when=self.when if self.scheduled else "backward",
            loss_scale=self.loss_scale(),
            overflows=int(self.overflows()),
            origin=[label(name) for name in alarm.origin] if alarm else [],
        )
