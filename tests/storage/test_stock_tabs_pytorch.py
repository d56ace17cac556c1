"""What a real TensorBoard shows of a run that was rolled back."""

import json
import os
import time
import urllib.error
import urllib.parse
import urllib.request

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from gradlog import GradLogger
from gradlog.storage.sinks import open_sink
from tests.support.browser import tensorboard
from tests.support.events import events
from tests.support.loops import fit, loss_of, mlp
from tests.support.warm import run_warm

ROLLED_BACK = list(range(6))
DOUBLED_BACK = [*range(9), 4, 5]


def train(writer, steps, name=None):
    net, now = mlp(), [0]
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    with GradLogger(writer, every=1, tags="all", step=lambda: now[0]).attach(net, name):
        for now[0] in steps:
            fit(optimizer, lambda: loss_of(net), 1)
            if isinstance(writer, SummaryWriter) and name is None:
                writer.add_scalar("loss", 1.0, now[0])
                writer.add_scalar(f"from {steps[0]}", 1.0, now[0])


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("runs")
    with SummaryWriter(logdir / "writer") as writer:
        train(writer, range(9), "other")
        train(writer, range(9))
        train(writer, range(4, 6))
    train(logdir / "own step", DOUBLED_BACK)
    train(logdir / "process", range(9))
    code = "from tests.storage.test_stock_tabs_pytorch import train; import sys\n"
    run_warm(code + "train(sys.argv[1], range(4, 6))", logdir / "process")
    for number, steps in enumerate((range(9), range(4, 6))):
        with SummaryWriter(
            logdir / "purged", purge_step=steps[0], filename_suffix=f".{number}"
        ) as w:
            train(w, steps)
    return logdir


def shown(url, plugin, run, tag, expected):
    """The steps of a chart, once they are as expected or it is too late."""
    query, deadline = urllib.parse.urlencode({"run": run, "tag": tag}), time.monotonic() + 60
    while True:
        try:
            with urllib.request.urlopen(f"{url}data/plugin/{plugin}/{plugin}?{query}") as answer:
                steps = [point[1] for point in json.load(answer)]
        except urllib.error.HTTPError:  # the run has not been loaded yet
            steps = None
        if steps == expected or time.monotonic() > deadline:
            return steps
        time.sleep(0.2)


@pytest.mark.slow
@pytest.mark.parametrize("is_rust", [True, False])
def test_gradlogs_charts_do_not_double_back_and_no_other_loses_a_point(logdir, is_rust):
    expected = {
        (plugin, run, tag): ROLLED_BACK
        for run in ("writer", "own step", "process", "purged")
        for plugin, tag in (
            ("scalars", "gradlog/loss"),
            ("scalars", "grad_norm/0.weight"),
            ("histograms", "gradients/4.bias"),
        )
    }
    expected |= {
        ("scalars", "writer", "gradlog/loss/other"): list(range(9)),
        ("scalars", "writer", "from 0"): list(range(9)),
        ("scalars", "writer", "loss"): ROLLED_BACK if is_rust else DOUBLED_BACK,
        ("scalars", "purged", "loss"): ROLLED_BACK,
    }
    with tensorboard(logdir, f"--load_fast={str(is_rust).lower()}") as url:
        for chart, steps in expected.items():
            assert shown(url, *chart, steps) == steps, chart


def test_a_first_run_does_not_change_the_version_of_its_file(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_text("settings", "written first")
        train(writer, range(3))
        train(writer, range(3), "other")
    assert [each.file_version for each in events(tmp_path) if each.file_version] == [
        "brain.Event:2"
    ]


def test_the_files_of_processes_that_start_in_one_second_sort_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_700_000_000.5)
    process_ids = [9999, 10000, 10001, 400, 7]
    for process_id in process_ids:
        monkeypatch.setattr(os, "getpid", lambda own=process_id: own)
        open_sink(tmp_path).write(b"")
    assert [int(name.split(".")[-3]) for name in sorted(os.listdir(tmp_path))] == process_ids
