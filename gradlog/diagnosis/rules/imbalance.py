"""Losses of which one swamps another on the tensors that they share, or that pull apart."""

from __future__ import annotations

import itertools

import numpy as np

from gradlog.diagnosis.finding import NOTE, Finding
from gradlog.diagnosis.history import History
from gradlog.notices import listed
from gradlog.wording import counted, times

# Both are medians over at least this many logged steps.
SWAMPS, OPPOSED, FEWEST_RECORDS = 30, -0.5, 3

_WEIGHT_ADVICE = (
    "If {weak!r} is meant to shape these layers, lower the weight of {strong!r}, normalise its "
    "targets, or give it layers of its own."
)
_IDLE_ADVICE = "Unless it trains another model, look for detach(), item() or a weight of zero."
_OPPOSED_ADVICE = (
    "A regulariser or an adversary does this by design. Otherwise check the signs, or share fewer "
    "layers between the two."
)


def imbalance(history: History) -> list[Finding]:
    """Losses that pull on nothing, the most lopsided pair, and the most opposed."""
    pairs = itertools.combinations(history.losses.names, 2)
    found = [finding for pair in pairs if (finding := _of_pair(history, *pair))]
    lopsided = [each for each in found if each.evidence["ratio"] >= SWAMPS]
    opposed = [each for each in found if each not in lopsided]
    lopsided.sort(key=lambda each: -each.evidence["ratio"])
    opposed.sort(key=lambda each: each.evidence["cosine"])
    return _without_gradient(history) + lopsided[:1] + opposed[:1]


def _without_gradient(history: History) -> list[Finding]:
    losses = history.losses
    norms = {name: losses.norm(name) for name in losses.names}
    idle = [
        n for n, own in norms.items() if (own == 0).sum() >= FEWEST_RECORDS and not (own > 0).any()
    ]
    if not idle or not losses.tensors:
        return []
    noun = "loss" if len(idle) == 1 else "losses"
    message = f"No tensor of this model gets a gradient from the {noun} {listed(idle)}."
    details = tuple(losses.tensors), message, _IDLE_ADVICE, {"losses": len(idle)}
    return [history.finding("imbalance", NOTE, losses.steps[norms[idle[0]] == 0][0], *details)]


def _of_pair(history: History, first: str, second: str) -> Finding | None:
    losses = history.losses
    squares = np.array([losses.products(name, name) for name in (first, second)])
    shared = np.asarray((squares > 0).all(axis=0).any(axis=0))
    norms = np.sqrt(squares[:, :, shared].sum(axis=2))
    cosines = losses.products(first, second)[:, shared].sum(axis=1) / norms.prod(axis=0)
    known = np.isfinite(cosines)
    if known.sum() < FEWEST_RECORDS:
        return None
    ratio, cosine = np.median(norms[0, known] / norms[1, known]), np.median(cosines[known])
    strong, weak, ratio = (first, second, ratio) if ratio >= 1 else (second, first, 1 / ratio)
    tensors = tuple(itertools.compress(losses.tensors, shared))
    which = "one tensor" if len(tensors) == 1 else counted(len(tensors), "tensor")
    where = f"the {which} that they share"
    if ratio >= SWAMPS:
        message = f"The loss {strong!r} pulls {times(ratio)} harder than {weak!r} on {where}."
        advice = _WEIGHT_ADVICE.format(weak=weak, strong=strong)
    elif cosine <= OPPOSED:
        message = (
            f"The losses {first!r} and {second!r} pull against each other on {where}, with a "
            f"cosine of {cosine:.2f}."
        )
        advice = _OPPOSED_ADVICE
    else:
        return None
    details = tensors, message, advice, {"ratio": ratio, "cosine": cosine}
    return history.finding("imbalance", NOTE, losses.steps[known][0], *details)
