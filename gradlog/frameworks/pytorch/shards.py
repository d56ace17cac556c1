"""Reads tensors that may be spread over ranks: as labelled shards, or merged into the whole."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradlog.capture.source import Item, Reading, known_finite, start_reading
from gradlog.format.record import Skip, skip
from gradlog.frameworks.pytorch import collectives
from gradlog.kernels.pytorch import kernels


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_first_on_mesh(parameter: Any) -> bool:
    return not (is_dtensor(parameter) and any(parameter.device_mesh.get_coordinate() or ()))


def local(tensor: Any) -> torch.Tensor:
    """This rank's values, once any collective that produces them has finished."""
    if is_dtensor(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    is_async = type(tensor).__name__ == "AsyncCollectiveTensor"
    return tensor.wait() if is_async else tensor  # type: ignore[no-any-return]


def has_plain_values(tensor: torch.Tensor) -> bool:
    """False for subclasses, such as quantised ones, whose memory is not their values."""
    return bool(type(local(tensor)).__torch_dispatch__ is torch.Tensor.__torch_dispatch__)


def _is_flat_fragment(parameter: Any) -> bool:
    """Private API: FSDP1 leaves no other trace on the parameters that it has flattened."""
    return getattr(parameter, "_fsdp_flattened", False) is True


def read_whole(items: Sequence[Item], bins: int | None) -> Reading:
    return start_reading(items, bins, kernels.sketch, kernels.dtype_name)


def read(
    items: Sequence[Item], bins: int | None, all_ranks: bool, warn: Callable[[str, str], None]
) -> Reading:
    merged = [item for item in items if all_ranks and _on_mesh(item)]
    labelled: set[tuple[str, str]] = set()
    own = []
    for item in items:
        if all_ranks and _on_mesh(item):
            continue
        value = item.value
        if _is_flat_fragment(item.parameter):
            labelled.add(item[:2])
            warn(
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
                labelled.add(item[:2])
                warn(
                    "shards",
                    "the model is sharded, so each attached rank logs only its own shards, as "
                    "'<name>/shard_rank<r>'. For whole tensors, attach on every rank with "
                    "all_ranks=True.",
                )
        own.append(item._replace(value=value if isinstance(value, Skip) else local(value)))

    reading = read_whole(own, bins)
    wholes = collectives.read_merged(merged, [_local_or_none(each) for each in merged], bins)
    order = {item[:2]: position for position, item in enumerate(items)}
    return lambda: sorted(
        [entry._replace(shard=entry[:2] in labelled) for entry in reading()] + wholes,
        key=lambda entry: order[entry[:2]],
    )


def known_finite_everywhere(items: Sequence[Item]) -> bool:
    """The same answer on every rank of the mesh, since a bad step takes collectives to record."""
    tensors = [each for each in map(_local_or_none, items) if each is not None]
    finite = known_finite(kernels, tensors) or not any(kernels.sketch(tensors).result().nonfinite)
    return collectives.true_everywhere(finite, [item for item in items if _on_mesh(item)])


def _on_mesh(item: Item) -> bool:
    """Goes by the parameter, which unlike its gradient every rank of the mesh has."""
    return is_dtensor(item.parameter) and item.parameter.device_mesh.get_coordinate() is not None


def _local_or_none(item: Item) -> torch.Tensor | None:
    return None if isinstance(item.value, Skip) else local(item.value)
