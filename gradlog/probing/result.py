"""What `probe` returns."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlog.format.record import names_by_reason
from gradlog.notices import listed

Gradients = Mapping[str, NDArray[Any]]


class ProbeResult(Gradients):
    """Gradients by name: the inputs, then the layers in the order they ran. Prints as a table.

    Attributes:
        inputs: The inputs' gradients alone.
        layers: The layers' gradients alone.
        skipped: For each input or layer that has no gradient, the reason.
        target: What was differentiated, in words.
    """

    def __init__(
        self, inputs: Gradients, layers: Gradients, skipped: Mapping[str, str], target: str
    ) -> None:
        self._inputs, self._layers, self._skipped = dict(inputs), dict(layers), dict(skipped)
        self._gradients = self._inputs | self._layers
        self.target = target

    @property
    def inputs(self) -> Gradients:
        return MappingProxyType(self._inputs)

    @property
    def layers(self) -> Gradients:
        return MappingProxyType(self._layers)

    @property
    def skipped(self) -> Mapping[str, str]:
        return MappingProxyType(self._skipped)

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name in self._gradients:
            return self._gradients[name]
        if name in self._skipped:
            raise KeyError(f"{name!r} was skipped: {self._skipped[name]}")
        raise KeyError(f"no gradient is named {name!r}; {_nearest(str(name), self)}")

    def __contains__(self, name: object) -> bool:
        return name in self._gradients

    def __iter__(self) -> Iterator[str]:
        return iter(self._gradients)

    def __len__(self) -> int:
        return len(self._gradients)

    def __repr__(self) -> str:
        rows = [("name", "shape", "rms", "largest", "zeros", "")]
        rows += [(_printable(n), str(g.shape), *_figures(g)) for n, g in self._gradients.items()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [f"Gradients of {_printable(self.target)}"]
        for row in rows:
            cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>><", widths))
            lines.append("  ".join(cells).rstrip())
        by_reason = names_by_reason(self._skipped)
        lines += [f"Skipped {listed(names)}: {reason}" for reason, names in by_reason.items()]
        return "\n".join(lines)


def _nearest(name: str, names: Iterable[str]) -> str:
    """The end of a message about a name that does not exist."""
    names = list(names)
    close = [n for n in names if n.startswith(name)] or difflib.get_close_matches(name, names)
    return (
        f"the nearest are {listed(close)}" if close else f"there are {listed(names, 5) or 'none'}"
    )


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _figures(gradient: NDArray[Any]) -> tuple[str, str, str, str]:
    finite = np.abs(gradient[np.isfinite(gradient)]).astype(np.float64)
    nonfinite = gradient.size - finite.size
    note = f"{nonfinite} NaN or inf" if nonfinite else ""
    if not finite.size:
        return "-", "-", "-", note
    largest = finite.max()
    rms = largest * np.sqrt(np.square(finite / largest).mean()) if largest else 0.0
    return f"{rms:.2e}", f"{largest:.2e}", f"{(finite == 0).sum() / gradient.size:.0%}", note
