"""What the layer view shows of one tensor."""

from __future__ import annotations

import numpy as np

from gradlog.dashboard.columns import Cells, Columns, View, Window, reaching_back, rows_in
from gradlog.dashboard.model import Model
from gradlog.dashboard.story import Line
from gradlog.format.record import GRADIENT, UPDATE
from gradlog.format.sketch import Floats, Ints

COUNTS = ("count", "zeros", "nans", "infs", "nonfinite")
FIGURES = (*COUNTS, "min", "max", "mean", "norm", "rms", "absmax")
MOST_SLICE_CELLS = 100_000
# The heat map shows a step that is this many times below its neighbours; see static/cells.js.
DIP = 100


def layer(model: Model, kind: str, name: str, window: Window, most: int, most_figures: int) -> View:
    """Its octaves in at most `most` columns, and the figures of its most extreme steps."""
    if model.records.is_sampled(kind):
        raise ValueError(
            f"the {kind} of {name!r} was sampled, so its heat map has all that is known"
        )
    figures = {metric: model.records.of_tensor(metric, kind, name) for metric in FIGURES}
    figures["update_ratio"] = model.records.of_tensor("update_ratio", UPDATE, name)
    figures["step"] = model.records.steps.astype(np.float64)
    if kind == GRADIENT:
        figures["clipped"] = model.clipped.astype(np.uint8)
    drawn = model.records.drawn(kind)
    logged = reaching_back(model.records.steps[drawn], window)
    kept = _extreme_rows(model, figures, logged, most_figures)

    exponents, counts = model.records.octaves(kind, name)
    columns = Columns(model.records.steps[drawn], logged, most, model.alone)
    shares = columns.highest((counts / np.fmax(figures["count"], 1)[:, None])[drawn])
    view = {
        "exponent": int(exponents[0]) if len(exponents) else 0,
        "octaves": len(exponents),
        "shares": shares.astype(np.float32),
        "figures": {metric: values[kept] for metric, values in figures.items()},
        **columns.span,
    }
    if kind == GRADIENT:
        view["traced"] = _traced(model, name, window, most)
        view["slices"] = _slices(model, name, logged, most)
        view["losses"] = [line.view(window, most, model.alone) for line in _losses(model, name)]
    return view


def _extreme_rows(model: Model, figures: dict[str, Floats], window: Window, most: int) -> Ints:
    """Of each column, the step with the highest norm and any that stands out in another way."""
    steps = model.records.steps
    with np.errstate(all="ignore"):
        zero_share = figures["zeros"] / figures["count"]
    judged = np.column_stack(
        [figures["norm"], figures["absmax"], zero_share, figures["update_ratio"]]
    )
    nonfinite = np.zeros(judged.shape, bool)
    nonfinite[:, 0] = figures["nonfinite"] > 0
    cells = Cells.of(steps, judged, nonfinite).reduced(window, most, model.alone)
    usual = judged[np.searchsorted(steps, cells.peaks[:, 0])]
    higher = cells.high > 1.5 * usual
    beside = np.pad(cells.high[:, 0], 1, constant_values=np.nan)
    lower = cells.low[:, 0] * DIP < np.fmin.reduce([beside[:-2], beside[1:-1], beside[2:]])
    marked = np.intersect1d(steps[rows_in(steps, window)], model.alone)
    chosen = [cells.peaks[:, 0], cells.peaks[higher], cells.troughs[lower, 0], marked]
    return np.searchsorted(steps, np.unique(np.concatenate(chosen)))


def _traced(model: Model, name: str, window: Window, most: int) -> View | None:
    if name not in model.trace.names:
        return None
    views = {
        metric: model.traced(metric, [name], window, most).view() for metric in ("norm", "change")
    }
    return views | {"size": model.records.sizes.get(name)}


def _slices(model: Model, name: str, window: Window, most: int) -> View | None:
    norms = model.records.slices(name)
    if norms is None:
        return None
    # NaN also marks a step that has no slices, so it counts only if the whole tensor had any.
    has_nans = model.records.of_tensor("nans", GRADIENT, name) > 0
    nonfinite = np.isinf(norms) | (np.isnan(norms) & has_nans[:, None])
    cells = Cells.of(model.records.steps, np.where(nonfinite, np.nan, norms), nonfinite)
    cells = cells.reduced(window, min(most, MOST_SLICE_CELLS // norms.shape[1] + 1), model.alone)
    return {"count": norms.shape[1], **cells.narrowed().view()}


def _losses(model: Model, name: str) -> list[Line]:
    lines = []
    for loss, norms in model.records.loss_norms.items():
        if name in norms:
            known = ~np.isnan(norms[name])
            lines.append(Line.of(loss, model.records.steps[known], norms[name][known]))
    return lines
