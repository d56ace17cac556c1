"""The sketch of how far each weight moves in an update."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress

import numpy as np

from gradlog.capture.model import Model, Selection
from gradlog.capture.pending import Part, PendingRecord
from gradlog.capture.reading import Reading, Tensor
from gradlog.format.record import UPDATE, Skip
from gradlog.measures.measure import Measure, Outlet, Update


class Updates(Measure):
    def __init__(self, model: Model, outlet: Outlet) -> None:
        super().__init__(model, outlet)
        self._copies: dict[str, Tensor] = {}
        self._read_early: Reading | None = None

    def before_update(self, update: Update) -> None:
        if update.is_due:
            weights = zip(update.selection.names, self.model.weights(update.selection.parameters))
            self._copies.update((n, self.model.copy(w)) for n, w in weights if type(w) is not Skip)
            self._read_early = None

    def after_update(
        self, record: PendingRecord, select: Callable[[], Selection], is_certain: bool
    ) -> None:
        copies, early = self._copies, self._read_early
        if is_certain:
            self.forget()
        # A flush may come on one rank alone, which must not start a collective.
        if not copies or (self.model.uses_collectives and not is_certain):
            return
        if not is_certain:
            copies = {name: self.model.copy(each) for name, each in copies.items()}
        reading = self._read(select(), copies)
        if not is_certain:
            self._read_early = reading
        if early is None or not np.array_equal(early.table().norm, reading.table().norm, True):
            record.add(Part(reading))

    def forget(self) -> None:
        self._copies, self._read_early = {}, None

    def _read(self, selection: Selection, copies: dict[str, Tensor]) -> Reading:
        copied = list(map(copies.__contains__, selection.names))
        names = tuple(compress(selection.names, copied))
        parameters = list(compress(selection.parameters, copied))
        weights = zip(names, self.model.weights(parameters))
        moves = [self.model.difference(weight, copies[name]) for name, weight in weights]
        return self.model.sketch(UPDATE, Selection(names, parameters, []), moves)
