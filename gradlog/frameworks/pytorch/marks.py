"""Tells what has happened to the gradients since backward, without reading their values."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from itertools import compress

from torch import Tensor

from gradlog.capture.model import Selection
from gradlog.format.record import Skip

# For each parameter that has a gradient: that tensor's id and version, and the weight's version.
Marks = dict[str, tuple[int, int, int]]


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    """Private API: version counters tell of in-place changes without a look at the values."""
    return list(map(operator.attrgetter("_version"), tensors))


def marks_of(selection: Selection) -> Marks:
    present = [type(each) is not Skip for each in selection.gradients]
    gradients = list(compress(selection.gradients, present))
    weights = list(compress(selection.parameters, present))
    marks = zip(map(id, gradients), _versions(gradients), _versions(weights))  # type: ignore[arg-type]
    return dict(zip(compress(selection.names, present), marks))


def rewritten(then: Marks, now: Marks) -> list[str] | None:
    """The gradients written to in place. None if one is gone or its weight has been updated."""
    if then == now:
        return []
    written = []
    for name, (gradient, version, weight) in then.items():
        mark = now.get(name)
        if mark is None or (mark[0], mark[2]) != (gradient, weight):
            return None
        if mark[1] != version:
            written.append(name)
    return written


def were_added_to(then: Marks, now: Marks) -> bool:
    pairs = ((mark, now.get(name)) for name, mark in then.items())
    return any(later and later[0] == mark[0] and later[1] > mark[1] for mark, later in pairs)


def edited_alone(then: Marks, now: Marks) -> list[str] | None:
    """None if no gradient has changed; else those that have changed more often than the rest."""
    writes = {}
    for name, (gradient, version, _) in now.items():
        mark = then.get(name)
        writes[name] = version - mark[1] if mark and mark[0] == gradient else sys.maxsize
    if not any(writes.values()):
        return None
    # Clipping and unscaling write to every gradient alike.
    fewest = min(writes.values())
    return [name for name, count in writes.items() if count > fewest]
