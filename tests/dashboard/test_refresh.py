"""What a live refresh reads, and how far the records of a run are drawn."""

import numpy as np
import pytest

import gradlog
from gradlog.capture.counter import is_due
from gradlog.dashboard.monitor import Monitor
from gradlog.dashboard.reach import turns
from gradlog.dashboard.routes import ROUTES
from gradlog.dashboard.views import RunViews
from gradlog.runs.batches import Batches
from tests.support import logs
from tests.support.made_up_traces import NAMES, MadeUp
from tests.support.waiting import loaded_index

pytestmark = pytest.mark.both_environments


def rows_read_by_refreshes(logdir, monkeypatch, steps):
    """For three refreshes of 100 steps, with a layer open and a twentieth of the run in view."""
    read, norms = [], Batches.norms
    monkeypatch.setattr(Batches, "norms", lambda *own: read.append(len(own[1])) or norms(*own))
    batches, monitor = logs.split(MadeUp(steps + 300).batch(), 100), Monitor(str(logdir))
    logs.write(logdir, {0: dict.fromkeys(NAMES, np.ones(2))})
    query = {"model": "", "metric": "rms", "kind": "gradient", "name": NAMES[0]}
    counts = []
    for new in [batches[:-3], *([one] for one in batches[-3:])]:
        logs.write_trace(logdir, *new)
        read.clear()
        loaded_index(monitor)
        with monitor.run(".") as run:
            for route in ("notes", "outline", "story", "flow", "layer", "batches"):
                ROUTES[route](run, query | {"from": steps // 2, "to": steps // 2 + steps // 20})
        counts.append(sum(read))
    assert counts[0] >= steps
    return sum(counts[1:])


def test_a_refresh_reads_no_more_of_a_long_trace_than_of_a_short_one(tmp_path, monkeypatch):
    counts = []
    for steps in (4000, 40_000):
        with monkeypatch.context() as patch:
            counts.append(rows_read_by_refreshes(tmp_path / str(steps), patch, steps))
    assert counts[1] < 1.1 * counts[0]


@pytest.mark.parametrize("every", ["auto", 7])
def test_the_views_know_the_loggers_schedule(every):
    steps = np.arange(-1, 1500)
    due = [is_due(every, step) for step in range(1500)]
    assert np.diff(turns(steps, None if every == "auto" else every)).tolist() == due


@pytest.mark.parametrize(
    ("logged", "odd", "brief"),
    [
        ([*range(10), *range(10, 400, 10), 155, 158], {}, {155: 156, 158: 159}),
        ([0, 100, 150, 200, 300], {}, {150: 151}),
        ([0, 100, 200, 300], {(200, 201): 900}, {200: 201}),
        ([0, 100, 134, 200, 300], {(134, 140): np.nan}, {134: 140}),
        ([0, 100, 134, 200, 300], {(134, 400): np.nan}, {}),
        ([3, 41, 170, 333], {}, {}),
    ],
    ids=["auto", "every 100", "a scheduled spike", "a passing NaN", "a lasting NaN", "by hand"],
)
def test_a_record_stops_short_of_steps_that_it_does_not_stand_for(tmp_path, logged, odd, brief):
    run = MadeUp()
    for (first, end), norm in odd.items():
        run.norms[first:end] = norm
    logs.write_trace(tmp_path, run.batch())
    logs.write(tmp_path, {step: dict(zip(NAMES, run.norms[step])) for step in sorted(logged)})
    (model,) = RunViews(gradlog.read(tmp_path)["."]).outline()["models"]
    assert dict(zip(model["brief"]["steps"], model["brief"]["ends"])) == brief
