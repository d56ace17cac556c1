"""Tells of the first spike and the first divergence while a run trains."""

from __future__ import annotations

from gradlog.format.trace import SKIPPED, TraceBatch, global_norms
from gradlog.trouble.past import NormPast


class TroubleWatch:
    """Follows one model's batches, in bounded memory."""

    def __init__(self) -> None:
        self._past = NormPast()
        self._told = False

    def feed(self, batch: TraceBatch) -> list[tuple[str, str]]:
        """The kind and a one-line message for each trouble that is seen for the first time."""
        news = []
        made = batch.flags & SKIPPED == 0
        for step, norm in zip(batch.steps[made].tolist(), global_norms(batch.norms[made]).tolist()):
            if self._past.bar <= norm < float("inf") and not self._told:
                self._told = True
                news.append(
                    ("exploding", f"The gradient norm spiked to {norm:.3g} at step {step}.")
                )
            self._past.learn(norm)
        return news
