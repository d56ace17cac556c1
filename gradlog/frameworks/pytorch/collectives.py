"""Merges the sketches of DTensor shards over their device mesh.

Per mesh dimension a reading takes three all-reduces: placements, counts, and extremes. Partial
gradients and `bins` each add one. Their sizes depend on the parameters alone, so ranks that differ
in which gradients exist still make the same calls.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from gradlog.capture.rows import Entry, Sketch
from gradlog.capture.source import Item
from gradlog.format.record import Skip, skip
from gradlog.format.sketch import SLOTS, Floats
from gradlog.format.table import Table
from gradlog.kernels.pytorch import kernels

REPLICATED, SHARDED, PARTIAL = range(3)
_SUM, _MAX = dist.ReduceOp.SUM, dist.ReduceOp.MAX


class _Axis(NamedTuple):
    """One dimension of a mesh: the ranks along it, and the rows that lie on it."""

    group: Any
    device: str
    dimensions: dict[int, int]  # by row, which dimension of its own mesh this is

    def reduce(self, values: Floats, operation: Any) -> Floats:
        tensor = torch.from_numpy(values).to(self.device)
        dist.all_reduce(tensor, operation, self.group)
        return tensor.cpu().numpy()


def placement_codes(tensor: Any) -> list[int]:
    return [
        REPLICATED
        if size == 1 or each.is_replicate()
        else PARTIAL
        if each.is_partial()
        else SHARDED
        for each, size in zip(tensor.placements, tensor.device_mesh.shape)
    ]


def true_everywhere(value: bool, items: Sequence[Item]) -> bool:
    doubt = np.array([float(not value)])
    for axis in _axes(items):
        doubt = axis.reduce(doubt, _MAX)
    return not doubt[0]


def read_merged(items: Sequence[Item], shards: list[Any], bins: int | None) -> list[Entry]:
    """Each item's whole tensor, on every rank. `shards` holds this rank's values."""
    if not items:
        return []
    axes = _axes(items)
    codes = _agree_on_placements(items, axes)
    for axis, column in zip(axes, codes.T):
        _add_up(axis, items, shards, np.flatnonzero(column == PARTIAL).tolist())
    sharded = [(axis, np.flatnonzero(column == SHARDED)) for axis, column in zip(axes, codes.T)]
    sharded = [(axis, rows) for axis, rows in sharded if len(rows)]

    failure = None
    present = [row for row, shard in enumerate(shards) if shard is not None]
    sums, extremes = np.zeros((len(items), SLOTS + 2)), np.full((len(items), 2), -np.inf)
    try:
        counted, own = kernels.sketch([shards[row] for row in present]).result().dense()
        sums[present], extremes[present] = np.hstack([counted, own[:, 2:]]), own[:, :2] * [-1, 1]
    except Exception as error:  # raised below, once the other ranks no longer wait for this one
        failure = error
    for axis, rows in sharded:
        sums[rows] = axis.reduce(sums[rows], _SUM)  # float64 counts exactly up to 2**53
        extremes[rows] = axis.reduce(extremes[rows], _MAX)
    moments = np.column_stack([extremes * [-1, 1], sums[:, SLOTS:]])
    table = Table.from_dense(sums[:, :SLOTS].astype(np.int64), moments)

    if bins is not None:
        counts = np.zeros((len(items), bins))
        try:
            counts[present] = kernels.sketch_within(
                [shards[r] for r in present], table.min[present], table.max[present], bins
            )
        except Exception as error:
            failure = error
        for axis, rows in sharded:
            counts[rows] = axis.reduce(counts[rows], _SUM)
        table = table.with_bins(counts)
    if failure is not None:
        raise failure
    return [_entry(item, Sketch(table, row)) for row, item in enumerate(items)]


def _axes(items: Sequence[Item]) -> list[_Axis]:
    """In order of first use, which every rank agrees on."""
    axes: dict[Any, _Axis] = {}
    for row, item in enumerate(items):
        mesh = item.parameter.device_mesh
        for dimension, size in enumerate(mesh.shape):
            if size > 1:
                group = mesh.get_group(dimension)
                axis = axes.setdefault(group, _Axis(group, mesh.device_type, {}))
                axis.dimensions[row] = dimension
    return list(axes.values())


def _agree_on_placements(items: Sequence[Item], axes: list[_Axis]) -> Floats:
    """A code per row and axis. A rank without a gradient learns its placement from the others."""
    codes = np.zeros((len(items), len(axes)))
    for column, axis in enumerate(axes):
        for row, dimension in axis.dimensions.items():
            if not isinstance(items[row].value, Skip):
                codes[row, column] = placement_codes(items[row].value)[dimension]
    for axis in axes:
        rows = list(axis.dimensions)
        codes[rows] = axis.reduce(codes[rows], _MAX)
    return codes


def _add_up(
    axis: _Axis, items: Sequence[Item], shards: list[torch.Tensor | None], rows: list[int]
) -> None:
    """Replaces addends by their sum, in one all-reduce. A missing addend is zero."""
    if not rows:
        return
    addends = []
    for row in rows:
        shard, value = shards[row], items[row].value
        if shard is None:
            shard = torch.zeros_like(items[row].parameter.to_local())
        elif not isinstance(value, Skip) and value.placements[axis.dimensions[row]].is_partial(
            "avg"
        ):
            shard = shard / axis.group.size()
        addends.append(shard.flatten())
    flat = torch.cat(addends)
    dist.all_reduce(flat, _SUM, axis.group)
    for row, total in zip(rows, flat.split([len(addend) for addend in addends])):
        shards[row] = total


def _entry(item: Item, sketch: Sketch) -> Entry:
    shape = tuple(item.parameter.shape)
    outcome: Sketch | Skip = sketch
    if not sketch.count and isinstance(item.value, Skip):
        outcome = item.value
    elif sketch.count != math.prod(shape):
        outcome = skip("unreadable", "some ranks have no values for their shard")
    return Entry(item.kind, item.name, outcome, shape, kernels.dtype_name(item.parameter))
