"""The data that the front end draws, the same for the tab and for the page."""

from __future__ import annotations

import base64
import json
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlog.dashboard import links, setups
from gradlog.dashboard.batches import batches
from gradlog.dashboard.columns import View, Window
from gradlog.dashboard.layer import layer
from gradlog.dashboard.model import METRICS, Model, models_of
from gradlog.dashboard.overlay import model_of, overlay
from gradlog.dashboard.reach import brief_records
from gradlog.dashboard.records import SHOWN_KINDS
from gradlog.dashboard.story import norm_by_columns, story
from gradlog.diagnosis.diagnosed import DiagnosedRun
from gradlog.diagnosis.finding import SEVERITIES, UNNAMED, Finding
from gradlog.diagnosis.opening import opening
from gradlog.diagnosis.scope import scope
from gradlog.format.record import GRADIENT, OUTPUT, names_by_reason
from gradlog.runs.setups import Setup

RANKS = {severity: rank for rank, severity in enumerate(reversed(SEVERITIES))}  # a note is 0


class RunViews:
    """The views of one revision of a run."""

    models: dict[str, Model]

    def __init__(self, run: DiagnosedRun, earlier: RunViews | None = None) -> None:
        """The views of an `earlier` revision spare reading a long trace again."""
        self.run = run
        self.revision = run.revision
        self.names = {kind: run.names_of(kind) for kind, _ in METRICS.values()}
        self.names[GRADIENT] = [*(self.names[GRADIENT] or run.trace.names), *run.unreached]
        self._findings = run.findings
        repeats = (each for one in self._findings for each in one.repeats[: links.MOST_EXACT])
        self._marked = [one.step for one in self._findings] + [each.step for each in repeats]
        known = earlier.models if earlier else {}
        # A model that was attached without a name goes by "".
        self.models = {
            name or "": Model(run, [name], self._marked, known.get(name or ""))
            for name in models_of(run)
        }

    def release(self) -> None:
        """Frees the arrays kept for the next view."""
        for kept in "_whole", "_setups":
            vars(self).pop(kept, None)
        for model in self.models.values():
            model.release()

    def overview(self) -> View:
        ranks = [RANKS[finding.severity] for finding in self._findings]
        first, last = self.run.span or (0, 0)
        return {
            "name": self.run.name,
            "revision": self.revision,
            "steps": len(self.run.steps),
            "first": first,
            "last": last,
            "metrics": [metric for metric in METRICS if self._has(metric)],
            "rank": max(ranks, default=0),
            "faults": sum(rank > 0 for rank in ranks),
        }

    def _has(self, metric: str) -> bool:
        from_trace = metric in ("norm", "change") and len(self.run.trace) > 0
        return from_trace or bool(self.run.names_of(METRICS[metric][0]))

    def outline(self) -> View:
        """The models, the user's scalars, the word for an empty cell, and why a metric has none."""
        models = [
            {
                "name": name,
                "last": model.last,
                "has_batches": bool(model.trace.batch.any()),
                "has_trace": len(model.trace) > 0,
                "moments": np.unique(model.records.moments).tolist(),
                "brief": brief_records(model.records, model.trace),
            }
            for name, model in self.models.items()
        ]
        missing = "unknown" if self.run.from_histograms else "not logged"
        return {
            "models": models,
            "scalars": self.run.scalar_tags,
            "scalar_models": list(map(self._model_of, self.run.scalar_tags)),
            "formats": self._formats(),
            "missing": missing,
            "reasons": {"output": list(names_by_reason(self.run.skipped_of(OUTPUT)))},
        }

    def _formats(self) -> list[str]:
        """The number formats in the run. Where no output tells, a loss scale stands for float16."""
        dtypes = {kind: self.run.dtypes_of(kind).values() for kind in SHOWN_KINDS}
        formats = {dtype for own in dtypes.values() for dtype in own if dtype}
        if not dtypes[OUTPUT] and any(notes.loss_scale != 1 for notes in self.run.notes):
            formats.add("float16")
        return sorted(formats)

    def _model_of(self, tag: str) -> str:
        first, *others = self.models
        return model_of(self.run.scalar_points(tag), self.models) if others else first

    def notes(self) -> View:
        """The findings, what they rest on, the setups in brief, and what was skipped, by reason."""
        skipped = names_by_reason(self.run.skipped) | names_by_reason(self.run.skipped_of(OUTPUT))
        return {
            "findings": [self._described(finding) for finding in self._findings],
            "scope": str(scope(self.run)),
            "opening": opening(self.run),
            "setups": list(map(setups.heading, self._setups)),
            "skipped": [{"reason": reason, "names": names} for reason, names in skipped.items()],
        }

    @cached_property
    def _setups(self) -> list[Setup]:
        return self.run.setups

    def setup(self, number: int) -> View:
        """One of those that the notes list."""
        if not 0 <= number < len(self._setups):
            raise ValueError(f"no setup {number}")
        return setups.described(self._setups[number])

    def batches(self, model: str, window: Window, most: int) -> View:
        return batches(self.models[model], window, most)

    def _described(self, finding: Finding) -> View:
        fields = ("kind", "severity", "run", "name", "step", "message", "advice", "tensors")
        described = {field: getattr(finding, field) for field in fields}
        more = {"phase": finding.phase, "rank": RANKS[finding.severity]}
        if finding.name == UNNAMED and finding.is_of_whole_model(self.models):
            more["name"] = "the whole model"
        link = self._link(finding)
        return described | more | {"link": link} | links.other_places(finding, link, self._rows())

    def _rows(self) -> dict[str, list[str]]:
        return {name: self.names[kind] for name, (kind, _) in METRICS.items() if self._has(name)}

    def _link(self, finding: Finding) -> View:
        """The view that shows a finding. One about the whole model may open only its step."""
        link = {"run": self.run.name, "step": finding.step} | self._opened_by(finding)
        if finding.kind in links.PANELS:
            link["panel"] = links.PANELS[finding.kind]
        if len(self.models) > 1:
            named = f"{link.get('layer', finding.name)}/"
            link["model"] = max((m for m in self.models if named.startswith(f"{m}/")), default="")
        return link

    def _opened_by(self, finding: Finding) -> View:
        if finding.is_of_whole_model(self.models):
            return self._holder_of_nan(finding) if finding.kind == "nonfinite" else {}
        skipped = {"layer": finding.name} if finding.name in self.run.grid().column else {}
        return links.row_of(finding, self._rows()) or skipped

    def _holder_of_nan(self, finding: Finding) -> View:
        """It is not to blame, but its layer view has the counts."""
        grid, prefix = self.run.grid(), f"{finding.name}/" if len(self.models) > 1 else ""
        held = grid.nonfinite[self.run.steps == finding.step].any(axis=0)
        own = [name for name, is_held in zip(grid.names, held) if is_held]
        return next(({"layer": name} for name in reversed(own) if name.startswith(prefix)), {})

    def is_sampled(self, kind: str) -> bool:
        """Such a tensor has no layer view but its row of the heat map."""
        return self.run.stored_kind(kind) != kind

    def story(self, model: str, window: Window, most: int) -> View:
        return story(self.models[model], window, most)

    def scalar(self, tag: str, window: Window, most: int) -> View:
        name = self._model_of(tag)
        label = f"steps of {name}" if name and len(self.models) > 1 else ""
        line = overlay(self.run.scalar_points(tag), self.models[name], label)
        return line.view(window, most, self._marked)

    def flow(self, metric: str, window: Window, most: int, model: str | None = None) -> View:
        """A model's heat map, in at most `most` columns.

        With no model it is that of the whole run's records, together with the global norm.
        """
        kind = METRICS[metric][0]
        if model is not None:
            cells = self.models[model].cells(metric, window, most)
            names = self.models[model].names(kind)
            unreached = self.models[model].unreached if kind == GRADIENT else []
            about = {"sampled": self.is_sampled(kind), "unreached": unreached}
            return {"kind": kind, "names": names, **about, **cells.view()}
        whole = self._whole
        if len(self.run.steps):
            names, cells = whole.records.names[kind], whole.logged(metric, window, most)
        else:
            names, cells = whole.names(kind), whole.cells(metric, window, most)
        norm = norm_by_columns(whole, window, cells.lasts)
        return {"kind": kind, "names": names, "norm": norm, **cells.view()}

    @cached_property
    def _whole(self) -> Model:
        first, *others = self.models.values()
        return Model(self.run, models_of(self.run), self._marked) if others else first

    def layer(self, kind: str, name: str, window: Window, most: int, most_figures: int) -> View:
        for model in self.models.values():
            if name in model.names(kind) or (kind == GRADIENT and name in model.trace.names):
                return layer(model, kind, name, window, most, most_figures)
        raise ValueError(f"no {kind} named {name!r}")


def to_json(view: Any) -> str:
    """Arrays travel as bytes, which is smaller than digits and carries NaN and inf."""

    def packed(array: NDArray[Any]) -> View:
        return {"dtype": array.dtype.name, "base64": base64.b64encode(array.tobytes()).decode()}

    return json.dumps(view, default=packed, separators=(",", ":"))
