"""Layers that the loss does not depend on, although backward runs through them."""

from __future__ import annotations

import numpy as np

from gradlog.diagnosis.finding import WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.diagnosis.rules.calm import calm
from gradlog.diagnosis.rules.dead import UNUSED_ADVICE, dead
from gradlog.diagnosis.rules.starved import explained_by_routing
from gradlog.diagnosis.series import END_RECORDS, highest, lasts, median
from gradlog.wording import counted

# A gradient this far below those of the earlier weights is what float32 rounding leaves of zero.
NOISE = 5e-7
# A branch behind a tiny gate is as faint at first, and then grows by this factor.
WAKING = 10


def only_noise(whole: History) -> list[Finding]:
    if (history := calm(whole)) is None:
        return []
    explained = history.affected_by(dead(whole)) | explained_by_routing(whole)
    sizes = np.where(history.is_matrix, history.norm / np.sqrt(history.count), np.nan)
    typical = median(sizes)
    before = np.append(np.nan, np.fmax.accumulate(typical)[:-1])
    # The median caps the earlier weights, so that one huge gradient cannot make the rest noise.
    usual = np.minimum(before, median(np.where(typical > 0, typical, np.nan)[:, None])[0])
    peak = highest(sizes)
    noisy = (peak > 0) & (peak <= NOISE * usual) & lasts(history.logged, history.steps) & ~explained
    at_first = median(np.where(sizes > 0, sizes, np.nan)[:END_RECORDS])
    noisy &= ~(median(sizes[-END_RECORDS:]) >= WAKING * at_first)
    noisy &= history.nonzero[0] != 0  # behind a zero initialisation it starts faint too
    if not noisy.any():
        return []
    column = int(noisy.argmax())
    tensors = history.named(np.isin(history.layers, history.layers[noisy]) & history.ever_logged)
    message = (
        f"The loss does not depend on this layer: the gradient of {counted(noisy.sum(), 'weight')} "
        f"is rounding noise, at most {peak[column]:.0e} beside {usual[column]:.0e} in the others."
    )
    details = tensors, message, UNUSED_ADVICE, {"size": peak[column], "usual_size": usual[column]}
    step = history.steps[history.logged[:, column]][0]
    return [history.finding("no_gradient", WARNING, step, *details, name=history.names[column])]
