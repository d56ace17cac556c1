"""What a rule reports."""

from __future__ import annotations

from dataclasses import dataclass, field

ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """One cause of trouble. `name` shows it best, and `tensors` are all that it affects."""

    kind: str
    severity: str
    run: str
    name: str
    # This is the first logged step that shows the trouble.
    step: int
    message: str
    advice: str
    evidence: dict[str, float] = field(hash=False)
    tensors: tuple[str, ...]

    def reaches(self, severity: str) -> bool:
        """Whether it is at least this severe."""
        return SEVERITIES.index(self.severity) <= SEVERITIES.index(severity)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def times(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,.0f} times" if ratio < 1e6 else f"{ratio:.1e} times"
