"""Gluon's cards in TensorBoard's own tabs."""

import mxnet as mx
import pytest
from mxboard import SummaryWriter
from mxnet import autograd, gluon

from gradlog import GradLogger
from tests.support.blocks import mlp, sgd
from tests.support.events import events, logged


def train(logdir, reduce):
    net, losses = mlp(), []
    net(mx.nd.ones((1, 4)))
    trainer = sgd(net.collect_params())
    with SummaryWriter(str(logdir), verbose=False) as sw, GradLogger(sw).attach(net):
        for step in range(58):
            x = mx.nd.random.normal(shape=(32, 4))
            with autograd.record():
                loss = reduce(gluon.loss.L2Loss()(net(x), x[:, :2] * (1000 if step == 57 else 1)))
            loss.backward()
            trainer.step(32)
            losses.append(loss.sum().asscalar())
    return losses


@pytest.mark.parametrize(
    ("reduce", "tag"),
    [(lambda loss: loss, "gradlog/loss_summed_over_batch"), (mx.nd.mean, "gradlog/loss")],
)
def test_the_loss_card_says_if_it_is_a_sum_and_a_spike_is_not_drawn(tmp_path, reduce, tag, notices):
    losses = train(tmp_path, reduce)
    values = [value for event in events(tmp_path) for value in event.summary.value]
    scalars = [value for value in values if value.HasField("simple_value")]
    assert {value.tag for value in scalars} == {tag, "gradlog/norm_before_clipping"}
    assert [each.simple_value for each in scalars if each.tag == tag] == pytest.approx(losses, 1e-5)
    *_, usual, spike = logged(tmp_path)
    assert (usual.step, spike.step, spike.histograms) == (50, 57, {})
    assert list(spike.rows) == usual.names()
    assert notices()
