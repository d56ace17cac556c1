"""How much each micro-batch of an update counts, and over how many labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradlog.format.loss_graph import REDUCTIONS, VIEWS, Graph, Operation

# Micro-batches count the same if their weights are within this share of each other.
ALIKE = 0.01

_SCALINGS = "mul", "div", "div_by_count"


class Term(NamedTuple):
    """A loss that is one cross-entropy, scaled."""

    labels: int
    places: int  # with a label or without
    weight: float  # of all its labels together. NaN in a log, which holds no factors


def only_term(graph: Graph) -> Term | None:
    operation, weight, kept = graph[0], 1.0, None
    while operation.name != "nll":
        name, operands = operation.name, operation.operands
        if len(operands) != 1:
            return None
        if "kept" in operation.facts:
            kept = operation.facts["kept"]
        elif name in _SCALINGS:
            factor = operation.factor or math.nan
            weight *= factor if name == "mul" else 1 / factor
        elif name == "mean":
            weight /= math.prod(operands[0].shape or ()) or math.nan
        elif name not in VIEWS | REDUCTIONS:
            return None
        operation = operands[0]
    return _term(operation, weight, kept) if "labels" in operation.facts else None


def _term(nll: Operation, weight: float, kept: int | None) -> Term:
    facts = nll.facts
    labels = facts["labels"] if kept is None else min(kept, facts["labels"])
    places = facts["labels"] + facts["ignored"]
    return Term(labels, places, weight if facts["reduction"] == "mean" else weight * labels)


def are_weighted_alike(graphs: Sequence[Graph]) -> bool:
    """Whether each of several passes counts the same, however many labels it has."""
    terms = list(map(only_term, graphs))
    weights = [each.weight for each in terms if each and each.labels]
    return len(weights) > 1 and all(math.isclose(w, weights[0], rel_tol=ALIKE) for w in weights)
