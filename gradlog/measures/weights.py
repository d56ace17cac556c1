"""The sketch of each weight before its update. The update ratio needs it too."""

from __future__ import annotations

from gradlog.capture.model import Selection
from gradlog.capture.pending import Part, PendingRecord
from gradlog.format.record import WEIGHT
from gradlog.measures.measure import Measure, Update


class Weights(Measure):
    def before_update(self, update: Update) -> None:
        if update.is_due:
            self._read(update.record, update.selection)

    def on_request(self, record: PendingRecord, selection: Selection) -> None:
        if self.model.options.weights:
            self._read(record, selection)

    def _read(self, record: PendingRecord, selection: Selection) -> None:
        weights = self.model.weights(selection.parameters)
        record.add(Part(self.model.sketch(WEIGHT, selection, weights, self.model.options.bins)))
