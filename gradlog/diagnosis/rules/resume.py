"""A resume that lost the optimizer's state, or began the schedule again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradlog.diagnosis.finding import WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.format.observations import SETUP
from gradlog.format.sketch import Floats
from gradlog.runs.setups import Setup, setups_of

# Before this step there is little to lose, and the steps may simply count from 1.
FIRST_STEP = 20
# A rate has jumped if it changes by this factor, and goes on if it changes by less than the second.
JUMP, SMOOTH = 1.3, 1.05
# A schedule has run its course at this share of its peak, or of its usual pace.
SPENT, SLOWED = 0.02, 0.5
# A schedule has begun again if this many first rates are as they were.
COMPARED_RATES = 4
# Two rates are the same within this share.
SAME_RATE = 1e-5

_ADVICE = (
    "Save the state_dict of the optimizer and of the scheduler with the weights, and load both "
    "before the first update. If this is a new stage, there is nothing to do."
)


class _Rates(NamedTuple):
    """Those of the first group, since its optimizer was new and since the resume."""

    before: Floats
    after: Floats

    @property
    def is_known(self) -> bool:
        return bool(len(self.before) >= COMPARED_RATES and len(self.after))

    @property
    def goes_on(self) -> bool:
        return self.is_known and not _differ(self.before[-1], self.after[0], SMOOTH)

    @property
    def is_spent(self) -> bool:
        """What follows a schedule that has ended is a new cycle, or a new stage."""
        return self.is_known and 0 <= self.before[-1] <= SPENT * self.before.max()

    @property
    def may_be_cyclic(self) -> bool:
        changes = np.diff(self.before)
        has_risen = (changes[np.argmax(changes < 0) :] > 0).any() and (changes < 0).any()
        # A schedule that is stepped once in an epoch shows nothing of its shape here.
        return bool(has_risen or abs(changes[-1]) <= SLOWED * np.median(abs(changes)))

    @property
    def begins_again(self) -> bool:
        """A restored optimizer makes one update at its own rate, before a new scheduler sets it."""
        own = slice(min(1, len(self.after) - 1), min(COMPARED_RATES, len(self.after)))
        return (
            self.is_known
            and bool(np.allclose(self.after[own], self.before[own], SAME_RATE, 0))
            and _differ(self.before[-1], self.after[own][0], JUMP)
        )


def may_have_lost_state(setup: Setup) -> bool:
    return setup.is_launch and setup.step >= FIRST_STEP and bool(_without(setup, "betas", "eps"))


def resume(history: History) -> list[Finding]:
    setups = setups_of(history.observations(SETUP))
    launches = (at for at, each in enumerate(setups) if each.is_launch and each.step >= FIRST_STEP)
    found = (_judge(history, setups[:at], setups[at]) for at in launches)
    return list(itertools.islice(filter(None, found), 1))


def _judge(history: History, earlier: Sequence[Setup], setup: Setup) -> Finding | None:
    # Another optimizer, or other tensors, make a new stage.
    same = list(itertools.takewhile(lambda each: _outline(each) == _outline(setup), earlier[::-1]))
    if not (same and setup.groups):
        return None
    origin = next((each for each in same if all(g["fresh"] for g in each.groups)), same[-1])
    rates, lost = _rates(history, origin.step, setup.step), _without(setup, "betas", "eps")
    # A stage that only has another rate is new too.
    is_same_run = rates.goes_on or _first_rates(origin) == _first_rates(setup)
    has_restarted = rates.begins_again and (
        bool(lost or _without(setup, "momentum")) or not rates.may_be_cyclic
    )
    if rates.is_spent or not (has_restarted or (lost and is_same_run)):
        return None
    facts, evidence = [], {"state_lost": bool(lost), "schedule_restarted": has_restarted}
    if lost:
        facts.append(f"{lost} had no state, so its moments were lost")
    if has_restarted:
        before, after = rates.before[-1], rates.after[:2][-1]
        facts.append(f"the schedule began again: the rate went from {before:.2g} to {after:.2g}")
        evidence |= {"rate_before": before, "rate_after": after}
    message = f"When the run resumed at step {setup.step}, {', and '.join(facts)}."
    return history.finding("optimizer", WARNING, setup.step, (), message, _ADVICE, evidence)


def _without(setup: Setup, *settings: str) -> str | None:
    """An optimizer that has no state, though one of these settings shows that it keeps some."""
    for kind, own in itertools.groupby(setup.groups, lambda group: str(group["optimizer"])):
        groups = list(own)
        # A group of frozen tensors never gets any.
        if all(each["fresh"] for each in groups) and any(map(groups[0].get, settings)):
            return kind
    return None


def _outline(setup: Setup) -> tuple[Any, ...]:
    groups = [(each["optimizer"], each["name"], each["values"]) for each in setup.groups]
    return setup.trainable_by_module, groups


def _first_rates(setup: Setup) -> list[tuple[Any, Any]]:
    return [(each["lr"], each.get("initial_lr")) for each in setup.groups]


def _rates(history: History, origin: int, step: int) -> _Rates:
    if history.is_live or not len(trace := history.trace) or not trace.lr.shape[1]:
        return _Rates(np.empty(0), np.empty(0))
    rates, is_known = trace.lr[:, 0], np.isfinite(trace.lr[:, 0]) & (trace.steps >= origin)
    return _Rates(rates[is_known & (trace.steps < step)], rates[is_known & (trace.steps >= step)])


def _differ(first: float, second: float, factor: float) -> bool:
    return not math.isclose(first, second, rel_tol=1 - 1 / factor)
