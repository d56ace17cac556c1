"""Operations on readings. Each returns at once, and does its work when the result is called."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from gradlog.capture.rows import Entry, Sketch, merge
from gradlog.capture.source import Item, Reading, Source, Tensor
from gradlog.format.record import ACTIVATION, GRADIENT

# A number that may still be on a device.
Number = Callable[[], float]

_SCALAR = "scalar"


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

    @functools.cache
    def finish() -> list[Entry]:
        parts: dict[str, list[tuple[Entry, Sketch]]] = {}
        for reading in readings:
            for entry in reading():
                if isinstance(entry.outcome, Sketch):
                    parts.setdefault(entry.name, []).append((entry, entry.outcome))
        return [own[0][0]._replace(outcome=merge([s for _, s in own])) for own in parts.values()]

    return finish
