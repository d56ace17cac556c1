"""Trainable parameters that do not train."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from gradlog.diagnosis.dating import began, norms_of
from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History, Mask
from gradlog.diagnosis.phrases import the_last
from gradlog.diagnosis.rules.starved import explained_by_routing
from gradlog.diagnosis.series import final_streak, lasts
from gradlog.format.observations import CUT_BY_CHECKPOINT, IDLE
from gradlog.format.sketch import Floats
from gradlog.runs.trace import Trace
from gradlog.wording import counted

KIND = "no_gradient"

# A gradient has stopped only if the tensor had one in this many logged steps.
FEWEST_REACHED = 3
# Plain histograms have stopped if they are missing from this many last logged steps.
FEWEST_MISSED = 3

# A module with such a name is not meant to be trained.
COPY_NAME = re.compile(
    r"(?<![a-z])((teacher|ema)(?![a-z])|(target|momentum|ref|reference|old)"
    r"(?=\.|_?(net|model|q|critic|actor|policy|encoder))).*\."
)

_UNREACHED_ADVICE = (
    "Look for detach(), a no-gradient block or a trip through NumPy after these layers, or a layer "
    "that forward never calls. If they should not train, freeze them."
)
_CHECKPOINT_ADVICE = (
    "Pass use_reentrant=False to checkpoint; in Transformers, through "
    "gradient_checkpointing_kwargs. Or make its input require grad, as "
    "enable_input_require_grads() does."
)
_NOT_UPDATED_ADVICE = (
    "Give them to the optimizer; it may have been made before they were added or replaced. If "
    "they should not train, freeze them."
)
_COPY_ADVICE = (
    "Nothing, if that is meant. Freezing them says so, and saves any work on their gradients."
)
_NO_HISTOGRAM_ADVICE = (
    "Nothing, if they were frozen then. Otherwise look for detach() after these layers, or for a "
    "gradient that is all NaN, which add_histogram refuses."
)


def no_gradient(history: History) -> list[Finding]:
    idle, explained = _Idle(history), explained_by_routing(history)
    passed_over = history.skipped_as("not_updated")
    outside = ~history.ever_logged & lasts(passed_over, history.steps) & ~explained
    left_out = outside & idle.reached & ~idle.copies
    streak, cut_off = _cut_off(history)
    cut_off &= ~explained
    return (
        _unreached(history, streak, cut_off & ~idle.copies)
        + _never_updated(history, passed_over, left_out)
        + _not_trained(history, (outside & ~left_out) | (cut_off & idle.copies))
        + (
            _no_longer_logged(history, explained)
            if history.from_histograms and not len(history.trace)
            else []
        )
    )


class _Idle:
    """What the logger saw of the tensors that no update touched."""

    def __init__(self, history: History) -> None:
        seen = [(each, each.values) for each in history.observations(IDLE)]

        def ever(key: str) -> Mask:
            return np.isin(history.names, [n for each, v in seen for n in each.qualified(v[key])])

        # A log without these observations does not say which of them had a gradient.
        self.reached = ever("reached") | (not seen)
        owners = {_owner(*pair) for _, values in seen for pair in values["twins"].items()} - {None}
        prefixes = seen[0][0].qualified(filter(None, owners)) if seen else ()
        is_copy = [
            name.startswith(prefixes) or bool(COPY_NAME.search(name)) for name in history.names
        ]
        self.copies = (ever("moved") | is_copy) & ~history.ever_logged


def _owner(name: str, twin: str) -> str | None:
    """The module that was copied. The layers of a stack may start equal too, and are no copies."""
    own, other = name.split("."), twin.split(".")
    while len(own) > 1 and own[-1:] == other[-1:]:
        own, other = own[:-1], other[:-1]
    return ".".join(own) + "." if re.sub(r"\d", "", name) != re.sub(r"\d", "", twin) else None


def _cut_off(history: History) -> tuple[Mask, Mask]:
    """Each tensor's final streak of steps without a gradient, and which tensors are cut off."""
    unreached = history.skipped_as("no_gradient", "stale")
    reached = history.logged | history.skipped_as("not_updated")
    streak = final_streak(unreached, unreached | reached)
    # A branch or an optimizer that takes turns has missed steps before, and is no fault.
    steady = ~(unreached & ~streak & np.asarray(history.logged.any(axis=1))[:, None]).any(axis=0)
    stopped = steady & (reached.sum(axis=0) >= FEWEST_REACHED) & lasts(streak, history.steps)
    return streak, streak.any(axis=0) & (stopped | ~reached.any(axis=0))


def _unreached(history: History, streak: Mask, cut_off: Mask) -> list[Finding]:
    onsets, findings = streak.argmax(axis=0), []
    checkpoints = history.observations(CUT_BY_CHECKPOINT)
    for place in np.unique(onsets[cut_off]).tolist():
        group, step = cut_off & (onsets == place), history.steps[place]
        tensors, missed = history.named(group), int(streak[:, group].any(axis=1).sum())
        when = (the_last if history.ever_logged[group].any() else counted)(missed, "logged step")
        message = (
            f"The backward pass did not reach {counted(len(tensors), 'trainable tensor')} in "
            f"{when}."
        )
        advice = _UNREACHED_ADVICE
        if checkpoints and checkpoints[0].step <= step:
            message += (
                " A reentrant checkpoint ran with no input that requires grad, which cuts its "
                "layers out of the graph."
            )
            advice = f"{_CHECKPOINT_ADVICE} If these layers are not in it, look for detach()."
        evidence = {"missed_steps": missed}
        since = began(history, step, partial(_is_reached, tensors))
        findings.append(history.finding(KIND, WARNING, since, tensors, message, advice, evidence))
    return findings


def _is_reached(tensors: tuple[str, ...], trace: Trace) -> Floats:
    return np.where(np.isnan(norms_of(trace, tensors)), 0.0, 1.0)


def _never_updated(history: History, passed_over: Mask, never: Mask) -> list[Finding]:
    message = "No optimizer took the gradient of {tensors} in {steps}."
    return _missed(history, passed_over, never, WARNING, message, _NOT_UPDATED_ADVICE)


def _not_trained(history: History, untrained: Mask) -> list[Finding]:
    if not untrained.any():
        return []
    tensors = history.named(untrained)
    message = (
        f"No optimizer applies a gradient to {counted(len(tensors), 'trainable tensor')}, as is "
        "usual for a teacher, a target network or a part that is not in use."
    )
    details = tensors, message, _COPY_ADVICE, {"missed_steps": len(history.steps)}
    return [history.finding(KIND, NOTE, history.steps[0], *details)]


def _no_longer_logged(history: History, explained: Mask) -> list[Finding]:
    """A loop of add_histogram leaves out a tensor that has no gradient, and does not say why."""
    streak = final_streak(~history.logged, np.ones_like(history.logged))
    steady = (history.logged | streak).all(axis=0) & (history.logged.sum(axis=0) >= FEWEST_REACHED)
    stopped = steady & (streak.sum(axis=0) >= FEWEST_MISSED) & ~explained
    message = "The histograms of {tensors} stop, while others go on for {steps}."
    return _missed(history, streak, stopped, NOTE, message, _NO_HISTOGRAM_ADVICE)


def _missed(
    history: History, gaps: Mask, chosen: Mask, severity: str, message: str, advice: str
) -> list[Finding]:
    """A finding on the steps at which any chosen tensor has a gap. `message` counts both."""
    if not chosen.any():
        return []
    missed, tensors = gaps[:, chosen].any(axis=1), history.named(chosen)
    message = message.format(
        tensors=counted(len(tensors), "tensor"), steps=counted(missed.sum(), "logged step")
    )
    details = tensors, message, advice, {"missed_steps": missed.sum()}
    return [history.finding(KIND, severity, history.steps[missed.argmax()], *details)]
