"""GradLogger's options: listed here alone, and checked once."""

from __future__ import annotations

import fnmatch
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradlog.format.tags import DEFAULT_FAMILIES, DETAILS, FAMILIES, OVERVIEW
from gradlog.notices import listed

Patterns = str | Iterable[str] | Callable[[str], object]
MAX_BINS = 10_000
SKIP_REASONS, STOP_SEVERITIES = ["nonfinite", "spike"], ["error", "warning"]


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


def _families(tags: Any) -> frozenset[str]:
    given = DEFAULT_FAMILIES if tags is None else [tags] if isinstance(tags, str) else tags
    families = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, str) and each in (*FAMILIES, "all") for each in families):
        raise ValueError(
            f"tags must be None, 'all' or a list of {', '.join(FAMILIES)}; got {tags!r}"
        )
    chosen = frozenset(FAMILIES if "all" in families else families)
    return chosen | {OVERVIEW} if DETAILS in chosen else chosen


def _reasons(skip: Any) -> frozenset[str]:
    given = () if skip is None else [skip] if isinstance(skip, str) else skip
    reasons = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, str) and each in SKIP_REASONS for each in reasons):
        raise ValueError(f"skip must be None or a list of {listed(SKIP_REASONS)}; got {skip!r}")
    return frozenset(reasons)


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


class Cut(NamedTuple):
    axis: int
    parts: int | None = None  # None makes a slice of each index


def _cuts(slices: Any) -> list[tuple[Matcher, Cut]]:
    if slices is None or _is_auto(slices):
        return []
    forms = "slices must be 'auto', None, {glob: axis} or {glob: (axis, parts)}"
    if not isinstance(slices, Mapping):
        raise (ValueError if isinstance(slices, str) else TypeError)(f"{forms}; got {slices!r}")
    cuts = []
    for glob, how in slices.items():
        is_pair = isinstance(how, (tuple, list))
        if not isinstance(glob, str) or (is_pair and len(how) != 2):
            raise TypeError(f"{forms}; got {glob!r}: {how!r}")
        axis = whole_number(how[0] if is_pair else how, f"the axis of {glob!r} in slices", -32, 32)
        parts = whole_number(how[1], f"the parts of {glob!r} in slices", 1) if is_pair else None
        cuts.append((matcher(glob, "slices"), Cut(axis, parts)))
    return cuts


@dataclass(kw_only=True)
class Options:
    every: int | str = "auto"
    include: Patterns | None = None
    exclude: Patterns | None = None
    bins: int | None = None
    step: Callable[[], int] | None = None
    start_step: int | None = None
    when: str = "update"
    all_ranks: bool = False
    weights: bool = False
    updates: bool | str = "auto"
    outputs: bool | Patterns = "auto"
    activations: bool | Patterns = False
    guard: bool = False
    trace: bool = True
    tags: str | Iterable[str] | None = None
    slices: str | Mapping[str, int | tuple[int, int]] | None = "auto"
    on_finding: Callable[[Any], object] | None = None
    stop_on: str | None = None
    skip: str | Iterable[str] | None = None
    keep_batches: bool = False

    included: Matcher | None = field(init=False)
    excluded: Matcher | None = field(init=False)
    layers: Matcher | None = field(init=False)
    output_matcher: Matcher | None = field(init=False)
    families: frozenset[str] = field(init=False)  # of the stock tags that are written
    cuts: list[tuple[Matcher, Cut]] = field(init=False)
    skip_reasons: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        if self.every != "auto":
            self.every = whole_number(self.every, "every", 1, also="'auto' or ")
        if self.bins is not None:
            self.bins = whole_number(self.bins, "bins", 1, MAX_BINS, "None or ")
        if self.step is not None and not callable(self.step):
            raise TypeError(
                f"step must be a callable that returns your step, as in step=lambda: i; got "
                f"{self.step!r}. To start counting from a number, pass start_step."
            )
        if self.start_step is not None:
            self.start_step = whole_number(self.start_step, "start_step", 0)
        if self.step is not None and self.start_step:
            raise ValueError("pass either step, your own count, or start_step, but not both")
        if self.when not in ("update", "backward"):
            raise ValueError(f"when must be 'update' or 'backward'; got {self.when!r}")
        if not (isinstance(self.updates, bool) or _is_auto(self.updates)):
            wrong = ValueError if isinstance(self.updates, str) else TypeError
            raise wrong(f"updates must be 'auto', True or False; got {self.updates!r}")
        for option, kind in self.__annotations__.items():
            if kind == "bool" and not isinstance(value := getattr(self, option), bool):
                raise TypeError(f"{option} must be True or False; got {value!r}")
        self.included = None if self.include is None else matcher(self.include, "include")
        self.excluded = None if self.exclude is None else matcher(self.exclude, "exclude")
        is_switch = isinstance(self.activations, bool)
        self.layers = None if is_switch else matcher(self.activations, "activations")  # type: ignore[arg-type]
        is_switch = isinstance(self.outputs, bool) or _is_auto(self.outputs)
        self.output_matcher = None if is_switch else matcher(self.outputs, "outputs")  # type: ignore[arg-type]
        self.cuts = _cuts(self.slices)
        # With `updates` alone, the weights are read only as the base of the ratio.
        self.families = _families(self.tags) - (set() if self.weights else {"weights"})
        self._check_actions()

    def _check_actions(self) -> None:
        if self.on_finding is not None and not callable(self.on_finding):
            raise TypeError(
                f"on_finding must be a callable that takes a finding; got {self.on_finding!r}"
            )
        if self.stop_on is not None and self.stop_on not in STOP_SEVERITIES:
            raise ValueError(
                f"stop_on must be None or one of {listed(STOP_SEVERITIES)}; got {self.stop_on!r}"
            )
        self.skip_reasons = _reasons(self.skip)
        if (self.skip_reasons or self.keep_batches) and not self.trace:
            raise ValueError("skip and keep_batches look at every update, so they need trace=True")

    @property
    def uses_findings(self) -> bool:
        """Whether anything is done about a finding, beyond a warning."""
        return self.on_finding is not None or self.stop_on is not None or self.keep_batches

    @property
    def acts(self) -> bool:
        return self.uses_findings or bool(self.skip_reasons)

    @property
    def selection_may_change(self) -> bool:
        """A callable may answer differently from one step to the next."""
        return callable(self.include) or callable(self.exclude)

    @property
    def reads_norms(self) -> bool:
        """Whether every update's gradients are read."""
        return self.trace or self.guard

    def selects(self, name: str) -> bool:
        included = self.included is None or self.included(name)
        return included and not (self.excluded is not None and self.excluded(name))

    def cut_of(self, name: str) -> Cut | None:
        return next((cut for matches, cut in self.cuts if matches(name)), None)
