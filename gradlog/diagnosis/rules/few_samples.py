"""Batch norm over too few samples."""

from __future__ import annotations

import math

import numpy as np

from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History
from gradlog.diagnosis.rule import Item
from gradlog.format.observations import SETUP, Observed
from gradlog.format.record import OUTPUT, Layout, Record
from gradlog.runs.setups import TRAIN, setups_of
from gradlog.wording import counted

KIND = "mode"

# These count the values of one channel. One image is enough if it has many positions.
TOO_FEW, FEW = 3, 7
# In a batch of at most the first number of rows, the second number of values is too few.
TINY_BATCH, TOO_FEW_IN_TINY_BATCH = 2, 8
# A short last batch is no habit.
FEWEST_STEPS, LEAST_SHARE = 3, 0.8
# Reading a record costs the worker time, so live only those of the first steps are, and only if
# they have a small output. Most of them must have one.
LIVE_STEPS, FEWEST_LIVE_STEPS = 10, 8

_ADVICE = (
    "Use larger batches; accumulating gradients does not help batch norm. Otherwise use GroupNorm "
    "or LayerNorm, SyncBatchNorm over several devices, or keep pretrained batch norms in eval mode."
)


def reads(item: Item) -> bool:
    if isinstance(item, Record):
        return item.step < LIVE_STEPS and item.layout.derived(_has_small_output)
    return isinstance(item, Observed) and item.kind == SETUP and item.step < LIVE_STEPS


def _has_small_output(layout: Layout) -> bool:
    shapes = (each.shape for each in layout.sketched if each.kind == OUTPUT and len(each.shape) > 1)
    return any(math.prod(shape) <= TOO_FEW_IN_TINY_BATCH * shape[1] for shape in shapes)


def few_samples(history: History) -> list[Finding]:
    setups = setups_of(history.observations(SETUP)[-1:])
    layers = {s.qualified(n) for s in setups for n in s.batch_norms if s.modes.get(n) == TRAIN}
    if not layers:
        return []
    outputs = history.of_kind(OUTPUT)
    found, fewest = [], FEWEST_LIVE_STEPS if history.is_live else FEWEST_STEPS
    for column, (name, shape) in enumerate(zip(outputs.names, outputs.shapes)):
        logged = outputs.logged[:, column]
        if name in layers and len(shape) > 1 and shape[1] and logged.sum() >= fewest:
            # The shape is of one step only, so the counts say what was usual.
            per_channel = outputs.count[logged, column] / shape[1]
            usual = float(np.quantile(per_channel, LEAST_SHARE, method="higher"))
            found.append((usual, usual / (math.prod(shape[2:]) or 1), name, logged))
    if not found:
        return []
    values, rows, name, logged = min(found, key=lambda each: each[0])
    is_serious = values <= (TOO_FEW_IN_TINY_BATCH if rows <= TINY_BATCH else TOO_FEW)
    if not (is_serious or values <= FEW):
        return []
    message = (
        f"The batch norm {name} normalises each channel over {counted(round(values), 'value')}, "
        f"from {counted(max(round(rows), 1), 'sample')}. Its statistics are mostly noise, and "
        "differ from those that eval mode will use."
    )
    details = (), message, _ADVICE, {"values": values, "samples": rows}
    step = outputs.steps[logged.argmax()]
    return [history.finding(KIND, WARNING if is_serious else NOTE, step, *details, name=name)]
