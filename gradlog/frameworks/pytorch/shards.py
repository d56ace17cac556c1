"""Reads tensors that may be spread over ranks: as labelled shards, or merged into the whole."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from gradlog.capture.model import Model, Selection, Values
from gradlog.capture.reading import Reading
from gradlog.format.record import Skip, skip
from gradlog.frameworks.pytorch import collectives
from gradlog.frameworks.pytorch.collectives import Item


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_first_on_mesh(parameter: Any) -> bool:
    return not (is_dtensor(parameter) and any(parameter.device_mesh.get_coordinate() or ()))


def holders_of(parameter: Any) -> list[int]:
    """One rank for each distinct shard of a DTensor, the mesh's first rank first."""
    codes = collectives.placement_codes(parameter)
    index = tuple(0 if code == collectives.REPLICATED else slice(None) for code in codes)
    ranks: list[int] = parameter.device_mesh.mesh[index].flatten().tolist()
    return ranks


def is_split(parameter: Any) -> bool:
    """Whether this rank holds only a part of it."""
    if is_dtensor(parameter):
        return any(
            code != collectives.REPLICATED for code in collectives.placement_codes(parameter)
        )
    return is_flat_fragment(parameter)


def is_addend(gradient: Any) -> bool:
    return is_dtensor(gradient) and collectives.PARTIAL in collectives.placement_codes(gradient)


def local(tensor: Any) -> torch.Tensor:
    """This rank's values, once any collective that produces them has finished."""
    if is_dtensor(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    is_async = type(tensor).__name__ == "AsyncCollectiveTensor"
    return tensor.wait() if is_async else tensor  # type: ignore[no-any-return]


def is_flat_fragment(parameter: Any) -> bool:
    """Private API: FSDP1 leaves no other trace on the parameters that it has flattened."""
    return getattr(parameter, "_fsdp_flattened", False) is True


def read(
    model: Model, kind: str, selection: Selection, values: Values, bins: int | None
) -> Reading:
    merged, names, own, labelled = [], [], [], set()
    for item in map(Item, selection.names, selection.parameters, values):
        if model.options.all_ranks and _on_mesh(item.parameter):
            merged.append(item)
            continue
        value = item.value
        if is_flat_fragment(item.parameter):
            labelled.add(item.name)
            model.notices.warn(
                "shards",
                "FSDP1 shows only flat fragments of the parameters, so each attached rank logs "
                "its own, as '<name>/shard_rank<r>'. Whole tensors and the global norm are not "
                "logged; they need FSDP2 (fully_shard) and all_ranks=True.",
            )
        elif is_dtensor(value):
            codes = collectives.placement_codes(value)
            if collectives.PARTIAL in codes:
                value = skip("unreadable", "each rank holds an addend; pass all_ranks=True")
            if any(code != collectives.REPLICATED for code in codes):
                labelled.add(item.name)
                model.notices.warn(
                    "shards",
                    "the model is sharded, so each attached rank logs only its own shards, as "
                    "'<name>/shard_rank<r>'. For whole tensors, attach on every rank with "
                    "all_ranks=True.",
                )
        names.append(item.name)
        own.append(value if isinstance(value, Skip) else local(value))

    readings = [model.reader.sketch(kind, tuple(names), own, bins)]
    if merged:
        shards = [None if isinstance(each.value, Skip) else local(each.value) for each in merged]
        entries, table = collectives.read_merged(kind, merged, shards, bins)
        readings.append(Reading(model.reader.layout(entries), lambda: table))
    return model.reader.joined(readings, labelled)


def true_on_every_rank(value: bool, parameters: Sequence[Any]) -> bool:
    return collectives.true_everywhere(value, list(filter(_on_mesh, parameters)))


def _on_mesh(parameter: Any) -> bool:
    """Goes by the parameter, which unlike its gradient every rank of the mesh has."""
    return is_dtensor(parameter) and parameter.device_mesh.get_coordinate() is not None
