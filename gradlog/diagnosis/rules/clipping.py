"""Clipping that sets the size of every step."""

from __future__ import annotations

import numpy as np

from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.diagnosis.phrases import told_apart
from gradlog.format.observations import SCALED_CLIPPING, Observed
from gradlog.runs.trace import CLIPPED_BELOW
from gradlog.wording import percent

# Clipping is always on if it acts in this share of at least this many updates.
ALWAYS, FEWEST_UPDATES = 0.95, 20
# Clipping crushes a gradient only if it leaves less than this share of the norm.
CRUSHED = 0.1
# No usual limit leaves a norm this small.
TINY_NORM = 1e-3
# Clipping is judged once its factor is known for this many updates.
FEWEST_KNOWN = 3

_LIMIT_ADVICE = "Raise the limit to about the usual norm before clipping."
_UNSCALE_ADVICE = "Call scaler.unscale_(optimizer) before clipping."
_SCALER_ADVICE = f"{_UNSCALE_ADVICE} If you do, raise the limit."
_NOTE_ADVICE = (
    "Nothing, if that is meant. To clip only the unusual steps, raise the limit to a little above "
    "the usual norm."
)


def clipping(history: History) -> list[Finding]:
    trace, scaled = history.trace, history.observations(SCALED_CLIPPING)
    if scaled and history.is_live:
        step, message = scaled[0].values["since"], _still_scaled(scaled[0])
        return [history.finding("clipping", WARNING, step, (), message, _UNSCALE_ADVICE, {})]
    known = np.isfinite(trace.clip) & ~trace.skipped & (trace.global_norm > 0)
    if known.sum() < FEWEST_KNOWN:
        return []
    factors, norms = trace.clip[known], trace.global_norm[known]
    clipped = factors < CLIPPED_BELOW
    factor, after = np.median(factors), np.median(factors * norms)
    size = "from a norm of {} to {}".format(*told_apart(np.median(norms), after))
    if factor <= CRUSHED and scaled:
        severity, advice = WARNING, _UNSCALE_ADVICE
        message = f"{_still_scaled(scaled[0])} The typical update goes {size}."
    elif factor <= CRUSHED and after <= TINY_NORM:
        severity, message = WARNING, f"Clipping crushes the gradient, typically {size}."
        advice = _SCALER_ADVICE if trace.loss_scale.max() > 1 else _LIMIT_ADVICE
    elif clipped.mean() >= ALWAYS and len(clipped) >= FEWEST_UPDATES:
        severity, advice = NOTE, _NOTE_ADVICE
        message = (
            f"Clipping sets the size of {percent(clipped.mean())} of the updates, typically {size}."
        )
    else:
        return []
    evidence = {"clipped_share": clipped.mean(), "factor": factor, "norm_after": after}
    step = trace.steps[known][clipped.argmax()]
    return [
        history.finding("clipping", severity, step, tuple(trace.names), message, advice, evidence)
    ]


def _still_scaled(seen: Observed) -> str:
    scale = seen.values["loss_scale"]
    return (
        f"The gradients are clipped while they are still {scale:,.8g} times too "
        "large, so unscaling leaves next to nothing of them."
    )
