"""Turns the backward passes that reach one PyTorch model into its events."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from gradlog.attachment.attachment import Attachment
from gradlog.capture.model import Selection
from gradlog.frameworks.pytorch import marks
from gradlog.frameworks.pytorch.model import TorchModel
from gradlog.frameworks.pytorch.shards import local
from gradlog.loop import events


class BackwardEvents:
    def __init__(self, attachment: Attachment, model: TorchModel) -> None:
        self.is_running = False
        self.thread: int | None = None  # of the last pass that reached the model
        self._attachment, self._model = attachment, model
        self._before: marks.Marks = {}
        self._were_in_place = True

    def enter(self) -> None:
        model, plan = self._model, self._model.plan
        selection = model.select_all()
        self._before = marks.marks_of(selection)
        # FSDP2 has other parameters in place until backward ends, which hides their gradients.
        self._were_in_place = not model.is_sharded or model.plan is plan
        if model.marks and self._were_cleared(selection, plan.name_of):
            self._clear()
        self.is_running = True

    def leave(self, returned: bool, scaling: events.Scaling) -> bool:
        """True if the pass has added to the gradients."""
        model, attachment = self._model, self._attachment
        self.is_running = False
        after = marks.marks_of(model.select_all())
        # No graph shows a sharded model's parameters, so only its gradients tell of a pass.
        missed = model.is_sharded and not model.uses_collectives and after == self._before
        if missed or not returned:
            attachment.handle(events.BackwardAbandoned())
            return False
        was_hidden = not self._were_in_place and not self._before and bool(model.marks)
        if was_hidden and attachment.no_optimizer and not marks.were_added_to(model.marks, after):
            self._clear()
        model.marks, self.thread = after, threading.get_ident()
        attachment.handle(events.BackwardEnded(scaling))
        return True

    def _clear(self) -> None:
        self._model.marks = {}
        self._attachment.handle(events.GradientsCleared())

    def _were_cleared(self, selection: Selection, ids_at_last_pass: dict[int, str]) -> bool:
        model = self._model
        then = model.marks
        if not self._were_in_place:
            kept = {name for key, name in ids_at_last_pass.items() if key in model.plan.name_of}
            then = {name: mark for name, mark in then.items() if name in kept}
            if not then:
                return False
        written = marks.rewritten(then, self._before)
        if written is None:
            return True
        if model.uses_collectives:  # ranks must agree, and their values differ
            return bool(written)
        if not written and self._attachment.no_optimizer is None:
            return False
        gradient: Callable[[str], Any] = dict(zip(selection.names, selection.gradients)).get
        if written:  # zeroed, or only clipped; on a device it is not worth a wait to tell
            return not gradient(written[0]).is_cpu or _are_zero(map(gradient, written), True)
        return _are_zero(map(gradient, then), False)  # `grad.data.zero_()` leaves no mark


def _are_zero(gradients: Any, if_sparse: bool) -> bool:
    """The first gradient that is not zero settles it, so the smallest go first."""
    dense = [local(each) for each in gradients if each.layout == torch.strided]
    return not any(each.any() for each in sorted(dense, key=torch.numel)) if dense else if_sparse
