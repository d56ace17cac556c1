"""An optimizer that never steps, beside one that does."""

from __future__ import annotations

from gradlog.diagnosis.finding import WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.diagnosis.phrases import some_tensors
from gradlog.format.observations import UNUSED_OPTIMIZER

# The steps into a launch at which the logger looks. A live warning waits for the last, since it
# cannot be taken back if the optimizer was only to begin late.
LOOKS_AT = 10, 50

_ADVICE = (
    "Call step() and zero_grad() on each optimizer. If this one is to begin later, freeze its "
    "tensors until then."
)


def unused_optimizer(history: History) -> list[Finding]:
    seen = history.observations(UNUSED_OPTIMIZER)
    if not seen:
        return []
    values = seen[-1].values
    tensors, steps = seen[-1].qualified(values["tensors"]), seen[-1].step - values["since"]
    if history.is_live:
        if steps < LOOKS_AT[-1]:
            return []
    elif not set(tensors).isdisjoint(
        history.named(history.logged[history.steps >= values["since"]].any(axis=0))
    ):
        return []
    message = (
        f"An optimizer, {values['optimizer']}, has never stepped, while another has. So nothing "
        f"uses the gradients of {some_tensors(tensors)}."
    )
    return [history.finding("optimizer", WARNING, values["since"], tensors, message, _ADVICE, {})]
