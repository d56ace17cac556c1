"""Mistakes in the loop that the logger saw for itself."""

from __future__ import annotations

from collections.abc import Sequence

from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.diagnosis.rules.no_gradient import COPY_NAME
from gradlog.format.observations import CLEARED_EARLY, NOT_CLEARED, UNREGISTERED, Values
from gradlog.notices import listed
from gradlog.wording import counted


def is_serious(kind: str, values: Values) -> bool:
    """Whether an observation of a mistake is worth a warning, and not only a note."""
    if kind == CLEARED_EARLY and values["lost_passes"] == values["passes"]:
        return not values["others_arrived"]  # a layer may be held back on purpose
    if kind == CLEARED_EARLY:
        # A method that copies one gradient aside and compares it with the next drops one pass.
        return bool(values["lost_passes"] > 1)
    if kind == UNREGISTERED and not values["remade"]:
        return not (values["are_trained"] or all(map(COPY_NAME.search, values["tensors"])))
    return True


def mistakes(history: History) -> list[Finding]:
    return [finding for kind in KINDS for finding in _of_kind(history, kind)]


def _of_kind(history: History, kind: str) -> list[Finding]:
    """Several optimizers may each show the same mistake."""
    seen = [
        {**each.values, "tensors": each.qualified(each.values["tensors"])}
        for each in history.observations(kind)
    ]
    seen = [values for values in seen if is_serious(kind, values)] or seen
    if not seen:
        return []
    first, tensors = seen[0], tuple(dict.fromkeys(n for each in seen for n in each["tensors"]))
    severity = WARNING if is_serious(kind, first) else NOTE
    message, advice = _MESSAGE_AND_ADVICE[kind](first, tensors)
    counts: dict[str, int] = {key: first[key] for key in ("lost_passes", "passes") if key in first}
    evidence = {**counts, "tensors": len(tensors)}
    return [history.finding(kind, severity, first["since"], tensors, message, advice, evidence)]


def _not_cleared(values: Values, tensors: Sequence[str]) -> tuple[str, str]:
    return (
        f"The gradients of {counted(len(tensors), 'tensor')} were not cleared after their update, "
        "so the next update applied them again.",
        "Call zero_grad() once for each update, on every optimizer or on the whole model.",
    )


def _cleared_early(values: Values, tensors: Sequence[str]) -> tuple[str, str]:
    lost, passes = values["lost_passes"], values["passes"]
    if lost == passes:
        return (
            f"The gradients of {counted(len(tensors), 'tensor')} were cleared between backward "
            "and the update"
            + ("." if values["others_arrived"] else ", so no parameter had a gradient."),
            "Call zero_grad() before backward, or after step().",
        )
    return (
        f"Of an update's first {passes} backward passes, the gradients of {lost} were cleared or "
        "overwritten before the optimizer got them.",
        "To accumulate, call zero_grad() once for each update and not for each micro-batch. In "
        "Gluon, also set grad_req='add'.",
    )


def _unregistered(values: Values, tensors: Sequence[str]) -> tuple[str, str]:
    if shapes := values["remade"]:
        return (
            "Every pass computes with new parameters, which no optimizer ever sees. Their shapes: "
            f"{', '.join(str(tuple(shape)) for shape in shapes[:4])}.",
            "Make each layer once, in __init__, and only call it in forward.",
        )
    if len(tensors) == 1:
        what = "a tensor that is"
        effects = "It gets a gradient and never trains.", "It trains, but is not saved or logged."
    else:
        what = "tensors that are"
        effects = "They get gradients and never train.", "They train, but are not saved or logged."
    return (
        f"The model computes with {what} not among its parameters: {listed(list(tensors))}. "
        f"{effects[bool(values['are_trained'])]}",
        "Keep layers in nn.ModuleList or nn.ModuleDict (in Gluon, a Sequential), not in a plain "
        "list or dict. Assign nn.Parameter(...) itself, not the result of .to() or arithmetic.",
    )


_MESSAGE_AND_ADVICE = {
    CLEARED_EARLY: _cleared_early,
    NOT_CLEARED: _not_cleared,
    UNREGISTERED: _unregistered,
}
KINDS = tuple(_MESSAGE_AND_ADVICE)
