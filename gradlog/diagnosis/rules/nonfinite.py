"""NaN or inf in the gradients or the loss. `gradlog.diagnosis.origin` says where it was made."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradlog.diagnosis.episode import EXPLODING
from gradlog.diagnosis.finding import ERROR, WARNING, Finding
from gradlog.diagnosis.history import History, Mask, finite, once
from gradlog.diagnosis.loss.nonfinite import CAUSES, Culprit
from gradlog.diagnosis.origin import held_by, locate, news_of_input, step_of
from gradlog.diagnosis.rises import episodes
from gradlog.diagnosis.rule import Item, WarningContext
from gradlog.diagnosis.rules.exploding import huge, rise_in_records
from gradlog.diagnosis.rules.skipping import SKIPPED_UPDATE
from gradlog.format.nonfinite import FORWARD, NonFiniteEvidence
from gradlog.format.observations import NAN_LOSS
from gradlog.format.record import ACTIVATION, GRADIENT, WEIGHT, Record
from gradlog.wording import counted

_REFUSED = (
    "The source cannot be told: other tensors have no histogram at this step, and add_histogram "
    "refuses one that is all NaN."
)


def shows_nonfinite(item: Item) -> bool:
    if isinstance(item, Record):
        return bool(item.origin or item.table.nonfinite[item.layout.rows_of(GRADIENT)].any())
    return isinstance(item, NonFiniteEvidence) and not item.was_left_out


def was_left_out(item: Item) -> bool:
    return isinstance(item, NonFiniteEvidence) and item.was_left_out


def nonfinite(history: History) -> list[Finding]:
    if growth := growth_into_overflow(history):
        what = "The gradients exploded" if growth.kind == EXPLODING else "The run diverged"
        advice = f"{what} first, from step {growth.step}. {growth.advice}"
        return [replace(each, advice=advice) for each in _located(history)]
    return _located(history)


def left_out(history: History) -> list[Finding]:
    """NaN or inf that the option `skip` kept from the weights."""
    if not (found := list(filter(was_left_out, history.nonfinite_facts))):
        return []
    finding = _finding(history, found)
    return [replace(finding, severity=WARNING, message=f"{finding.message} {SKIPPED_UPDATE}")]


def nan_loss(history: History) -> list[Finding]:
    """A loss that was NaN while the gradients were finite."""
    trace, seen = history.trace, {each.step: each for each in history.observations(NAN_LOSS)}
    is_nan = trace.has_loss & np.isnan(trace.loss) & ~trace.skipped & ~trace.any_nonfinite
    steps = sorted({*seen, *(trace.steps[is_nan].tolist() if trace.names else ())})
    if not steps or any(error.step <= steps[0] for error in _located(history)):
        return []
    when = f"step {steps[0]}" if history.is_live or len(steps) == 1 else f"{len(steps):,} steps"
    message = f"The loss was NaN at {when}, and the gradients were finite."
    advice = "Check for a batch whose labels are all ignored, or for a mean of no values."
    values = seen[steps[0]].values if steps[0] in seen else {}
    found = Culprit(values.get("cause", ""), values.get("is_seen", False))
    if found.cause in CAUSES:
        message, advice = f"{message} {found.sentence('The NaN')}", CAUSES[found.cause].advice
    evidence = {
        "nans": 0,
        "infs": 0,
        "bad_steps": len(steps),
        "source_known": False,
        "source_seen": found.is_seen,
    }
    details = steps[0], (), message, advice, evidence
    return [history.finding("nonfinite", WARNING, *details, phase=FORWARD)]


def warning(finding: Finding, context: WarningContext) -> str:
    """It gives the step at which the gradients showed it, which follows a bad update's."""
    found = _first_account(context.history)
    origin = locate(found)
    name, where = origin.name or context.history.model, ""
    if name:
        where = (
            f", as far as {name!r}" if origin.name and not origin.is_placed else f", in {name!r}"
        )
    hint = ""
    if origin.has_cure:
        hint = f" {origin.advice}"
    elif not (context.has_guard or origin.is_placed):
        hint = " guard=True checks each layer."
    return (
        f"non-finite gradients (NaN or inf) at step {found[0].step}{where}. "
        f"{origin.explanation}{hint} {context.for_more}"
    )


@once
def growth_into_overflow(history: History) -> Finding | None:
    """The growth that ran straight into the first NaN or inf, if any did."""
    if not (errors := _located(history)):
        return None
    traced_steps = history.trace.steps[~history.trace.any_nonfinite]
    last = max(traced_steps[-1:].tolist() + finite(history).steps[-1:].tolist(), default=0)
    if errors[0].step < last or huge(history):
        return None
    growing = [each for each in rise_in_records(history) if each.evidence["peak_step"] == last]
    growing += [each.finding for each in episodes(history) if each.is_ongoing]
    return next((each for each in growing if each.reaches(WARNING)), None)


def _first_account(history: History) -> list[NonFiniteEvidence]:
    # Of the accounts of one step, the logger's own says the most and a record's the least.
    own = [each for each in history.nonfinite_facts if not each.was_left_out]
    accounts = [own, _traced_facts(history), _record_facts(history)]
    return min(filter(None, accounts), key=lambda facts: facts[0].step, default=[])


@once
def _located(history: History) -> list[Finding]:
    if not history.logged.any():  # a probe of a frozen model has only its layers
        history = history.of_kind(ACTIVATION)
    return [_finding(history, found)] if (found := _first_account(history)) else []


def _finding(history: History, found: list[NonFiniteEvidence]) -> Finding:
    bad, traced = history.bad_steps, _bad_rows(history)
    first, origin = found[0], locate(found)
    if history.from_histograms and _lacks_histograms(history, first.step):
        origin = origin._replace(explanation=_REFUSED, is_placed=False)
    nans = infs = np.nan if history.from_histograms else 0
    what = "NaN or infinite values"
    for place in np.flatnonzero((history.steps == first.step) & history.nonfinite.any(axis=1)):
        # A record from after clipping holds more of them than backward made.
        if (
            not history.from_histograms
            and history.named(history.nonfinite[place]) == first.gradients
        ):
            nans, infs = int(np.nansum(history.nans[place])), int(np.nansum(history.infs[place]))
            what = _counts_in_words(nans, infs) or what
    affected, step = first.gradients, step_of(first, origin)
    message = f"{origin.explanation} They were gone by the time of the update."
    if affected:
        share = f"{len(affected):,} of {counted(len(first.tensors), 'tensor')}"
        share = "the only tensor" if len(first.tensors) == 1 else share
        when = "" if step == first.step else f" at step {first.step}"
        message = f"{what} in {share}{when}. {origin.explanation}"
    evidence = {
        "nans": nans,
        "infs": infs,
        "bad_steps": len(
            np.union1d(history.steps[bad], [first.step, *history.trace.steps[traced]])
        ),
        "source_known": origin.is_placed,
        "source_seen": origin.is_seen,
        "input_held": bool(first.input_held),
    }
    tensors: tuple[str, ...] = ()
    # A tensor that only has it too is not to blame.
    if (name := origin.name if origin.is_placed else None) is not None:
        tensors = affected if name in affected else (name, *affected)
    details = tensors, message, origin.advice, evidence, name, origin.phase
    return history.finding("nonfinite", ERROR, step, *details)


def _counts_in_words(nans: int, infs: int) -> str:
    counts = {"NaN value": nans, "infinite value": infs}
    return " and ".join(counted(count, noun) for noun, count in counts.items() if count)


def _lacks_histograms(history: History, step: int) -> bool:
    return bool((history.ever_logged & ~history.logged[history.steps == step]).any())


def _bad_rows(history: History) -> Mask:
    """The updates with non-finite gradients, other than the overflows that a scaler handled."""
    trace = history.trace
    return trace.any_nonfinite & ~(trace.skipped & (trace.loss_scale >= 1)) & ~trace.left_out


def _traced_facts(history: History) -> list[NonFiniteEvidence]:
    if not (bad := _bad_rows(history)).any():
        return []
    trace, row = history.trace, int(bad.argmax())
    own = trace.at_steps(trace.steps[row : row + 1])
    place = int(np.searchsorted(own.parts, trace.parts[row]))
    nonfinite, names = own.nonfinite[place], np.array(own.names, object)
    facts = NonFiniteEvidence(
        int(trace.steps[row]),
        tensors=tuple(names[nonfinite | ~np.isnan(own.norm[place])]),
        gradients=tuple(names[nonfinite]),
        before_clipping=True,
        loss_is_finite=bool(np.isfinite(trace.loss[row])) if trace.has_loss[row] else None,
        guessed=tuple(history.origins.get(int(trace.steps[row]), ())),
        input_held=_new_in_input(history, row),
    )
    return [facts]


def _new_in_input(history: History, row: int) -> str | None:
    trace = history.trace
    is_seen = ~np.isnan(trace.batch_size)
    earlier = trace.input_absmax[:row][(is_seen & ~trace.any_nonfinite)[:row]]
    harmless = set(map(held_by, earlier[~np.isfinite(earlier)].tolist()))
    return news_of_input(held_by(trace.input_absmax[row]), harmless) if is_seen[row] else None


def _record_facts(history: History) -> list[NonFiniteEvidence]:
    if not (bad := history.bad_steps).any():
        return []
    place = int(bad.argmax())
    step, weights = int(history.steps[place]), history.of_kind(WEIGHT)
    has_gap = place and step - history.steps[place - 1] > 1
    facts = NonFiniteEvidence(
        step,
        tensors=history.named(history.logged[place]),
        gradients=history.named(history.nonfinite[place]),
        weights=weights.named(weights.nonfinite[place]) if weights.logged[place].any() else None,
        last_finite_step=int(history.steps[place - 1]) if has_gap else None,
        guessed=tuple(history.origins.get(step, ())),
    )
    layers = history.of_kind(ACTIVATION)
    if not (facts.weights or locate([facts]).is_placed) and layers.nonfinite[place].any():
        # Clipping does not reach the gradients at the layers' outputs.
        seen = layers.named(layers.logged[place]), layers.named(layers.nonfinite[place])
        if locate([NonFiniteEvidence(step, tensors=seen[0], gradients=seen[1])]).is_placed:
            facts = replace(facts, guessed=seen[1][-1:])
    return [facts]
