"""Looks for NaN and inf on every step, and works out where they began."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gradlog.capture.draft import Alarm
from gradlog.capture.readings import Number, only, unscaled
from gradlog.capture.rows import Entry, Sketch
from gradlog.capture.selection import Listing
from gradlog.capture.source import Parameter, Reading, Source
from gradlog.format.record import GRADIENT, WEIGHT


class Suspicion(NamedTuple):
    """A reading of gradients that are not known to be finite."""

    reading: Reading
    edited: Sequence[str] = ()  # changed on their own since backward

    def check(self, names: set[str], scale: Number) -> Callable[[], Alarm | None]:
        reading, edited = unscaled(only(self.reading, names), scale), self.edited

        @functools.cache
        def finish() -> Alarm | None:
            entries = reading()
            origin = find_origin(entries, edited)
            gradients = [entry for entry in entries if entry.kind == GRADIENT]
            return Alarm(gradients, origin) if origin else None

        return finish


def inspect(
    source: Source,
    listing: Listing,
    parameters: Mapping[int, Parameter],
    edited: Sequence[int] = (),
) -> Suspicion | None:
    items = listing.items(GRADIENT, parameters, source.gradient)
    if source.known_finite(items):
        return None
    # On the host the gradients are now known to be bad, so a look at the weights is rare.
    if all(map(source.on_host, parameters.values())):
        items += listing.items(WEIGHT, parameters, source.weight)
    return Suspicion(source.read(items), [listing.chosen[key] for key in edited])


def nonfinite_names(entries: Sequence[Entry], kind: str) -> list[str]:
    return [
        entry.name
        for entry in entries
        if entry.kind == kind and isinstance(entry.outcome, Sketch) and entry.outcome.nonfinite
    ]


def find_origin(entries: Sequence[Entry], edited: Sequence[str] = ()) -> list[str]:
    """Where non-finite gradients began, from entries in model order. Empty if there are none."""
    gradients = nonfinite_names(entries, GRADIENT)
    if not gradients:
        return []
    # Forward spreads a bad weight toward the loss, and backward a bad gradient toward the input.
    weights = nonfinite_names(entries, WEIGHT)
    layer = (weights[0] if weights else gradients[-1]).rpartition(".")[0]
    return [name for name in gradients if name in edited] or [
        name for name in weights or gradients if name.rpartition(".")[0] == layer
    ]
