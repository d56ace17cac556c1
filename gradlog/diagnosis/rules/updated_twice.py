"""Tensors that two optimizers update from one gradient."""

from __future__ import annotations

from gradlog.diagnosis.finding import WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.diagnosis.phrases import some_tensors
from gradlog.format.observations import UPDATED_TWICE

_ADVICE = (
    "Give each tensor to one optimizer. One of them was probably made from all of "
    "model.parameters()."
)


def updated_twice(history: History) -> list[Finding]:
    seen = history.observations(UPDATED_TWICE)
    if not seen:
        return []
    values = seen[0].values
    tensors, (first, second) = seen[0].qualified(values["tensors"]), values["optimizers"]
    who = f"{first} optimizers" if first == second else f"optimizers, {first} and {second},"
    message = f"Two {who} both apply the same gradient to {some_tensors(tensors)}."
    return [history.finding("optimizer", WARNING, values["since"], tensors, message, _ADVICE, {})]
