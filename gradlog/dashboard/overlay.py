"""Puts a scalar of the user's on a model's step axis, whatever its own steps count."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gradlog.dashboard.model import Model
from gradlog.dashboard.story import Line
from gradlog.format.sketch import Floats, Ints
from gradlog.runs.scalars import Points

# A scalar's step as a share of the model's, if they count the same thing. An evaluation in another
# process may lag far behind training, but cannot be ahead of it.
LEAST_SHARE, MOST_SHARE = 0.25, 1.25
# The two may also count from different numbers, or be written in either order.
SPARE_STEPS = 2


def model_of(points: Points, models: Mapping[str, Model]) -> str:
    """The model whose steps a scalar counts most nearly, or else the one with the most steps."""
    longest_first = sorted(models, key=lambda name: -models[name].last)
    counted = [name for name in longest_first if _counts_steps(points, models[name])]
    return min(counted, key=lambda name: _distance(points, models[name]), default=longest_first[0])


def overlay(points: Points, model: Model, label: str = "") -> Line:
    """Points that count epochs or tokens go to the step that training had reached."""
    if _counts_steps(points, model):
        return Line.of(label, points["step"], points["value"], known=True)
    reached = _reached(points, model)
    order = np.argsort(reached, kind="stable")
    return Line.of("placed by time", reached[order], points["value"][order], known=True)


def _clock(model: Model) -> tuple[Floats, Ints]:
    clock = model.trace if len(model.trace) else model.records
    return np.maximum.accumulate(clock.wall_times), clock.steps


def _reached(points: Points, model: Model) -> Ints:
    return np.asarray(np.floor(np.interp(points["wall_time"], *_clock(model))), np.int64)


def _during_training(points: Points, model: Model) -> Points:
    times, written = _clock(model)[0], points["wall_time"]
    return points[(times[0] < written) & (written < times[-1])] if len(times) else points[:0]


def _counts_steps(points: Points, model: Model) -> bool:
    if not len(points := _during_training(points, model)):
        return True
    own, reached = points["step"], _reached(points, model)
    is_ahead = own > MOST_SHARE * reached + SPARE_STEPS
    is_behind = own < LEAST_SHARE * reached - SPARE_STEPS
    return bool(2 * (is_ahead | is_behind).sum() <= len(points))


def _distance(points: Points, model: Model) -> float:
    """How many steps a scalar usually is from the model's count."""
    if not len(points := _during_training(points, model)):
        return np.inf
    return max(float(np.median(abs(points["step"] - _reached(points, model)))), SPARE_STEPS)
