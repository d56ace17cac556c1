"""The data that the front end draws, the same for the tab and for the page."""

from __future__ import annotations

import base64
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlog.analysis.diagnosed import DiagnosedRun
from gradlog.analysis.findings import SEVERITIES, Finding
from gradlog.analysis.run import joint_norm
from gradlog.analysis.scope import scope
from gradlog.dashboard.columns import Columns, Window
from gradlog.format.record import ACTIVATION, GRADIENT, UPDATE, WEIGHT, names_by_reason
from gradlog.format.sketch import Floats

View = dict[str, Any]

# Each metric's kind of tensor and statistic. static/metrics.js has their labels.
METRICS = {
    "rms": (GRADIENT, "rms"),
    "norm": (GRADIENT, "norm"),
    "absmax": (GRADIENT, "absmax"),
    "zero_share": (GRADIENT, "zero_share"),
    "update_ratio": (UPDATE, "update_ratio"),
    "hidden": (ACTIVATION, "rms"),
    "weight": (WEIGHT, "rms"),
}
FIGURES = ("count", "zeros", "nans", "infs", "min", "max", "mean", "norm", "rms")
RANKS = {severity: rank for rank, severity in enumerate(reversed(SEVERITIES))}  # a note is 0


class RunViews:
    """The views of one revision of a run."""

    def __init__(self, run: DiagnosedRun) -> None:
        self.run = run
        self.revision = run.revision
        self.names = {kind: run.names_of(kind) for kind, _ in METRICS.values()}
        self._findings = run.findings
        self._stats: dict[tuple[str, str], Floats] = {}
        # The charts are laid out by logged step, or by traced step in a run that has no record.
        self._axis = run.steps if len(run.steps) else np.unique(run.trace.steps)

    def _stat(self, metric: str, kind: str) -> Floats:
        if (metric, kind) not in self._stats:
            self._stats[metric, kind] = (
                self.run.stat(metric, kind) if self.names[kind] else np.empty((len(self._axis), 0))
            )
        return self._stats[metric, kind]

    def release(self) -> None:
        """Frees the arrays kept for the next view."""
        self._stats.clear()

    def _nonfinite(self, kind: str) -> NDArray[np.bool_]:
        return self._stat("nans", kind) + self._stat("infs", kind) > 0

    def overview(self) -> View:
        ranks = [RANKS[finding.severity] for finding in self._findings]
        first, last = self.run.span or (0, 0)
        return {
            "name": self.run.name,
            "revision": self.revision,
            "steps": len(self.run.steps),
            "first": first,
            "last": last,
            "metrics": [metric for metric, (kind, _) in METRICS.items() if self.names[kind]],
            "rank": max(ranks, default=0),
            "faults": sum(rank > 0 for rank in ranks),
        }

    def notes(self) -> View:
        """The findings, what they rest on, and the skipped tensors by reason."""
        skipped = names_by_reason(self.run.skipped)
        return {
            "findings": [self._described(finding) for finding in self._findings],
            "scope": str(scope(self.run)),
            "skipped": [{"reason": reason, "names": names} for reason, names in skipped.items()],
        }

    def _described(self, finding: Finding) -> View:
        fields = ("kind", "severity", "run", "name", "step", "message", "advice", "tensors")
        described = {field: getattr(finding, field) for field in fields}
        more = {"phase": finding.phase, "rank": RANKS[finding.severity]}
        return described | more | {"link": self._link(finding)}

    def _link(self, finding: Finding) -> View:
        """The view that shows a finding. One about a module opens a tensor that it affects."""
        # The last column also stands for the steps that were traced after it.
        place = {"run": self.run.name, "step": min([finding.step, *self._axis[-1:].tolist()])}
        inside = (name for name in self.names[GRADIENT] if name.startswith(f"{finding.name}."))
        for name in (finding.name, *inside, *finding.tensors):
            for metric in ("rms", "hidden"):
                if name in self.names[METRICS[metric][0]]:
                    return place | {"layer": name, "metric": metric}
        known = finding.name in self.run.grid().column
        return place | ({"layer": finding.name} if known else {})

    def flow(self, metric: str, window: Window, most: int) -> View:
        """The heat map and the global norm, in at most `most` columns."""
        kind, statistic = METRICS[metric]
        columns = Columns(self._axis, window, most)
        return {
            "kind": kind,
            "names": self.names[kind],
            "norm": self._norm(columns),
            **columns.span,
            **columns.extremes(self._stat(statistic, kind), self._nonfinite(kind)),
        }

    def _norm(self, columns: Columns) -> View:
        """The global norm. A logged step stands for the traced ones since the one before it."""
        high = joint_norm(self._stat("norm", GRADIENT))
        low, nonfinite = high.copy(), self._nonfinite(GRADIENT).sum(axis=1) > 0
        firsts, lasts = self._axis.astype(np.float64), self._axis.astype(np.float64)
        trace = self.run.trace
        # A scaler's overflows are routine, and are not drawn as trouble.
        drawn = ~(trace.skipped & trace.any_nonfinite)
        if drawn.any():
            steps, bad = trace.steps[drawn], trace.any_nonfinite[drawn]
            norms = np.where(bad, np.nan, trace.global_norm[drawn])
            places = np.searchsorted(self._axis[:-1], steps)
            places, starts = np.unique(places, return_index=True)
            high[places], low[places] = (one.reduceat(norms, starts) for one in (np.fmax, np.fmin))
            nonfinite[places] |= np.logical_or.reduceat(bad, starts)
            firsts[places], lasts[places] = steps[starts], np.maximum.reduceat(steps, starts)
        return {
            "high": columns.extremes(high, nonfinite)["high"],
            "low": columns.extremes(low, nonfinite)["low"],
            "firsts": -columns.highest(-firsts),
            "lasts": columns.highest(lasts),
            "traced": bool(drawn.any()),
        }

    def layer(self, kind: str, name: str, window: Window, most: int, most_figures: int) -> View:
        """One tensor's octaves in at most `most` columns, and its most extreme steps' figures."""
        steps, place = self.run.steps, self.names[kind].index(name)
        figures = {metric: self._stat(metric, kind)[:, place] for metric in FIGURES}
        figures["absmax"] = np.maximum(abs(figures["min"]), abs(figures["max"]))
        figures["step"] = steps.astype(np.float64)
        severity = np.where(figures["nans"] + figures["infs"] > 0, np.inf, figures["absmax"])
        peaks = Columns(steps, window, most_figures).peaks(severity)

        exponents, counts = self.run.octaves(name, kind)
        columns = Columns(steps, window, most)
        shares = columns.highest(counts / np.fmax(figures["count"], 1)[:, None])
        return {
            "exponent": int(exponents[0]) if len(exponents) else 0,
            "octaves": len(exponents),
            "shares": shares.astype(np.float32),
            "figures": {metric: values[peaks] for metric, values in figures.items()},
            **columns.span,
        }


def index(runs: list[RunViews], logdir: str, problems: list[str]) -> View:
    return {"logdir": logdir, "problems": problems, "runs": [run.overview() for run in runs]}


def to_json(view: Any) -> str:
    """Arrays travel as bytes, which is smaller than digits and carries NaN and inf."""

    def packed(array: NDArray[Any]) -> View:
        return {"dtype": array.dtype.name, "base64": base64.b64encode(array.tobytes()).decode()}

    return json.dumps(view, default=packed, separators=(",", ":"))
