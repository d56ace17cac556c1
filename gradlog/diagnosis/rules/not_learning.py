"""A loss that has not fallen, and the frozen part or the tiny updates that may be why."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.diagnosis.progress import KEPT_LIVE, FirstLosses, Progress, losses_of, progress_of
from gradlog.format.names import module_of
from gradlog.format.observations import SETUP, UNTRAINED, Observed
from gradlog.runs.setups import Setup, setups_of
from gradlog.wording import counted

KIND = "not_learning"

# A suspect that is nearly certain is named after few updates, and any other after many.
FEW_UPDATES, MANY_UPDATES = 10, 100
# A frozen head does little harm if the loss has fallen by this share all the same.
LEARNT = 0.5
# A model that has yet to learn anything needs larger updates than this share of its weights.
TINY_UPDATE = 1e-4
# A classifier only guesses if its loss is within this share of the log of its classes.
GUESSING = 0.05
# A rate is warming up if it ends above where it was at this share of the run.
WARM_UP_SINCE = 0.75
# A live run is judged for this many updates after the logger saw an untrained part.
LIVE_UPDATES = 4 * KEPT_LIVE

_ADAPTER = re.compile(r"lora|adapter", re.IGNORECASE)

_HEAD_ADVICE = (
    "Set requires_grad on the head, and give it to the optimizer. Freeze the model before a new "
    "head is put in, and not after. With peft, set task_type or modules_to_save."
)
_ADAPTER_ADVICE = (
    "Set requires_grad on the adapter, and give it to the optimizer. Freeze the model before the "
    "adapter is added, and not after. With peft, load it with is_trainable=True."
)
_RATE_ADVICE = "Raise the learning rate, or use Adam. About 0.001 to 0.01 of the weights is usual."
_LEVEL_ADVICE = (
    "Nothing, if the model had converged or its targets move. Otherwise try to overfit one batch, "
    "check that inputs and labels belong together, and try other learning rates."
)


def not_learning(history: History) -> list[Finding]:
    seen = history.observations(UNTRAINED)
    if history.is_live and not (seen and _updates(history, seen[-1].step) < LIVE_UPDATES):
        return []
    setups = setups_of(history.observations(SETUP))
    if not setups:
        return []
    found = (_adapter(history, seen[-1], setups) or _head(history, seen, setups)) if seen else []
    return found or ([] if history.is_live else _level(history, setups))


def _adapter(history: History, seen: Observed, setups: Sequence[Setup]) -> list[Finding]:
    names = seen.values["adapters"]
    if not (names and _stays_frozen(names[0], seen, setups)):
        return []
    if _updates(history, seen.step) < FEW_UPDATES:
        return []
    tensors, progress = seen.qualified(names), _progress(history, seen.step)
    message = (
        f"The adapter is frozen while {tensors[0]} and its like are still all zeros, so it adds "
        f"nothing and never will.{_sentence(progress)}"
    )
    details = tensors, message, _ADAPTER_ADVICE, _evidence(progress)
    return [history.finding(KIND, WARNING, seen.step, *details)]


def _head(history: History, looks: Sequence[Observed], setups: Sequence[Setup]) -> list[Finding]:
    # By a later stage, this run itself has trained the rest of the model.
    seen = next(each for each in looks if each.values["head"] == looks[-1].values["head"])
    values, progress = seen.values, _progress(history, seen.step)
    if not (values["head"] and _stays_frozen(values["head"], seen, setups)) or progress is None:
        return []
    if progress.updates < FEW_UPDATES or progress.fall >= LEARNT or _is_resumed(setups[0]):
        return []
    # A model that trains from scratch can learn its way around a head that is fixed on purpose.
    is_stuck = progress.is_level or setups[-1].frozen > setups[-1].trainable
    is_serious = values["is_pretrained"] or (is_stuck and progress.updates >= MANY_UPDATES)
    if not (is_serious or is_stuck):
        return []
    tensors = seen.qualified([values["head"]])
    message = (
        f"The last layer, {module_of(tensors[0]) or tensors[0]}, is frozen, and its weights are as "
        f"an initialisation leaves them.{_sentence(progress)}"
    )
    details = tensors, message, _HEAD_ADVICE, _evidence(progress)
    return [history.finding(KIND, WARNING if is_serious else NOTE, seen.step, *details)]


def _level(history: History, setups: Sequence[Setup]) -> list[Finding]:
    first, last = setups[0], setups[-1]
    progress = _progress(history, first.step)
    if progress is None or progress.updates < MANY_UPDATES or _is_resumed(first):
        return []
    if not progress.is_level or min(progress.first, progress.last) <= 0:
        return []
    updates = counted(progress.updates, "update")
    message = f"The loss has not fallen: it stayed near {progress.last:.3g} for {updates}."
    advice = _LEVEL_ADVICE
    # An adapter that has been trained may be frozen on purpose, so it is only mentioned.
    adapter = next(filter(_ADAPTER.search, last.frozen_by_module), None)
    if adapter and not any(map(_ADAPTER.search, last.trainable_by_module)):
        message, advice = f"{message} The adapter is frozen, as in {adapter}.", _ADAPTER_ADVICE
    severity = NOTE
    if advice is _LEVEL_ADVICE and (ratio := _tiny_updates(history, progress)):
        message += f" An update changes the median weight matrix by only {ratio:.1g} of its size."
        advice, severity = _RATE_ADVICE, WARNING
    return [history.finding(KIND, severity, first.step, (), message, advice, _evidence(progress))]


def _tiny_updates(history: History, progress: Progress) -> float | None:
    """Their highest ratio. A trained model may take tiny ones on purpose, and so may a warm-up."""
    if not (sizes := [each for each in history.sizes if each.ratio > 0]):
        return None
    is_guessing = math.isclose(
        progress.last, math.log(max(sizes[0].last_width, 2)), rel_tol=GUESSING
    )
    rates = np.fmax.reduce(history.trace.lr, axis=1, initial=np.nan)
    is_warming_up = not rates[-1] <= rates[int(len(rates) * WARM_UP_SINCE)]
    ratio = max(each.ratio for each in sizes)
    is_slow = (sizes[0].is_untrained or is_guessing) and not is_warming_up and ratio < TINY_UPDATE
    return ratio if is_slow else None


def _is_resumed(setup: Setup) -> bool:
    """The loss may then have fallen before the log began."""
    return setup.step > 1 or not all(group["fresh"] for group in setup.groups)


def _stays_frozen(name: str, seen: Observed, setups: Sequence[Setup]) -> bool:
    """A later stage may thaw it, and a GAN does at the other network's turn."""
    later = [each for each in setups[:-1] if each.step >= seen.step] + [setups[-1]]
    sizes = [each.frozen_by_module.get(module_of(name), 0) for each in later]
    return 0 < sizes[0] <= min(sizes)


def _updates(history: History, since: int) -> int:
    if history.is_live:
        return history.scans[FirstLosses].last_step + 1 - since
    return int(max([since - 1, *history.steps[-1:], *history.trace.steps[-1:]]) + 1 - since)


def _progress(history: History, since: int) -> Progress | None:
    steps, losses = losses_of(history)
    return progress_of(losses[steps >= since])


def _sentence(progress: Progress | None) -> str:
    if progress is None or progress.updates == 1:
        return ""
    return f" In {progress.updates:,} updates {progress}."


def _evidence(progress: Progress | None) -> dict[str, float]:
    if progress is None:
        return {}
    return {"first_loss": progress.first, "last_loss": progress.last, "updates": progress.updates}
