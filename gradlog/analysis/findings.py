"""Runs the rules, and keeps one finding for each cause. docs/findings.md describes them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gradlog.analysis.rules import underflow, vanishing
from gradlog.analysis.rules.dead import dead
from gradlog.analysis.rules.exploding import exploding, raised_steps
from gradlog.analysis.rules.finding import SEVERITIES, WARNING, Finding
from gradlog.analysis.rules.history import History, Mask, histories
from gradlog.analysis.rules.no_gradient import no_gradient
from gradlog.analysis.rules.nonfinite import bad_steps, nonfinite
from gradlog.analysis.run import RunData

__all__ = ["SEVERITIES", "Finding", "find", "in_order"]


def find(run: RunData) -> list[Finding]:
    """What is wrong with a run, the most severe first."""
    # NaN marks a missing value, and the rules rely on it comparing as false.
    with np.errstate(all="ignore"):
        return in_order(finding for history in histories(run) for finding in _diagnose(history))


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda one: (SEVERITIES.index(one.severity), one.run, one.step))


def _diagnose(history: History) -> list[Finding]:
    errors = nonfinite(history)
    if not history.names:
        return errors
    untrained = no_gradient(history)
    history = history.at(~bad_steps(history) & history.logged.any(axis=1))
    if not len(history.steps):
        return errors + untrained

    calm = history
    rises = exploding(history)
    for rise in rises:
        # A rise distorts the ratios between layers, so the rules on faintness skip its steps.
        calm = history.at(~raised_steps(history, rise))
        if errors and errors[0].step > history.steps[-1] == rise.evidence.get("peak_step"):
            # Growth ran straight into overflow, so no layer on the way is to blame.
            advice = f"The gradients exploded first, from step {rise.step}. {rise.advice}"
            errors, history = [replace(errors[0], advice=advice)], calm
    return errors + untrained + rises + _faint(history, calm)


def _faint(history: History, calm: History) -> list[Finding]:
    """Several rules see the same faint gradients, so each yields to a better explanation."""

    def affected(findings: list[Finding]) -> Mask:
        return np.isin(history.names, [name for one in findings for name in one.tensors])

    lost = underflow.being_lost(calm)
    faded = vanishing.along_depth(calm, affected(lost))
    flushed = [one for one in faded if one.evidence["faintest_size"] < vanishing.FLOAT32_FLOOR]
    findings = lost + faded + dead(history, affected(lost + flushed))
    if not any(one.reaches(WARNING) for one in findings):
        findings += vanishing.over_time(calm)
    return findings or underflow.would_be_lost(calm)
