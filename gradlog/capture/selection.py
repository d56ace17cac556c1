"""Which parameters and layers are logged, and why the others are not."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from gradlog.capture.rows import Entry
from gradlog.capture.source import Item, Parameter, Source, Tensor
from gradlog.format.record import GRADIENT, skip
from gradlog.notices import Notices, listed
from gradlog.options import Options

_NOT_UPDATED, _FILTERED = skip("not_updated"), skip("filtered")


class Listing(NamedTuple):
    """A model's parameters at one moment. It refers to none of them, so it can be kept."""

    entries: list[Entry]  # one skip per name, which a reading of that name replaces
    chosen: dict[int, str]  # the names to read, by parameter id
    frozen: set[int]

    def items(
        self, kind: str, parameters: Mapping[int, Parameter], get: Callable[[Parameter], Tensor]
    ) -> list[Item]:
        return [Item(kind, self.chosen[key], get(each), each) for key, each in parameters.items()]


def choose(
    source: Source, options: Options, trained: Collection[int] = ()
) -> tuple[Listing, dict[int, Parameter]]:
    """`trained` are parameters that count as trainable even if they have been frozen since."""
    frozen: set[int] = set()
    entries: dict[str, Entry] = {}
    chosen: dict[int, str] = {}
    parameters: dict[int, Parameter] = {}
    filtered = options.include is not None or options.exclude is not None
    for name, parameter in source.parameters():
        key = id(parameter)
        if key in chosen:
            reason = skip("tied", chosen[key])
        elif filtered and not options.selects(name):
            reason = _FILTERED
        elif (untrainable := source.untrainable(parameter)) and key not in trained:
            reason = untrainable
            frozen.add(key)
        else:
            reason = _NOT_UPDATED
        while name in entries:  # dropping a wrapper's part can make two names meet
            name += "'"
        if reason is _NOT_UPDATED:
            chosen[key], parameters[key] = name, parameter
        entries[name] = Entry(GRADIENT, name, reason)
    return Listing(list(entries.values()), chosen, frozen), parameters


def choose_layers(source: Source, options: Options) -> dict[str, Any]:
    if not options.activations:
        return {}
    return {
        name or "output": layer
        for name, layer, by_default in source.layers()
        if (by_default if options.layers is None else options.layers(name))
    }


class LayerNames:
    """Names the chosen layers as they run, listing them once a step."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._names: dict[int, str] = {}
        self._step: int | None = None

    def find(self, layer: Any, step: int) -> str | None:
        if step != self._step:
            layers = choose_layers(self._source, self._options)
            self._names, self._step = {id(each): name for name, each in layers.items()}, step
        return self._names.get(id(layer))


def warn_if_idle(source: Source, options: Options, notices: Notices) -> None:
    """Warns about patterns that match nothing, and about a model with nothing to log."""
    named = source.parameters()
    if all(source.untrainable(parameter) for _, parameter in named):
        notices.warn(
            "nothing to log",
            f"{type(source.model()).__name__} has no trainable parameters, so nothing is logged "
            "until one has requires_grad=True (in Gluon, a grad_req other than 'null'). For the "
            "gradients of inputs and layers, use gradlog.probe(model, inputs).",
        )
        return
    names = [name for name, _ in named]
    misses = [m for each in (options.include, options.exclude) if each for m in each.misses(names)]
    if options.layers is not None:
        misses += options.layers.misses([name for name, _, _ in source.layers()])
    chosen = choose(source, options)[0].chosen
    if misses or not chosen:
        problem = (
            f"{', '.join(misses)} matches nothing"
            if misses
            else "include and exclude leave no trainable parameter"
        )
        notices.warn(
            "pattern" if chosen else "nothing to log",
            f"{problem}. A glob must match a whole name, such as {listed(names)}.",
        )
