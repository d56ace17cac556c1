"""Where a finding leads: the row and the colouring that show it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from gradlog.dashboard.columns import View
from gradlog.diagnosis.carriers import shares_in
from gradlog.diagnosis.finding import Finding
from gradlog.wording import percent

# The panel of the layer view that shows a kind of finding, if it is not the first.
PANELS = {"starved": "slices", "imbalance": "losses"}
# The colourings that show a kind of finding better than the gradients do.
BETTER = {
    "growing": ("output", "attention", "weight"),
    "step_size": ("update_ratio",),
    "mode": ("output",),
}
OF_GRADIENTS, OF_MODULES = ("rms", "norm", "hidden"), ("output", "attention")
# This many of a finding's later spikes get a column of their own, and exact figures in a page.
MOST_EXACT = 20


def row_of(finding: Finding, rows: Mapping[str, Sequence[str]]) -> View:
    """A layer and its metric, or nothing. `rows` has the names that each logged metric shows."""
    for name, metrics in _candidates(finding, rows.get("norm", ())):
        for metric in metrics:
            if name in rows.get(metric, ()):
                return {"layer": name, "metric": metric}
    return {}


def other_places(finding: Finding, link: View, rows: Mapping[str, Sequence[str]]) -> View:
    """What its card leads to besides its own `link`. The `rowless` tensors lead nowhere."""
    shown = set(rows.get(link.get("metric", ""), ()))
    return {
        "carriers": [
            {"name": name, "share": percent(share), "link": link | {"layer": name}}
            for name, share in shares_in(finding.evidence).items()
        ],
        "repeats": [
            {
                "name": each.name,
                "step": each.step,
                "message": f"The gradient norm rose again, to {each.norm:.3g}.",
                "link": link | {"layer": each.name, "step": each.step},
            }
            for each in finding.repeats
        ],
        "rowless": [name for name in finding.tensors if name not in shown],
    }


def _candidates(finding: Finding, gradients: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """What it names, a tensor in that module, the module's output, and what else it affects."""
    metrics = (*BETTER.get(finding.kind, ()), *OF_GRADIENTS)
    yield finding.name, metrics
    yield from ((name, metrics) for name in gradients if name.startswith(f"{finding.name}."))
    yield finding.name, OF_MODULES
    yield from ((name, metrics) for name in finding.tensors)
