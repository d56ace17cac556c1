"""Weights that have gradients and an optimizer, and do not move."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradlog.diagnosis.dating import began
from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.groups import groups_at
from gradlog.diagnosis.history import History, Mask
from gradlog.diagnosis.series import final_streak, highest, last
from gradlog.format.observations import MOVEMENT
from gradlog.format.sketch import Floats
from gradlog.runs.trace import Trace
from gradlog.wording import counted, percent

# An update that changes every weight of a group by less than this share of its size is no move.
STILL = 2e-6
# A rate this small is then the cause. At a larger one, it is a warning only if little more
# than float32's rounding is left of the move.
SMALL_RATE, ROUNDING = 1e-5, 2e-7
# A rate this small would be too small in any type.
TINY_RATE = 1e-7
# A rising rate is no warm-up if it is still this small after this many steps.
NEGLIGIBLE_RATE, LONG_WARM_UP = 1e-9, 100
# A schedule has collapsed once its rate is this far below its peak.
COLLAPSED = 1e-4
# It was cut if the check before that found this share of the peak.
CUT = 0.5
# A stall must take this many checks, and this share of the run.
FEWEST_CHECKS, LEAST_SHARE = 3, 0.1
# A schedule may well spend up to this share of the run, counted from step 0, at next to no rate.
SCHEDULES_END = 0.5
# In a half type, updates are being rounded away if no more than this share of values ever changed.
RARELY = 0.25

_ZERO_ADVICE = (
    "Check this parameter group's lr and its schedule: its total steps, and that it is stepped "
    "once for each update. To keep these tensors fixed, freeze them."
)
_RATE_ADVICE = (
    "Raise this group's learning rate. If a schedule lowers it, check how often it steps."
)
_END_ADVICE = "Nothing, if the schedule is meant to end so. If not, check how often it steps."
_OTHER_ADVICE = (
    "Raise the learning rate, unless the model has converged. Look for a tiny factor on the loss, "
    "an Adam eps far above the gradients, or code that puts the weights back."
)
_ROUNDING_ADVICE = (
    "Keep these weights in float32 and compute under autocast, or use an optimizer with master "
    "weights or stochastic rounding."
)


class _Checks:
    """Arrays of checked steps by the history's tensors, NaN where there is no value."""

    def __init__(self, history: History) -> None:
        seen = history.observations(MOVEMENT)
        self.steps = np.unique([each.step for each in seen]).astype(np.int64)
        column = {name: at for at, name in enumerate(history.names)}
        table = np.full((4, len(self.steps), len(column) + 1), np.nan)
        for each in seen:
            values = each.values
            columns = [column.get(name, -1) for name in each.qualified(values["tensors"])]
            rows = [values["rate"], values["move"], values["changed"], [1.0] * len(columns)]
            table[:, np.searchsorted(self.steps, each.step), columns] = np.array(rows, float)
        self.rate, self.move, self.changed, present = table[:, :, :-1]
        self.present: Mask = present == 1

    def lasting(self, holds: Mask, counts: Mask) -> tuple[Mask, Floats]:
        """The columns for which `holds` is true up to the end and for long, and since when."""
        streak = final_streak(holds, counts)
        since = self.steps[streak.argmax(axis=0)]
        is_long = self.steps[-1] - since >= LEAST_SHARE * (self.steps[-1] - self.steps[0])
        return is_long & (streak.sum(axis=0) >= FEWEST_CHECKS), since

    def is_at_end(self, since: int) -> bool:
        """Whether the steps from `since` are only the end of the run, whose log may begin late."""
        return bool(self.steps[-1] - since < SCHEDULES_END * self.steps[-1])

    def falls(self, group: Mask) -> bool:
        rates = self.rate[:, group]
        return bool(highest(last(rates)) < highest(rates.ravel()))

    @property
    def is_warming_up(self) -> Mask:
        rates = np.where(self.present, self.rate, np.nan)
        earlier = self.present & (self.present[::-1].cumsum(axis=0)[::-1] > 1)
        is_too_low = (last(rates) <= NEGLIGIBLE_RATE) & (
            self.steps[-1] - self.steps[0] >= LONG_WARM_UP
        )
        return np.asarray((last(rates) > last(np.where(earlier, rates, np.nan))) & ~is_too_low)


def stalled(history: History) -> list[Finding]:
    checks = _Checks(history)
    if len(checks.steps) < FEWEST_CHECKS:
        return []
    findings: list[Finding] = []
    left = history.ever_logged
    for rule in (_rate_of_zero, _rounding, _too_slow):
        for finding in rule(history, checks, left):
            findings.append(finding)
            left = left & ~history.affected_by([finding])
    return findings


def _rate_of_zero(history: History, checks: _Checks, left: Mask) -> list[Finding]:
    held, since = checks.lasting((checks.rate == 0) & ~(checks.move > 0), checks.present)
    held &= left
    # The trace has the rates of the updates after the last check.
    has_resumed = len(history.trace) and (history.trace.lr[-1] > 0).all()
    has_gradient = (held & (highest(history.norm) > 0)).any()
    if (has_resumed and (history.trace.lr == 0).any()) or not has_gradient:
        return []
    tensors = history.named(held)
    which = counted(len(tensors), "tensor") + groups_at(history, 0.0)
    subject = "it does" if len(tensors) == 1 else "they do"
    message = f"The learning rate of {which} is zero, so {subject} not move."
    details = tensors, message, _ZERO_ADVICE, {"rate": 0.0, "move": 0.0, "rate_is_cause": True}
    step = _fell_to(0.0, history, since[held].min())
    return [history.finding("stalled", WARNING, step, *details)]


def _fell_to(rate: float, history: History, step: int) -> int:
    """When a rate fell so low. The trace has groups, so it is the last of them that did."""

    def rates(trace: Trace) -> Floats:
        # Checks round their rates.
        low = trace.lr[:, trace.lr[-1] <= 1.01 * rate]
        return highest(low, axis=1)

    return began(history, step, rates, 1.01 * rate, looked_at=history.steps[:0])


def _rounding(history: History, checks: _Checks, left: Mask) -> list[Finding]:
    is_half = np.isin(history.dtypes, ["float16", "bfloat16"])
    held, since = checks.lasting(checks.changed <= RARELY, ~np.isnan(checks.changed))
    held &= left & is_half & ~checks.is_warming_up & ~(highest(checks.rate) <= TINY_RATE)
    # The last rates of a schedule are too small for a half type, even if the earlier were not.
    if not held.any() or (checks.is_at_end(since[held].min()) and checks.falls(held)):
        return []
    changed = last(checks.changed)
    column, tensors = int(np.where(held, changed, np.inf).argmin()), history.named(held)
    name, share = history.names[column], changed[column]
    message = (
        f"{history.dtypes[column]} rounds away the updates of {counted(len(tensors), 'tensor')}: "
        f"{percent(1 - share)} of the values sampled in {name} have never changed."
    )
    evidence = {"changed_share": share, "rate": last(checks.rate)[column], "rate_is_cause": False}
    details = tensors, message, _ROUNDING_ADVICE, evidence
    return [history.finding("stalled", WARNING, since[held].min(), *details, name=name)]


class _Slow(NamedTuple):
    group: Mask
    since: int
    rate: float  # the latest, or -1 if it is unknown
    move: float
    rate_is_cause: bool
    severity: str


def _too_slow(history: History, checks: _Checks, left: Mask) -> list[Finding]:
    """Judges the tensors that share a rate together, as faint gradients also slow a few."""
    rates = np.nan_to_num(last(checks.rate), nan=-1)
    left = left & checks.present.any(axis=0) & ~checks.is_warming_up
    judged = (
        _slow(history, checks, left & (rates == r), r) for r in np.unique(rates[left]).tolist()
    )
    found = [each for each in judged if each]
    found = [each for each in found if each.severity == WARNING] or found
    if not found:
        return []
    # Groups with a layer-wise decay of one rate have one cause.
    _, since, rate, move, is_rate, severity = found[-1]
    tensors = history.named(np.any([each.group for each in found], axis=0))
    at_rate = f"At the latest learning rate, {rate:.2g}, an" if rate >= 0 else "An"
    whose = "its" if len(tensors) == 1 else "their"
    amount = f"by at most {move:.1g} of {whose} size" if move else "not at all"
    which = counted(len(tensors), "tensor") + groups_at(history, rate) * (len(found) == 1)
    message = f"{at_rate} update changes {which} {amount}, apart from any weight decay."
    evidence = {"rate": rate if rate >= 0 else np.nan, "move": move, "rate_is_cause": is_rate}
    advice = _RATE_ADVICE if is_rate else _OTHER_ADVICE
    advice = _END_ADVICE if is_rate and severity == NOTE else advice
    return [history.finding("stalled", severity, since, tensors, message, advice, evidence)]


def _slow(history: History, checks: _Checks, group: Mask, rate: float) -> _Slow | None:
    judged = group & history.is_matrix if (group & history.is_matrix).any() else group
    moves = highest(checks.move[:, judged], axis=1)[:, None]
    rates = highest(checks.rate[:, group], axis=1)[:, None]
    still, counts, peak = moves < STILL, ~np.isnan(moves), float(highest(rates)[0])
    move = last(moves)[0]
    if not (moves >= STILL).any():
        (is_held,), (since,) = checks.lasting(still, counts)
        # A schedule that falls to nothing is not why the first updates were small.
        is_rate = rate >= 0 and peak <= SMALL_RATE
        is_clear = is_rate or (highest(moves)[0] <= ROUNDING and not checks.falls(group))
        severity = WARNING if is_clear and not checks.is_at_end(since) else NOTE
        if is_held and (severity == WARNING or not 0 <= rate <= COLLAPSED * peak):
            return _Slow(group, since, rate, move, is_rate, severity)
    # A model that has converged stops moving too, so after a move only the rate can be to blame.
    collapsed = rates <= COLLAPSED * peak
    (is_held,), (since,) = checks.lasting(still & collapsed, counts)
    if not is_held:
        return None
    # No schedule goes from its peak to nothing between two checks.
    was_cut = last(np.where(collapsed, np.nan, rates))[0] >= CUT * peak
    since = _fell_to(highest(rates[checks.steps >= since])[0], history, since)
    severity = WARNING if was_cut or not checks.is_at_end(since) else NOTE
    return _Slow(group, since, rate, move, True, severity)
