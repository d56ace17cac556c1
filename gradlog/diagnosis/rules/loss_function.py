"""A loss that is put together wrongly. `gradlog.diagnosis.loss.patterns` lists the ways."""

from __future__ import annotations

import functools

from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.diagnosis.loss.matching import CheckedUpdate, Verdict
from gradlog.diagnosis.loss.patterns import PATTERNS, Pattern
from gradlog.format import loss_graph
from gradlog.format.observations import LOSS_GRAPH, Observed

# What may be chance has to show in so many checks, and in this share of all so far.
FEWEST_SIGHTINGS, USUAL_SHARE = 4, 0.75
# Any other pattern has to show in so many checks, among so many in a row.
REPEATED, IN_A_ROW = 2, 3

# A step, and what a pattern's test made of it.
_Seen = tuple[int, Verdict]


def loss_function(history: History) -> list[Finding]:
    observations = history.observations(LOSS_GRAPH)
    steps = [each.step for each in observations]
    verdicts = [_verdicts(each, each.step - steps[0]) for each in observations]
    found = (
        _finding(history, pattern, list(zip(steps, own)))
        for pattern, own in zip(PATTERNS, zip(*verdicts))
    )
    return list(filter(None, found))


@functools.lru_cache(512)  # a growing log is judged again and again
def _verdicts(observed: Observed, age: int) -> tuple[Verdict, ...]:
    values = observed.values
    passes = list(map(loss_graph.unpack, values["passes"]))
    update = CheckedUpdate(age, passes, values["weighted_alike"])
    return tuple(pattern.test(update) for pattern in PATTERNS)


def _finding(history: History, pattern: Pattern, seen: list[_Seen]) -> Finding | None:
    first = _first_of_most if pattern.may_be_chance else _first_repeated
    if (step := first(seen, {WARNING, NOTE})) is None:
        return None
    severity = NOTE if first(seen, {WARNING}) is None else WARNING
    evidence = {
        "checks": len(seen),
        "sightings": sum(verdict is not None for _, verdict in seen),
        "makes_nan": pattern.makes_nan,
        "weakens_gradients": pattern.weakens_gradients,
    }
    details = step, (), pattern.message, pattern.advice, evidence
    return history.finding("loss_function", severity, *details)


def _first_repeated(seen: list[_Seen], verdicts: set[str]) -> int | None:
    """One odd batch, such as an epoch's last, makes no pattern."""
    for first in range(len(seen)):
        steps = [step for step, verdict in seen[first : first + IN_A_ROW] if verdict in verdicts]
        if len(steps) >= REPEATED:
            return steps[0]
    return None


def _first_of_most(seen: list[_Seen], verdicts: set[str]) -> int | None:
    steps: list[int] = []
    for checks, (step, verdict) in enumerate(seen, 1):
        if verdict in verdicts:
            steps.append(step)
        if len(steps) >= max(FEWEST_SIGHTINGS, USUAL_SHARE * checks):
            return steps[0]
    return None
