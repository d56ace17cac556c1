"""GradLogger's options, checked once."""

from __future__ import annotations

import fnmatch
import numbers
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Patterns = str | Iterable[str] | Callable[[str], object]
MAX_BINS = 10_000


@dataclass(frozen=True)
class Matcher:
    option: str
    tests: dict[str, Callable[[str], object]]  # by how a message shows them

    def __call__(self, name: str) -> bool:
        return any(test(name) for test in self.tests.values())

    def misses(self, names: list[str]) -> list[str]:
        """The patterns that match none of the names."""
        missing = [shown for shown, test in self.tests.items() if not any(map(test, names))]
        return [f"{self.option}={shown}" for shown in missing]


def matcher(patterns: Patterns, option_name: str) -> Matcher:
    if callable(patterns):
        return Matcher(option_name, {getattr(patterns, "__name__", "callable"): patterns})
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    globs: list[Any] = list(patterns) if several else [patterns]
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(
            f"{option_name} must be a glob, several globs or a callable on the name; "
            f"got {patterns!r}"
        )
    # A name such as "heads[0].weight" matches itself too.
    expressions = {repr(g): rf"{re.escape(g)}\Z|{fnmatch.translate(g)}" for g in globs}
    return Matcher(option_name, {g: re.compile(e).match for g, e in expressions.items()})


def whole_number(value: Any, option: str, least: int, most: int = 2**62, also: str = "") -> int:
    accepted = f"from {least} to {most}" if most < 2**62 else f"of at least {least}"
    message = f"{option} must be {also}an integer {accepted}; got {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise (ValueError if isinstance(value, str) and also else TypeError)(message)
    if not least <= int(value) <= most:
        raise ValueError(message)
    return int(value)


def switch(value: Any, option: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False; got {value!r}")
    return value


class Options:
    def __init__(
        self,
        *,
        every: int | str,
        include: Patterns | None,
        exclude: Patterns | None,
        bins: int | None,
        step: Callable[[], int] | None,
        start_step: int,
        when: str,
        all_ranks: bool,
        weights: bool,
        updates: bool,
        activations: bool | Patterns,
        guard: bool,
    ) -> None:
        self.every = None if every == "auto" else whole_number(every, "every", 1, also="'auto' or ")
        self.include = None if include is None else matcher(include, "include")
        self.exclude = None if exclude is None else matcher(exclude, "exclude")
        self.bins = None if bins is None else whole_number(bins, "bins", 1, MAX_BINS, "None or ")
        if step is not None and not callable(step):
            raise TypeError(
                f"step must be a callable that returns your step, as in step=lambda: i; got "
                f"{step!r}. To start counting from a number, pass start_step."
            )
        self.step = step
        self.start_step = whole_number(start_step, "start_step", 0)
        if step is not None and start_step:
            raise ValueError("pass either step, your own count, or start_step, but not both")
        if when not in ("update", "backward"):
            raise ValueError(f"when must be 'update' or 'backward'; got {when!r}")
        self.when = when
        self.all_ranks = switch(all_ranks, "all_ranks")
        self.weights = switch(weights, "weights")
        self.updates = switch(updates, "updates")
        self.guard = switch(guard, "guard")
        self.activations = activations is not False
        self.layers = None if isinstance(activations, bool) else matcher(activations, "activations")

    def selects(self, name: str) -> bool:
        included = self.include is None or self.include(name)
        return included and not (self.exclude is not None and self.exclude(name))

    def is_due(self, step: int) -> bool:
        return step % (self.every or (1 if step < 10 else 10 if step <= 1000 else 100)) == 0
