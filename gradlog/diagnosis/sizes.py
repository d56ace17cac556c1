"""A few figures for each logged step on the size of outputs, weights and updates.

They are made in the same way from a log and from a record that has just been written, and are small
enough for a live run to keep.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradlog.format.names import SHARD, is_bias, layer_of
from gradlog.format.record import (
    ATTENTION,
    GRADIENT,
    OUTPUT,
    UPDATE,
    UPDATE_SAMPLE,
    WEIGHT,
    WEIGHT_SAMPLE,
    Layout,
    Record,
)
from gradlog.format.sketch import Floats, Ints

# A tensor's update is worth naming at this share of its size.
LARGE_UPDATE = 0.5
# A live run keeps the sizes of this many latest records.
KEPT_LIVE = 64
# An output with fewer values in a row may be a head, which is as large as its targets.
WIDE = 16
# An output with this many axes is a batch of images.
IMAGE_AXES = 4

Names = tuple[str, ...]


class Peak(NamedTuple):
    size: float = math.nan
    name: str = ""


class Sizes(NamedTuple):
    """A size is an RMS. It is NaN if the step lacks it."""

    step: int
    first: Peak  # of the layers that have parameters; the first to make an image, if any does
    first_axes: int
    highest: Peak  # of the wide outputs
    heads: float  # the highest of the others, and of the final one
    final: float
    last: Peak  # the spread around its mean, of the last layer that has parameters
    last_width: int
    logits: Peak
    largest_logit: Peak
    matrices: int
    growth: float  # of the median matrix since the first logged step
    ratio: float  # of the median matrix's update to its weights
    large: tuple[Peak, ...]  # the ratios of the matrices whose updates are large
    # Nothing is frozen, and the scales of its normalisations are as they are made. None if it has
    # no such scale.
    is_untrained: bool | None


class Moments(NamedTuple):
    """Of one kind of tensor at one step."""

    rms: Floats
    mean: Floats
    absmax: Floats


class Shape:
    """What the figures need to know of a model's tensors, given in the order of their moments."""

    def __init__(
        self,
        shapes: dict[str, tuple[int, ...]],
        frozen: bool,
        parameters: Sequence[str],
        weights: Names,
        outputs: dict[str, tuple[int, ...]],
        attention: Sequence[str],
    ) -> None:
        self.weights, self._outputs, self._attention = weights, [*outputs], attention
        layers = {layer_of(name) or "output" for name in parameters}
        own_shapes = [*outputs.values()]
        self._layers = [at for at, name in enumerate(outputs) if name in layers]
        # A time embedding or a text tower may run before the layer that gets the image.
        images = (at for at in self._layers if len(own_shapes[at]) >= IMAGE_AXES)
        self._first = next(images, next(iter(self._layers), None))
        self._first_axes = 0 if self._first is None else len(own_shapes[self._first])
        self._last_width = math.prod([(), *outputs.values()][-1][-1:])
        self._is_wide = np.array([math.prod(each[1:]) >= WIDE for each in outputs.values()], bool)
        own = np.array(
            [0 if is_bias(name) else len(shapes.get(name, ())) for name in weights], np.int64
        )
        self._matrices, self._scales = np.flatnonzero(own > 1), np.flatnonzero(own == 1)
        self._has_frozen = frozen

    def sizes(
        self,
        step: int,
        first_weights: Floats,
        weights: Floats,
        updates: Floats,
        outputs: Moments,
        logits: Moments,
    ) -> Sizes:
        own, moves, scales = weights[self._matrices], updates[self._matrices], weights[self._scales]
        start = first_weights[self._matrices]
        # A tensor that starts at or near zero, such as LoRA's B, is judged against a typical one.
        typical = _median(own[own > 0])
        # Updates that are too large soon inflate the weights, so one is judged by its first size.
        alone = moves / np.maximum(start, typical)
        large = np.flatnonzero(alone >= LARGE_UPDATE).tolist()
        first = last = Peak()
        if self._first is not None:
            first, at = Peak(outputs.rms[self._first], self._outputs[self._first]), self._layers[-1]
            spread = np.sqrt(max(outputs.rms[at] ** 2 - outputs.mean[at] ** 2, 0.0))
            last = Peak(spread, self._outputs[at])
        seen = outputs.rms >= 0
        final = [math.nan, *outputs.rms[seen]][-1]
        heads = outputs.rms[seen & ~self._is_wide].max(initial=final)
        is_untrained = bool(np.isin(scales, (0, 1)).all()) if len(scales) else None
        return Sizes(
            step,
            first,
            self._first_axes,
            _peak(np.where(self._is_wide, outputs.rms, np.nan), self._outputs),
            heads,
            final,
            last,
            self._last_width,
            _peak(logits.rms, self._attention),
            _peak(logits.absmax, self._attention),
            int((moves >= 0).sum()),
            _median(own / np.maximum(start, _median(start[start > 0]))),
            _median(moves / np.maximum(own, typical)),
            tuple(Peak(alone[at], self.weights[self._matrices[at]]) for at in large),
            False if self._has_frozen else is_untrained,
        )


def _median(values: Floats) -> float:
    known = np.sort(values[values >= 0])
    return float(known[len(known) // 2]) if len(known) else math.nan


def _peak(values: Floats, names: Sequence[str]) -> Peak:
    if not (values >= 0).any():
        return Peak()
    return Peak(float(np.nanmax(values)), names[int(np.nanargmax(values))])


class LiveSizes:
    """Those of a launch's first record and of its latest."""

    def __init__(self) -> None:
        self._first: list[Sizes] = []
        self._latest: deque[Sizes] = deque(maxlen=KEPT_LIVE)
        self._starts: dict[Names, Floats] = {}

    def all(self) -> list[Sizes]:
        return [*self._first, *self._latest]

    @np.errstate(all="ignore")
    def add(self, record: Record) -> bool:
        """False if it has no sizes."""
        shape, (weights, updates, *others) = record.layout.derived(_described)
        if record.when == "manual" or not (len(weights) or len(others[0])):
            return False
        own = self._latest if self._latest else self._first
        if own and own[-1].step == record.step:  # another optimizer has added to the record
            own.pop()
        elif own and own[-1].step > record.step:
            self._first, self._starts = [], {}
            self._latest.clear()
        table = record.table
        rms, absmax = np.sqrt(table.sum_squares / table.finite), abs(table.moments[:, :2]).max(1)
        moments = (Moments(rms[at], table.sum[at] / table.finite[at], absmax[at]) for at in others)
        if len(self._starts) > KEPT_LIVE:
            self._starts.clear()
        start = self._starts.setdefault(shape.weights, rms[weights])
        sizes = shape.sizes(record.step, start, rms[weights], rms[updates], *moments)
        (self._latest if self._first else self._first).append(sizes)
        return True


def _described(layout: Layout) -> tuple[Shape, list[Ints]]:
    """With the rows of the weights, updates, outputs and logits."""
    row = {each[:2]: at for at, each in enumerate(layout.sketched)}
    named = {
        kind: {e.name: e.shape for e in layout.sketched if e.kind == kind}
        for kind in (GRADIENT, UPDATE, UPDATE_SAMPLE, OUTPUT, ATTENTION)
    }
    kinds = (WEIGHT, UPDATE) if named[UPDATE] else (WEIGHT_SAMPLE, UPDATE_SAMPLE)
    weights = [name for name in named[kinds[1]] if (kinds[0], name) in row]
    listed = [each for each in layout.entries if each.kind == GRADIENT]
    frozen = any(each.skip and each.skip.code == "frozen" for each in listed)
    parameters = [SHARD.sub("", each.name) for each in listed]
    lists = weights, weights, named[OUTPUT], named[ATTENTION]
    rows = [
        np.array([row[kind, name] for name in names], np.int64)
        for kind, names in zip((*kinds, OUTPUT, ATTENTION), lists)
    ]
    details = parameters, tuple(weights), named[OUTPUT], [*named[ATTENTION]]
    return Shape(named[GRADIENT], frozen, *details), rows
