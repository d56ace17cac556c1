"""Marks where one model's steps begin or go back, so that the reader can tell attempts apart."""

from __future__ import annotations

import time
from collections.abc import Callable

from gradlog.format.starts import Start


class Starts:
    """A mark is held until `publish`, since a backward pass may turn out to be no step."""

    def __init__(self, write: Callable[[Start], None]) -> None:
        self._write = write
        # The first mark is dated from here, so that it covers what is written before its step.
        self._since = time.time()
        self._held: list[Start] = []
        self._last: int | None = None
        self._last_published: int | None = None
        self._warm_up: int | None = None

    def resume(self) -> None:
        """The next step gets a mark, wherever it is."""
        if self._last_published is not None:
            self._since = time.time()
        self._last_published = self._warm_up = None
        self.drop()

    def note_step(self, step: int) -> None:
        if self._last is None:
            self._held.append(Start(step, self._since))
        elif step < self._last:
            self._held.append(Start(step, time.time()))
        self._last = step

    def note_update(self, step: int, is_skipped: bool, has_seen_backward: bool) -> None:
        if self._last is None:
            # Loading a checkpoint may take an update with no backward pass, to make the optimizer's
            # state. That one is no start if training then goes on somewhere else.
            if not has_seen_backward and self._warm_up in (None, step):
                self._warm_up = step
                return
            if self._warm_up is not None and (step == self._warm_up + 1 or not has_seen_backward):
                self.note_step(self._warm_up)
        # A skipped update carries the next step's number, which other optimizers have not reached.
        if not is_skipped or self._last is None or step < self._last:
            self.note_step(step)
        self.publish()

    def note_manual(self, step: int) -> None:
        """Call it for a logger's first `log` of the model."""
        if self._last_published is None:
            self._write(Start(step, self._since, is_manual=True))

    def publish(self) -> None:
        while self._held:
            self._write(self._held.pop(0))
        self._last_published = self._last

    def drop(self) -> None:
        self._held, self._last = [], self._last_published
