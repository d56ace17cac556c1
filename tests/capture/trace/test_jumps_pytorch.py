"""Records that the schedule does not ask for, and the line in the training log."""

import math

import pytest
import torch
from torch import nn

import gradlog
from gradlog import GradLogger
from gradlog.capture import jumps
from tests.support.events import logged, steps
from tests.support.models import mlp

START = 2000  # from here on the schedule logs every hundredth step


def train(logdir, extra, updates=80, **options):
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    with GradLogger(logdir, start_step=START, **options).attach(net):
        for step in range(updates):
            optimizer.zero_grad()
            inputs = torch.randn(64, 4)
            ((net(inputs) - inputs[:, :2]).square().mean() + extra(net, step)).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
    return [step - START for step in steps(logdir)]


def spike(net, step):
    return (step == 57) * 50 * (net[3].weight - net[3].weight.detach()).sum()


CAUSES = {
    "a tensor": spike,
    "the loss": lambda net, step: 100.0 * (step == 57),
    "nan": lambda net, step: math.nan * net[0].weight.sum() if step == 57 else 0,
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_jump_brings_a_record_of_its_own_step(tmp_path, cause, notices):
    assert train(tmp_path, CAUSES[cause]) == [0, 57]
    assert len(logged(tmp_path)[1].rows) == 6


def test_a_spike_gets_one_line_that_names_its_step_and_tensor(tmp_path, notices):
    train(tmp_path, lambda net, step: spike(net, step % 100), updates=200)
    (notice,) = notices()
    assert "2057" in notice.replace(",", "") and "3.weight" in notice


def test_the_record_of_a_spike_follows_when(tmp_path, notices):
    for when in ("update", "backward"):
        train(tmp_path / when, spike, when=when, tags="all")
    norms = [
        logged(tmp_path / when)[1].scalars["gradlog/global_norm"] for when in ("update", "backward")
    ]
    assert norms == pytest.approx([1, 400], rel=0.01)


@pytest.mark.parametrize("options", [{"every": 100}, {"trace": False}], ids=str)
def test_a_jump_adds_no_record_under_an_integer_every_or_without_the_trace(
    tmp_path, options, notices
):
    assert train(tmp_path, spike, **options) == [0]
    assert bool(gradlog.read(tmp_path)["."].findings) == options.get("trace", True)


def test_a_run_that_stays_wild_does_not_fill_the_disk(tmp_path, monkeypatch, notices):
    monkeypatch.setattr(jumps.JumpTrigger, "is_jump", lambda *_: True)
    assert jumps.BURST <= len(train(tmp_path, spike, updates=500)) <= jumps.BURST + 10
