"""Runs the rules, and keeps one finding for each cause. docs/findings.md describes them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gradlog.analysis.rules import underflow, vanishing
from gradlog.analysis.rules.dead import dead
from gradlog.analysis.rules.exploding import exploding
from gradlog.analysis.rules.finding import SEVERITIES, WARNING, Finding
from gradlog.analysis.rules.history import History, histories
from gradlog.analysis.rules.no_gradient import no_gradient
from gradlog.analysis.rules.nonfinite import bad_steps, nonfinite
from gradlog.analysis.run import Run

__all__ = ["SEVERITIES", "Finding", "find", "in_order"]


def find(run: Run) -> list[Finding]:
    """What is wrong with a run, the most severe first."""
    with np.errstate(all="ignore"):  # NaN marks what is missing, and compares as false
        return in_order(finding for history in histories(run) for finding in _diagnose(history))


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda one: (SEVERITIES.index(one.severity), one.run, one.step))


def _diagnose(history: History) -> list[Finding]:
    findings = nonfinite(history)
    if not history.names:
        return findings
    findings += no_gradient(history)
    history = history.at(~bad_steps(history) & history.logged.any(axis=1))
    if not len(history.steps):
        return findings

    # Faint gradients have one cause, so each rule yields to those that explain them better.
    lost = underflow.being_lost(history)
    faded = vanishing.along_depth(history)
    flushed = [one for one in faded if one.evidence["faintest_size"] < vanishing.FLOAT32_FLOOR]
    explained = np.isin(history.names, [name for one in lost + flushed for name in one.tensors])
    faint = lost + faded + dead(history, explained)
    if not any(one.reaches(WARNING) for one in faint):
        faint += vanishing.over_time(history)
    return findings + exploding(history) + (faint or underflow.would_be_lost(history))
