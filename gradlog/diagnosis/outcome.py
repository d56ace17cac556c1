"""How a run stands: its worst finding and its last figures. A sweep has a row of these for each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TypedDict

import numpy as np

from gradlog.diagnosis.diagnosed import DiagnosedRun
from gradlog.diagnosis.finding import ERROR, WARNING
from gradlog.diagnosis.history import histories
from gradlog.diagnosis.scope import scope
from gradlog.format.sketch import Floats
from gradlog.runs.order import NameKey, by_name
from gradlog.runs.run import RunData, joint_norm
from gradlog.runs.trace import Trace


class Outcome(TypedDict):
    """A figure is None if the log does not hold it, and NaN or inf only if the run's was."""

    run: str
    label: str  # the name to show, which for the run "." is that of its directory
    severity: str | None
    finding: str | None
    layer: str | None  # None also if the finding blames no layer
    finding_step: int | None
    findings: int
    attempt: int
    last_step: int | None
    loss: float | None
    lr: float | None
    norm: float | None
    clip_rate: float | None
    too_short: bool


def outcome_of(run: DiagnosedRun) -> Outcome:
    findings, span, seen = run.findings, run.span, scope(run)
    worst = findings[0] if findings else None
    # Each model of a run counts its own steps, so the last row of the trace may lack some of them.
    traces = [run.trace.of_model(model) for model in run.trace.models]
    models = (history.model for history in histories(run))
    last_norms = list(_last_norms(run))
    return Outcome(
        run=run.name,
        label=run.label,
        severity=worst.severity if worst else None,
        finding=worst.kind if worst else None,
        layer=worst.name if worst and not worst.is_of_whole_model(models) else None,
        finding_step=worst.step if worst else None,
        findings=len(findings),
        attempt=run.attempt.number,
        last_step=span[1] if span else None,
        loss=_last_of_first(trace.loss[trace.has_loss] for trace in traces),
        lr=_last_of_first(map(_highest_rates, traces)),
        norm=math.hypot(*last_norms) if last_norms else None,
        clip_rate=seen.clipped_share,
        too_short=seen.too_short,
    )


def worst_first(row: Outcome) -> tuple[bool, bool, float, NameKey]:
    """Errors, then warnings, then by the last loss, in which NaN is highest and unknown lowest.

    A note does not count, since healthy runs have them too.
    """
    loss = -math.inf if row["loss"] is None else row["loss"]
    by_loss = -math.inf if math.isnan(loss) else -loss
    return row["severity"] != ERROR, row["severity"] != WARNING, by_loss, by_name(row["label"])


def _last_norms(run: RunData) -> Iterator[float]:
    """Each model's last global norm: from its trace, or from its records if it has none."""
    for history in histories(run):
        if len(trace := history.trace):
            norms = trace.global_norm
            # A scaler's overflows are routine, and reach no weight.
            known = np.where(trace.any_nonfinite, ~trace.skipped, ~np.isnan(norms))
        else:
            nonfinite = history.nonfinite.any(axis=1)
            norms = np.where(nonfinite, np.nan, joint_norm(history.norm))
            known = nonfinite | ~np.isnan(norms)
        yield from norms[known][-1:].tolist()


def _highest_rates(trace: Trace) -> Floats:
    highest: Floats = np.fmax.reduce(trace.lr, axis=1, initial=np.nan)
    return highest[~np.isnan(highest)]


def _last_of_first(series: Iterable[Floats]) -> float | None:
    """The last value of the first series that has one."""
    return next((float(values[-1]) for values in series if len(values)), None)
