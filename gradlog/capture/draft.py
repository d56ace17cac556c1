"""A step while it is being captured. Nothing here waits for a device until `resolve`."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gradlog.capture.selection import Listing
from gradlog.capture.source import Item, Parameter, Reading, Role, Source, Tensor
from gradlog.record import ACTIVATION, GRADIENT, UPDATE, WEIGHT, Entry, Record, Skip, skip
from gradlog.sketch import Sketch, merge

# A number that may still be on a device.
Number = Callable[[], float]

_SCALAR = "scalar"
_KIND_ORDER = {GRADIENT: 0, WEIGHT: 1, UPDATE: 2, ACTIVATION: 3}


def one() -> float:
    return 1.0


def zero() -> float:
    return 0.0


def read_with_numbers(
    source: Source, items: list[Item], numbers: Sequence[float | Tensor], bins: int | None
) -> tuple[Reading, list[Number]]:
    """Reads `items`. Numbers on a device are sketched with them, so one copy brings everything."""
    riders = [Item(_SCALAR, str(i), n) for i, n in enumerate(numbers) if not isinstance(n, float)]
    reading = source.read(items + riders, bins) if items or riders else list

    def lazily(name: str, known: float | None) -> Number:
        if known is not None:
            return lambda: known
        return lambda: next(
            entry.outcome.sum
            for entry in reading()
            if entry[:2] == (_SCALAR, name) and isinstance(entry.outcome, Sketch)
        )

    return (
        lambda: [entry for entry in reading() if entry.kind != _SCALAR],
        [lazily(str(i), n if isinstance(n, float) else None) for i, n in enumerate(numbers)],
    )


def only(reading: Reading, names: set[str]) -> Reading:
    return lambda: [entry for entry in reading() if entry.name in names]


def unscaled(reading: Reading, scale: Number) -> Reading:
    """Takes a loss scale out of the gradients of a reading."""

    def finish() -> list[Entry]:
        divisor = scale() or 1.0  # a scale that has decayed to zero cannot be taken out
        if divisor == 1.0:
            return reading()
        return [
            entry._replace(outcome=entry.outcome.unscaled(divisor))
            if entry.kind in (GRADIENT, ACTIVATION) and isinstance(entry.outcome, Sketch)
            else entry
            for entry in reading()
        ]

    return finish


def merged_by_name(readings: Sequence[Reading]) -> Reading:
    """One entry per layer, over its outputs, its calls and the micro-batches."""

    def finish() -> list[Entry]:
        parts: dict[str, list[tuple[Entry, Sketch]]] = {}
        for reading in readings:
            for entry in reading():
                if isinstance(entry.outcome, Sketch):
                    parts.setdefault(entry.name, []).append((entry, entry.outcome))
        return [own[0][0]._replace(outcome=merge([s for _, s in own])) for own in parts.values()]

    return finish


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

    def items(
        self, kind: str, parameters: Mapping[int, Parameter], get: Callable[[Parameter], Tensor]
    ) -> list[Item]:
        names = self.listing.chosen
        return [Item(kind, names[key], get(each), each) for key, each in parameters.items()]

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
            items = self.items(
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


def is_handled(overflow: float, loss_scale: float) -> bool:
    """An overflow is routine until the scale has fallen below 1: then the scale is not to blame."""
    return overflow != 0 and loss_scale >= 1
