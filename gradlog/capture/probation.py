"""Holds the steps of a loop in which no optimizer has been seen yet.

The first backward of a loop with an optimizer looks just like that of a loop without one. So steps
are captured as if there were none, and dropped if one steps after all.
"""

from __future__ import annotations

import time

from gradlog.capture.draft import Draft

MOST_CYCLES = 32
FEWEST_CYCLES, SECONDS = 3, 5.0


class Probation:
    def __init__(self, first_step: int) -> None:
        self.first_unwritten = first_step  # where counting resumes if an optimizer steps
        self.in_cycle = False  # gradients are accumulating
        self.cycles_ended = 0
        self._held: list[Draft] = []
        self._first_end = 0.0

    def end_cycle(self, draft: Draft | None, upcoming: int) -> list[Draft]:
        """Takes the cycle's draft, if it has one. Returns those that are now to be written."""
        self.in_cycle = False
        self.cycles_ended += 1
        self._first_end = self._first_end or time.monotonic()
        if draft is not None:
            self._held.append(draft)
        waited = time.monotonic() - self._first_end >= SECONDS
        if self.cycles_ended >= (FEWEST_CYCLES if waited else MOST_CYCLES):
            return self.release(upcoming)
        return []

    def release(self, upcoming: int) -> list[Draft]:
        held, self._held = self._held, []
        self.first_unwritten = upcoming - self.in_cycle
        return held
