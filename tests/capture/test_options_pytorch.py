"""The `activations`, `weights`, `updates` and `guard` options on PyTorch."""

import copy
import math

import pytest
import torch
from torch import nn

from gradlog import GradLogger
from tests.support.device import DEVICE
from tests.support.events import assert_histogram, logged, steps
from tests.support.models import loss_of, mlp, sgd, train, weights_of


class Awkward(nn.Module):
    """In-place ReLU on a view, a reused layer, and tuple and dict outputs."""

    class Split(nn.Module):
        def forward(self, x):
            return {"low": x * 2, "high": x * 3, "size": len(x)}

    def __init__(self):
        super().__init__()
        self.first, self.relu = nn.Linear(4, 5), nn.ReLU(inplace=True)
        self.reused, self.lstm, self.split = nn.Linear(5, 5), nn.LSTM(5, 3), self.Split()
        self.idle = nn.Tanh()

    def forward(self, x):
        parts = self.split(self.lstm(self.reused(self.reused(self.relu(self.first(x)))))[0])
        return (parts["low"] * parts["high"].sin()).sum()


def output_gradients(net, batches):
    """From `retain_grad` on a copy of the net that works out of place."""
    net, outputs = copy.deepcopy(net), {}
    net.relu.inplace = False

    def keep(name, output):
        parts = [output["low"], output["high"]] if name == "split" else [output]
        for part in [output[0]] if name == "lstm" else parts:
            part.retain_grad()
            outputs.setdefault(name, []).append(part)

    for name, layer in net.named_children():
        layer.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
    for batch in batches:
        net(batch).backward()
    return {name: torch.cat([o.grad.flatten() for o in own]) for name, own in outputs.items()}


@pytest.mark.parametrize("fused", [False, True])
def test_hidden_gradients_are_unscaled_and_merged_over_calls_and_micro_batches(tmp_path, fused):
    torch.manual_seed(0)
    net, scaler, truths = Awkward(), torch.amp.GradScaler(DEVICE), []
    optimizer = sgd(net, fused=fused)
    with GradLogger(tmp_path, activations=True, every=2).attach(net):
        for _ in range(3):
            batches = torch.randn(2, 7, 3, 4)
            truths.append(output_gradients(net, batches))
            optimizer.zero_grad()
            for batch in batches:
                scaler.scale(net(batch)).backward()
            scaler.step(optimizer)
            scaler.update()
    for one, truth in zip(logged(tmp_path), truths[::2], strict=True):
        assert one.names("activation_gradients") == ["first", "relu", "reused", "lstm", "split"]
        for name, gradient in truth.items():
            assert_histogram(one.histograms[f"activation_gradients/{name}"], gradient, rtol=1e-5)
        assert "did not run" in one.skipped["idle"]


def test_globs_choose_layers_and_other_passes_leave_no_trace(tmp_path):
    net = nn.Sequential(mlp(), nn.Linear(2, 1))
    optimizer = sgd(net)
    with GradLogger(tmp_path, activations=["0", "0.[03]"]).attach(net):
        for _ in range(2):
            loss_of(net).backward()  # This is discarded, like a generator's pass through a critic.
            optimizer.zero_grad()
            torch.autograd.grad(loss_of(net), net[0][0].weight)
            train(net, 1, optimizer)
    assert steps(tmp_path) == [0, 1]
    for one in logged(tmp_path):
        assert one.names("activation_gradients") == ["0", "0.0", "0.3"]
        assert one.histograms["activation_gradients/0.0"].num == 6 * 8


@pytest.mark.parametrize("weights", [True, False])
def test_the_update_ratio_is_the_step_over_the_weight_before_it(tmp_path, weights):
    net = mlp()
    optimizer, history = torch.optim.AdamW(net.parameters()), [weights_of(net)]
    with GradLogger(tmp_path, weights=weights, updates=True).attach(net):
        for _ in range(2):
            train(net, 1, optimizer)
            history.append(weights_of(net))
    for one, before, after in zip(logged(tmp_path), history[:-1], history[1:], strict=True):
        assert one.names("weights") == (list(before) if weights else [])
        for name, weight in before.items():
            ratio = (after[name] - weight).norm() / weight.norm()
            assert one.scalars[f"update_ratio/{name}"] == pytest.approx(ratio.item(), rel=1e-5)
            if weights:
                assert_histogram(one.histograms[f"weights/{name}"], weight)


def in_backward(net):
    handle = net[3].register_forward_hook(
        lambda _, __, output: output.register_hook(lambda g: g * math.nan) and None
    )
    loss_of(net).backward()
    handle.remove()


def after_backward(net):
    loss_of(net).backward()
    net[3].weight.grad[0, 0] = math.inf


def in_a_weight(net):
    net[3].weight.data[0, 0] = math.nan
    loss_of(net).backward()


@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.parametrize(
    ("fault", "origin"),
    [
        (in_backward, ["3.weight", "3.bias"]),
        (after_backward, ["3.weight"]),
        (in_a_weight, ["3.weight"]),
    ],
)
def test_the_guard_records_the_first_bad_step_and_where_it_began(
    tmp_path, fault, origin, every, notices
):
    net = mlp()
    optimizer = sgd(net)
    with GradLogger(tmp_path, every=every, guard=True, tags="all").attach(net):
        for step in range(8):
            optimizer.zero_grad()
            fault(net) if step == 3 else loss_of(net).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
    records = logged(tmp_path)
    assert [one.step for one in records] == (list(range(8)) if every == 1 else [0, 3])
    first = next(one for one in records if one.scalars["gradlog/nonfinite"])
    assert (first.step, first.notes["origin"]) == (3, origin)
    (notice,) = notices()
    assert "step 3" in notice and "'3.weight'" in notice and "'0.weight'" not in notice


@pytest.mark.parametrize("goes_on", [True, False])
def test_the_guard_records_a_bad_step_that_the_loop_skips_or_dies_on(tmp_path, goes_on, notices):
    net = mlp()
    with GradLogger(tmp_path, every=100, guard=True).attach(net):
        train(net, 2)
        in_backward(net)
        train(net, 2 * goes_on)
    assert steps(tmp_path) == [0, 2]
    assert logged(tmp_path)[1].notes["origin"] == ["3.weight", "3.bias"]


@pytest.mark.parametrize("fused", [False, True])
def test_overflows_that_no_scale_cures_are_reported(tmp_path, fused, notices):
    net, scaler = mlp(), torch.amp.GradScaler(DEVICE, init_scale=8.0)
    optimizer = sgd(net, fused=fused)
    with GradLogger(tmp_path, every=100, guard=True).attach(net):
        for step in range(10):
            optimizer.zero_grad()
            scaler.scale(loss_of(net) * (math.nan if step >= 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert steps(tmp_path) == [0, 2]
    (notice,) = notices()
    assert "non-finite" in notice
