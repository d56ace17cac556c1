"""The table of all runs, which static/sweep.js draws."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np

from gradlog.dashboard.story import Line, global_norm
from gradlog.dashboard.views import RunViews, View
from gradlog.diagnosis.outcome import Outcome, outcome_of, worst_first
from gradlog.runs.order import by_name

SPARK_POINTS = 80

# A run gets new views whenever it changes, so its row is worked out once for each revision.
_rows: WeakKeyDictionary[RunViews, tuple[Outcome, View]] = WeakKeyDictionary()


def sweep(runs: Iterable[RunViews]) -> View:
    """A row for each run, the worst first."""
    rows = sorted(map(_row, runs), key=lambda pair: worst_first(pair[0]))
    labels = sorted((row["label"] for row, _ in rows), key=by_name)
    places = {label: place for place, label in enumerate(labels)}
    return {"rows": [view | {"place_by_name": places[row["label"]]} for row, view in rows]}


def _row(views: RunViews) -> tuple[Outcome, View]:
    if views not in _rows:
        row, notes = outcome_of(views.run), views.notes()
        view: View = {key: _spelled(value) for key, value in row.items()}
        link = notes["findings"][0]["link"] if row["findings"] else {}
        # A row that blames no layer opens none.
        view["link"] = {key: link[key] for key in link if key != "layer" or row["layer"]}
        view["scope"] = notes["scope"]
        sparks = ((name, _spark(global_norm(model))) for name, model in views.models.items())
        view["sparks"] = [{"model": name, **spark} for name, spark in sparks if len(spark["steps"])]
        views.release()
        _rows[views] = row, view
    return _rows[views]


def _spelled(value: object) -> object:
    """JSON has no NaN or infinity, and null stands for unknown, so those go as text."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _spark(line: Line) -> View:
    """Keeps the highest norm of each stretch of steps, and its first NaN or inf."""
    known = line.nonfinite | ~np.isnan(line.values)
    steps, norms = line.steps[known], line.values[known]
    finite = np.isfinite(norms)
    heights = np.where(finite, norms, -1.0)
    edges = np.unique(np.arange(SPARK_POINTS + 1) * len(norms) // SPARK_POINTS).tolist()
    kept = set()
    for start, end in itertools.pairwise(edges):
        kept.add(start + int(heights[start:end].argmax()))
        if not finite[start:end].all():
            kept.add(start + int(finite[start:end].argmin()))
    places = sorted(kept)
    return {"steps": steps[places].astype(np.float64), "norms": norms[places]}
