"""NaN or inf in the gradients, and where it began."""

from __future__ import annotations

import numpy as np

from gradlog.analysis.rules.finding import ERROR, Finding, counted
from gradlog.analysis.rules.history import History, Mask
from gradlog.format.record import ACTIVATION, WEIGHT

_AT_SOURCE = (
    "Look in and just after this layer for a division, log, square root or exponential of an "
    "extreme value, and check that step's batch."
)
_UNKNOWN_SOURCE = (
    "Run again with guard=True, which checks every step before clipping. Check the batch and the "
    "loss for NaN, and lower the learning rate if the gradients grew first."
)


def bad_steps(history: History) -> Mask:
    guarded = np.isin(history.steps, list(history.origins))
    return np.asarray(history.nonfinite.any(axis=1) | guarded)


def nonfinite(history: History) -> list[Finding]:
    # A probe of a frozen model logs only the gradients at its layers' outputs.
    if not history.logged.any():
        history = history.of_kind(ACTIVATION)
    bad = bad_steps(history)
    if not bad.any():
        return []
    place = int(bad.argmax())
    source, known, explanation = _source(history, place)
    affected = history.named(history.nonfinite[place])
    nans, infs = int(np.nansum(history.nans[place])), int(np.nansum(history.infs[place]))
    message = (
        f"{nans:,} NaN and {infs:,} infinite values in {len(affected):,} of "
        f"{counted(history.logged[place].sum(), 'tensor')}. {explanation}"
        if affected
        else f"{explanation} They were gone by the time of the update."
    )
    evidence = {"nans": nans, "infs": infs, "bad_steps": bad.sum(), "source_known": known}
    tensors = affected if source in affected else (source, *affected)
    advice = _AT_SOURCE if known else _UNKNOWN_SOURCE
    return [history.finding("nonfinite", ERROR, place, tensors, message, advice, evidence, source)]


def _source(history: History, place: int) -> tuple[str, bool, str]:
    """Returns the tensor to name, whether it is known to be the source, and the explanation."""
    if origin := history.origins.get(int(history.steps[place])):
        explanation = "The guard saw non-finite values begin here."
        if history.names and origin[0] in history.named(history.layers == history.layers[-1]):
            explanation += " This is the last layer, so the input or the loss may be the cause."
        return origin[0], True, explanation
    weights = history.of_kind(WEIGHT)
    if name := _last_if_contained(weights, place):
        return name, True, "This weight was already non-finite before the update."
    if not weights.nonfinite[place].any():
        if name := _last_if_contained(history, place):
            return name, True, "This is the last of them, and backward spreads toward the input."
        if name := _last_if_contained(history.of_kind(ACTIVATION), place):
            return name, True, "It is first seen in the gradient at this layer's output."
    unseen = place and history.steps[place] - history.steps[place - 1] > 1
    when = f", at any step after {history.steps[place - 1]}" if unseen else ""
    return (
        history.named(history.nonfinite[place])[-1],
        False,
        "The source cannot be told: it may have begun in the forward pass or the loss, or been "
        f"spread by clipping{when}.",
    )


def _last_if_contained(history: History, place: int) -> str | None:
    """The last non-finite tensor, unless the trouble runs from the first layer to the last."""
    bad, logged = np.flatnonzero(history.nonfinite[place]), np.flatnonzero(history.logged[place])
    if not len(bad):
        return None
    ends = history.layers[[bad[0], bad[-1]]], history.layers[[logged[0], logged[-1]]]
    everywhere = len(bad) > 1 and np.array_equal(*ends)
    return None if everywhere else history.names[bad[-1]]
