"""Finds spikes and runaway growth in a trace, as it comes and in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlog.diagnosis import past
from gradlog.diagnosis.carriers import RISEN, Carriers, carriers
from gradlog.diagnosis.episode import EXPLODING, Episode
from gradlog.diagnosis.finding import NOTE, WARNING, Finding, Repeat
from gradlog.diagnosis.past import WINDOW, NormPast, SizePast, TensorPast
from gradlog.format.sketch import Floats, Ints
from gradlog.format.trace import global_norms
from gradlog.wording import counted, times

Mask = NDArray[np.bool_]

# One tensor spikes at this many times its recent peak, while the rest of the model stays level.
LONE_SPIKE = 30
# It must then have this share of the usual global norm.
LONE_SHARE = 0.05
# At most this share of the tensors may spike with it.
LONE_TENSORS = 0.5
# A spike must be this many times higher still if clipping held it back, or once the loss has been
# negative. Policy gradients and likelihoods have such losses, and heavy tails. It must also stand
# this many times as far out as any earlier update that was no spike.
MARGIN = 2
# A harder task lifts the loss by `LOSS_LEAP` at once, and then no further, for `NEW_TASK` updates.
LOSS_LEAP, NEW_TASK = 3, 10
# The norm stays under the first of these times its usual level, or the second times its start.
NEW_TASK_OVER_USUAL, NEW_TASK_OVER_START = 30, 10
# Spikes that began in different tensors get at most this many findings.
MOST_FINDINGS = 3
# A finding counts all its later spikes, and lists this many of the latest.
MOST_REPEATS = 500
# Spikes are part of the training if they come from the start, in one update of this many, and
# `FEWEST_ROUTINE` times or more. A penalty that is added every few steps makes such spikes.
ROUTINE_EVERY, FEWEST_ROUTINE = 40, 4
# They come from the start if the first is within this many of their gaps.
FIRST_GAPS = 2

SPIKE_ADVICE = (
    "Look at that step's batch for outliers or bad labels, and clip the gradient norm. If it "
    "repeats, lower the learning rate."
)
GROWTH_ADVICE = "Lower the learning rate or add warm-up, and clip the gradient norm."
# What takes the place of that advice if the loop has clipped the rise.
_ONCE_CLIPPED = {
    SPIKE_ADVICE: (
        "Clipping held this update back. Look at that step's batch for outliers or bad labels. If "
        "it repeats, lower the learning rate."
    ),
    GROWTH_ADVICE: "Lower the learning rate or add warm-up. Clipping only hides the growth.",
}
_ROUTINE_ADVICE = "Nothing, if some steps are meant to have another loss or other data."


@dataclass
class Rise:
    """A series of updates with a high norm, and the later ones that have the same cause."""

    step: int
    row: int  # of its first update, counted from the start of the trace
    level: float
    carriers: Carriers  # at the update that showed it, since what follows may be its effect
    lone: bool  # `level` and `peak` are then those of the tensors that spiked
    peak: float
    peak_step: int
    last_step: int
    last_row: int
    was_clipped: bool  # at its peak
    # The loss stays between these while the rise may be only the start of a harder task.
    new_task: tuple[float, float] | None = None
    fell: bool = False
    again: int = 0
    repeats: deque[Repeat] = field(default_factory=lambda: deque(maxlen=MOST_REPEATS))
    highest_later: tuple[float, int] = (0.0, 0)
    latest_row: int = 0
    echoes: int = 0  # how often the norm has since come up to a third of the peak

    def as_repeat(self) -> Repeat:
        return Repeat(self.peak_step, self.carriers.name, self.peak)


class _Updates(NamedTuple):
    steps: Ints
    norms: Floats
    totals: Floats
    clipped: Mask
    loss: Floats
    factors: Floats  # by which each batch's size may raise its norms
    margins: Floats  # by which a spike must pass its bar


class SpikeScan:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._norm, self._tensors, self._sizes = NormPast(), TensorPast(len(names)), SizePast()
        # The window before the rows being judged, and then those rows.
        self._steps: Ints = np.empty(0, np.int64)
        self._norms: Floats = np.empty((0, len(names)))
        self._totals: Floats = np.empty(0)
        self._judged: Floats = np.empty(0)  # the totals, less what their batches' sizes explain
        self._losses: Floats = np.empty(0)
        self._clipped: Mask = np.empty(0, bool)
        self._rows, self._is_signed = 0, False
        # The highest norm that was no spike, and the latest, each over the usual one of its time.
        self._tail = self._last_ratio = 0.0
        self._climb: tuple[int, int, Floats] | None = None
        self._rises: list[Rise] = []
        self._latest = deque[Rise](maxlen=MOST_FINDINGS)
        self._open: Rise | None = None

    def feed(
        self, steps: Ints, norms: Floats, totals: Floats, clipped: Mask, sizes: Floats, loss: Floats
    ) -> Mask:
        """Takes finite norms, 0 where missing. Returns which rows jumped or are in a rise."""
        raised, start = np.zeros(len(steps), bool), 0
        signed = np.logical_or.accumulate(loss < 0) | self._is_signed
        self._is_signed |= bool(signed.any())
        margins = np.where(clipped | signed, MARGIN, 1.0)
        updates = _Updates(steps, norms, totals, clipped, loss, self._sizes.factors(sizes), margins)
        while start < len(steps):
            rows = slice(start, start + self._tensors.room)
            raised[rows] = self._feed(_Updates._make(each[rows] for each in updates))
            start = rows.stop
        return raised

    def _feed(self, updates: _Updates) -> list[bool]:
        steps, norms, totals, clipped, loss, factors, margins = updates
        before = min(len(self._steps), WINDOW)
        self._steps = np.concatenate([self._steps[-WINDOW:], steps])
        self._norms = np.concatenate([self._norms[-WINDOW:], norms])
        self._totals = np.concatenate([self._totals[-WINDOW:], totals])
        self._judged = np.concatenate([self._judged[-WINDOW:], totals / factors])
        self._losses = np.concatenate([self._losses[-WINDOW:], loss])
        self._clipped = np.concatenate([self._clipped[-WINDOW:], clipped])
        tensors, norm, used = self._tensors, self._norm, norms > 0
        highest = norms.max(axis=0)
        # Few tensors come near a jump, and only those need a look at each row.
        suspects = np.flatnonzero(highest / past.TENSOR_JUMP > tensors.peaks)
        own = norms[:, suspects]
        peaks = np.maximum.accumulate(np.vstack([tensors.peaks[suspects], own[:-1]]))
        uses = tensors.uses[suspects] + used[:, suspects].cumsum(axis=0) - used[:, suspects]
        own = np.where(uses >= past.TENSOR_USES, own, 0.0)
        jumps = np.where(own / past.TENSOR_JUMP > peaks, own, 0.0).max(axis=1, initial=0.0)
        spiked = np.where(own / factors[:, None] / LONE_SPIKE > peaks, own, 0.0)

        raised = []
        rows = zip(totals.tolist(), jumps.tolist(), factors.tolist())
        for row, (total, jump, factor) in enumerate(rows):
            at, regular = before + row, 0.0
            if total >= past.JUMP * norm.bar:
                is_regular = tensors.uses + used[:row].sum(axis=0) >= past.REGULAR * (
                    tensors.rows + row
                )
                regular = global_norms(norms[None, row] * is_regular)[0]
            if self._open:
                self._follow(self._open, at, total)
            if total / factor < RISEN * norm.calmest:
                self._climb = None
            elif not self._climb:
                self._climb = int(steps[row]), self._rows, self._usual_before(at)
            bar = max(margins[row] * norm.spike_bar, MARGIN * self._tail * norm.usual)
            if not self._open and regular / factor >= bar:
                self._open = self._spike(at)
            elif not self._open and regular / factor >= norm.bar and norm.bar < norm.spike_bar:
                self._open = self._growth(at)
            elif not self._open and jump:
                lone = np.zeros(len(self._names))
                lone[suspects] = spiked[row]
                self._open = self._lone_spike(at, lone)
            jumped = regular >= past.JUMP * norm.bar or jump >= past.TENSOR_SHARE * norm.usual
            raised.append(bool(self._open or jumped))
            self._learn_tail(total / factor / norm.usual)
            norm.learn(total)
            self._rows += 1
        tensors.learn(highest, used.sum(axis=0), len(steps))
        for rise in self._rises:
            high = self._judged[max(before - 1, 0) :] >= rise.peak / RISEN
            later = self._rows - np.arange(len(high) - 1, 0, -1) > rise.last_row
            rise.echoes += int((high[1:] & ~high[:-1] & later).sum())
        return raised

    def _learn_tail(self, ratio: float) -> None:
        """A high norm counts once the next is low again, so a climb does not raise its own bar."""
        if ratio < RISEN:
            self._tail = max(self._tail, self._last_ratio)
        # Far above the bar with no spike, a tensor has just joined.
        is_ordinary = not self._open and ratio * self._norm.usual < MARGIN * self._norm.spike_bar
        self._last_ratio = ratio if is_ordinary else 0.0

    def _usual_before(self, at: int) -> Floats:
        """Each tensor's median over the window's non-zero norms."""
        ordered = np.sort(self._norms[max(at - WINDOW, 0) : at], axis=0)
        zeros = (ordered == 0).sum(axis=0)
        middles = np.minimum((zeros + len(ordered)) // 2, len(ordered) - 1)
        return np.asarray(ordered[middles, np.arange(len(middles))])

    def _rise(self, at: int, step: int, row: int, level: float, usual: Floats) -> Rise:
        now, peak = int(self._steps[at]), float(self._totals[at])
        carried = carriers(self._names, self._norms[at], usual)
        return Rise(
            step,
            row,
            level,
            carried,
            lone=False,
            peak=peak,
            peak_step=now,
            last_step=now,
            last_row=self._rows,
            was_clipped=bool(self._clipped[at]),
        )

    def _spike(self, at: int) -> Rise:
        first, level = at, self._norm.usual
        while first > 1 and self._judged[first - 1] >= max(RISEN * level, self._norm.high):
            first -= 1
        row = self._rows - (at - first)
        rise = self._rise(at, int(self._steps[first]), row, level, self._usual_before(first))
        usual_loss = float(np.median(self._losses[max(first - NEW_TASK, 0) : first]))
        if usual_loss > 0:
            rise.new_task = LOSS_LEAP * usual_loss, LOSS_LEAP * float(self._losses[first])
            for each in range(first, at + 1):
                self._rule_out_new_task(rise, each)
        return rise

    def _rule_out_new_task(self, rise: Rise, at: int) -> None:
        """After a bad batch the loss comes straight back, and in a blow-up it goes on rising."""
        highest = max(NEW_TASK_OVER_USUAL * rise.level, NEW_TASK_OVER_START * self._norm.start)
        if rise.new_task:
            low, high = rise.new_task
            if not (low <= self._losses[at] <= high and self._judged[at] < highest):
                rise.new_task = None

    def _growth(self, at: int) -> Rise:
        assert self._climb  # growth is far above the level at which a climb begins
        step, row, usual = self._climb
        return self._rise(at, step, row, self._norm.calmest, usual)

    def _lone_spike(self, at: int, lone: Floats) -> Rise | None:
        norm = self._norm
        height, rest = global_norms(np.stack([lone, self._norms[at] - lone])).tolist()
        is_few = (lone > 0).sum() <= LONE_TENSORS * (self._norms[at] > 0).sum()
        matters = height >= LONE_SHARE * max(norm.usual, past.OF_START * norm.start)
        if not (is_few and matters and rest < RISEN * norm.usual):
            return None
        usual = self._usual_before(at) * (lone > 0)
        level = float(global_norms(usual[None])[0])
        if not level:
            return None
        rise = self._rise(at, int(self._steps[at]), self._rows, level, usual)
        rise.lone, rise.peak = True, height
        return rise

    def _follow(self, rise: Rise, at: int, total: float) -> None:
        is_young = self._rows - rise.row < NEW_TASK
        if is_young or self._judged[at] > rise.peak:
            self._rule_out_new_task(rise, at)
        if rise.lone or self._judged[at] < RISEN * self._norm.usual:
            rise.fell = rise.lone or self._judged[at] < RISEN * rise.level
            # A new task is no finding, and it takes `NEW_TASK` updates to tell.
            if not (rise.new_task and is_young):
                self._open = None
            if not rise.new_task:
                self._keep(rise)
            return
        rise.last_step, rise.last_row = int(self._steps[at]), self._rows
        if total > rise.peak:
            rise.peak, rise.peak_step = total, rise.last_step
            rise.was_clipped = bool(self._clipped[at])

    def _earlier_like(self, rise: Rise) -> Rise | None:
        """The rise that this one joins: a long one just before, or one of the same source."""
        for earlier in self._rises:
            if rise.row - earlier.latest_row <= WINDOW and earlier.row < earlier.last_row:
                return earlier
        same = [each for each in self._rises if each.carriers.source == rise.carriers.source]
        return same[0] if same else self._rises[-1] if len(self._rises) == MOST_FINDINGS else None

    def _keep(self, rise: Rise) -> None:
        self._latest.append(rise)
        if earlier := self._earlier_like(rise):
            earlier.again += 1
            earlier.repeats.append(rise.as_repeat())
            earlier.highest_later = max(earlier.highest_later, (rise.peak, rise.peak_step))
        else:
            self._rises.append(rise)
        (earlier or rise).latest_row = rise.last_row

    def episodes(self) -> list[Episode]:
        """The rises so far, in order. Asking changes nothing."""
        last = self._open
        new = [last] if last and not last.new_task and not self._earlier_like(last) else []
        return [self._episode(rise) for rise in [*self._rises, *new]]

    def latest(self) -> list[Finding]:
        """The last few rises, each on its own, unless spikes are part of this training."""
        if any(each.finding.severity == NOTE for each in self.episodes()):
            return []
        last = [self._open] if self._open and not self._open.new_task else []
        return [self._episode(rise).finding for rise in [*self._latest, *last]]

    def _episode(self, rise: Rise) -> Episode:
        carried, ratio = rise.carriers, min(rise.peak / rise.level, 1e308)
        subject = f"The gradient norm of {carried.name}" if rise.lone else "The gradient norm"
        if rise.lone and len(carried.tensors) > 1:
            subject = f"The gradient norm of {counted(len(carried.tensors), 'tensor')}"
        once = rise.row == rise.last_row
        message = (
            f"{subject} {rise_in_words(rise.level, rise.peak, None if once else rise.peak_step)}"
        )
        message += f" {carried.sentence}"
        advice = SPIKE_ADVICE if once or rise.fell else GROWTH_ADVICE
        gap = self._rows / (rise.echoes + 1)
        routine = rise.echoes >= FEWEST_ROUTINE and gap <= ROUTINE_EVERY and once
        routine = routine and rise.row <= FIRST_GAPS * gap
        routine = routine and rise.highest_later[0] <= past.SPIKE * rise.peak
        is_back = self._open is not None and self._earlier_like(self._open) is rise
        again, highest, repeats = rise.again, rise.highest_later, tuple(rise.repeats)
        # A run may end in a spike, which is then never over.
        if is_back and (last := self._open) and last is not rise and not last.new_task:
            again, repeats = again + 1, (*repeats, last.as_repeat())
            highest = max(highest, (last.peak, last.peak_step))
        if routine:
            message += f" It does so from the start, about every {counted(round(gap), 'update')}."
            advice = _ROUTINE_ADVICE
        elif again:
            message += f" {repeats_in_words(again, *highest)}"
        evidence = {
            "usual_norm": rise.level,
            "peak_norm": rise.peak,
            "peak_step": rise.peak_step,
            "ratio": ratio,
            "later_spikes": again,
            **carried.evidence,
        }
        finding = Finding(
            kind=EXPLODING,
            severity=NOTE if routine else WARNING,
            run="",
            name=carried.name,
            step=rise.step,
            message=message,
            advice=_ONCE_CLIPPED.get(advice, advice) if rise.was_clipped else advice,
            evidence=evidence,
            tensors=carried.tensors,
            repeats=() if routine else repeats,
        )
        return Episode(finding, rise.last_step, rise is self._open or is_back)


def repeats_in_words(count: int, peak: float, step: int) -> str:
    if count == 1:
        return f"It rose again at step {step}, to {peak:.3g}."
    return f"Of {count:,} later rises, the highest was {peak:.3g} at step {step}."


def rise_in_words(level: float, peak: float, peak_step: int | None) -> str:
    """`peak_step` is None for a spike of one step."""
    ratio = times(peak / level)
    if peak_step is None:
        return f"spiked to {peak:.3g}, which is {ratio} its usual {level:.3g}."
    return f"grew {ratio}, from {level:.3g} to {peak:.3g} at step {peak_step}."
