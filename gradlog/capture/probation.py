"""Holds the steps of a loop in which no optimizer has been seen yet.

The first backward of a loop with an optimizer looks just like that of a loop without one. So steps
are captured as if there were none, and dropped if one steps after all.
"""

from __future__ import annotations

import functools
import time

from gradlog.capture.draft import Draft
from gradlog.capture.source import Source

MOST_HELD = 32
FEWEST_CYCLES, SECONDS = 3, 5.0
# While an optimizer exists, the passes may be a warm-up, an attack or a critic's.
CYCLES_WITH_IDLE_OPTIMIZER = 2000


class Probation:
    def __init__(self, source: Source, first_step: int) -> None:
        self.first_unwritten = first_step  # where counting resumes if an optimizer steps
        self.in_cycle = False  # gradients are accumulating
        self.is_scheduled = False  # and this cycle is to be logged
        self.held: list[Draft] = []
        self._source = source
        self._optimizer_exists = functools.cache(source.optimizer_exists)
        self._cycles_ended = self._dropped = 0
        self._first_end = 0.0

    def end_cycle(self, draft: Draft | None, upcoming: int) -> list[Draft]:
        """Takes the cycle's draft, if it has one. Returns those that are now to be written."""
        self.in_cycle = self.is_scheduled = False
        self._cycles_ended += 1
        self._first_end = self._first_end or time.monotonic()
        if draft is not None and len(self.held) < MOST_HELD:
            self.held.append(draft)
        elif draft is not None:
            self._dropped += draft.scheduled
        waited = time.monotonic() - self._first_end >= SECONDS
        if self._cycles_ended < (FEWEST_CYCLES if waited else MOST_HELD):
            return []
        if self._cycles_ended < CYCLES_WITH_IDLE_OPTIMIZER and self._optimizer_exists():
            return []
        return self.release(upcoming)

    def awaits_first_update(self) -> bool:
        return self.in_cycle and not self._cycles_ended and self._source.optimizer_exists()

    def release(self, upcoming: int) -> list[Draft]:
        held, self.held = self.held, []
        # Ranks flush at different moments, yet must agree on which steps are due.
        if not self._source.in_lockstep:
            self.first_unwritten = upcoming - self.in_cycle
        if self._dropped:
            self._source.warn(
                "idle optimizer",
                f"{self._dropped} steps were not logged while waiting for an optimizer that holds "
                "these parameters but has not stepped. If you update them by hand, delete it.",
            )
        return held
