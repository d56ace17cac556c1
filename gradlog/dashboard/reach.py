"""How far a record is drawn. Most stand for the steps up to the next, but some only for their own.

A log does not say why a record was written, so the schedule is worked out from the steps.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from gradlog.dashboard.columns import View
from gradlog.dashboard.records import Records
from gradlog.format.record import GRADIENT
from gradlog.format.sketch import Ints
from gradlog.runs.trace import Mask, Trace

# A record whose global norm is this many times that of the steps after it is not like them.
UNLIKE = 10
# So many of the steps after a record are enough to tell what they are like.
STEPS_JUDGED = 8
# A schedule fits if this share of its steps have records, and few others have.
FEWEST_KEPT = 0.9
SPARE_RECORDS, SPARE_SHARE = 20, 0.02


def brief_records(records: Records, trace: Trace) -> View:
    """The `steps` of the records that stop short of the next, and the step at which each `ends`."""
    steps = ends = records.steps[:0]
    if len(trace) and len(records.steps):
        steps, ends = _brief(records, trace)
    return {"steps": steps.astype(np.float64), "ends": ends.astype(np.float64)}


def _brief(records: Records, trace: Trace) -> tuple[Ints, Ints]:
    steps, traced = records.steps, trace.steps
    after = np.searchsorted(traced, steps, "right")
    is_followed = (after < len(traced)) & (traced[after - 1] == steps)
    # An optimizer that sat out a scheduled step gets its record at its next update.
    logged = ~np.isnan(records.stat("count", GRADIENT))
    is_late = np.append(True, (logged[1:] & ~logged[:-1]).any(axis=1))
    is_extra = ~(_scheduled(steps, traced) | is_late)

    following = np.minimum(after[:, None] + np.arange(STEPS_JUDGED), len(traced) - 1)
    is_spike = trace.global_norm[after - 1] > UNLIKE * np.median(trace.global_norm[following], 1)

    # A NaN is drawn for as long as it lasted.
    is_nonfinite = trace.any_nonfinite[after - 1]
    recoveries = np.flatnonzero(trace.any_nonfinite[:-1] & ~trace.any_nonfinite[1:]) + 1
    recovered = np.append(recoveries, len(traced))[np.searchsorted(recoveries, after)]
    ends = np.where(is_nonfinite, recovered, after)
    is_brief = is_followed & (is_extra | is_spike | is_nonfinite) & (ends < len(traced))
    return steps[is_brief], traced[ends[is_brief]]


def _scheduled(steps: Ints, traced: Ints) -> Mask:
    """By the value of `every` that explains the most records. If none does, all count."""
    place = np.searchsorted(traced, steps)
    moved = np.where(place > 0, steps - traced[place - 1], 1)
    usual_gaps = [gap for gap, _ in Counter(np.diff(steps).tolist()).most_common(3)]
    fitting = []
    for every in None, *usual_gaps:
        is_due = turns(steps, every) > turns(steps - moved, every)
        first, last = turns(np.array([traced[0] - 1, traced[-1]]), every)
        has_most = is_due.sum() >= FEWEST_KEPT * min(last - first, len(traced))
        if has_most and (~is_due).sum() <= SPARE_RECORDS + SPARE_SHARE * len(traced):
            fitting.append(is_due)
    return max(fitting, key=np.count_nonzero, default=np.ones(len(steps), bool))


def turns(steps: Ints, every: int | None) -> Ints:
    """A count that rises by one at each step that is due. None stands for "auto"."""
    if every is not None:
        return steps // every
    early = np.minimum(steps, 9) + steps.clip(0, 1000) // 10
    return np.asarray(early + np.maximum(steps - 1000, 0) // 100)
