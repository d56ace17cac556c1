"""Lists the views of a run: what the tab may ask for, and what the page embeds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from gradlog.dashboard.columns import ALL_STEPS, View, Window
from gradlog.dashboard.comparison import difference, ratios
from gradlog.dashboard.links import MOST_EXACT
from gradlog.dashboard.model import METRICS
from gradlog.dashboard.views import RunViews

Query = dict[str, Any]

# A cell is under 22 bytes and a step's figures under 130, so a response stays below 5 MB.
MOST_CELLS = 220_000
MOST_COLUMNS = 500
MOST_FIGURES = 5_000
# A page cannot ask again when it is zoomed, so it holds more columns where it has room.
FEWEST_IN_PAGE, MOST_IN_PAGE = 10, 2_000
# In a page, the story and the scalars each get as much room as this many tensors.
STORY_ROOM = 10
# A setup lists every module, and a run that is often resumed has one for each launch.
MOST_SETUPS = 20


def _flow(run: RunViews, query: Query) -> View:
    metric, model = query["metric"], query.get("model")
    return run.flow(metric, _window(query), _most_columns(run, METRICS[metric][0]), model)


def _layer(run: RunViews, query: Query) -> View:
    kind = query["kind"]
    return run.layer(kind, query["name"], _window(query), _most_columns(run, kind), MOST_FIGURES)


def _window(query: Query) -> Window:
    if "step" in query:
        return float(query["step"]), float(query["step"])
    return float(query.get("from", ALL_STEPS[0])), float(query.get("to", ALL_STEPS[1]))


def _most_columns(run: RunViews, kind: str) -> int:
    return min(MOST_COLUMNS, MOST_CELLS // (len(run.names[kind]) + 1) + 1)


ROUTES: dict[str, Callable[[RunViews, Query], View]] = {
    "notes": lambda run, query: run.notes(),
    "outline": lambda run, query: run.outline(),
    "story": lambda run, query: run.story(query["model"], _window(query), MOST_COLUMNS),
    "scalar": lambda run, query: run.scalar(query["tag"], _window(query), MOST_COLUMNS),
    "batches": lambda run, query: run.batches(query["model"], _window(query), MOST_COLUMNS),
    "setup": lambda run, query: run.setup(int(query["number"])),
    "flow": _flow,
    "layer": _layer,
}
# These are about a run and the one that the query names as `versus`.
PAIR_ROUTES: dict[str, Callable[[RunViews, RunViews, Query], View]] = {
    "difference": lambda run, versus, query: difference(run, versus),
    "ratios": lambda run, versus, query: ratios(
        run, versus, query["model"], _window(query), MOST_COLUMNS
    ),
}


def embedded(run: RunViews, columns: int) -> Iterator[tuple[str, Query, View]]:
    """The views that the page holds, given room for so many columns of each tensor.

    Each comes with its route, and the fields that a query must have to get it. The page ignores a
    query's other fields, and prefers the view that matches the most.
    """

    def bounded(columns: int) -> int:
        return min(max(columns, FEWEST_IN_PAGE), MOST_IN_PAGE)

    most, for_story = bounded(columns), bounded(columns * STORY_ROOM)
    notes, outline = run.notes(), run.outline()
    yield "notes", {}, notes
    yield "outline", {}, outline
    numbers = range(len(notes["setups"]))
    for number in sorted({*numbers[: MOST_SETUPS // 2], *numbers[-MOST_SETUPS // 2 :]}):
        yield "setup", {"number": number}, run.setup(number)
    for tag in outline["scalars"]:
        for_scalar = bounded(columns * STORY_ROOM // len(outline["scalars"]))
        yield "scalar", {"tag": tag}, run.scalar(tag, ALL_STEPS, for_scalar)
    for name, model in run.models.items():
        yield "story", {"model": name}, run.story(name, ALL_STEPS, for_story)
        yield "batches", {"model": name}, run.batches(name, ALL_STEPS, for_story)
        for metric in METRICS:
            yield "flow", {"model": name, "metric": metric}, run.flow(metric, ALL_STEPS, most, name)
        for kind in itertools.filterfalse(run.is_sampled, run.names):
            for tensor in model.names(kind):
                view = run.layer(kind, tensor, ALL_STEPS, most, most)
                yield "layer", {"kind": kind, "name": tensor}, view
    for finding in notes["findings"]:
        others = *finding["carriers"][1:], *finding["repeats"][:MOST_EXACT]
        for place in (finding, *others):
            yield from _exactly(run, place["link"])


def embedded_beside(
    run: RunViews, versus: RunViews, name: str
) -> Iterator[tuple[str, Query, View]]:
    """The same for a run that is compared with the run of this `name`."""
    found = difference(run, versus)
    yield "difference", {"versus": name}, found
    exact = [{"step": found["link"]["step"]}] if found["link"] else []
    for model, step in itertools.product(run.models, [{}, *exact]):
        query = {"versus": name, "model": model, **step}
        yield "ratios", query, PAIR_ROUTES["ratios"](run, versus, query)
        if step:
            yield "story", {"model": model, **step}, ROUTES["story"](run, query)


def _exactly(run: RunViews, link: View) -> Iterator[tuple[str, Query, View]]:
    """The figures of the very step that a finding opens."""
    step = {"step": link["step"]}
    queries = [("story", step | {"model": name}) for name in run.models]
    if "metric" in link and not run.is_sampled(METRICS[link["metric"]][0]):
        queries.append(
            ("layer", step | {"kind": METRICS[link["metric"]][0], "name": link["layer"]})
        )
    return ((route, query, ROUTES[route](run, query)) for route, query in queries)
