"""Gradients that fade toward the input, or as training goes on."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradlog.diagnosis.dating import began, norms_of
from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History, Mask, once
from gradlog.diagnosis.rules.calm import calm
from gradlog.diagnosis.rules.underflow import being_lost
from gradlog.diagnosis.series import END_RECORDS, highest, median, start_of_streak
from gradlog.format.sketch import Floats, Ints
from gradlog.runs.run import joint_norm
from gradlog.runs.trace import Trace
from gradlog.wording import times

# A steady decline counts if the strongest later weight is this many times the faintest.
SLOPE = 3e3
# It must span this many layers from the input, or this many in a branch.
FEWEST_LAYERS, FEWEST_IN_BRANCH = 4, 6
# A decline is steady if log size correlates with depth at least this well.
STEADY, STEADY_BRANCH = 0.9, 0.98
# The ratio must still reach this without its largest single drop.
BESIDES_LARGEST_DROP = 30
# At a cliff, every weight up to some layer is this many times fainter than the strongest.
CLIFF = 1e5
# A weight is affected if it is this many times fainter than the strongest.
AFFECTED = 100
# A weight has faded if its gradient fell by this factor, both alone and against the strongest.
FADE = 1e4
# Beside gradients this faint, exact zeros are values that float32 flushed.
FLOAT32_FLOOR = 1e-30
# A fall of the global norm by this factor gets a note.
SETTLED = 1e4
# A fall by this factor gets a warning if it has not slowed. Convergence in float32 ends sooner.
COLLAPSED = 1e9
# A fall has not slowed if this share of it, in decades, comes in the second half of the run.
STILL_FALLING = 0.4
# A fall by this factor between two logged steps of a level run also gets a warning.
PLUNGE = 1e5
# Those two may be at most this many steps apart.
PLUNGE_STEPS = 10
# A fall over time is judged against at least this many logged steps.
FEWEST_RECORDS = 5
# The late part of training is this share of its steps, and at least this many logged ones.
LATE_SHARE, FEWEST_LATE = 0.25, 2

_DEPTH_ADVICE = (
    "Replace sigmoid or tanh with ReLU or GELU, use an initialisation that keeps the variance "
    "(He or Xavier), or add normalisation or residual connections."
)
_FADE_ADVICE = (
    "Look for saturating activations in and after this layer. Lower the learning rate, or add "
    "normalisation before them."
)
_FALL_ADVICE = (
    "If the loss is near its floor, the model has converged. If not, look for a saturated output "
    "activation or a factor on the loss that decays."
)


def _late(history: History) -> slice:
    steps = history.steps
    start = int(np.searchsorted(steps, steps[-1] - int((steps[-1] - steps[0]) * LATE_SHARE)))
    return slice(max(min(start, len(steps) - FEWEST_LATE), 0), len(steps))


def _matrix_sizes(history: History) -> Floats:
    return np.where(history.is_matrix, history.size, np.nan)


@once
def along_depth(whole: History) -> list[Finding]:
    if (history := calm(whole)) is None:
        return []
    underflowed = history.affected_by(being_lost(whole))  # their zeros are values that float16 lost
    sizes = _matrix_sizes(history)
    # Behind a zero initialisation gradients start at zero and take a while to reach full size.
    waking = (history.nonzero[0] == 0) & (sizes[-1] > sizes[:END_RECORDS][-1])
    for window in (slice(0, len(sizes)), _late(history)):
        profile = median(sizes[window])
        found = _slope(profile, history.layers) or _cliff(np.where(waking, np.nan, profile))
        if found:
            return [_depth_finding(history, window, underflowed, *found)]
    if found := _slope(np.where(waking, np.nan, median(sizes[:END_RECORDS])), history.layers):
        early = _depth_finding(history, slice(0, END_RECORDS), underflowed, *found)
        return [replace(early, severity=NOTE, message=f"{early.message} They recover later.")]
    return []


def _slope(profile: Floats, layers: Ints) -> tuple[int, int, float] | None:
    """The faintest weight and the strongest after it, if the layers between climb steadily."""
    # Represent each layer by its weight with the largest gradient, because a recurrent layer
    # always has fainter ones.
    by_size = np.argsort(-profile)[: (~np.isnan(profile)).sum()]
    columns = by_size[np.unique(layers[by_size], return_index=True)[1]]
    levels = np.log(profile[columns])
    if len(levels) < FEWEST_LAYERS:
        return None
    low = int((np.maximum.accumulate(levels[::-1])[::-1] - levels).argmax())
    # After strong layers a climb is either a branch of its own, or the faint queries and keys of
    # healthy attention. Only the first is long and even.
    from_input = levels[: low + 1].max() - levels[low] < np.log(AFFECTED)
    fewest, steady = (FEWEST_LAYERS, STEADY) if from_input else (FEWEST_IN_BRANCH, STEADY_BRANCH)
    # The climb may level off long before the strongest, as where a healthy stack follows.
    tops = low + np.flatnonzero(levels[low:] == np.maximum.accumulate(levels[low:]))
    for top in tops[::-1].tolist():
        climb = levels[low : top + 1]
        if (
            len(climb) >= fewest
            and climb[-1] - climb[0] >= np.log(SLOPE)
            and climb[-1] - climb[0] - np.diff(climb).max() >= np.log(BESIDES_LARGEST_DROP)
            and np.corrcoef(np.arange(len(climb)), climb)[0, 1] >= steady
            and (from_input or (np.diff(climb) > 0).all())
        ):
            return int(columns[low]), int(columns[top]), SLOPE
    return None


def _cliff(profile: Floats) -> tuple[int, int, float] | None:
    """The faintest and the strongest weight, if all from the input on are far below that one."""
    columns = np.flatnonzero(~np.isnan(profile))
    if len(columns) < 2:
        return None
    sizes = profile[columns]
    faint = int((sizes * CLIFF > sizes.max()).argmax())
    if not faint:
        return None
    return int(columns[sizes[:faint].argmin()]), int(columns[sizes.argmax()]), CLIFF


def _depth_finding(
    history: History, window: slice, underflowed: Mask, low: int, top: int, limit: float
) -> Finding:
    profile = median(history.size[window])
    ratio = profile[top] / profile[low]
    shown = history.size[:, top] >= limit * history.size[:, low]
    place = start_of_streak(shown, window.start + int(shown[window].argmax()))
    faint = history.is_matrix & (profile * AFFECTED <= profile[top])
    faint[top:] = False
    flushed = history.is_matrix & (median(history.nonzero[window]) == 0)
    flushed &= underflowed | (profile[low] < FLOAT32_FLOOR)
    flushed[low:] = False
    name = (*history.named(flushed), history.names[low])[0]
    tensors = _with_their_layers(history, faint | flushed)
    message = (
        f"Gradients fade toward the input: {profile[low]:.1e} in {history.names[low]} is "
        f"{times(ratio)} below {profile[top]:.1e} in {history.names[top]}."
    )
    evidence = {"faintest_size": profile[low], "strongest_size": profile[top], "ratio": ratio}

    def share_of_top(trace: Trace) -> Floats:
        sizes = _traced_sizes(history, place, trace)
        return np.asarray(sizes[:, low] / sizes[:, top])

    step = began(history, history.steps[place], share_of_top, 1 / limit)
    details = tensors, message, _DEPTH_ADVICE, evidence, name
    return history.finding("vanishing", WARNING, step, *details)


def _traced_sizes(history: History, place: int, trace: Trace) -> Floats:
    """The trace has only norms, so these take the counts of non-zero values from one record."""
    return np.asarray(norms_of(trace, history.names) / np.sqrt(history.nonzero[place].clip(1)))


def _with_their_layers(history: History, chosen: Mask) -> tuple[str, ...]:
    in_layer = np.isin(history.layers, history.layers[chosen])
    return history.named(chosen | (in_layer & ~history.is_matrix & history.ever_logged))


def over_time(whole: History) -> list[Finding]:
    if (history := calm(whole)) is None or len(history.steps) < FEWEST_RECORDS:
        return []
    return _fading_layers(history) or _fading_model(history)


def _fading_layers(history: History) -> list[Finding]:
    """Layers that fade while the rest of the model still has a gradient, unlike convergence."""
    sizes = _matrix_sizes(history)
    shares = sizes / highest(history.size, axis=1)[:, None]
    late = _late(history)
    early_size, late_size = median(sizes[:END_RECORDS]), median(sizes[late])
    early_share, late_share = median(shares[:END_RECORDS]), median(shares[late])
    faded = (late_share * FADE <= early_share) & (late_size * FADE <= early_size)
    if not faded.any():
        return []
    column = int(np.where(faded, late_size, np.inf).argmin())
    low = ~(shares[:, column] * AFFECTED > early_share[column])
    place = start_of_streak(low, late.start + int(low[late].argmax()))
    ratio = early_size[column] / late_size[column]
    message = (
        f"The gradient fell {times(ratio)}, from {early_size[column]:.1e} to "
        f"{late_size[column]:.1e}, far more than in the rest of the model."
    )
    evidence = {"early_size": early_size[column], "late_size": late_size[column], "ratio": ratio}
    tensors, name = _with_their_layers(history, faded), history.names[column]

    def share(trace: Trace) -> Floats:
        sizes = _traced_sizes(history, place, trace)
        return np.asarray(sizes[:, column] / highest(sizes, axis=1))

    step = began(history, history.steps[place], share, early_share[column] / AFFECTED)
    details = tensors, message, _FADE_ADVICE, evidence, name
    return [history.finding("vanishing", WARNING, step, *details)]


def _fading_model(history: History) -> list[Finding]:
    total = joint_norm(history.norm)
    early, late = median(total[:END_RECORDS, None])[0], median(total[_late(history), None])[0]
    sizes = median(_matrix_sizes(history)[_late(history)])
    if not 0 < late * SETTLED <= early or np.isnan(sizes).all():
        return []
    ratio = early / late
    severity = WARNING if _is_unlike_convergence(history, total, early) else NOTE
    low = ~(total * AFFECTED > early)
    place = start_of_streak(low, int(np.flatnonzero(low)[-1]))
    tensors, name = history.named(history.ever_logged), history.names[np.nanargmin(sizes)]
    message = f"The global gradient norm fell {times(ratio)}, from {early:.1e} to {late:.1e}."
    evidence = {"early_norm": early, "late_norm": late, "ratio": ratio}
    step = began(history, history.steps[place], lambda trace: trace.global_norm, early / AFFECTED)
    details = tensors, message, _FALL_ADVICE, evidence, name
    return [history.finding("vanishing", severity, step, *details)]


def _is_unlike_convergence(history: History, total: Floats, early: float) -> bool:
    """The size of a fall proves nothing: a classifier at zero loss may fall by 1e30.

    Convergence sets in gradually and then levels off, so look for a fall that does neither.
    """
    steps = history.steps
    middle = total[np.searchsorted(steps, (steps[0] + steps[-1]) // 2, side="right") - 1]
    # Near zero loss one easy batch can be very faint, so the last three steps must agree.
    elapsed = steps[-END_RECORDS:] - steps[0]
    fall = ((early / total[-END_RECORDS:]) ** (elapsed[-1] / elapsed)).min()
    steady = np.corrcoef(steps, np.log(total))[0, 1] <= -STEADY
    if steady and fall >= COLLAPSED and middle / total[-1] >= fall**STILL_FALLING:
        return "float64" not in history.dtypes
    place = start_of_streak(total * PLUNGE <= early, len(total))
    return bool(
        FEWEST_RECORDS <= place < len(total) - 1
        and steps[place] - steps[place - 1] <= PLUNGE_STEPS
        and total[:place].min() * AFFECTED >= early
        and total[place - 1] >= total[place] * PLUNGE
    )
