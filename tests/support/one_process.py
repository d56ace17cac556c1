"""A model and its data for two ranks, and what one process gets from training on all of it."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from tests.support.events import assert_histogram
from tests.support.models import LR

STEPS, RANKS = 4, 2


class Net(nn.Module):
    """Odd sizes leave padding, and tensors that lie on one rank alone. One weight is tied."""

    def __init__(self, frozen=False):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.rand(5) + 0.5)
        self.first, self.middle, self.again = nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.again.weight = self.middle.weight
        self.last = nn.Linear(7, 1)
        self.first.bias.requires_grad = not frozen

    def forward(self, inputs, factor=1.0):
        hidden = inputs.to(self.gain.dtype) * self.gain
        for layer in (self.first, self.middle, self.again):
            hidden = layer(hidden).tanh()
        return (self.last(hidden).float() - inputs[:, :1]).square().mean() * factor


def batch(step, micro, rank):
    return torch.randn(
        6, 5, generator=torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    )


def train_alone(accumulation=1, clip=None, frozen=False):
    """For each step: the gradients before clipping and after, the weights, and rank 0's loss."""
    net, steps = Net(frozen), []
    trained = {name: each for name, each in net.named_parameters() if each.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=LR)
    for step in range(STEPS):
        optimizer.zero_grad()
        losses = [
            sum(net(batch(step, micro, rank)) for micro in range(accumulation)) / accumulation
            for rank in range(RANKS)
        ]
        (sum(losses) / RANKS).backward()
        before = {name: each.grad.clone() for name, each in trained.items()}
        if clip:
            assert nn.utils.clip_grad_norm_(trained.values(), clip) > clip
        after = {name: each.grad.clone() for name, each in trained.items()}
        weights = {name: each.detach().clone() for name, each in trained.items()}
        steps.append(SimpleNamespace(before=before, after=after, weights=weights, loss=losses[0]))
        optimizer.step()
    return steps


def train_alone_like(case):
    return train_alone(case.accumulation, case.clip, case.frozen)


def assert_record(one, gradients):
    """The counts may differ only by values that rounding has moved over an edge."""
    assert one.names() == list(gradients)
    for name, gradient in gradients.items():
        histogram, values = one.gradient(name), np.asarray(gradient, np.float64).ravel()
        assert_histogram(histogram, values, rtol=1e-4, atol=1e-7)
        slack = 1e-5 * abs(values).max()
        for limit, below in zip(histogram.bucket_limit, np.cumsum(histogram.bucket)):
            assert (values < limit - slack).sum() <= below <= (values <= limit + slack).sum()


def assert_trace(trace, steps, prefix=""):
    def norms(which):
        return np.array([[each.norm() for each in vars(step)[which].values()] for step in steps])

    assert trace.steps.tolist() == list(range(STEPS))
    assert list(trace.names) == [prefix + name for name in steps[0].before]
    before, after = (np.linalg.norm(norms(which), axis=1) for which in ("before", "after"))
    np.testing.assert_allclose(trace.norm, norms("before"), rtol=1e-3)
    np.testing.assert_allclose(trace.global_norm, before, rtol=1e-3)
    np.testing.assert_allclose(trace.clip, after / before, rtol=1e-3)
    np.testing.assert_allclose(trace.loss, [each.loss.item() for each in steps], rtol=1e-4)
    np.testing.assert_allclose(trace.lr, LR)


def assert_same_as_one_process(run, steps):
    assert [one.step for one in run.records] == list(range(STEPS))
    for one, step in zip(run.records, steps, strict=True):
        assert_record(one, step.after)
        assert "tied" in one.skipped["again.weight"]
    assert_trace(run.trace(), steps)
    assert run.notices == [[], []] and not run.faults()


def assert_unclipped_with_weights_and_ratios(run, steps):
    for one, step in zip(run.records, steps, strict=True):
        assert_record(one, step.before)
        for name, weight in step.weights.items():
            assert_histogram(one.histograms[f"weights/{name}"], weight, rtol=1e-4)
            ratio = (LR * step.after[name].norm() / weight.norm()).item()
            np.testing.assert_allclose(one.scalars[f"update_ratio/{name}"], ratio, rtol=1e-3)
    assert_trace(run.trace(), steps)
    assert run.notices == [[], []]


def assert_own_parts(run, steps):
    """Without `all_ranks`, the ranks' shards add up to the whole, with no collective."""
    first = [h for one in run.records if one.step == 0 for h in one.histograms.items()]
    for each, gradient in steps[0].after.items():
        parts = [h for tag, h in first if tag.startswith(f"gradients/{each}/shard_rank")]
        assert sum(part.num for part in parts) == gradient.numel()
    truth = [np.linalg.norm([each.norm() for each in step.before.values()]) for step in steps]
    np.testing.assert_allclose(run.trace().with_shards_joined().global_norm, truth, rtol=1e-3)
    assert not run.added and all("all_ranks=True" in notice for (notice,) in run.notices)
