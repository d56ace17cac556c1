"""The first difference of two runs, and how it reads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradlog.diagnosis.difference import circumstances
from gradlog.diagnosis.difference.gaps import BATCH, GRADIENT, LOSS, LR, OUTPUT, WEIGHTS
from gradlog.diagnosis.difference.onset import Event
from gradlog.diagnosis.difference.pair import Pair
from gradlog.wording import counted

_NOUNS = {LR: "learning rate"}


@dataclass(frozen=True)
class Difference:
    """Where two runs part. `str` gives its `message`."""

    step: int
    what: str  # "weights", "batch", "lr", "output", "loss" or "gradient"
    name: str | None  # of a tensor, a module or a parameter group
    model: str | None
    a: float  # the figure in each run; for a batch, its digest
    b: float
    relative: float | None  # their difference as a share of the larger, if they have one
    headline: str
    message: str

    def __str__(self) -> str:
        return self.message


def described(pair: Pair, event: Event, over: Event) -> Difference:
    """`event` is where it began, and `over` where it passed the tolerance."""
    what, values = event.gaps.what, event.gaps.values(event.at)
    column = int(np.argmax(values.gaps > event.limit))
    name, a, b = values.names[column], values.a[column].item(), values.b[column].item()
    if name is not None and what != LR:
        name = pair.a.prefix + name
    has_share = what != BATCH and math.isfinite(a - b)
    relative = abs(a - b) / (max(abs(a), abs(b)) or 1.0) if has_share else None
    step = _step(pair, event)
    whose = f"group {name!r}" if what == LR and name else repr(name or pair.a.model or "")
    subject = _NOUNS.get(what, what) + (f" of {whose}" if name or pair.a.model else "")
    headline = f"At step {step:,} the {subject} {'differ' if what == WEIGHTS else 'differs'}"
    first, second = _figures(a, b, what)
    figures = f"{event.gaps.figure} is {first} in {pair.a.label} and {second} in {pair.b.label}"
    if relative is not None:
        figures += f", {_percent(relative)} apart"
    more = _explanations(pair, event, over)
    message = " ".join([f"{headline}: {figures}.", *more])
    return Difference(step, what, name, pair.a.model, a, b, relative, headline, message)


def _step(pair: Pair, event: Event) -> int:
    is_next = event.gaps.is_after_update
    return pair.step_after(event.place) if is_next else int(pair.steps[event.place])


def _explanations(pair: Pair, event: Event, over: Event) -> Iterator[str]:
    what, step = event.gaps.what, int(pair.steps[event.place])
    yield from circumstances.skips(pair, step)
    if what == WEIGHTS and event.met_at > pair.places[0]:
        yield from circumstances.optimizers(pair, step)
    elif what in (OUTPUT, LOSS, GRADIENT):
        yield from circumstances.modes(pair, step)
    if what == BATCH:
        row = np.searchsorted(pair.traced_places, event.place)
        a, b = (sizes[row] for sizes in pair.traced("batch_size"))
        if a != b:
            rows = counted(int(a), "row")
            yield f"It has {rows} in {pair.a.label} and {b:,.0f} in {pair.b.label}."
    if not event.gaps.is_proof:
        yield "Only that tensor's weights were compared at this step."
    if event.order != over.order and (event.met_at < over.met_at or event.size <= over.limit):
        noun = _NOUNS.get(over.gaps.what, over.gaps.what)
        yield f"The tolerance is first passed at step {_step(pair, over):,}, in the {noun}."


def drift_in_words(pair: Pair, drift: Event) -> str:
    return (
        f"The runs round differently, and by step {_step(pair, drift):,} training had amplified "
        "that beyond the tolerance. From there on only batches, rates and sudden changes count."
    )


def _figures(a: float, b: float, what: str) -> tuple[str, str]:
    """With enough digits to tell them apart. A digest is shown as in the dashboard."""
    if what == BATCH:
        return f"{int(a):016x}"[-8:], f"{int(b):016x}"[-8:]
    digits = next((n for n in range(3, 16) if f"{a:.{n}g}" != f"{b:.{n}g}"), 3) + 1
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def _percent(share: float) -> str:
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"
