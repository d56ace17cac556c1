"""Trains a hybridized Gluon CNN on scikit-learn's digits, logging through MXBoard."""

import argparse
import shlex

import mxnet as mx
from mxboard import SummaryWriter
from mxnet import autograd, gluon
from rich.progress import track
from sklearn.datasets import load_digits

from gradlog import GradLogger


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", default="runs/gluon")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    mx.random.seed(0)
    digits = load_digits()
    images, labels = mx.nd.array(digits.images[:, None] / 16), mx.nd.array(digits.target)

    net = gluon.nn.HybridSequential()
    for channels in (16, 32):
        net.add(gluon.nn.Conv2D(channels, 3), gluon.nn.BatchNorm(), gluon.nn.Activation("relu"))
    net.add(gluon.nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.02, "momentum": 0.9})
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()

    with SummaryWriter(args.logdir, verbose=False) as sw:
        GradLogger(sw).attach(net)

        for _ in track(range(args.steps), description="training"):
            batch = mx.nd.random.randint(0, 1500, 64)
            with autograd.record():
                loss = cross_entropy(net(images[batch]), labels[batch])
            loss.backward()
            trainer.step(64)

    accuracy = (net(images[1500:]).argmax(1) == labels[1500:]).mean().asscalar()
    print(f"{accuracy:.0%} of the held-out digits are right")
    print("To look at the gradients: tensorboard --logdir", shlex.quote(args.logdir))


if __name__ == "__main__":
    main()
