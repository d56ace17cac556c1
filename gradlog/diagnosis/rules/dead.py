"""Layers whose units are off, so that their gradient is exactly zero."""

from __future__ import annotations

import numpy as np

from gradlog.diagnosis.dating import began, norms_of
from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History, Mask, finite, once
from gradlog.diagnosis.phrases import the_last
from gradlog.diagnosis.rules.calm import calm
from gradlog.diagnosis.rules.nonfinite import growth_into_overflow
from gradlog.diagnosis.rules.starved import explained_by_routing
from gradlog.diagnosis.rules.underflow import being_lost, shows_float16
from gradlog.diagnosis.rules.vanishing import FLOAT32_FLOOR, along_depth
from gradlog.diagnosis.series import final_streak, highest, lasts, median
from gradlog.format.record import WEIGHT
from gradlog.runs.run import joint_norm
from gradlog.wording import counted, percent

# Final zeros count only if they are less likely than this, given how often the tensor was zero.
BY_CHANCE = 1e-3
# A layer is dead at this share of its units, read from the zeros in its bias's gradient.
MOSTLY_OFF = 0.85
# A loss of units that came slowly is a warning only at this share.
NEARLY_ALL_OFF = 0.95
# A loss of units is sudden if this share goes in one step and never comes back.
SUDDEN = 0.35
# It is measured against this many earlier logged steps.
RECORDS_BEFORE = 3
# Zeros that have not lasted get a note in a run with this many logged steps.
FEWEST_RECORDS = 3
# The share of units is judged in layers that have this many.
FEWEST_UNITS = 8
# Where weights are logged, a mean bias this low shows which layer is dead.
NEGATIVE_BIAS = -1
# All-zero gradients are taken for convergence if the norm first fell by this factor.
CONVERGING = 5

_ADVICE = (
    "Check this layer's {} and lower the learning rate, or use LeakyReLU or GELU, which pass a "
    "gradient for negative inputs."
)
UNUSED_ADVICE = (
    "Look for what cancels this layer's output: a factor or mask of zero, a softmax or a "
    "normalisation over a single value, or two zero-initialised layers in a row."
)
_FLAT_ADVICE = (
    "Unless the loss has reached zero, look for a ReLU or clamp on the output, dead units in a "
    "model without biases, or a loss multiplied by zero."
)
_FLOAT16_ADVICE = " float16 may also have lost every value: use a loss scaler, or raise its scale."


@once
def dead(whole: History) -> list[Finding]:
    if (calm_steps := calm(whole)) is None:
        return []
    # No layer on the way to an overflow is to blame.
    history = calm_steps if growth_into_overflow(whole) else finite(whole)
    flushed = [
        each for each in along_depth(whole) if each.evidence["faintest_size"] < FLOAT32_FLOOR
    ]
    explained = history.affected_by(being_lost(whole) + flushed) | explained_by_routing(whole)
    return _wholly_off(history, explained) or _mostly_off(history, explained)


def _wholly_off(history: History, explained: Mask) -> list[Finding]:
    zero = history.nonzero == 0
    streak = final_streak(zero, history.logged)
    # Dropped layers and unused experts are zero now and then. Zeros at the start do not count.
    after_start = (
        np.logical_or.accumulate(history.logged & ~zero, axis=0) & history.logged & ~streak
    )
    often = (zero & after_start).sum(axis=0) / np.maximum(after_start.sum(axis=0), 1)
    off = (often ** streak.sum(axis=0) < BY_CHANCE) & ~explained
    lasting = off & lasts(streak, history.steps)
    if (lasting & history.is_matrix).any():
        off = lasting
    elif len(history.steps) < FEWEST_RECORDS:
        return []

    onsets = streak.argmax(axis=0)
    # Neighbouring layers that go to zero later have the same cause. Each cause has its first step,
    # the tensors that went to zero then, and all that it affects.
    causes: list[tuple[int, Mask, Mask]] = []
    for place in np.unique(onsets[off]).tolist():
        group = off & (onsets == place)
        near = np.isin(history.layers, history.layers[group][:, None] + [-1, 0, 1])
        earlier = next((affected for _, _, affected in causes if (affected & near).any()), None)
        if earlier is None:
            causes.append((place, group, group.copy()))
        else:
            earlier |= group
    return [
        _finding(history, place, group, affected, bool((lasting & affected).any()))
        for place, group, affected in causes
        if (affected & history.is_matrix).any()
    ]


def _finding(history: History, place: int, group: Mask, affected: Mask, lasting: bool) -> Finding:
    tensors = history.named(affected)
    zero_steps = int(history.logged[place:, group].any(axis=1).sum())
    recently = f"in {the_last(zero_steps, 'logged step')}"
    since = recently if place else "at every logged step"
    severity = WARNING if lasting else NOTE
    evidence = {"zero_share": 1.0, "zero_steps": zero_steps}
    step = began(history, history.steps[place], lambda trace: norms_of(trace, history.named(group)))
    zeros = f"{counted(len(tensors), 'tensor')} had only zeros {since}."
    name, confirmed = _layer_that_is_off(history, group, place)
    if highest(history.nonzero[place:].ravel()) == 0:
        message, advice = f"Every gradient is exactly zero {since}.", _FLAT_ADVICE
        advice += _FLOAT16_ADVICE if shows_float16(history) else ""
        before = joint_norm(history.norm[:place])
        if place and (before[1:] * CONVERGING <= before[0]).any():
            severity = NOTE
    elif _follows_healthy_layer(history, group, place) and not _gets_zeros(history, group):
        details = tensors, f"The loss does not depend on this layer: {zeros}", UNUSED_ADVICE
        return history.finding("no_gradient", severity, step, *details, evidence)
    else:
        message, advice = f"No gradient passes this layer: {zeros}", _advice(history, name)
    reaches_last = group[history.layers == history.layers[-1]].any()
    if not confirmed and reaches_last and (group & history.is_bias).any():
        advice += " An earlier layer may have silenced this one; weights=True shows the biases."
    return history.finding("dead", severity, step, tensors, message, advice, evidence, name)


def _follows_healthy_layer(history: History, faint: Mask, place: int) -> bool:
    """Dead units would also silence the layers before them, unless a branch leads around."""
    earlier = history.layers < history.layers[faint].min()
    return bool((highest(history.nonzero[place:]) > 0)[earlier].any())


def _gets_zeros(history: History, zero: Mask) -> bool:
    """Whether a layer's input is zero: its weight then has no gradient, and its bias has one."""
    live_biases = history.is_bias & ~zero & (history.nonzero[-1] > 0)
    return bool(np.isin(history.layers[zero & ~history.is_bias], history.layers[live_biases]).any())


def _advice(history: History, name: str) -> str:
    has_bias = history.is_bias[history.layers == history.layers[history.names.index(name)]].any()
    return _ADVICE.format("bias and initialisation" if has_bias else "initialisation")


def _layer_that_is_off(history: History, zero: Mask, place: int) -> tuple[str, bool]:
    """Returns the dead layer's first tensor, and whether no earlier layer can be the cause.

    A dead ReLU layer has zero gradients, and so has every layer before it. In the next layer the
    weight's gradient is zero, but the bias's is not.
    """
    biases = np.flatnonzero(zero & history.is_bias)
    weights = history.of_kind(WEIGHT)
    means = dict(zip(weights.names, weights.mean[place]))
    bias_means = np.array([means.get(history.names[column], np.nan) for column in biases])
    if (bias_means <= NEGATIVE_BIAS).any():
        layer = history.layers[biases[np.nanargmin(bias_means)]]
    elif len(biases):
        layer = history.layers[biases[-1]]
    else:
        layer = np.unique(history.layers[zero])[-2:][0]
    confirmed = len(biases) == 1 or not np.isnan(bias_means).all()
    return history.named(zero & (history.layers == layer))[0], confirmed


def _mostly_off(history: History, explained: Mask) -> list[Finding]:
    counts = history.logged & (highest(history.nonzero, axis=1) > 0)[:, None]
    shares = np.where(counts, history.zero_share, np.nan)
    lowest_after = np.fmin.accumulate(shares[::-1], axis=0)[::-1]
    jumps = np.zeros_like(counts)
    jumps[1:] = lowest_after[1:] - np.fmax.accumulate(shares[:-1], axis=0) >= SUDDEN
    jumps[1:] &= (np.diff(history.steps) == 1)[:, None]
    jumps[:RECORDS_BEFORE] = False
    after_jump = np.logical_or.accumulate(jumps, axis=0) & counts
    streak = final_streak(shares >= MOSTLY_OFF, counts) | after_jump

    off = history.is_bias & lasts(streak, history.steps) & ~explained
    off &= highest(history.count) >= FEWEST_UNITS
    off &= (streak & (shares < 1)).any(axis=0)
    # Zeros in the last layer come from the loss, not from dead units.
    off &= history.layers != history.layers[-1]
    if not off.any():
        return []
    typical, onsets = median(np.where(streak, shares, np.nan)), streak.argmax(axis=0)
    # Healthy ReLU layers shed units little by little, so a slow loss needs more for a warning.
    is_gradual = typical - shares[np.maximum(onsets - 1, 0), np.arange(len(onsets))] < SUDDEN
    alarming = off & ((onsets == 0) | ~is_gradual | (typical >= NEARLY_ALL_OFF))
    column = int(np.where(off, typical + alarming, 0).argmax())
    units = int(highest(history.count)[column])
    in_layers = np.isin(history.layers, history.layers[off]) & history.ever_logged
    name = history.named(in_layers & (history.layers == history.layers[column]))[0]
    message = f"No gradient reaches {percent(typical[column])} of this layer's {units:,} units."
    evidence = {"zero_share": typical[column], "units": units}
    severity, place = WARNING if alarming.any() else NOTE, int(onsets[column])
    tensors = history.named(in_layers)
    return [
        history.finding(
            "dead",
            severity,
            history.steps[place],
            tensors,
            message,
            _advice(history, name),
            evidence,
            name,
        )
    ]
