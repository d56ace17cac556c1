"""Updates that are far too large beside the weights."""

from __future__ import annotations

from collections import Counter

import numpy as np

from gradlog.diagnosis.finding import WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.diagnosis.phrases import multiple_of
from gradlog.diagnosis.progress import losses_of
from gradlog.diagnosis.sizes import Sizes
from gradlog.wording import counted

KIND = "step_size"
# No network with this many matrices survives an update as large as its median one.
DEEP, RUINOUS = 6, 1.0
# A smaller model may, so there the loss must agree. After an update of this ratio it must leap so
# many times within so many updates.
LEAPING, LEAP, SOON = 2.0, 2.0, 10
# After one of this ratio, it must be above this share of where it was, so many updates later.
HIGH, STUCK, LATER = 0.4, 0.9, 50
# Some tensors alone have large updates if they do in this many logged steps, in a model that has
# this many matrices to compare them with.
FEWEST_RECORDS, FEWEST_MATRICES = 3, 3

_USUAL = "or warm it up. An update of about 0.001 to 0.01 of the weights is usual."


def step_size(history: History) -> list[Finding]:
    sizes = history.sizes
    if not (high := [each for each in sizes if each.ratio >= HIGH]):
        return _of_some_tensors(history)
    first, peak = high[0], max(high, key=lambda each: each.ratio)
    if (effect := _effect(history, first, peak)) is None:
        return []
    message = (
        f"The updates are far too large: that of step {peak.step} changed the median weight matrix "
        f"by {multiple_of(peak.ratio, 'its size')}{effect}."
    )
    evidence = {"update_ratio": peak.ratio, "from_start": first is sizes[0]}
    advice = f"Lower the learning rate, {_USUAL}"
    return [history.finding(KIND, WARNING, first.step, (), message, advice, evidence)]


def _effect(history: History, first: Sizes, peak: Sizes) -> str | None:
    """What shows the harm, as the end of a sentence. None if nothing does."""
    if peak.ratio >= RUINOUS and peak.matrices >= DEEP:
        return ""
    steps, losses = losses_of(history)
    losses = losses[steps >= first.step][:LATER]
    if len(losses) < 2 or not losses[0] > 0:
        return None
    highest = np.fmax.reduce(losses[1 : SOON + 1])
    if peak.ratio >= LEAPING and highest >= LEAP * losses[0]:
        return f", and the loss leapt from {losses[0]:.3g} to {highest:.3g}"
    if len(losses) == LATER and np.median(losses[-SOON:]) > STUCK * losses[0] < highest:
        return f", and {LATER} updates later the loss had not fallen"
    return None


def _of_some_tensors(history: History) -> list[Finding]:
    sizes = [each for each in history.sizes if each.large and each.matrices >= FEWEST_MATRICES]
    counts = Counter(peak.name for each in sizes for peak in each.large)
    tensors = tuple(name for name, count in counts.items() if count >= FEWEST_RECORDS)
    if not tensors:
        return []
    large = [(peak, each) for each in sizes for peak in each.large if peak.name in tensors]
    worst, first = max(peak for peak, _ in large), large[0][1]
    change = multiple_of(worst.size, "the weights' starting size")
    message = (
        f"The updates of {counted(len(tensors), 'tensor')} are far too large: one changed "
        f"{worst.name} by {change}."
    )
    whose = "this tensor" if len(tensors) == 1 else "these tensors"
    advice = f"Lower the learning rate of {whose}, {_USUAL}"
    # Gradients that explode make large updates too, so these explain nothing that comes with them.
    details = tensors, message, advice, {"update_ratio": worst.size, "from_start": False}
    return [history.finding(KIND, WARNING, first.step, *details, name=worst.name)]
