"""Which parameters of a model are logged, and why the others are not."""

from __future__ import annotations

from itertools import compress
from typing import NamedTuple

from gradlog.format.record import GRADIENT, Entry, Layout, Skip, skip

_NOT_UPDATED, _FILTERED = skip("not_updated"), skip("filtered")


class Listing(NamedTuple):
    """What a record says of each parameter until a read of it takes that entry's place."""

    layout: Layout
    trainable: frozenset[str]


class Plan:
    """Made again only when the model changes. It refers to no tensor, so it keeps none alive."""

    def __init__(self, names: list[str], ids: list[int], selected: list[bool]) -> None:
        self.made_from = names, ids, selected
        self.name_of: dict[int, str] = {}  # by id; a tied parameter has one name
        self._skips: dict[str, Skip | None] = {}
        chosen: dict[int, str] = {}
        for name, key, is_selected in zip(names, ids, selected):
            while name in self._skips:  # dropping a wrapper's part can make two names meet
                name += "'"
            self.name_of.setdefault(key, name)
            if key in chosen:
                self._skips[name] = skip("tied", chosen[key])
            elif is_selected:
                self._skips[name], chosen[key] = None, name
            else:
                self._skips[name] = _FILTERED
        self.name_of.update(chosen)
        self.keys = frozenset(self.name_of.values())
        self.is_chosen = [reason is None for reason in self._skips.values()]
        self.chosen = tuple(chosen.values())
        self.position = {name: index for index, name in enumerate(self.chosen)}
        self.last_listing: Listing | None = None
        self._last_trainable: list[bool] = []

    def listing(self, trainable: list[bool], frozen: Skip) -> Listing:
        """`trainable` has a flag for each chosen parameter."""
        if self.last_listing is None or self._last_trainable != trainable:
            names = frozenset(compress(self.chosen, trainable))
            entries = [
                Entry(GRADIENT, name, skip=reason or (_NOT_UPDATED if name in names else frozen))
                for name, reason in self._skips.items()
            ]
            self.last_listing, self._last_trainable = Listing(Layout(entries), names), trainable
        return self.last_listing
