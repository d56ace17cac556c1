"""The user's own scalars, from real writers."""

import math

import numpy as np
import pytest
import tensorboardX
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from torch.utils.tensorboard import SummaryWriter

import gradlog
from tests.support.logs import write

VALUES = [0.0, 2.0, 0.1, -1e30, math.inf, math.nan, 2.0]
STEPS = [-1, 0, 1, 127, 128, 2**40, 2**40 + 1]


def add_as_tensorflow(writer, tag, value, step):
    """TensorFlow may name the plugin in a tag's first event only."""
    summary = Summary.FromString(scalar_pb(tag, value).SerializeToString())
    if step != STEPS[0]:
        summary.value[0].ClearField("metadata")
    writer.file_writer.add_summary(summary, step)


WAYS = {
    "torch": (SummaryWriter, SummaryWriter.add_scalar, np.float32),
    "new style": (
        SummaryWriter,
        lambda w, *given: w.add_scalar(*given, new_style=True),
        np.float32,
    ),
    "double": (
        SummaryWriter,
        lambda w, *given: w.add_scalar(*given, new_style=True, double_precision=True),
        np.float64,
    ),
    "tensorboardX": (tensorboardX.SummaryWriter, tensorboardX.SummaryWriter.add_scalar, np.float32),
    "tensorflow": (SummaryWriter, add_as_tensorflow, np.float32),
}


@pytest.mark.parametrize("way", WAYS)
def test_scalars_come_back_as_they_were_written(tmp_path, way):
    kind, add, dtype = WAYS[way]
    tags = ["loss", "val/größe", "long/" + "x" * 200, "long/" + "x" * 199 + "y"]
    with kind(str(tmp_path)) as writer:
        for step, value in zip(STEPS, VALUES):
            for number, tag in enumerate(tags):
                add(writer, tag, value + number, step)
        writer.add_text("notes", "text is a tensor too")
        writer.add_histogram("spread", np.arange(4.0), 0)
    write(tmp_path, {0: {"w": [1.0]}})
    run = gradlog.read(tmp_path)["."]
    assert run.scalar_tags == sorted(tags)
    for number, tag in enumerate(tags):
        np.testing.assert_equal(run.scalar(tag), (STEPS, (np.array(VALUES) + number).astype(dtype)))


def test_gradlogs_own_tags_are_not_the_users(tmp_path):
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    options = {"updates": True, "tags": "all"}
    with SummaryWriter(tmp_path) as writer, gradlog.GradLogger(writer, **options).attach(net):
        for step in range(30):
            optimizer.zero_grad()
            net(torch.ones(2)).square().sum().backward()
            optimizer.step()
            writer.add_scalar("grad_norm/mine", step, step)
    run = gradlog.read(tmp_path)["."]
    assert run.scalar_tags == ["grad_norm/mine"]
    with pytest.raises(KeyError, match=r"'grad_norm/weight'; the run has .*grad_norm/mine"):
        run.scalar("grad_norm/weight")


def test_a_new_scalar_changes_the_run_and_the_last_value_of_a_step_stands(tmp_path):
    write(tmp_path / "run", {0: {"w": [1.0]}})
    with SummaryWriter(tmp_path / "only scalars") as writer:
        writer.add_scalar("loss", 1.0, 0)
    log = gradlog.read(tmp_path)
    with SummaryWriter(tmp_path / "run") as writer:
        for value, step in enumerate([5, 5, 3]):
            writer.add_scalar("loss", value, step)
    assert (log.refresh(), log.refresh(), list(log)) == (True, False, ["run"])
    np.testing.assert_equal(log["run"].scalar("loss"), ([3, 5], [2, 1]))


@pytest.mark.parametrize("shares_writer", [True, False])
def test_scalars_follow_a_rollback_whatever_their_steps_count(tmp_path, shares_writer):
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

    def train(writer, steps, value):
        with gradlog.GradLogger(writer, step=lambda: step).attach(net):
            for step in steps:
                writer.add_scalar("tokens", value, 1000 * step)
                optimizer.zero_grad()
                net(torch.ones(2)).square().sum().backward()
                optimizer.step()
                if step % 4 == 3:
                    writer.add_scalar("epoch", value, step // 4)
        writer.add_scalar(f"final {value}", value, 0)
        writer.flush()

    with SummaryWriter(tmp_path) as first:
        train(first, range(12), 1)
        with first if shares_writer else SummaryWriter(tmp_path) as second:
            train(second, range(4, 6), 2)
    old, new = gradlog.read(tmp_path)["."].attempts
    assert old.scalar_tags == ["epoch", "final 1", "tokens"]
    assert new.scalar_tags == ["epoch", "final 2", "tokens"]
    np.testing.assert_equal(old.scalar("tokens"), (1000 * np.arange(12), [1] * 12))
    np.testing.assert_equal(new.scalar("tokens"), (1000 * np.arange(6), [1, 1, 1, 1, 2, 2]))
    np.testing.assert_equal([old.scalar("epoch")[0], new.scalar("epoch")[0]], [[0, 1, 2], [0]])
