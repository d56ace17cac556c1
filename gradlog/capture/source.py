"""What a framework provides for one model."""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradlog.capture.rows import Entry, Sketch
from gradlog.format.record import Skip, skip
from gradlog.format.table import Table
from gradlog.kernels.dispatch import Kernels
from gradlog.kernels.future import Future

if TYPE_CHECKING:
    from gradlog.capture.attachment import Attachment

Tensor = Any
Parameter = Any

# Sketches that may still be on a device. Calling it, from any thread, waits for them.
Reading = Callable[[], list[Entry]]


class LoopError(Exception):
    """Carries, as its cause, an error of the user's own computation that a read brought out."""


class Item(NamedTuple):
    """A tensor to read, or why it cannot be read."""

    kind: str
    name: str
    value: Tensor | Skip
    parameter: Parameter = None


class Scaling(NamedTuple):
    """A loss scaler's part in an update. Each is a float, or a tensor still on its device."""

    loss_scale: float | Tensor = 1.0  # what backward was multiplied by
    divisor: float | Tensor = 1.0  # how much of that is still in the gradients
    overflow: float | Tensor = 0.0  # not zero if the scaler skips this update


UNSCALED = Scaling()


class Role(NamedTuple):
    """What this process writes when several ranks have attached."""

    replica: bool = False  # a lower rank writes the same whole tensors
    rank: int = 0
    partial: bool = False  # other ranks write other parts of the model
    same_names: bool = False  # and they do so under the same names, to the same directory


class Source(ABC):
    """One model, held weakly. Parameters are told apart by `id`."""

    # Set when reading takes collectives, so that every rank must read at the same moments.
    in_lockstep = False

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def model(self) -> Any:
        """None once the model has been freed."""
        return self._model()

    @abstractmethod
    def parameters(self) -> list[tuple[str, Parameter]]:
        """Every name of every parameter, in model order."""

    @abstractmethod
    def layers(self) -> list[tuple[str, Any, bool]]:
        """Each part's name, the part, and whether `activations=True` covers it."""

    @abstractmethod
    def untrainable(self, parameter: Parameter) -> Skip | None: ...

    @abstractmethod
    def gradient(self, parameter: Parameter) -> Tensor | Skip: ...

    @abstractmethod
    def weight(self, parameter: Parameter) -> Tensor | Skip: ...

    @abstractmethod
    def copy(self, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def difference(self, weight: Tensor, copy: Tensor) -> Tensor:
        """`weight - copy`, which may overwrite `copy`."""

    @abstractmethod
    def read(self, items: Sequence[Item], bins: int | None = None) -> Reading: ...

    @abstractmethod
    def known_finite(self, items: Sequence[Item]) -> bool:
        """True if no value is NaN or inf; False if one is, or if telling would take a wait."""

    @abstractmethod
    def on_host(self, parameter: Parameter) -> bool: ...

    @abstractmethod
    def listen(self, attachment: Attachment) -> None:
        """Starts calling the attachment's event methods."""

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def optimizer_exists(self) -> bool:
        """Whether anything that could step these parameters exists. May be slow."""

    def prepare(self, all_ranks: bool, warn: Callable[[str, str], None]) -> None:
        """Called before the first read. `warn` takes a topic and a message."""
        self.all_ranks, self.warn = all_ranks, warn

    def edited_since_backward(self, parameters: Mapping[int, Parameter]) -> list[int] | None:
        """None if the gradients are as backward left them; else those changed on their own."""
        return []

    def has_gradients(self) -> bool:
        """Whether something has made gradients, where a framework lets that be told."""
        return False

    def why_unseen(self, layer: str) -> str:
        return "it did not run, or no gradient reached its output"

    def elect(self, entries: Callable[[], list[Entry]]) -> Role:
        """Decides, from the first logged step, what this rank writes."""
        return Role()


def known_finite(kernels: Kernels, tensors: Sequence[Tensor]) -> bool:
    norms = kernels.norms(tensors)
    return norms.done() and bool(np.isfinite(norms.result()).all())


def start_reading(
    items: Sequence[Item],
    bins: int | None,
    sketch: Callable[[list[Tensor], int | None], Future[Table]],
    dtype_name: Callable[[Tensor], str],
) -> Reading:
    """Sketches the items that have a tensor. The result refers to none of the tensors."""
    described = [
        (kind, name, value, (), "")
        if isinstance(value, Skip)
        else (kind, name, None, tuple(value.shape), dtype_name(value))
        for kind, name, value, _ in items
    ]
    pending = sketch([item.value for item in items if not isinstance(item.value, Skip)], bins)

    @functools.cache
    def finish() -> list[Entry]:
        table, failed = pending.result(), pending.failures
        sketches = (
            skip("unreadable", failed[row]) if row in failed else Sketch(table, row)
            for row in range(len(table))
        )
        return [
            Entry(kind, name, skipped or next(sketches), shape, dtype)
            for kind, name, skipped, shape, dtype in described
        ]

    return finish
