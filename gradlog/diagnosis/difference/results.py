"""Compares what the passes of each update gave: the loss and the gradients."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradlog.diagnosis.difference.gaps import GRADIENT, LOSS, Gaps, Values, gap
from gradlog.diagnosis.difference.pair import Pair
from gradlog.format.sketch import Floats
from gradlog.notices import listed
from gradlog.runs.batches import BLOCK_CELLS
from gradlog.runs.run import joint_norm

# What cancels to almost nothing is mostly rounding, as the gradient of a bias before a
# normalisation is. So a figure counts as at least this share of the whole, or of its early size.
_SMALL = 0.01
# The level at the start is taken over this many updates.
_EARLY_UPDATES = 10
# The trace rounds norms, so two that are almost equal may be stored this far apart.
_STORED = 2.0**-12
# Once a gap is this large, later ones of the same kind tell nothing new.
_PARTED = 0.05


def losses(pair: Pair) -> Iterator[Gaps]:
    has_loss = pair.traced("has_loss")
    is_known = np.logical_and(*has_loss)
    if not is_known.any():
        lacking = pair.lacking([side.trace.has_loss.any() for side in pair.sides])
        pair.leave_out("losses", f"not traced in {lacking}")
    elif not pair.has_same_ranks:
        pair.leave_out("losses", "the runs have different numbers of ranks")
    else:
        a, b = pair.traced("loss")
        gaps = np.where(is_known, gap(a, b, _SMALL * _early(np.fmin(abs(a), abs(b)))), np.nan)
        yield Gaps.of(LOSS, "the loss", pair.traced_places, Values([None], a, b, gaps))


def gradients(pair: Pair, rtol: float) -> Iterator[Gaps]:
    shared = set(pair.tensors)
    for side in pair.sides:
        if own := [side.prefix + name for name in side.tensors if name not in shared]:
            pair.leave_out(f"{listed(own)} of {side.label}", "the other run logs no such tensor")
    filtered = [set(side.skipped_as("filtered", "unreadable")) for side in pair.sides]
    has_whole = len(shared) == len(pair.a.tensors) == len(pair.b.tensors) or not any(filtered)
    if not has_whole:
        pair.leave_out("the global norm", "the runs log different parts of the model")
    if len(pair.traced_places):
        yield from _traced(pair, rtol, has_whole)
        yield from _spoiled(pair)
    else:
        lacking = pair.lacking([len(side.trace) > 0 for side in pair.sides])
        pair.leave_out("gradients between logged steps", f"not traced in {lacking}")
    moments = [{n.when for n in side.run.notes if n.model == side.model} for side in pair.sides]
    if ("backward" in moments[0]) == ("backward" in moments[1]):
        yield from _logged(pair, has_whole)
    elif len(pair.logged_steps):
        pair.leave_out("gradients at logged steps", "one run logs them before clipping")


def first_inexact(pair: Pair) -> float:
    """The place of the first update whose loss or gradients are not the very same in both runs."""
    names = pair.logged_tensors(GRADIENT)
    a, b = (side.logged(GRADIENT, pair.logged_steps, names).norms for side in pair.sides)
    places = (
        pair.logged_places[gap(a, b).any(axis=1)],
        pair.traced_places[gap(*pair.traced("loss")) > 0],
    )
    return float(np.concatenate([*places, [np.inf]]).min())


def _early(sizes: Floats) -> float:
    first = sizes[np.isfinite(sizes)][:_EARLY_UPDATES]
    return float(np.median(first)) if len(first) else 0.0


def _floors(a: Floats, b: Floats) -> tuple[Floats, float]:
    """From the global norms: for a tensor at each update, and for the global norm."""
    whole = np.fmin(a, b)
    early = _early(whole)
    return _SMALL * np.fmax(whole, early)[:, None], _SMALL * early


def _traced(pair: Pair, rtol: float, has_whole: bool) -> Iterator[Gaps]:
    names, places, wholes = pair.tensors, pair.traced_places, pair.traced("global_norm")
    floors, floor = _floors(*wholes)
    # Which tensors overflow depends on the loss scale, and neither run has used these.
    is_unused = np.logical_and(*pair.traced("skipped"))

    def table(span: slice) -> Values:
        a, b = (side.traced_norms(rows[span], names) for side, rows in zip(pair.sides, pair.rows))
        gaps = np.maximum(gap(a, b, floors[span]) - _STORED, 0.0)
        return Values(names, a, b, np.where(is_unused[span, None], 0.0, gaps))

    def values(at: int) -> Values:
        return Values(names, *(each[0] for each in table(slice(at, at + 1))[1:]))

    largest, size = np.full(len(places), np.nan), BLOCK_CELLS // (len(names) + 1) + 1
    for span in (slice(start, start + size) for start in range(0, len(places), size)):
        largest[span] = np.fmax.reduce(table(span).gaps, axis=1, initial=np.nan)
        if (largest[span] > max(rtol, _PARTED)).any():
            break
    yield Gaps(GRADIENT, "its norm", places, largest, values)
    if has_whole:
        gaps = np.where(is_unused, 0.0, np.maximum(gap(*wholes, floor) - _STORED, 0.0))
        yield Gaps.of(GRADIENT, "the global norm", places, Values([None], *wholes, gaps))
        a, b = pair.traced("clip")
        gaps = np.where(np.isnan(a + b), np.nan, np.maximum(gap(a, b) - _STORED, 0.0))
        yield Gaps.of(GRADIENT, "the factor of clipping", places, Values([None], a, b, gaps))


def _spoiled(pair: Pair) -> Iterator[Gaps]:
    """A NaN that comes in after backward is not in the trace's norms, but it brings a record."""
    steps, names = pair.steps[pair.traced_places], pair.logged_tensors(GRADIENT)
    is_sound = np.isfinite(np.multiply(pair.traced("global_norm"), pair.traced("clip")))
    for own, other in (0, 1), (1, 0):
        is_logged = np.isin(steps, pair.sides[own].logged_steps)
        if len(at := np.flatnonzero(is_logged & ~is_sound[own] & is_sound[other])[:1]):
            logged = pair.sides[own].logged(GRADIENT, steps[at], names)
            norms = {
                own: logged.norms,
                other: pair.sides[other].traced_norms(pair.rows[other][at], names),
            }
            gaps = np.where(np.isnan(logged.norms) & (logged.counts > 0), np.inf, 0.0)
            table = Values(names, norms[0], norms[1], gaps)
            yield Gaps.of(GRADIENT, "its norm", pair.traced_places[at], table)


def _logged(pair: Pair, has_whole: bool) -> Iterator[Gaps]:
    """These are exact, and are what the optimizer got."""
    steps, places, names = pair.logged_steps, pair.logged_places, pair.logged_tensors(GRADIENT)
    everything = [side.logged(GRADIENT, steps, side.names(GRADIENT)) for side in pair.sides]
    first, second = (
        np.where((np.isnan(norms) & (counts > 0)).any(axis=1), np.nan, joint_norm(norms))
        for norms, counts in everything
    )
    wholes = first, second
    floors, floor = _floors(*wholes)
    a, b = (side.logged(GRADIENT, steps, names) for side in pair.sides)
    gaps = np.where(a.counts * b.counts > 0, gap(a.norms, b.norms, floors), np.nan)
    yield Gaps.of(GRADIENT, "its norm", places, Values(names, a.norms, b.norms, gaps))
    if has_whole:
        gaps = gap(*wholes, floor)
        yield Gaps.of(GRADIENT, "the global norm", places, Values([None], *wholes, gaps))
