"""Trainable parameters that do not train."""

from __future__ import annotations

import numpy as np

from gradlog.analysis.rules.finding import WARNING, Finding, counted
from gradlog.analysis.rules.history import History
from gradlog.analysis.rules.series import final_streak, lasts

_UNREACHED_ADVICE = (
    "Look for detach(), a no-gradient block or a trip through NumPy after these layers, or a layer "
    "that forward never calls. If they should not train, freeze them."
)
_NOT_UPDATED_ADVICE = (
    "Give them to the optimizer; it may have been made before they were added or replaced. If "
    "they should not train, freeze them."
)


def no_gradient(history: History) -> list[Finding]:
    return _unreached(history) + _never_updated(history)


def _unreached(history: History) -> list[Finding]:
    unreached = history.skipped_as("no_gradient", "stale")
    reached = history.logged | history.skipped_as("not_updated")
    streak = final_streak(unreached, unreached | reached)
    # A branch or an optimizer that takes turns has missed steps before, and is no fault.
    steady = ~(unreached & ~streak & np.asarray(history.logged.any(axis=1))[:, None]).any(axis=0)
    stopped = steady & (reached.sum(axis=0) >= 3) & lasts(streak, history.steps)
    cut_off = streak.any(axis=0) & (stopped | ~reached.any(axis=0))
    onsets = streak.argmax(axis=0)
    findings = []
    for place in np.unique(onsets[cut_off]).tolist():
        group = cut_off & (onsets == place)
        tensors, missed = history.named(group), int(streak[:, group].any(axis=1).sum())
        which = "the last " if stopped[group].any() else ""
        message = (
            f"The backward pass did not reach {counted(len(tensors), 'trainable tensor')} in "
            f"{which}{counted(missed, 'logged step')}."
        )
        evidence: dict[str, float] = {"missed_steps": missed}
        findings.append(
            history.finding(
                "no_gradient", WARNING, place, tensors, message, _UNREACHED_ADVICE, evidence
            )
        )
    return findings


def _never_updated(history: History) -> list[Finding]:
    passed_over = history.skipped_as("not_updated")
    never = ~history.ever_logged & lasts(passed_over, history.steps)
    if not never.any():
        return []
    missed, tensors = passed_over[:, never].any(axis=1), history.named(never)
    message = (
        f"No optimizer took the gradient of {counted(len(tensors), 'tensor')} in "
        f"{counted(missed.sum(), 'logged step')}."
    )
    place, evidence = int(missed.argmax()), {"missed_steps": missed.sum()}
    return [
        history.finding(
            "no_gradient", WARNING, place, tensors, message, _NOT_UPDATED_ADVICE, evidence
        )
    ]
