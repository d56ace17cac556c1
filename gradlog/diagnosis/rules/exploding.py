"""Gradients that are huge from the start, or that spike or grow."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradlog.diagnosis.carriers import RISEN, carriers
from gradlog.diagnosis.episode import EXPLODING
from gradlog.diagnosis.finding import WARNING, Finding, Repeat
from gradlog.diagnosis.history import History, Mask, finite, once
from gradlog.diagnosis.inputs import InputScan
from gradlog.diagnosis.rises import RiseScan, episodes
from gradlog.diagnosis.rules.skipping import SKIPPED_UPDATE, LeftOutScan
from gradlog.diagnosis.series import highest, median, start_of_streak
from gradlog.diagnosis.spikes import GROWTH_ADVICE, MOST_REPEATS, SPIKE_ADVICE, rise_in_words
from gradlog.format.sketch import Floats
from gradlog.runs.run import joint_norm
from gradlog.wording import counted, times

# Without a trace, a logged step is judged against this many before it.
WINDOW = 10
# The starting level is the median of this many first logged steps.
START = 5
# A spike is this many times both the median of the window before it and the starting level.
SPIKE = 15
# It is also this many times every earlier norm, which rules out a converged model's hard batch.
ABOVE_PEAK = 4
# A window is calm if its highest norm is at most this many times its lowest.
CALM = 10
# A norm this many times a calm window's median is a spike even if an earlier norm was higher.
OUT_OF_CALM = 40
# A jump is divided by this after unlogged steps, since healthy growth may have happened in them.
AFTER_GAP = 3
# One tensor spikes at this many times its own highest norm.
LONE_SPIKE = 100
# The global norm must then be this many times its highest.
LONE_ABOVE_PEAK = 2
# Tensors that had a gradient before must hold this share of the norm.
KNOWN_SHARE = 0.5
# Growth is a norm this many times the lowest window's median.
GROWTH = 300
# It is also this many times the starting level.
ABOVE_START = 100
# Gradients are huge if the median size over the weights reaches this at the first step.
HUGE = 1e4

_HUGE_ADVICE = "Use a smaller initialisation, and normalise the inputs and the targets."


def raised_steps(history: History, finding: Finding) -> Mask:
    """The steps at which a rise that `finding` reports was under way."""
    high = joint_norm(history.norm) >= RISEN * finding.evidence.get("usual_norm", np.inf)
    return high & (history.steps >= finding.step)


def _with_gradients(history: History) -> History:
    return history.at(highest(history.norm, axis=1) > 0)


def spikes(history: History) -> list[Finding]:
    """The spikes and the growth that the trace shows."""
    found = (each.finding for each in episodes(history) if each.finding.kind == EXPLODING)
    return [_with_its_batch(each, history) for each in found]


def later_spikes(history: History) -> list[Finding]:
    """The latest of those that `spikes` only counts."""
    found = history.scans[RiseScan].later_spikes()
    return [_with_its_batch(replace(each, run=history.run_name), history) for each in found]


def _with_its_batch(spike: Finding, history: History) -> Finding:
    if spike.step in history.scans[LeftOutScan].steps:
        spike = replace(spike, message=f"{spike.message} {SKIPPED_UPDATE}")
    if (outlier := history.scans[InputScan].outliers.get(spike.step)) is None:
        return spike
    ratio = times(outlier.absmax / outlier.usual)
    sentence = f"That step's input reached {outlier.absmax:.3g}, which is {ratio} the usual."
    evidence = spike.evidence | {"input_absmax": outlier.absmax}
    return replace(spike, message=f"{spike.message} {sentence}", evidence=evidence)


@once
def huge(whole: History) -> list[Finding]:
    history = _with_gradients(finite(whole))
    if not len(history.steps):
        return []
    sizes = history.size[0]
    typical = median(sizes[history.is_matrix, None])[0]
    if not typical >= HUGE:
        return []
    message = f"Gradients are huge from the start: a typical value is {typical:.1e}."
    tensors, evidence = history.named(sizes >= HUGE), {"typical_size": typical}
    return [
        history.finding(
            EXPLODING, WARNING, history.steps[0], tensors, message, _HUGE_ADVICE, evidence
        )
    ]


@once
def rise_in_records(whole: History) -> list[Finding]:
    """The first rise in the steps that have no trace."""
    history = finite(whole)
    if len(whole.trace):
        history = history.at(history.steps < whole.trace.steps[0])
    history = _with_gradients(history)
    if huge(whole) or not len(history.steps):
        return []
    total = joint_norm(history.norm)
    before = sliding_window_view(np.append(np.full(WINDOW, np.nan), total[:-1]), WINDOW).T
    usual, peak = median(before), _peaks_before(total)
    start = usual[min(START, len(total) - 1)]
    calmest = np.fmin.accumulate(usual)

    jump = total / usual / np.where(np.diff(history.steps, prepend=0) > 1, AFTER_GAP, 1)
    calm = highest(before) * highest(1 / before) <= CALM
    out_of_calm = calm & (jump >= OUT_OF_CALM) & (total * CALM >= start)
    stands_out = (total >= ABOVE_PEAK * peak) & (total >= SPIKE * start)
    spiked = ((jump >= SPIKE) & stands_out) | out_of_calm
    tensor_spikes = history.norm >= LONE_SPIKE * _peaks_before(history.norm)
    lone = tensor_spikes.any(axis=1) & (total >= LONE_ABOVE_PEAK * peak)
    # Gradients behind a zero initialisation grow fast in the first steps, which is no spike.
    lone[: WINDOW // 2] = False
    grown = (total >= GROWTH * calmest) & (total >= ABOVE_START * start)

    for place in np.flatnonzero(spiked | lone | grown).tolist():
        level = usual[place] if spiked[place] or lone[place] else max(calmest[place], start)
        foot = start_of_streak(np.diff(total, prepend=np.inf) > 0, place) - 1
        # A long climb has already lifted the usual level, so measure from where it began.
        if place - foot > WINDOW // 2:
            level = min(level, total[foot])
        first = max(start_of_streak(total >= RISEN * level, place), 1)
        own_level = median(history.norm[max(first - WINDOW, 0) : first])
        # A tensor that has just joined, by unfreezing or in its optimizer's turn, is no rise.
        known = np.where(own_level > 0, history.norm[place], 0.0)
        is_known = joint_norm(known[None])[0] >= KNOWN_SHARE * total[place]
        if is_known and (known > RISEN * own_level).any():
            return [_finding(history, total, level, first, place, own_level)]
    return []


def _peaks_before(values: Floats) -> Floats:
    """The highest value before each step."""
    peaks = np.full_like(values, np.nan)
    peaks[1:] = np.fmax.accumulate(values[:-1], axis=0)
    return np.where(peaks > 0, peaks, np.nan)


def _finding(
    history: History, total: Floats, level: float, first: int, place: int, own_level: Floats
) -> Finding:
    calm = np.flatnonzero(total[place + 1 :] < RISEN * level)
    end = place + 1 + int(calm[0]) if len(calm) else len(total)
    peak = first + int(total[first:end].argmax())
    ratio = total[peak] / level
    later = (end + np.flatnonzero(total[end:] >= SPIKE * level)).tolist()
    carried = carriers(history.names, history.norm[place], own_level)
    rise = rise_in_words(level, total[peak], None if end - first == 1 else history.steps[peak])
    message = f"The gradient norm {rise} {carried.sentence}"
    if later:
        message += f" It was high again in {counted(len(later), 'later logged step')}."
    advice = SPIKE_ADVICE if end - first == 1 and len(calm) else GROWTH_ADVICE
    evidence = {
        "usual_norm": level,
        "peak_norm": total[peak],
        "peak_step": history.steps[peak],
        "ratio": ratio,
        "later_spikes": len(later),
        **carried.evidence,
    }
    repeats = tuple(
        Repeat(
            int(history.steps[at]),
            carriers(history.names, history.norm[at], own_level).name,
            float(total[at]),
        )
        for at in later[-MOST_REPEATS:]
    )
    details = carried.tensors, message, advice, evidence, carried.name
    finding = history.finding(EXPLODING, WARNING, history.steps[first], *details)
    return replace(finding, repeats=repeats)
