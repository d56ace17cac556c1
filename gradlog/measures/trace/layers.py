"""Checks what goes into and out of each layer, to find the one that made a NaN or an infinity."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from gradlog.capture.model import Model
from gradlog.format.nonfinite import BACKWARD, FORWARD, INPUT, LOSS
from gradlog.format.sketch import Floats
from gradlog.kernels.future import Future
from gradlog.loop.events import LayerValues, Place

_MOST_READS = 1 << 16


class _Read(NamedTuple):
    place: Place
    layer: str | None
    operation: str | None
    norms: Future[Floats]
    values: int  # how many of the tensors are values; the rest may be masks


class Sighting(NamedTuple):
    seen_in: str
    layer: str | None = None
    operation: str | None = None


class Evidence(NamedTuple):
    """The reads of one update that are not known to be finite, in the order they were made."""

    reads: list[_Read]
    saw_forward: bool


class LayerCheck:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._reads: deque[_Read] = deque(maxlen=_MOST_READS)  # since the last backward pass
        self._ended: deque[_Read] = deque(maxlen=_MOST_READS)
        self._saw_forward = False
        # Where healthy updates have had an infinity, as in an attention mask.
        self._meant: set[tuple[Place, str | None, str | None]] = set()

    def add(self, event: LayerValues) -> None:
        self._saw_forward |= event.place is Place.OUTPUT
        norms = self._model.norms([*event.values, *event.masks])
        read = _Read(event.place, event.layer, event.operation, norms, len(event.values))
        if not (norms.done() and np.isfinite(norms.result()).all()):
            self._reads.append(read)
        elif event.place is Place.OUTPUT and self._reads:
            # This call is over, so its inputs must not be taken for the next call's.
            self._reads.append(read)

    def end_pass(self) -> None:
        self._ended += self._reads
        self._reads.clear()

    def forget(self) -> None:
        """Drops the passes that have ended. The next one's forward may have run already."""
        self._ended.clear()

    def evidence(self) -> Evidence:
        return Evidence([*self._ended, *self._reads], self._saw_forward)

    def stop(self) -> None:
        self.end_pass()
        self.forget()
        self._saw_forward = False

    def learn(self, healthy: Evidence) -> None:
        for read in healthy.reads:
            if not np.isfinite(read.norms.result()).all():
                self._meant.add(read[:3])

    def blame(self, evidence: Evidence, loss_is_finite: bool | None) -> Sighting | None:
        """The first layer whose finite inputs gave a non-finite output, or else gradient."""
        got_bad_input: set[str | None] = set()
        first_seen: dict[Place, Sighting] = {}
        # An infinite output that needs no gradient is an overflow or a mask. Its next use tells.
        undecided: Sighting | None = None
        for read in evidence.reads:
            norms = read.norms.result()
            is_infinite = np.isinf(norms) & (read[:3] not in self._meant)
            is_bad = np.isnan(norms).any() or is_infinite[: read.values].any()
            if read.place is Place.OUTPUT:
                if read.layer in got_bad_input:
                    got_bad_input.remove(read.layer)
                elif is_bad:
                    return Sighting(FORWARD, read.layer)
                elif is_infinite.any():
                    undecided = undecided or Sighting(FORWARD, read.layer)
            elif read.place is Place.INPUT and is_bad:
                if undecided is not None:
                    return undecided
                got_bad_input.add(read.layer)
                first_seen.setdefault(read.place, Sighting(INPUT, read.layer))
            elif read.place is Place.INPUT:
                undecided = None
            elif is_bad:
                first_seen.setdefault(read.place, Sighting(BACKWARD, read.layer, read.operation))
        if Place.INPUT in first_seen or not evidence.saw_forward:
            return first_seen.get(Place.INPUT)
        if loss_is_finite is False:
            return Sighting(LOSS)
        return first_seen.get(Place.GRADIENT, Sighting(BACKWARD))
