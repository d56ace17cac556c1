"""Gluon and Module training runs that keep the true gradient of each update."""

import mxboard  # noqa: F401  (its protobuf classes must be the ones loaded)
import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

from tests.support.blocks import LR, sgd, weights_of
from tests.support.events import assert_histogram, logged
from tests.support.options import EVERYTHING


class Job:
    """A model that draws on no shared random state, and the truth about its updates."""

    def train(self, count=12, pause=lambda: None):
        for _ in range(count):
            before = self.weights()
            self.backward(mx.nd.array(self.random.randn(6, 4)))
            pause()
            self.update()
            self.truths.append({n: (before[n] - each) / LR for n, each in self.weights().items()})
        return self

    def assert_logged(self, logdir, expected=None):
        """`expected` maps each logged step to its update. A later record replaces an earlier."""
        expected = expected or {step: step for step in range(len(self.truths))}
        records = {one.step: one for one in logged(logdir)}
        assert list(records) == list(expected)
        for step, update in expected.items():
            assert sorted(records[step].names()) == sorted(self.truths[update])
            for name, truth in self.truths[update].items():
                assert_histogram(records[step].gradient(name), truth, rtol=1e-3, atol=3e-6)


class GluonJob(Job):
    options = EVERYTHING

    def __init__(self, seed=0, has_trainer=True):
        self.random, self.truths = np.random.RandomState(seed), []
        self.net = gluon.nn.Sequential()
        self.net.add(gluon.nn.Dense(8, "tanh", in_units=4), gluon.nn.Dense(2, in_units=8))
        self.net.initialize()
        self.parameters = list(self.net.collect_params().values())
        for each in self.parameters:
            each.set_data(mx.nd.array(self.random.uniform(-0.5, 0.5, each.shape)))
        self.optimizer = sgd(self.parameters) if has_trainer else ByHand(self.parameters)

    def weights(self):
        return weights_of(self.net)

    def backward(self, inputs):
        with autograd.record():
            loss = self.net(inputs).square().mean()
        loss.backward()

    def update(self):
        self.optimizer.step(1)


class ModuleJob(Job):
    options = EVERYTHING | {"activations": False}

    def __init__(self, seed=0):
        self.random, self.truths = np.random.RandomState(seed), []
        dense = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="dense")
        self.net = mx.mod.Module(mx.sym.make_loss(dense.square().mean()), label_names=None)
        self.net.bind([("data", (6, 4))])
        shapes = {"dense_weight": (2, 4), "dense_bias": (2,)}
        self.net.set_params({n: mx.nd.array(self.random.rand(*s)) for n, s in shapes.items()}, {})
        self.net.init_optimizer(optimizer_params={"learning_rate": LR, "rescale_grad": 1.0})

    def weights(self):
        return {n: each.asnumpy().astype(float) for n, each in self.net.get_params()[0].items()}

    def backward(self, inputs):
        self.net.forward_backward(mx.io.DataBatch([inputs]))

    def update(self):
        self.net.update()


class ByHand:
    def __init__(self, parameters):
        self.parameters = parameters

    def step(self, batch_size):
        for each in self.parameters:
            each.data()[:] -= LR * each.grad()


class MasterJob(GluonJob):
    """Its Trainer holds copies of the weights, whose gradients are a quarter of the block's."""

    def __init__(self):
        super().__init__(has_trainer=False)
        self.masters = {}
        for each in self.parameters:
            master = self.masters[each] = gluon.Parameter(f"master_{each.name}", shape=each.shape)
            master.initialize()
            master.set_data(each.data())
        self.optimizer = sgd(list(self.masters.values()))

    def update(self):
        with autograd.record():
            total = sum((m.data() * each.grad() / 4).sum() for each, m in self.masters.items())
        total.backward()
        self.optimizer.step(1)
        for each, master in self.masters.items():
            each.set_data(master.data())


both_kinds = pytest.mark.parametrize("kind", [GluonJob, ModuleJob])
