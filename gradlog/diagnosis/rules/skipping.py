"""Updates that the option `skip` has left out."""

from __future__ import annotations

from collections import deque

import numpy as np

from gradlog.diagnosis.finding import ERROR, NOTE, Finding
from gradlog.diagnosis.history import History
from gradlog.format.trace import AS_SPIKE, LEFT_OUT, UNNUMBERED, TraceBatch
from gradlog.wording import counted

KIND = "skipping"

# Ten updates that are made forgive one that is not.
FORGIVEN, TOO_MANY = 0.1, 10
_REMEMBERED = 256

SKIPPED_UPDATE = "That update was skipped."
_FEW_ADVICE = "Nothing, while they are few. Under keep_batches=True, run.batches has their batches."
_MANY_ADVICE = (
    "Skipping hides a fault that does not pass. Look at those batches with keep_batches=True. If "
    "they are sound, go back to a checkpoint and lower the learning rate."
)


class LeftOutScan:
    def __init__(self, is_live: bool) -> None:
        self.updates = self.spikes = self.nonfinite = 0
        self.first_step: int | None = None
        self.steps = deque[int](maxlen=_REMEMBERED if is_live else None)
        self.too_many_since: int | None = None
        self._excess, self._since, self._latest = 0.0, 0, 0
        self._last_row: tuple[int, ...] | None = None

    def feed(self, batch: TraceBatch) -> None:
        if not len(batch.steps):
            return
        keys = np.column_stack([batch.steps, batch.parts, batch.flags & UNNUMBERED])
        # A row is written again when a second optimizer adds to its update.
        start = int(tuple(keys[0]) == self._last_row)
        for row in np.flatnonzero(batch.flags & LEFT_OUT).tolist():
            if row >= start:
                self._add(int(batch.steps[row]), self.updates + row - start, int(batch.flags[row]))
        self.updates, self._last_row = self.updates + len(keys) - start, tuple(keys[-1])

    def _add(self, step: int, update: int, flags: int) -> None:
        self.spikes += bool(flags & AS_SPIKE)
        self.nonfinite += not flags & AS_SPIKE
        self.first_step = step if self.first_step is None else self.first_step
        self.steps.append(step)
        self._excess = max(self._excess - FORGIVEN * (update - self._latest - 1), 0.0)
        self._since = self._since if self._excess else step
        self._excess, self._latest = self._excess + 1, update
        if self._excess >= TOO_MANY and self.too_many_since is None:
            self.too_many_since = self._since


def skipping(history: History) -> list[Finding]:
    scan = history.scans[LeftOutScan]
    if scan.first_step is None:
        return []
    count = scan.nonfinite + scan.spikes
    reasons = {"for NaN or inf": scan.nonfinite, "for a spike": scan.spikes}
    why = " and ".join(f"{number:,} {reason}" for reason, number in reasons.items() if number)
    message = f"gradlog skipped {count:,} of {counted(scan.updates, 'update')}: {why}."
    evidence = {"skipped": count, "nonfinite": scan.nonfinite, "spikes": scan.spikes}
    if (since := scan.too_many_since) is None:
        return [history.finding(KIND, NOTE, scan.first_step, (), message, _FEW_ADVICE, evidence)]
    message = f"Updates keep being skipped, from step {since}. In all, {message}"
    return [history.finding(KIND, ERROR, since, (), message, _MANY_ADVICE, evidence)]
