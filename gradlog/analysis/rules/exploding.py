"""Gradients that spike, keep growing, or are huge from the start."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradlog.analysis.rules.finding import WARNING, Finding, times
from gradlog.analysis.rules.history import History, Mask
from gradlog.analysis.rules.series import highest, median, start_of_streak
from gradlog.analysis.run import joint_norm
from gradlog.sketch import Floats

WINDOW = 10
SPIKE = 15  # times the median of the window before it
ABOVE_RECORD = 4  # times every earlier norm: a converged model's hard batch is no spike
OUT_OF_CALM = 30  # or times the window's highest, and above the starting level
LONE_SPIKE = 100  # one tensor, times its own record, where it also doubles the global record
GROWTH = 100  # times the calmest window so far
ABOVE_START = 30
RISEN = 3  # times the usual level: where a rise is dated from, and which tensors it affects
HUGE = 1e4  # the median size of the weights' gradients

_SPIKE_ADVICE = (
    "Look at that step's batch for outliers or bad labels, and clip the gradient norm. If it "
    "repeats, lower the learning rate."
)
_GROWTH_ADVICE = "Lower the learning rate or add warm-up, and clip the gradient norm."
_HUGE_ADVICE = "Use a smaller initialisation, and normalise the inputs and the targets."


def exploding(history: History) -> list[Finding]:
    history = history.at(highest(history.norm, axis=1) > 0)
    if not len(history.steps):
        return []
    return _huge(history) or _rise(history)


def _huge(history: History) -> list[Finding]:
    sizes = history.size[0]
    typical = median(sizes[history.is_matrix, None])[0]
    if not typical >= HUGE:
        return []
    message = f"Gradients are huge from the start: a typical value is {typical:.1e}."
    tensors, evidence = history.named(sizes >= HUGE), {"typical_size": typical}
    return [history.finding("exploding", WARNING, 0, tensors, message, _HUGE_ADVICE, evidence)]


def _rise(history: History) -> list[Finding]:
    total = joint_norm(history.norm)
    before = sliding_window_view(np.append(np.full(WINDOW, np.nan), total[:-1]), WINDOW).T
    usual, record = median(before), _records(total)
    start = usual[min(5, len(total) - 1)]
    calmest = np.fmin.accumulate(usual)

    stands_out = (total >= ABOVE_RECORD * record) | (
        (total >= OUT_OF_CALM * highest(before)) & (total >= start)
    )
    spikes = (total >= SPIKE * usual) & stands_out
    lone = (history.norm >= LONE_SPIKE * _records(history.norm)).any(axis=1) & (total >= 2 * record)
    lone[: WINDOW // 2] = False  # tensors behind a zero initialisation are still waking
    grown = (total >= GROWTH * calmest) & (total >= ABOVE_START * start)

    for place in np.flatnonzero(spikes | lone | grown).tolist():
        level = usual[place] if spikes[place] or lone[place] else max(calmest[place], start)
        first = max(start_of_streak(total >= RISEN * level, place), 1)
        own_level = median(history.norm[max(first - WINDOW, 0) : first])
        # A tensor that has just joined, by unfreezing or in its optimizer's turn, is no rise.
        known = np.where(own_level > 0, history.norm[place], 0.0)
        if joint_norm(known[None])[0] >= total[place] / 2:
            risen = (own_level > 0) & (history.norm[place] >= RISEN * own_level)
            if risen.any():
                return [_finding(history, total, level, first, place, risen)]
    return []


def _records(values: Floats) -> Floats:
    """The highest value before each step."""
    records = np.full_like(values, np.nan)
    records[1:] = np.fmax.accumulate(values[:-1], axis=0)
    return np.where(records > 0, records, np.nan)


def _finding(
    history: History, total: Floats, level: float, first: int, place: int, risen: Mask
) -> Finding:
    calm = np.flatnonzero(total[place + 1 :] < RISEN * level)
    end = place + 1 + int(calm[0]) if len(calm) else len(total)
    peak = first + int(total[first:end].argmax())
    ratio = total[peak] / level
    again = int((total[end:] >= SPIKE * level).sum())
    if end - first == 1:
        message = f"The gradient norm spiked to {total[peak]:.3g}, {times(ratio)} its usual "
        message += f"{level:.3g}."
    else:
        message = f"The gradient norm grew {times(ratio)}, from {level:.3g} to {total[peak]:.3g} "
        message += f"at step {history.steps[peak]}."
    if again:
        message += f" It was high again in {again:,} of the later logged steps."
    advice = _SPIKE_ADVICE if end - first == 1 and len(calm) else _GROWTH_ADVICE
    evidence = {
        "usual_norm": level,
        "peak_norm": total[peak],
        "peak_step": history.steps[peak],
        "ratio": ratio,
        "later_spikes": again,
    }
    tensors = history.named(risen)
    return history.finding("exploding", WARNING, first, tensors, message, advice, evidence)
