"""Structural names of a PyTorch model's parts, without the parts that wrappers add."""

from __future__ import annotations

import operator
import weakref
from itertools import compress, repeat
from typing import Any

from torch import nn

_WRAPPED_CHILDREN = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def _members(module: nn.Module) -> tuple[Any, Any]:
    """Private API: the public iterators take several times as long and hide tied names."""
    return module._parameters.items(), module._modules.items()


def _wraps(module: nn.Module, child_name: str) -> bool:
    if child_name == "module":
        return isinstance(module, _PARALLEL_WRAPPERS) or type(module).__name__ == "DeepSpeedEngine"
    return child_name in _WRAPPED_CHILDREN


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own model inside compile, DDP and FSDP wrappers."""
    inner = [child for name, child in _members(model)[1] if _wraps(model, name)]
    return unwrap(inner[0]) if inner else model


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each module once, in model order, wrappers left out. The model itself is named ""."""
    first_names: dict[int, tuple[str, nn.Module]] = {}
    for prefix, module, _ in _walk(model, "", []):
        if unwrap(module) is module:
            first_names.setdefault(id(module), (prefix[:-1], module))
    return list(first_names.values())


class Tree:
    """The names of a model's parameters, with a quick way to tell that they still hold."""

    def __init__(self, model: nn.Module) -> None:
        paths = _walk(model, "", [])
        self.names = [
            prefix + name
            for prefix, _, parameters in paths
            for name, parameter in parameters
            if parameter is not None
        ]
        self._modules = [weakref.ref(module) for _, module, _ in paths]
        self._outline = self._look()[0]

    def parameters(self) -> list[nn.Parameter] | None:
        """One for each name, or None if the model's structure has changed."""
        outline, parameters = self._look()
        return parameters if outline == self._outline else None

    def _look(self) -> tuple[list[Any], list[nn.Parameter]]:
        """What the names depend on, and the parameters. Private API, as `_members`."""
        keys: list[Any] = []
        children: list[Any] = []
        parameters: list[Any] = []
        for reference in self._modules:
            if (module := reference()) is None:
                return [], []
            own, inner = module._parameters, module._modules
            if own:
                keys += own.keys()
                parameters += own.values()
            if inner:
                keys += inner.keys()
                children += inner.values()
            keys.append(None)
        present = list(map(operator.is_not, parameters, repeat(None)))
        return [keys, present, list(map(id, children))], list(compress(parameters, present))


def is_layer(module: nn.Module) -> bool:
    """Whether the module computes something itself instead of only holding others."""
    parameters, children = _members(module)
    if any(parameter is not None for _, parameter in parameters):
        return True
    is_container = isinstance(
        module, (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
    )
    return not is_container and all(name == "parametrizations" for name, _ in children)


Paths = list[tuple[str, nn.Module, Any]]


def _walk(module: nn.Module, prefix: str, found: Paths, above: tuple[int, ...] = ()) -> Paths:
    """Each path to a module, as a prefix for names, with the module and its own parameters."""
    parameters, children = _members(module)
    found.append((prefix, module, parameters))
    for name, child in children:
        if child is not None and id(child) not in above:  # a layer may refer to its parent
            path = prefix if _wraps(module, name) else f"{prefix}{name}."
            _walk(child, path, found, (*above, id(module)))
    return found
