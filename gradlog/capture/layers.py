"""Which layers have the gradient at their output logged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradlog.capture.model import Model


def chosen_layers(model: Model) -> dict[str, Any]:
    matches = model.options.layers
    return {
        name or "output": layer
        for name, layer, by_default in model.layers()
        if (by_default if matches is None else matches(name))
    }


def all_layers(model: Model) -> dict[str, Any]:
    """The model itself is named "", as it has no name of its own."""
    return {name: layer for name, layer, _ in model.layers()}


class LayerNames:
    """Names the chosen layers as they run, listing them once a step. Any thread may ask."""

    def __init__(self, model: Model, choose: Callable[[Model], dict[str, Any]]) -> None:
        self._model, self._choose = model, choose
        self._listed: tuple[int | None, dict[int, str]] = None, {}

    def find(self, layer: Any, step: int) -> str | None:
        if step != self._listed[0]:
            self._listed = step, {id(each): n for n, each in self._choose(self._model).items()}
        return self._listed[1].get(id(layer))
