"""One model's part of a run, on that model's own steps, from its records and its trace."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gradlog.dashboard.columns import Cells, Window, reaching_back
from gradlog.dashboard.records import SHOWN_KINDS, Records, grid_of, places_of
from gradlog.dashboard.traced import Settled, TracedNorms, overflowed
from gradlog.format.record import ACTIVATION, ATTENTION, GRADIENT, OUTPUT, UPDATE, WEIGHT
from gradlog.runs.grid import merged_order
from gradlog.runs.run import RunData
from gradlog.runs.trace import CLIPPED_BELOW, Mask, Trace

# Each metric's kind of tensor and statistic. static/metrics.js has their labels.
METRICS = {
    "rms": (GRADIENT, "rms"),
    "norm": (GRADIENT, "norm"),
    "change": (GRADIENT, "change"),
    "absmax": (GRADIENT, "absmax"),
    "zero_share": (GRADIENT, "zero_share"),
    "update_ratio": (UPDATE, "update_ratio"),
    "output": (OUTPUT, "rms"),
    "attention": (ATTENTION, "absmax"),
    "hidden": (ACTIVATION, "rms"),
    "weight": (WEIGHT, "rms"),
}
TRACED_METRICS = ("rms", "norm", "change")
# A trace of more norms than this is summarised while the log loads, and not at its first view.
LONG_TRACE = 3_000_000


def models_of(run: RunData) -> list[str | None]:
    recorded = (model for kind in SHOWN_KINDS for model in grid_of(run, kind).models.values())
    return list(dict.fromkeys([*recorded, *run.trace.models])) or [None]


class Model:
    """Usually one of `models_of(run)`, but several can be taken together."""

    def __init__(
        self,
        run: RunData,
        models: Sequence[str | None],
        marked: Sequence[int],
        earlier: Model | None = None,
    ) -> None:
        """The `marked` steps are those of findings. `earlier` is this model before the run grew."""
        self._run, self._models, self._marked = run, models, marked
        is_whole = len(models) == len(models_of(run))
        self.trace: Trace = run.trace if is_whole else run.trace.of_model(models[0])
        self._earlier = earlier._settled() if earlier else None
        self._is_long = len(self.trace) * len(self.trace.names) > LONG_TRACE
        if self._is_long:
            self._traced = self._summarised()

    def _settled(self) -> Settled | None:
        """What has been read of the trace, by this model or by those of earlier revisions."""
        return self._traced.settled() if "_traced" in vars(self) else self._earlier

    def release(self) -> None:
        """Frees the arrays kept for the next view, except for the summary of a long trace."""
        vars(self).pop("records", None)
        if not self._is_long:
            vars(self).pop("_traced", None)
            self._earlier = None

    @cached_property
    def records(self) -> Records:
        return Records(self._run, self._models)

    @cached_property
    def _traced(self) -> TracedNorms:
        return self._summarised()

    def _summarised(self) -> TracedNorms:
        earlier, self._earlier = self._earlier, None
        return TracedNorms(self.trace, self.alone, earlier)

    @property
    def last(self) -> int:
        return max([*self.records.steps[-1:].tolist(), *self.trace.steps[-1:].tolist()], default=0)

    @cached_property
    def untraced(self) -> Mask:
        """Which logged steps the trace does not show."""
        return ~np.isin(self.records.steps, self.trace.steps[~overflowed(self.trace)])

    @cached_property
    def alone(self) -> list[int]:
        """The steps that deserve a column each: the first non-finite one, and those of findings."""
        traced = self.trace.steps[self.trace.any_nonfinite & ~self.trace.skipped]
        logged = self.records.steps[self.records.nonfinite(GRADIENT).any(axis=1)]
        first = sorted([*traced[:1].tolist(), *logged[:1].tolist()])[:1]
        return list(dict.fromkeys([*first, *self._marked]))

    @cached_property
    def clipped(self) -> Mask:
        """Which logged steps have gradients that clipping had changed when they were read."""
        trace, records = self.trace, self.records
        is_cut = trace.clip < CLIPPED_BELOW
        clipped = np.isin(records.steps, trace.steps[is_cut])
        # With a NaN the factor is unknown, and clipping carries the NaN to every tensor.
        spoilt = np.isin(records.steps, trace.steps[trace.any_nonfinite])
        if is_cut.any():
            clipped |= spoilt
        elif spoilt.any():
            first = trace.at_steps(records.steps[spoilt][:1]).nonfinite.any(axis=0)
            is_spread = records.nonfinite(GRADIENT)[spoilt][0].sum() > first.sum()
            clipped |= spoilt & is_spread
        return np.asarray(clipped & (records.moments != "backward"))

    def names(self, kind: str) -> list[str]:
        """The tensors of which a record or the trace has a value, and the `unreached`."""
        return self._gradients if kind == GRADIENT else self.records.names[kind]

    @cached_property
    def unreached(self) -> list[str]:
        """The trainable tensors that never had a gradient."""
        models, valued = self._run.grid().models, set(self._valued)
        return [n for n in self._run.unreached if models[n] in self._models and n not in valued]

    @cached_property
    def _gradients(self) -> list[str]:
        shown = {*self._valued, *self.unreached}
        return merged_order([[n for n in self._run.grid().names if n in shown], self._valued])

    @cached_property
    def _valued(self) -> list[str]:
        seen = ~np.isnan(self._traced.summary.norm.high).all(axis=0)
        traced = [name for name, is_seen in zip(self.trace.names, seen) if is_seen]
        return merged_order([self.records.names[GRADIENT], traced])

    def cells(self, metric: str, window: Window, most: int) -> Cells:
        """A metric by `names`: from the trace where that has it, and else from the records."""
        kind = METRICS[metric][0]
        names, recorded = self.names(kind), self.records.names[kind]
        if metric not in TRACED_METRICS or not len(self.trace):
            return self.logged(metric, window, most).series(places_of(names, recorded))
        cells = self.traced(metric, names, window, most)
        untraced = self.untraced[:, None] | ~np.isin(recorded, self.trace.names)
        if untraced.any():
            logged = self.logged(metric, window, most, untraced).series(places_of(names, recorded))
            cells = Cells.joined([cells, logged])
            cells = cells.reduced(reaching_back(cells.firsts, window), most, self.alone)
        return cells.narrowed()

    def logged(self, metric: str, window: Window, most: int, shown: Mask | None = None) -> Cells:
        """A metric by the records' names, from them alone and only where they are `shown`."""
        kind, statistic = METRICS[metric]
        steps, values = self.records.steps, self.records.stat(statistic, kind)
        nonfinite = self.records.nonfinite(kind)
        if shown is None:
            cells = Cells.of(steps, values, nonfinite).at(self.records.drawn(kind))
        else:
            cells = Cells.of(steps, np.where(shown, values, np.nan), nonfinite & shown)
            cells = cells.at(np.flatnonzero(shown.any(axis=1)))
        return cells.reduced(reaching_back(cells.firsts, window), most, self.alone).narrowed()

    def traced(self, metric: str, names: list[str], window: Window, most: int) -> Cells:
        """One of TRACED_METRICS before clipping. An RMS needs a record, for the tensor's size."""
        if window[0] <= self.last:
            window = reaching_back(self.trace.steps, window)
        norms = self._traced.within(window, most)
        cells = norms.change if metric == "change" else norms.norm
        cells = cells.series(places_of(names, self.trace.names))
        if metric == "rms":
            return cells.scaled(
                np.array([self.records.sizes.get(n, np.nan) for n in names]) ** -0.5
            )
        return cells
