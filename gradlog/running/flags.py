"""A flag for each of the logger's options."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from gradlog.format.tags import FAMILIES
from gradlog.options import Options

_WORDS = {"true": True, "false": False, "auto": "auto"}


def _value(words: list[str]) -> Any:
    """What is no number, switch or "auto" stays as it is, for `Options` to judge."""
    try:
        return int(words[-1])
    except ValueError:
        return _WORDS.get(words[-1].lower(), words[-1])


def _items(words: list[str]) -> list[str]:
    return [item for word in words for item in word.split(",") if item not in ("", "none")]


def _switch_or_globs(words: list[str]) -> Any:
    return _WORDS.get(words[-1].lower(), words)


def _slices(words: list[str]) -> Any:
    if words[-1].lower() in ("auto", "none"):
        return _WORDS.get(words[-1].lower())
    try:
        cuts = {g: list(map(int, how.split(","))) for g, how in (w.rsplit("=", 1) for w in words)}
    except ValueError:
        raise ValueError(
            f"slices must be auto, none, GLOB=AXIS or GLOB=AXIS,PARTS; got {' '.join(words)!r}"
        ) from None
    return {glob: how[0] if len(how) == 1 else how for glob, how in cuts.items()}


class Flag(NamedTuple):
    help: str
    value: str | None = None  # how the help shows it; None makes --name and --no-name
    read: Callable[[list[str]], Any] = _value  # gets the value of each use of the flag

    @property
    def may_be_bare(self) -> bool:
        return self.value is not None and self.value.startswith("[")


# Each field of `Options` must be here. One that takes a callable has no flag.
FLAGS: dict[str, Flag | None] = {
    "every": Flag("log steps 0, N, 2N; default: auto", "N"),
    "include": Flag("log only these parameters; repeatable", "GLOB", list),
    "exclude": Flag("leave these parameters out; repeatable", "GLOB", list),
    "bins": Flag("this many equal-width bins", "N"),
    "step": None,
    "start_step": Flag("where the count of updates starts", "N"),
    "when": Flag("log after clipping, or before it", "update|backward"),
    "all_ranks": Flag("merge the shards of all ranks; default: on"),
    "weights": Flag("also log histograms of the weights"),
    "updates": Flag("how to measure the updates; default: auto", "[true|false|auto]"),
    "outputs": Flag("whose outputs to log; repeatable", "[GLOB|false|auto]", _switch_or_globs),
    "activations": Flag("also log the gradient at layers; repeatable", "[GLOB]", _switch_or_globs),
    "guard": Flag("check each layer for NaN and inf on every step"),
    "trace": Flag("keep a row for every update; default: on"),
    "tags": Flag(
        f"what TensorBoard's own tabs show: all, none, or some of {', '.join(FAMILIES)}; "
        "default: all but the last two",
        "A,B",
        _items,
    ),
    "slices": Flag("log slices; also GLOB=AXIS,PARTS or none; repeatable", "GLOB=AXIS", _slices),
    "on_finding": None,
    "stop_on": Flag("end the script at a finding this severe", "error|warning"),
    "skip": Flag("leave out updates that are nonfinite, a spike, or both", "A,B", _items),
    "keep_batches": Flag("save the inputs of an update that has a finding"),
}


def flags() -> dict[str, Flag]:
    """By the name of the option."""
    names = (field.name for field in dataclasses.fields(Options) if field.init)
    return {name: flag for name in names if (flag := FLAGS[name])}


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the logger's options")
    for name, flag in flags().items():
        if flag.value is None:
            group.add_argument(spelled(name), action=argparse.BooleanOptionalAction, help=flag.help)
        else:
            how: Any = {"nargs": "?", "const": "true"} if flag.may_be_bare else {}
            shown = flag.value[1:-1] if flag.may_be_bare else flag.value
            group.add_argument(spelled(name), action="append", metavar=shown, help=flag.help, **how)


def options_from(parsed: argparse.Namespace) -> dict[str, Any]:
    """Those that were given. Raises what `GradLogger` would raise."""
    options = {
        name: given if flag.value is None else flag.read(given)
        for name, flag in flags().items()
        if (given := getattr(parsed, name)) is not None
    }
    Options(**options)
    return options
