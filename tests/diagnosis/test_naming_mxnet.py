"""Whom the findings of Gluon runs name."""

import mxnet as mx
import pytest
from mxnet import autograd, gluon

import gradlog

pytestmark = pytest.mark.filterwarnings("ignore::gradlog.GradlogWarning")


class Experts(gluon.Block):
    """Only the first `reachable` of its four experts get tokens."""

    def __init__(self, reachable):
        super().__init__()
        self.reachable, self.experts = reachable, gluon.nn.Sequential()
        self.experts.add(*(gluon.nn.Dense(8, in_units=8) for _ in range(4)))

    def forward(self, x):
        return x + sum(self.experts[number](x) for number in range(self.reachable))


def test_the_starved_experts_of_every_layer_are_named(tmp_path):
    mx.random.seed(0)
    net = gluon.nn.Sequential()
    net.add(Experts(3), Experts(2))
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
    with gradlog.GradLogger(tmp_path, every=3).attach(net):
        for _ in range(30):
            with autograd.record():
                loss = net(mx.nd.random.normal(shape=(32, 8))).square().mean(axis=1)
            loss.backward()
            trainer.step(32, ignore_stale_grad=True)
    run = gradlog.read(tmp_path)["."]
    (finding,) = run.findings
    assert "experts in 0 (number 3) and 2 of the 4 experts in 1 (numbers 2, 3)" in finding.message
    assert run.unreached == list(finding.tensors) and len(run.unreached) == 6
