"""What a measure is told, and what it can answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gradlog.capture.model import Model, Selection
from gradlog.capture.pending import PendingRecord
from gradlog.capture.reading import Number, Tensor


class Backward(NamedTuple):
    """A backward pass that has just ended."""

    select: Callable[[], Selection]
    may_be_logged: bool
    follows_update: bool  # an optimizer has stepped since the pass before it


class Update(NamedTuple):
    """An update that is about to be made. With no optimizer, each pass may be followed by one."""

    record: PendingRecord
    selection: Selection
    is_due: bool
    divisor: Number  # how much of the loss scale is still in the gradients
    follows_backward: bool  # its gradients come from the last pass that was reported
    during_backward: bool = False


class Measure:
    """One thing that is logged. It answers what happens in the loop by starting reads."""

    uses_backward = False  # it wants to hear of backward passes
    uses_every_step = False  # and of the steps that are not due

    def __init__(self, model: Model) -> None:
        self.model = model

    def is_holding(self) -> bool:
        """Whether it holds reads of a backward pass, which the next pass makes out of date."""
        return False

    def on_layer_gradient(self, layer: str, gradient: Tensor) -> None: ...

    def after_backward(self, backward: Backward) -> None: ...

    def after_abandoned_backward(self) -> None: ...

    def before_update(self, update: Update) -> None: ...

    def after_update(
        self, record: PendingRecord, select: Callable[[], Selection], is_certain: bool
    ) -> None:
        """Unless `is_certain`, the update may be still to come, and this is called again."""

    def without_update(self, record: Callable[[], PendingRecord]) -> None:
        """No update has followed the last backward pass, and perhaps none will."""

    def on_request(self, record: PendingRecord, selection: Selection) -> None:
        """The user has called `log`."""

    def forget(self) -> None:
        """The gradients have been cleared, or the step has been lost to an error."""
