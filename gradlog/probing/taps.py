"""The points of one forward pass at which gradients are wanted, and how they are named."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlog.format.record import ACTIVATION, Entry, Layout, Skip, skip
from gradlog.format.table import Table
from gradlog.kernels.dispatch import Kernels
from gradlog.nesting import arrays, replace_arrays
from gradlog.notices import listed
from gradlog.options import matcher
from gradlog.probing.result import ProbeResult
from gradlog.probing.target import Target

NOT_FLOATING = skip("integer")
NOT_DENSE = skip("unreadable", "it is not a dense array")


@dataclass
class Tap:
    name: str
    point: Any  # the framework's handle on this place in the graph, or a Skip
    is_input: bool = False
    gradient: Any = None


class Taps(ABC):
    """Collects taps during the forward pass. A subclass supplies the framework's part."""

    array_type: type
    kernels: Kernels

    def __init__(self, layers: Any) -> None:
        self._matches = None if layers is None else matcher(layers, "layers")
        self._taps: list[Tap] = []
        self._layer_names: dict[str, bool] = {}
        self._wanted: dict[str, None] = {}
        self._calls: Counter[str] = Counter()
        self._finished = False

    @abstractmethod
    def differentiable(self, array: Any) -> bool: ...

    @abstractmethod
    def to_numpy(self, array: Any) -> NDArray[Any]: ...

    @abstractmethod
    def _own_input(self, array: Any) -> Any:
        """The framework's copy of an input, cut from any graph that it was part of."""

    @abstractmethod
    def _tap(self, array: Any) -> tuple[Any, Any]:
        """The array that the model goes on with, and the tap's point or a Skip."""

    @abstractmethod
    def _gradients(self, heads: Sequence[Any], points: Sequence[Any]) -> list[Any]:
        """The gradient of the sum of `heads` at each point; None where it does not reach."""

    def offer(self, layers: Mapping[str, bool]) -> None:
        """Declares the model's layers, each with whether it is wanted when `layers` is not set."""
        self._layer_names.update(layers)
        for name, by_default in layers.items():
            if by_default if self._matches is None else self._matches(name):
                self._wanted[name] = None

    def tap_inputs(self, inputs: Any) -> Any:
        """Taps a list or dict of arguments, once every layer has been offered."""
        names = list(self._layer_names)
        if self._matches is not None and (misses := self._matches.misses(names)):
            raise ValueError(f"{misses[0]} matches no layer; there are {listed(names, 10)}")
        kinds = (self.array_type, np.ndarray)
        found = arrays(inputs, kinds)
        if not found:
            raise TypeError(
                f"inputs must hold a {self.array_type.__name__} or a NumPy array: alone, in a "
                "tuple or list of arguments, or in a dict by name"
            )

        def tap(path: str, array: Any) -> Any:
            name = path[1:] if path[0] == "." else "input" if len(found) == 1 else f"input{path}"
            name = f"{name} (input)" if name in self._layer_names else name
            array = self._own_input(array)
            array, point = self._tap(array) if self.differentiable(array) else (array, NOT_FLOATING)
            self._taps.append(Tap(name, point, is_input=True))
            return array

        return replace_arrays(inputs, kinds, tap)

    def tap_layer(self, layer: str, output: Any) -> Any:
        """Taps every array of a layer's output, and returns the output to go on with."""
        self._calls[layer] += 1
        name = layer if self._calls[layer] == 1 else f"{layer}#{self._calls[layer]}"
        floating = [p for p, a in arrays(output, self.array_type).items() if self.differentiable(a)]
        # Activation checkpointing runs layers again in backward, and must see the same graph.
        taps = self._taps if layer in self._wanted and not self._finished else []
        if not floating:
            taps.append(Tap(name, skip("unseen", "it holds no floating-point array")))

        def tap(path: str, array: Any) -> Any:
            if path in floating:
                array, point = self._tap(array)
                taps.append(Tap(name + path if len(floating) > 1 else name, point))
            return array

        return replace_arrays(output, self.array_type, tap)

    def wants(self, layer: str) -> bool:
        return layer in self._wanted

    def cannot_see(self, layers: Iterable[str], why: str) -> None:
        for layer in filter(self.wants, layers):
            self._taps.append(Tap(layer, skip("unseen", why)))
            del self._wanted[layer]

    def differentiate(self, output: Any, target: Target) -> None:
        self._finished = True
        self.cannot_see([n for n in self._wanted if not self._calls[n]], "it was not called")

        heads = target.heads(output, self)
        live = [tap for tap in self._taps if not isinstance(tap.point, Skip)]
        for tap, gradient in zip(live, self._gradients(heads, [tap.point for tap in live])):
            tap.gradient = gradient
            if gradient is None:
                tap.point = skip("no_gradient")
        if all(tap.gradient is None for tap in self._taps):
            raise ValueError(
                f"{target.description} has no gradient at {listed([t.name for t in self._taps])}. "
                "Is it cut from them by detach, no_grad, pause or a trip through NumPy?"
            )

    def result(self, target: str) -> ProbeResult:
        reached = [tap for tap in self._taps if tap.gradient is not None]
        return ProbeResult(
            inputs={t.name: self.to_numpy(t.gradient) for t in reached if t.is_input},
            layers={t.name: self.to_numpy(t.gradient) for t in reached if not t.is_input},
            skipped={t.name: t.point.reason for t in self._taps if t.gradient is None},
            target=target,
        )

    def sketched(self) -> tuple[Layout, Table]:
        """Every tap's entry, and the sketches of the gradients that could be read."""
        entries = [Entry(ACTIVATION, tap.name, skip=tap.point) for tap in self._taps]
        reached = [place for place, tap in enumerate(self._taps) if tap.gradient is not None]
        future = self.kernels.sketch([self._taps[place].gradient for place in reached])
        for row, place in enumerate(reached):
            gradient, failure = self._taps[place].gradient, future.failures.get(row)
            entries[place] = entries[place]._replace(
                shape=tuple(gradient.shape),
                dtype=self.kernels.dtype_name(gradient),
                skip=skip("unreadable", failure) if failure else None,
            )
        read = np.flatnonzero([row not in future.failures for row in range(len(reached))])
        return Layout(entries), future.result().take(read)


def arguments(inputs: Any) -> list[Any] | dict[str, Any]:
    """The model's arguments, by position or by name."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    return list(inputs) if type(inputs) in (tuple, list) else [inputs]
