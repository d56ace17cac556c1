"""The sketch of each parameter's gradient."""

from __future__ import annotations

from gradlog.capture.model import Selection
from gradlog.capture.pending import Part, PendingRecord
from gradlog.capture.reading import Reading
from gradlog.format.record import GRADIENT
from gradlog.measures.measure import Backward, Measure, Update


class Histograms(Measure):
    """The gradients that the optimizer receives."""

    def before_update(self, update: Update) -> None:
        if update.is_due:
            reading = update.sketch().unscaled(update.divisor)
            update.record.add(Part(reading, frozen=update.selection.frozen))

    def on_request(self, record: PendingRecord, selection: Selection) -> None:
        record.add(Part(self._read(selection)))

    def _read(self, selection: Selection) -> Reading:
        return self.model.sketch(GRADIENT, selection, selection.gradients, self.model.options.bins)


class HistogramsBeforeClipping(Histograms):
    """The gradients as the last backward pass left them."""

    uses_backward = True
    _held: Reading | None = None

    def is_holding(self) -> bool:
        return self._held is not None

    def after_backward(self, backward: Backward) -> None:
        is_wanted = backward.may_be_logged and not self.model.has_indirect_gradients
        self._held = self._read(backward.selection()) if is_wanted else None

    def before_update(self, update: Update) -> None:
        record, selection = update.record, update.selection
        if self.model.has_indirect_gradients:
            self.model.notices.warn(
                "when",
                "the optimizer does not use the gradients that backward leaves in .grad, so "
                "when='backward' cannot be followed. The gradients that it receives are logged.",
            )
        elif update.is_due and update.follows_backward and self._held is not None:
            reading = self._held.unscaled(record.loss_scale)
            record.add(Part(reading, frozenset(selection.names), selection.frozen))
            record.when = "backward"
            return
        super().before_update(update)

    def forget(self) -> None:
        self._held = None
