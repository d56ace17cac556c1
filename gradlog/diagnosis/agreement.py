"""Whether anything agrees with a loss that has risen.

Many losses climb by design: a critic's as its generator learns, a Q-function's with its targets,
and any as its task gets harder. Their gradients follow, but slowly or not far.

Each function takes the levels of groups of updates, up to the latest.
"""

from __future__ import annotations

import numpy as np

from gradlog.diagnosis.onset import LOSS, NORM, SIZE, WEIGHT
from gradlog.diagnosis.past import batch_factor
from gradlog.format.sketch import Floats

# The norm agrees if it has risen this many times within this many groups, in either pair.
PACES = (4, 8), (10, 24)
# It often climbs as training begins, so only the second pair counts in this many first groups.
EARLY = 20
# It must also be this many times every level before those, since a solved task leaves it low.
ABOVE_RECORD = 3
# A loss below this share of its recent levels is falling back, as a harder task is learned.
FALLING_BACK = 0.8
# A leap is a rise of the loss by this factor within two groups.
LEAP = 10
# Its height is looked for in this many groups, from the one before the rise.
LEAP_GROUPS = 3
# A loss is back at that of the untrained model between these shares of it.
UNTRAINED = 0.85, 1.5
# With no past to go by, the norm must rise this many times, or the trace's one weight this many.
FIRST_NORM_RISE, FIRST_WEIGHT_RISE = 10, 2


def norm_runs_away(levels: Floats, stays: int) -> bool:
    """Whether the norm has risen fast and far, and stayed up in the last `stays` groups."""
    if _is_falling_back(levels[-stays - 1 :]):
        return False
    for factor, groups in PACES if len(levels) > EARLY else PACES[1:]:
        earlier = levels[: max(len(levels) - groups, 1)]
        held = levels[-stays:, NORM].min() / batch_factor(levels[-1, SIZE], earlier[-1, SIZE])
        usual, record = np.median(earlier[-stays:, NORM]), earlier[:, NORM].max()
        if held >= max(factor * usual, ABOVE_RECORD * record):
            return True
    return False


def has_lost_all(levels: Floats, groups: int, start: float) -> bool:
    """Whether loss and norm leapt about `groups` ago, and the loss has settled at its `start`."""
    earlier, since = levels[: -groups - 1], levels[-groups - 1 :]
    if not len(earlier):
        return False
    later, (lowest, highest) = since[len(since) // 2 :], UNTRAINED
    peak = since[:LEAP_GROUPS, NORM].max() / batch_factor(
        since[LEAP_GROUPS - 1, SIZE], earlier[-1, SIZE]
    )
    return bool(
        since[:LEAP_GROUPS, LOSS].max() >= LEAP * earlier[-1, LOSS] > 0
        and peak >= ABOVE_RECORD * earlier[:, NORM].max()
        and ((later[:, LOSS] >= lowest * start) & (later[:, LOSS] <= highest * start)).all()
        and not _is_falling_back(later)
    )


def first_updates_blew_up(first: Floats, now: Floats) -> bool:
    """Takes the run's first row and its present levels."""
    return bool(
        now[NORM] >= FIRST_NORM_RISE * first[NORM]
        or now[WEIGHT] >= FIRST_WEIGHT_RISE * first[WEIGHT]
    )


def _is_falling_back(levels: Floats) -> bool:
    peak = levels[:, LOSS].max()
    return bool(levels[-1, LOSS] < peak - (1 - FALLING_BACK) * abs(peak))
