"""Outputs, attention logits or weights that are far too large at first, or have grown so."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.diagnosis.progress import losses_of
from gradlog.diagnosis.sizes import Peak, Sizes
from gradlog.wording import times

KIND = "growing"
# An untrained model's last output is too large at this spread, if that is this many times its first
# layer's output and the loss is at least this share of it. A trained model's loss is far below it.
LARGE_OUTPUT, AMPLIFIED, LOSS_SHARE = 10, 10, 0.5
# Attention logits start at 1 or less. At this size a softmax picks one key.
LARGE_LOGITS = 5
# Growth is for nothing if the heads' outputs are this many times smaller, as after a normalisation.
# Otherwise the model may be reaching for large targets.
ABSORBED = 5
# Growth began where the size was last within this factor of its level before.
BEGUN = 2
# Slow growth by this factor gets a note, since large healthy runs show it too.
SLOW = 1000
# The weights' growth is judged in a model with this many matrices.
FEWEST_MATRICES = 6
# The largest output has grown too fast if it rises by this factor, to this RMS, in so many steps.
OUTPUT_FACTOR, OUTPUT_LEAST, OUTPUT_STEPS = 20, 20, 300
# The same holds for the largest attention logit.
LOGIT_FACTOR, LOGIT_LEAST, LOGIT_STEPS = 20, 200, 300
# It also holds for the median weight matrix, in units of its first size.
WEIGHT_FACTOR, WEIGHT_LEAST, WEIGHT_STEPS = 7, 7, 60

_ADVICE = "Lower the learning rate or lengthen the warm-up, and add weight decay."


class _Series(NamedTuple):
    """It has grown too fast if it rises by `factor`, to `least` or more, within `steps`."""

    subject: str
    of: Callable[[Sizes], Peak]
    factor: float
    least: float
    steps: int
    advice: str = _ADVICE


def _weights(sizes: Sizes) -> Peak:
    return Peak(sizes.growth) if sizes.matrices >= FEWEST_MATRICES else Peak()


_SERIES = (
    _Series(
        "The largest RMS of the layers' outputs",
        lambda each: each.highest,
        OUTPUT_FACTOR,
        OUTPUT_LEAST,
        OUTPUT_STEPS,
    ),
    _Series(
        "The largest attention logit",
        lambda each: each.largest_logit,
        LOGIT_FACTOR,
        LOGIT_LEAST,
        LOGIT_STEPS,
        f"{_ADVICE} Normalising the queries and the keys bounds the logits.",
    ),
    _Series(
        "The median weight matrix, in units of its first size,",
        _weights,
        WEIGHT_FACTOR,
        WEIGHT_LEAST,
        WEIGHT_STEPS,
    ),
)


def growing(history: History) -> list[Finding]:
    if not (sizes := history.sizes):
        return []
    if at_first := _from_initialisation(history, sizes[0]):
        return at_first
    steps = [each.step for each in sizes]
    for at, now in enumerate(sizes):
        for series in _SERIES:
            if series.of(now).size >= series.least:
                since = sizes[bisect.bisect_left(steps, now.step - series.steps) : at + 1]
                if found := _grown(history, series, since, series.factor, WARNING):
                    return found
    return _grown(history, _SERIES[0], sizes, SLOW, NOTE)


def _grown(
    history: History, series: _Series, sizes: Sequence[Sizes], factor: float, severity: str
) -> list[Finding]:
    if not (sizes := [each for each in sizes if series.of(each).size > 0]):
        return []
    before, now = series.of(sizes[0]).size, sizes[-1]
    peak = series.of(now)
    is_for_the_targets = series is not _SERIES[1] and now.highest.size < ABSORBED * now.heads
    if peak.size < max(factor * before, series.least) or is_for_the_targets:
        return []
    begun = max(at for at, each in enumerate(sizes) if series.of(each).size <= BEGUN * before)
    message = (
        f"{series.subject} grew {times(peak.size / before)}, from {before:.3g} at step "
        f"{sizes[0].step} to {peak.size:.3g} at step {now.step}."
    )
    evidence = {"size_before": before, "size": peak.size, "peak_step": now.step}
    details = (), message, series.advice, evidence | {"from_start": False}, peak.name or None
    return [history.finding(KIND, severity, sizes[begun + 1].step, *details)]


def _from_initialisation(history: History, sizes: Sizes) -> list[Finding]:
    if sizes.step > 1 or sizes.is_untrained is False:
        return []
    first, last, logits = sizes.first, sizes.last, sizes.logits
    loss = next(iter(losses_of(history)[1]), 0.0)
    is_amplified = last.size >= LARGE_OUTPUT and last.size >= AMPLIFIED * first.size
    # A sigmoid at the end bounds the loss.
    if is_amplified and loss >= LOSS_SHARE * min(last.size, max(sizes.final, 1.0)):
        peak = last
        message = (
            f"The outputs are far too large from the initialisation on: {first.size:.3g} after the "
            f"first layer and {last.size:.3g} after the last, and the loss starts at {loss:.3g}."
        )
        advice = (
            "Use a smaller initialisation. Scale down or zero the last layer of each residual "
            "branch, or add normalisation. An embedding that is tied to the head needs a small one."
        )
    elif sizes.is_untrained and logits.size >= LARGE_LOGITS:
        peak = logits
        message = (
            f"The attention logits are far too large from the initialisation on: their RMS is "
            f"{logits.size:.3g}, so the softmax is saturated."
        )
        advice = (
            "Scale them by 1 / sqrt(head size), and check the size of what the attention is given, "
            "such as an embedding that is multiplied by sqrt(width) but was initialised near 1."
        )
    else:
        return []
    details = (), message, advice, {"size": peak.size, "from_start": True}, peak.name
    return [history.finding(KIND, WARNING, sizes.step, *details)]
