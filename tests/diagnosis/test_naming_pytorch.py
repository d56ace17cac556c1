"""Whom the findings of real runs name, and in which words."""

import pytest
import torch
from torch import nn

import gradlog
from gradlog.diagnosis.phrases import in_ranges, multiple_of, told_apart
from tests.support.card_runs import SPIKES, train_plainly, train_starved, train_with_spikes
from tests.support.loops import Experts, fit, logged, loss_of, mlp


@pytest.mark.parametrize("options", [{}, {"trace": False, "every": 1, "when": "backward"}])
def test_a_spike_is_named_for_its_main_carrier_and_lists_every_later_one(tmp_path, options):
    carriers = train_with_spikes(tmp_path, **options)
    (finding,) = gradlog.read(tmp_path)["."].findings
    spikes = [(each.step, each.name) for each in (finding, *finding.repeats)]
    assert spikes == list(zip(SPIKES, carriers))
    assert finding.name != finding.tensors[0]
    assert finding.evidence["later_spikes"] == len(SPIKES) - 1


@pytest.mark.parametrize("stacked", [True, False])
def test_the_starved_experts_of_every_layer_are_named(tmp_path, stacked):
    train_starved(tmp_path, stacked)
    run = gradlog.read(tmp_path)["."]
    (finding,) = run.findings
    assert finding.message == (
        "No gradient, or next to none, reached 2 of the 8 experts in blocks.0 (numbers 6, 7) and "
        "5 of the 8 experts in blocks.1 (numbers 3 to 7)."
    )
    assert run.unreached == ([] if stacked else list(finding.tensors))


def test_experts_at_the_top_of_a_model_are_in_no_layer(tmp_path):
    def train(logger):
        net = Experts(stacked=False, reachable=7)
        logger.attach(net)
        fit(torch.optim.AdamW(net.parameters()), lambda: loss_of(net, size=128))

    (finding,) = logged(tmp_path, train, every=3).run.findings
    assert finding.message.endswith("reached 1 of the 8 experts (number 7).")


def test_a_nan_that_cannot_be_placed_blames_no_layer(tmp_path):
    train_plainly(tmp_path / "forward", nan_at=20)

    def train(logger):
        net = mlp(bias=False)
        logger.attach(net)

        def loss():
            output = net(torch.randn(4, 8))
            output.register_hook(lambda gradient: gradient * torch.nan)
            return output.sum()

        fit(torch.optim.SGD(net.parameters(), 0.01), loss, 1)

    logged(tmp_path / "backward", train)
    log = gradlog.read(tmp_path)
    for row in log.summary():
        finding = log[row["run"]].findings[0]
        assert "cannot be told" in finding.message
        assert (finding.name, row["finding"], row["layer"]) == ("model", "nonfinite", None)


def test_one_tensor_is_spoken_of_in_the_singular(tmp_path):
    def train(logger):
        net = nn.Sequential(nn.Linear(8, 8, False), nn.Linear(8, 8, False), nn.Linear(8, 4, False))
        logger.attach(net)
        groups = [{"params": net[0].parameters(), "lr": 0.0}, {"params": net[1:].parameters()}]
        optimizers = torch.optim.SGD(groups, 0.1), torch.optim.SGD(net[2].parameters(), 0.1)
        for _ in range(60):
            net.zero_grad()
            loss_of(net).backward()
            for optimizer in optimizers:
                optimizer.step()

    assert {each.message for each in logged(tmp_path, train, every=5).alarms} == {
        "Two SGD optimizers both apply the same gradient to 2.weight.",
        "The learning rate of 1 tensor is zero, so it does not move.",
    }


def test_figures_and_lists_say_something_at_every_size():
    assert [multiple_of(ratio, "it") for ratio in (0.6, 1.004, 2.5, 153.0)] == [
        "60% of it",
        "100% of it",
        "2.5 times it",
        "150 times it",
    ]
    assert told_apart(1.03, 1.0) == ("1.03", "1")
    assert in_ranges([0, 3, 4, 5, 9, 10]) == "0, 3 to 5, 9, 10"
