"""When the rate, the gradient norm and the loss each began to rise, and which was first."""

from __future__ import annotations

import numpy as np

from gradlog.format.sketch import Floats

# The columns of a row. The last two are the batch's size and the norm of the trace's one weight.
STEP, LOSS, NORM, RATE, SIZE, WEIGHT = COLUMNS = range(6)

# The loss or the norm is up at this many standard deviations, and this share, above its baseline.
DEVIATIONS = 3
# That share, by series.
SHARES = {LOSS: 0.1, NORM: 0.5}
# The rate has moved if it has risen this many times.
RATE_MOVED = 1.5
# A series has moved if it is up in more than this share of the recent rows.
MOSTLY_UP = 0.5

_WORDS = {RATE: "learning rate", NORM: "gradient", LOSS: "loss"}


def onsets(rows: Floats, baseline: slice, recent: int) -> dict[int, int]:
    """By series, the step at which it began to rise, if it is up in the `recent` last rows.

    The rows of `baseline` are from before the rise.
    """
    found = {RATE: _rate_onset(rows, baseline)}
    found |= {series: _onset(rows, series, baseline, recent) for series in (NORM, LOSS)}
    return {series: step for series, step in found.items() if step is not None}


def _rate_onset(rows: Floats, baseline: slice) -> int | None:
    rates = rows[:, RATE]
    if np.isnan(rates[baseline.start :]).any():
        return None
    peak = baseline.start + int(rates[baseline.start :].argmax())
    lowest = rates[baseline.start : peak + 1].min()
    if not rates[peak] > RATE_MOVED * lowest:
        return None
    foot = int(np.flatnonzero(rates[:peak] == lowest)[-1])
    # A warm-up may have begun long before the baseline.
    while foot and rates[foot - 1] < rates[foot]:
        foot -= 1
    return int(rows[foot + 1, STEP])


def _onset(rows: Floats, series: int, baseline: slice, recent: int) -> int | None:
    since = rows[baseline.start :]
    steps, values = since[~np.isnan(since[:, series])][:, [STEP, series]].T
    earlier = values[: int((~np.isnan(rows[baseline, series])).sum())]
    if not 2 <= len(earlier) < len(values):
        return None
    # A series that was falling is measured from the later half of its baseline.
    usual = min(np.median(earlier), np.median(earlier[len(earlier) // 2 :]))
    margin = max(DEVIATIONS * np.median(abs(np.diff(earlier))), SHARES[series] * abs(usual))
    up = values > usual + margin
    if up[-recent:].mean() <= MOSTLY_UP:
        return None
    # From this row to the end, the rows that are up outnumber the others by the most.
    first = len(steps) - 1 - int(np.where(up, 1, -1)[::-1].cumsum().argmax())
    # A row that is barely up, just before a leap, is only noise.
    clear = values[first : first + 3] > usual + 2 * margin
    return int(steps[first + clear.argmax()])


def first_mover(moved: dict[int, int], before: Floats, now: Floats) -> str:
    """One or two sentences. A rate acts on the next step, so on a tie it was first."""
    order = sorted(moved, key=lambda series: (moved[series], -series))
    first, rest = order[0], order[1:]
    if first == NORM and moved.get(LOSS) == moved[NORM]:
        sentence = f"The gradient and the loss moved together, at step {moved[first]}"
        rest.remove(LOSS)
    else:
        sentence = f"The {_WORDS[first]} moved first, at step {moved[first]}"
    if rest:
        sentence += ", then " + " and ".join(f"the {_WORDS[one]} at {moved[one]}" for one in rest)
    if RATE in moved and now[RATE] > before[RATE]:
        return f"{sentence}. The rate went from {before[RATE]:.3g} to {now[RATE]:.3g}."
    return f"{sentence}."
