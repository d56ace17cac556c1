"""Finds a loss or a gradient norm that has risen and stayed up, in bounded memory.

Updates are taken in groups, and a series' level is the median of a group. A rise of the loss is a
warning only once something else agrees with it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradlog.diagnosis.agreement import first_updates_blew_up, has_lost_all, norm_runs_away
from gradlog.diagnosis.carriers import carriers
from gradlog.diagnosis.episode import DIVERGING, Episode
from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.onset import COLUMNS, LOSS, NORM, RATE, SIZE, STEP, first_mover, onsets
from gradlog.diagnosis.past import batch_factor
from gradlog.format.sketch import Floats
from gradlog.format.trace import global_norms

# A level is the median of this many updates.
GROUP = 5
# These count groups: how many are kept, and for how many a series must stay up.
KEPT, STAYS = 256, 3
# A rise is measured from at least this many groups, where the run has them.
BASELINE = 12
# It may take this many groups, or `SLOWEST_SHARE` of the run so far. Anything slower is a drift.
SLOWEST, SLOWEST_SHARE = 24, 0.25
# A rise is this many times the usual change from one group to the next.
ABOVE_NOISE = 6
# A loss that had fallen to `LEARNED` of its start must double, and lose `LOST` of its progress.
LEARNED, LOST = 0.8, 1 / 3
# The factor by which such a loss must rise.
LOSS_RISE = 2
# Any other loss must rise this many times, unless the rate has risen `RATE_RISE` times.
UNLEARNED_LOSS_RISE = 5
# A rate that has risen this many times may have pushed the loss up.
RATE_RISE = 2
# A loss that leaps from its first value must stay this many times higher, within this spread.
FIRST_LOSS_RISE, FIRST_LOSS_SPREAD = 3, 10
# A loss that has been negative has no scale of its own, so the norm must rise this much with it.
NORM_WITH_SIGNED_LOSS = 3
# The norm alone must rise this many times and pass its earlier levels, with no fall in the loss.
NORM_RISE = 10
# Without a whole baseline, or a loss that has a scale, it must rise this many times.
UNSURE_NORM_RISE = 30
# It must have been level for this many groups before, since it often climbs as training begins.
LEVEL_BEFORE = 4
# A baseline climbs if it ends this many times higher. A loss improves if it falls by this share.
CLIMB, IMPROVED = 1.5, 0.1
# A drift of the loss to this many times its start gets a note.
DRIFT = 3
# A rise from which the run recovered gets a note if it lasted this many groups.
LONG = 10
# In a run that has recovered before, a rise must last this many times as long or go as much higher.
BEYOND_RECOVERED = 2

_RATE_ADVICE = "Lower the peak learning rate, and resume from a checkpoint before the rise."
_ADVICE = (
    "Resume from a checkpoint before the rise with a lower learning rate, and look for what "
    "changed there in the data, the loss or the model."
)
_NOTE_ADVICE = "Nothing, if the task or the targets change during training. If not, lower the rate."


@dataclass
class _Rise:
    series: int  # LOSS or NORM
    before: Floats  # each series' level before it
    bar: float  # it is over once the level is below this
    onsets: dict[int, int]
    usual: Floats  # each tensor's norm before it
    is_drift: bool
    now: Floats  # each series' level where this one was highest
    norms: Floats  # each tensor's norm in the group with the highest global one
    last_step: int
    groups: int = STAYS
    is_backed: bool = False  # by the rate, the norm or the weights

    @property
    def height(self) -> float:
        return float(self.now[self.series] - self.before[self.series])


class DivergenceScan:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._waiting: Floats = np.empty((0, len(COLUMNS)))
        self._waiting_norms: Floats = np.empty((0, len(names)))
        # For each group: its rows, its levels, and the tensors' norms in its median row.
        self._rows: deque[Floats] = deque(maxlen=KEPT)
        self._levels: deque[list[float]] = deque(maxlen=KEPT)
        self._norms: deque[Floats] = deque(maxlen=KEPT)
        self._groups = self._settled_at = 0
        # By series, the most groups and the highest level of the rises that have ended.
        self._recovered: dict[int, tuple[int, float]] = {}
        self._start, self._lowest = [math.nan] * 4, [math.inf] * 4
        self._rate_at_best, self._signed = math.nan, False
        self._open: _Rise | None = None
        self._past: _Rise | None = None

    def feed(self, rows: Floats, norms: Floats) -> None:
        """Takes rows of `COLUMNS`, NaN where unknown, and finite norms, 0 where missing."""
        rows = np.concatenate([self._waiting, np.where(np.isfinite(rows), rows, np.nan)])
        norms = np.concatenate([self._waiting_norms, norms])
        whole = len(rows) // GROUP * GROUP
        self._waiting, self._waiting_norms = rows[whole:].copy(), norms[whole:].copy()
        groups = rows[:whole].reshape(-1, GROUP, len(COLUMNS))
        middles = (~np.isnan(groups)).sum(axis=1, keepdims=True) // 2
        levels = np.take_along_axis(np.sort(groups, axis=1), middles, 1)[:, 0]
        levels[:, STEP] = groups[:, -1, STEP]
        typical = groups[:, :, NORM].argsort(axis=1)[:, GROUP // 2] + np.arange(0, whole, GROUP)
        signs = np.fmin.reduce(groups[:, :, LOSS], axis=1) < 0
        for group, level, row, signed in zip(groups, levels.tolist(), typical.tolist(), signs):
            self._rows.append(group.copy())
            self._levels.append(level)
            self._norms.append(norms[row].copy())
            self._signed |= bool(signed)
            self._judge(level)

    def _judge(self, level: list[float]) -> None:
        self._groups += 1
        if level[LOSS] < self._lowest[LOSS]:
            self._rate_at_best = level[RATE]
        for series in (LOSS, NORM):
            if math.isnan(self._start[series]):
                self._start[series] = level[series]
            self._lowest[series] = min(self._lowest[series], level[series])
        if self._open:
            self._follow(self._open)
        if self._groups <= self._settled_at + STAYS:
            return
        if not self._open or self._open.is_drift:
            sudden = self._rise(LOSS) or self._rise(NORM) or self._rise_at_once()
            self._open = sudden or self._open or self._drift()
        if not self._open or self._open.is_drift or self._open.is_backed:
            return
        if self._open.groups <= SLOWEST:
            self._open.is_backed = self._is_backed(self._open)
            return
        # What agrees so late belongs to another rise, which the open one must not hide.
        for later in filter(None, map(self._rise, (LOSS, NORM))):
            if self._is_backed(later):
                self._open, later.is_backed = later, True
                return

    def _is_backed(self, rise: _Rise) -> bool:
        levels = np.array(self._levels)
        return (
            rise.series == NORM
            or RATE in rise.onsets
            or bool(levels[-1, RATE] >= RATE_RISE * rise.before[RATE] > 0)
            or norm_runs_away(levels, STAYS)
            or (rise.groups >= LONG and has_lost_all(levels, rise.groups, self._start[LOSS]))
        )

    def _held(self, series: int) -> float:
        """The level that a series has stayed above in the last groups. NaN if one has none."""
        values = [self._levels[-back][series] for back in range(1, STAYS + 1)]
        return math.nan if math.isnan(sum(values)) else min(values)

    def _rise(self, series: int) -> _Rise | None:
        start, lowest, level = self._start[series], self._lowest[series], self._levels[-1][series]
        # Most runs never pass this, which spares them the arrays below.
        if series == NORM:
            least = max(NORM_RISE * lowest, start)
        else:
            least = lowest + max((LOSS_RISE - 1) * abs(lowest), LOST * (start - lowest))
        if not (level >= least and (held := self._held(series)) >= least):
            return None
        values = np.array([level[series] for level in self._levels])
        values = values[max(len(values) - (self._groups - self._settled_at), 0) :]
        lag, slowest = STAYS, max(SLOWEST, SLOWEST_SHARE * self._groups)
        while lag <= slowest and lag < len(values):
            baseline = values[-lag - max(lag, BASELINE) : -lag]
            if rise := self._rise_from(series, held, baseline, lag):
                return rise
            lag += (lag + 1) // 2
        return None

    def _rise_from(self, series: int, held: float, baseline: Floats, lag: int) -> _Rise | None:
        """`baseline` has the series' levels up to `lag` groups ago."""
        known = baseline[~np.isnan(baseline)]
        if len(known) < 2:
            return None
        # The upper quartile keeps a loss that goes up and down by turns from counting.
        high = float(np.sort(known)[len(known) * 3 // 4 - (len(known) < 4)])
        if held - high < (abs(high) if series == LOSS else (NORM_RISE - 1) * high):
            return None
        noise = float(np.median(abs(np.diff(known))))
        kept = np.array(self._levels)
        before = _medians(kept[-lag - len(baseline) : -lag])
        now = _medians(kept[-STAYS:])
        if series == LOSS:
            needed = self._loss_must_rise(known, high, before, now)
        elif len(known) < LEVEL_BEFORE or _climbs(known) or _improved(before[LOSS], now[LOSS]):
            return None
        else:
            unsure = np.isnan(now[LOSS]) or self._signed or len(known) < BASELINE
            factor = (UNSURE_NORM_RISE if unsure else NORM_RISE) * batch_factor(
                now[SIZE], before[SIZE]
            )
            needed = max(factor * high, kept[:-lag, NORM].max()) - high
        if not held - high >= max(needed, ABOVE_NOISE * noise) > 0:
            return None
        rise = self._opened(series, high + needed / 2, len(baseline), lag)
        # Tensors that have just been unfrozen raise the norm without any trouble.
        known_norm = global_norms(rise.norms[None] * (rise.usual > 0))[0]
        return rise if series == LOSS or known_norm >= high + needed / 2 else None

    def _loss_must_rise(self, baseline: Floats, high: float, before: Floats, now: Floats) -> float:
        start, progress = self._start[LOSS], self._start[LOSS] - high
        learned = progress >= (1 - LEARNED) * abs(start)
        if self._signed:
            backed = learned and now[NORM] >= NORM_WITH_SIGNED_LOSS * before[NORM]
            return max(abs(high), progress) if backed else math.inf
        if learned:
            return max((LOSS_RISE - 1) * high, LOST * progress)
        # A loss that has climbed from the first step, as an actor's may, is not being minimised.
        if self._lowest[LOSS] * LOSS_RISE < high or _climbs(baseline):
            return math.inf
        pushed = now[RATE] >= RATE_RISE * before[RATE]
        return ((LOSS_RISE if pushed else UNLEARNED_LOSS_RISE) - 1) * high

    def _rise_at_once(self) -> _Rise | None:
        """A loss that leaps from its very first value, so that the run has no baseline."""
        if self._groups > BASELINE or self._signed or self._recovered:
            return None
        rows = np.concatenate(list(self._rows))
        first, losses = rows[0], rows[-STAYS * GROUP :, LOSS]
        now = _medians(rows[-STAYS * GROUP :])
        pushed = now[RATE] >= RATE_RISE * first[RATE]
        leapt = self._groups == STAYS + 1 and not _climbs(losses)
        # Among widely scattered losses, the first may be low by chance.
        steady = losses.max() <= FIRST_LOSS_SPREAD * losses.min()
        if not ((pushed or leapt) and steady and losses.min() >= FIRST_LOSS_RISE * first[LOSS] > 0):
            return None
        moved = {RATE: int(rows[1, STEP])} if pushed else {}
        moved[LOSS] = int(rows[(rows[:, LOSS] >= LOSS_RISE * first[LOSS]).argmax(), STEP])
        bar, last = LOSS_RISE * first[LOSS], int(rows[-1, STEP])
        rise = _Rise(LOSS, first, bar, moved, self._norms[0], False, now, self._norms[-1], last)
        rise.is_backed = first_updates_blew_up(first, now)
        return rise

    def _drift(self) -> _Rise | None:
        """A loss that had fallen and is now above its start, however long that took."""
        start, lowest = self._start[LOSS], self._lowest[LOSS]
        if self._signed or not self._levels[-1][LOSS] > start >= lowest / LEARNED:
            return None
        pushed = self._levels[-1][RATE] >= RATE_RISE * self._rate_at_best
        bar = max(start, LOSS_RISE * lowest) if pushed else DRIFT * start
        if not self._held(LOSS) >= bar:
            return None
        best = int(np.nanargmin([level[LOSS] for level in self._levels]))
        lag = max(len(self._levels) - best - 1, STAYS)
        rise = self._opened(LOSS, (lowest + bar) / 2, min(BASELINE, len(self._levels) - lag), lag)
        rise.is_drift, rise.is_backed = not pushed, pushed
        return rise

    def _opened(self, series: int, bar: float, baseline: int, lag: int) -> _Rise:
        span = slice(-lag - baseline, -lag)
        rows = np.concatenate(list(self._rows))
        kept, norms = np.array(self._levels), list(self._norms)
        moved = onsets(rows, slice(len(rows) + span.start * GROUP, -lag * GROUP), STAYS * GROUP)
        moved.setdefault(series, int(self._rows[-STAYS][0, STEP]))
        usual, now = np.median(norms[span], axis=0), _medians(kept[-STAYS:])
        highest = norms[int(kept[-lag:, NORM].argmax()) - lag]
        before, last = _medians(kept[span]), int(kept[-1, STEP])
        return _Rise(series, before, bar, moved, usual, False, now, highest, last)

    def _follow(self, rise: _Rise) -> None:
        last = [self._levels[-back] for back in range(1, STAYS + 1)]
        fell = all(level[rise.series] < rise.bar for level in last)
        # A norm that rose as the model left a plateau was no trouble.
        improved = all(_improved(rise.before[LOSS], level[LOSS]) for level in last)
        harmless = rise.series == NORM and improved
        if fell or harmless:
            self._open, self._settled_at = None, self._groups - STAYS
            longest, highest = self._recovered.get(rise.series, (0, 0.0))
            self._recovered[rise.series] = max(longest, rise.groups), max(highest, rise.height)
            if rise.groups >= LONG and not (harmless or rise.is_drift or self._past):
                self._past = rise
            return
        rise.groups += 1
        if last[0][rise.series] >= rise.bar:
            rise.last_step = int(last[0][STEP])
        middle = sorted(last, key=lambda level: level[rise.series])[STAYS // 2]
        if middle[rise.series] > rise.now[rise.series]:
            rise.now = np.array(middle)

    def _is_new(self, rise: _Rise) -> bool:
        longest, highest = self._recovered.get(rise.series, (0, 0.0))
        return (
            rise.groups >= BEYOND_RECOVERED * longest or rise.height >= BEYOND_RECOVERED * highest
        )

    def episode(self, spike: Finding | None = None) -> Episode | None:
        """The rise that the run is in, or else the first long one. It may begin with `spike`."""
        ongoing = self._open is not None and self._is_new(self._open)
        rise = self._open if ongoing else self._past
        if rise is None:
            return None
        moved, carried = dict(rise.onsets), carriers(self._names, rise.norms, rise.usual)
        name, tensors, cause, shares = carried.name, carried.tensors, "", {}
        if spike and spike.step <= moved.get(NORM, spike.step):
            moved[NORM], name, tensors = spike.step, spike.name, spike.tensors
            cause, shares = f" {spike.message}", spike.evidence
        elif NORM in moved:
            cause, shares = f" {carried.sentence}", carried.evidence
        subject = "loss" if rise.series == LOSS else "gradient norm before clipping"
        message = (
            f"The {subject} {'drifted' if rise.is_drift else 'rose'} from "
            f"{rise.before[rise.series]:.3g} to {rise.now[rise.series]:.3g} and "
            f"{'was still up at' if ongoing else 'came back after'} step {rise.last_step}. "
            f"{first_mover(moved, rise.before, rise.now)}{cause}"
        )
        evidence: dict[str, float] = {}
        for series, word in ((LOSS, "loss"), (NORM, "norm"), (RATE, "rate")):
            if np.isfinite([rise.before[series], rise.now[series]]).all():
                evidence[f"{word}_before"] = float(rise.before[series])
                evidence[f"{word}_after"] = float(rise.now[series])
            if series in moved:
                evidence[f"{word}_step"] = moved[series]
        is_warning = ongoing and not rise.is_drift and (rise.is_backed or spike is not None)
        advice = _RATE_ADVICE if RATE in moved else _ADVICE if is_warning else _NOTE_ADVICE
        finding = Finding(
            kind=DIVERGING,
            severity=WARNING if is_warning else NOTE,
            run="",
            name=name,
            step=min(step for series, step in moved.items() if series != RATE),
            message=message,
            advice=advice,
            evidence=evidence | shares,
            tensors=tensors,
            repeats=spike.repeats if spike else (),
        )
        return Episode(finding, rise.last_step, ongoing, gradients_rose=NORM in rise.onsets)


def _climbs(levels: Floats) -> bool:
    third = max(len(levels) // 3, 1)
    return bool(levels[-third:].mean() > CLIMB * levels[:third].mean())


def _improved(before: float, now: float) -> bool:
    return now < before - IMPROVED * abs(before)


def _medians(levels: Floats) -> Floats:
    """Each series' median, NaN where it has no value."""
    middles = (~np.isnan(levels)).sum(axis=0) // 2
    return np.asarray(np.sort(levels, axis=0)[middles, np.arange(levels.shape[1])])
