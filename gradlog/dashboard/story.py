"""The lines above the heat map: loss, learning rate, global norm, loss scale and any scalar."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradlog.dashboard.columns import Cells, Columns, View, Window, rows_in
from gradlog.dashboard.model import Model
from gradlog.dashboard.traced import overflowed
from gradlog.format.record import GRADIENT
from gradlog.format.sketch import Floats, Ints
from gradlog.runs.run import joint_norm
from gradlog.runs.trace import CLIPPED_BELOW, Mask, Trace

MOST_RATES = 4


class Line(NamedTuple):
    """`values` are NaN where they are unknown, and also where they were `nonfinite`."""

    label: str
    steps: Ints
    values: Floats
    nonfinite: Mask

    @classmethod
    def of(cls, label: str, steps: Ints, values: Floats, known: Mask | bool = False) -> Line:
        """NaN stands for itself at the `known` steps, and for no value at the others."""
        nonfinite = np.isinf(values) | (np.isnan(values) & known)
        return cls(label, steps, np.where(nonfinite, np.nan, values), nonfinite)

    def view(self, window: Window, most: int, alone: Sequence[int]) -> View:
        """The finite extremes, and apart from them each column's first step that was not finite."""
        columns = Columns(self.steps, window, most, alone)
        cells = Cells.of(self.steps, self.values[:, None]).at(columns.rows).merged(columns.starts)
        bad = -columns.highest(np.where(self.nonfinite, -self.steps, np.nan))
        return {"label": self.label, **cells.view(), "nonfinite": bad[~np.isnan(bad)]}


def story(model: Model, window: Window, most: int) -> View:
    """The lines of each strip. One that is unknown for the whole run is left out."""
    trace = model.trace
    caveats = {"batch's sum": trace.loss_is_summed, "one rank": trace.loss_is_one_ranks}
    label = ", ".join(words for words, rows in caveats.items() if rows.any())
    strips = {
        "loss": [Line.of(label, trace.steps, trace.loss, trace.has_loss)],
        "lr": _rates(trace),
        "loss_scale": _loss_scale(model),
        "norm": _around_clipping(global_norm(model), trace),
    }
    return {
        strip: [line.view(window, most, model.alone) for line in lines if _is_known(line)]
        for strip, lines in strips.items()
    }


def _is_known(line: Line) -> bool:
    return bool(line.nonfinite.any() or not np.isnan(line.values).all())


def _rates(trace: Trace) -> list[Line]:
    """A line for each parameter group whose rate differs from the others', or else their range."""
    distinct: list[tuple[Floats, list[str]]] = []
    for group, rates in zip(trace.groups, trace.lr.T):
        alike = (names for one, names in distinct if np.array_equal(rates, one, equal_nan=True))
        if names := next(alike, None):
            names.append(group)
        else:
            distinct.append((rates, [group]))
        if len(distinct) > MOST_RATES:
            ends = {"highest": np.fmax, "lowest": np.fmin}
            return [
                Line.of(k, trace.steps, end.reduce(trace.lr, axis=1)) for k, end in ends.items()
            ]
    return [
        Line.of(_label(groups) if len(distinct) > 1 else "", trace.steps, rates)
        for rates, groups in distinct
    ]


def _label(groups: list[str]) -> str:
    """Groups that share a line go by their names, or else by the first one's number."""
    return ", ".join(name for name in groups if not name.isdigit()) or f"group {groups[0]}"


def _loss_scale(model: Model) -> list[Line]:
    steps, scales = model.trace.steps, model.trace.loss_scale
    if not len(steps):
        steps, scales = model.records.steps, model.records.loss_scales
    return [Line.of("", steps, scales)] if (scales != 1).any() else []


def global_norm(model: Model) -> Line:
    """From the trace, and from the records of the steps that it lacks."""
    trace, drawn, untraced = model.trace, ~overflowed(model.trace), model.untraced
    steps = np.concatenate([trace.steps[drawn], model.records.steps[untraced]])
    logged = (
        joint_norm(model.records.stat("norm", GRADIENT)[untraced])
        if untraced.any()
        else np.zeros(0)
    )
    norms = np.concatenate([trace.global_norm[drawn], logged])
    bad = np.concatenate(
        [trace.any_nonfinite[drawn], model.records.nonfinite(GRADIENT)[untraced].any(1)]
    )
    order = np.argsort(steps, kind="stable")
    return Line("", steps[order], np.where(bad, np.nan, norms)[order], bad[order])


def _around_clipping(norm: Line, trace: Trace) -> list[Line]:
    if not (trace.clip < CLIPPED_BELOW).any():
        return [norm]
    with np.errstate(all="ignore"):
        norms = np.where(trace.any_nonfinite, np.nan, trace.global_norm * trace.clip)
    drawn = ~overflowed(trace)
    after = Line.of("after clipping", trace.steps[drawn], norms[drawn])
    return [norm._replace(label="before clipping"), after]


def norm_by_columns(model: Model, window: Window, lasts: Ints) -> View:
    """The global norm in a heat map's columns. Each stands for the steps since the one before."""
    line = global_norm(model)
    cells = Cells.of(line.steps, line.values[:, None], line.nonfinite[:, None])
    cells = cells.at(rows_in(line.steps, window))
    view = cells.grouped(np.searchsorted(lasts[:-1], cells.firsts)).narrowed().view()
    flat = {key: view[key].ravel() for key in ("firsts", "lasts", "high", "low")}
    return flat | {"traced": not overflowed(model.trace).all()}
