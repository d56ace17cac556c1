"""What a rule reports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")
# The name of a finding about a model that was attached without one.
UNNAMED = "model"


def batch_in_words(file: str) -> str:
    return f"That step's batch is in {file!r}."


@dataclass(frozen=True)
class Repeat:
    """A later spike that has no finding of its own. `name` carries most of it."""

    step: int
    name: str
    norm: float


@dataclass(frozen=True)
class Finding:
    """One cause of trouble. `name` shows it best, and `tensors` are all that it affects."""

    kind: str
    severity: str
    run: str
    name: str
    # This is the first step that shows the trouble.
    step: int
    message: str
    advice: str
    evidence: dict[str, float] = field(hash=False)
    tensors: tuple[str, ...]
    # For `nonfinite` this is "forward", "backward" or "update", if it can be told.
    phase: str | None = None
    # This is the file in which `keep_batches` has saved that step's inputs.
    batch: str | None = None
    repeats: tuple[Repeat, ...] = ()

    def with_batch(self, file: str) -> Finding:
        return replace(self, batch=file, advice=f"{self.advice} {batch_in_words(file)}")

    def is_of_whole_model(self, models: Iterable[str | None]) -> bool:
        """Its name is then no module's, though many models have a module called "model"."""
        return not self.tensors and self.name in ("", *(model or UNNAMED for model in models))

    def reaches(self, severity: str) -> bool:
        """Whether it is at least this severe."""
        return SEVERITIES.index(self.severity) <= SEVERITIES.index(severity)
