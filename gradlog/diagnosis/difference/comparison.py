"""Compares two runs, model by model, and says what that covered."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from gradlog.diagnosis.difference import circumstances
from gradlog.diagnosis.difference.difference import Difference, described, drift_in_words
from gradlog.diagnosis.difference.gaps import GRADIENT, LOSS, ORDER, WEIGHTS, Gaps
from gradlog.diagnosis.difference.inputs import batches, rates
from gradlog.diagnosis.difference.onset import Event, onset
from gradlog.diagnosis.difference.outputs import outputs
from gradlog.diagnosis.difference.pair import Pair
from gradlog.diagnosis.difference.results import first_inexact, gradients, losses
from gradlog.diagnosis.difference.side import Side, models_of
from gradlog.diagnosis.difference.weights import weights
from gradlog.format.sketch import Ints
from gradlog.runs.run import RunData
from gradlog.wording import counted

# Two figures differ if they are further apart than this share of their size.
RTOL = 1e-3
# Another setting or a lost state shows in the weights within this many updates.
_SHOWS_WITHIN = 10


class NothingInCommon(ValueError):
    """Two runs cannot be compared. Its message says why."""


class Comparison(NamedTuple):
    difference: Difference | None
    compared: dict[str, int]  # for each `what`, at how many updates
    steps: tuple[int, int]  # the first and the last that the runs share
    left_out: list[str]  # what could not be compared, and why
    notes: list[str]  # how the optimizers differ, if that has made no difference
    drift: str | None  # says where rounding alone passed the tolerance


class _Parting(NamedTuple):
    """Where one model's runs part."""

    pair: Pair
    event: Event
    difference: Difference


def paired_models(a: RunData, b: RunData) -> list[tuple[str | None, str | None]]:
    """By name, except that each run's only model is the other's."""
    first, second = models_of(a), models_of(b)
    if len(first) == len(second) == 1:
        return [(first[0], second[0])]
    return [(model, model) for model in first if model in second]


@np.errstate(all="ignore")
def compare(a: RunData, b: RunData, labels: tuple[str, str], rtol: float = RTOL) -> Comparison:
    pairs = [
        Pair(Side(a, first, labels[0]), Side(b, second, labels[1]))
        for first, second in paired_models(a, b)
    ]
    if not pairs:
        raise NothingInCommon(_why_no_model(a, b, labels))
    if not (sharing := [pair for pair in pairs if len(pair.places)]):
        spans = (f"{side.label} has {_span(_steps(side))}" for side in pairs[0].sides)
        raise NothingInCommon(f"the runs share no step: {' and '.join(spans)}")
    partings, drifts, compared = [], [], dict.fromkeys(ORDER, 0)
    for pair in sharing:
        series, inexact = _series(pair, rtol)
        is_explained = functools.partial(_optimizers_just_parted, pair)
        began, over, drift = onset(series, rtol, max(inexact, pair.places[0]), is_explained)
        if began and over:
            partings.append(_Parting(pair, began, described(pair, began, over)))
        if drift:
            drifts.append(drift_in_words(pair, drift))
        for what in ORDER:
            places = (each.places[each.largest >= 0] for each in series if each.what == what)
            compared[what] = max(compared[what], len(np.unique(np.concatenate([[], *places]))))
    left_out = _left_out(pairs)
    if not (partings or compared[LOSS] or compared[GRADIENT]):
        raise NothingInCommon(f"no loss and no gradient can be compared: {'; '.join(left_out)}")
    ends = np.concatenate([pair.steps[pair.places[[0, -1]]] for pair in sharing])
    return Comparison(
        _first(partings).difference if partings else None,
        {what: count for what, count in compared.items() if count},
        (int(ends.min()), int(ends.max())),
        left_out,
        [] if partings else [note for pair in sharing for note in _harmless(pair)],
        drifts[0] if drifts else None,
    )


def _harmless(pair: Pair) -> list[str]:
    first, last = pair.steps[pair.places[[0, -1]]].tolist()
    changes = (setup.step for side in pair.sides for setup in side.setups)
    steps = sorted({first, *(step for step in changes if first <= step <= last)})
    return list(dict.fromkeys(n for step in steps for n in circumstances.optimizers(pair, step)))


def _series(pair: Pair, rtol: float) -> tuple[list[Gaps], float]:
    inexact = first_inexact(pair)
    # Rounding may have parted the weights during the steps that only one run has.
    if inexact == pair.places[0] and len({_steps(side)[0] for side in pair.sides}) > 1:
        inexact -= 0.5
    results = [*losses(pair), *gradients(pair, rtol)]
    given = [*weights(pair, inexact), *batches(pair, results), *rates(pair)]
    return [*given, *outputs(pair, results, inexact), *results], inexact


def _optimizers_just_parted(pair: Pair, place: int) -> bool:
    step = int(pair.steps[place])
    since = max((setup.step for side in pair.sides if (setup := side.setup_at(step))), default=step)
    is_recent = place - np.searchsorted(pair.steps, since) < _SHOWS_WITHIN
    return bool(is_recent and any(circumstances.optimizers(pair, step)))


def _first(partings: list[_Parting]) -> _Parting:
    """Each model counts its own steps, so the first run's clock orders them."""
    clock = [_step_time_and_loss(each) for each in partings]
    step, _, loss = earliest = min(clock, key=lambda one: (one[1], one[0]))
    # Models that share a backward pass have the same loss, and their times mean nothing.
    together = [
        parting
        for parting, own in zip(partings, clock)
        if own is earliest or (own[0], own[2]) == (step, loss)
    ]
    return min(together, key=_stage)


def _step_time_and_loss(parting: _Parting) -> tuple[int, float, float]:
    side, step = parting.pair.a, int(parting.pair.steps[parting.event.place])
    for row in np.flatnonzero(side.trace.steps == step)[:1]:
        return step, side.trace.wall_times[row], side.trace.loss[row]
    notes = (each for each in side.run.notes if (each.model, each.step) == (side.model, step))
    return step, next((each.wall_time for each in notes), math.inf), math.nan


def _stage(parting: _Parting) -> tuple[bool, int]:
    """One model's output may be the next one's batch, so all before the loss is one stage."""
    gaps = parting.event.gaps
    return gaps.is_after_update, {WEIGHTS: 0, LOSS: 2, GRADIENT: 3}.get(gaps.what, 1)


def _left_out(pairs: list[Pair]) -> list[str]:
    left_out = []
    for sides in zip(*(pair.sides for pair in pairs)):
        paired = [side.model for side in sides]
        left_out += [
            f"the model {model or ''!r} of {sides[0].label}: the other run has no such model"
            for model in models_of(sides[0].run)
            if model not in paired
        ]
    for pair in pairs:
        own = [
            f"{_span(alone)} of {side.label}: not in the other run"
            for side in pair.sides
            if len(alone := np.setdiff1d(_steps(side), pair.steps[pair.places]))
        ]
        whose = f"in {pair.a.model!r}, " if len(pairs) > 1 and pair.a.model else ""
        left_out += [whose + each for each in (*own, *pair.left_out)]
    return left_out


def _why_no_model(a: RunData, b: RunData, labels: tuple[str, str]) -> str:
    models = models_of(a), models_of(b)
    if not all(models):
        return f"{labels[bool(models[0])]} has no gradients"
    lists = (f"{label} has {[each or '' for each in own]}" for label, own in zip(labels, models))
    return f"the runs share no model: {' and '.join(lists)}"


def _steps(side: Side) -> Ints:
    return np.union1d(side.trace.steps, side.logged_steps)


def _span(steps: Ints) -> str:
    if len(steps) < 2:
        return f"step {steps[0]:,}" if len(steps) else "no step"
    ends = f"{steps[0]:,} to {steps[-1]:,}"
    is_whole = steps[-1] - steps[0] + 1 == len(steps)
    return f"steps {ends}" if is_whole else f"{counted(len(steps), 'step')} from {ends}"
