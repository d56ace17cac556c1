"""Small Gluon models and their training loop."""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.contrib.amp.loss_scaler import LossScaler

LR = 0.125
CPUS = [mx.cpu(0), mx.cpu(1)]


def mlp(contexts=CPUS[:1], hybridize=False):
    mx.random.seed(0)
    np.random.seed(0)
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(8, "tanh"), gluon.nn.Dropout(0.1), gluon.nn.Dense(8, "tanh"))
    net.add(gluon.nn.Dense(2))
    net.initialize(mx.init.Normal(0.5), contexts)
    net.hybridize(hybridize)
    return net


def loss_of(net, context=CPUS[0]):
    inputs = mx.nd.array(np.random.randn(6, 4), context)
    with autograd.record():
        return net(inputs).square().mean()


def sgd(parameters, **options):
    return gluon.Trainer(parameters, "sgd", {"learning_rate": LR}, **options)


def with_loss_scaler(trainer):
    """Private API: `amp.init_trainer` needs `amp.init`, which rewrites the process's operators."""
    trainer._amp_loss_scaler, trainer._amp_original_scale = LossScaler(), trainer._scale
    return trainer


def train(net, steps=1, trainer=None):
    trainer = trainer or sgd(net.collect_params())
    for _ in range(steps):
        loss_of(net).backward()
        trainer.step(1)


def weights_of(net):
    named = net._collect_params_with_prefix().items()
    return {name: each.list_data()[0].asnumpy().astype(np.float64) for name, each in named}
