"""Real training of a deep sigmoid net, whose first layers starve, on either framework.

The Gluon one runs as a script, in the MXNet environment. Each takes steps as it is told to.
"""

import contextlib
import subprocess
import sys

from tests.support.processes import ROOT

MXNET_PYTHON = str(ROOT / ".venv/mxnet/bin/python")
TAG_NAME = "<img src=x onerror=alert(1)>"
DEPTH = 8


@contextlib.contextmanager
def pytorch(logdir):
    """Yields a function that trains a number of steps."""
    import torch
    from torch import nn
    from torch.utils.tensorboard import SummaryWriter

    from gradlog import GradLogger

    torch.manual_seed(0)
    net = nn.Sequential()
    net.body = nn.Sequential(*(m for _ in range(DEPTH) for m in (nn.Linear(16, 16), nn.Sigmoid())))
    net.add_module(TAG_NAME, nn.Linear(16, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            (net(torch.randn(32, 16)) - torch.randn(32, 1) - 2).square().mean().backward()
            optimizer.step()
        writer.flush()

    with SummaryWriter(logdir) as writer, GradLogger(writer, every=1).attach(net):
        yield train


@contextlib.contextmanager
def mxboard(logdir):
    """As `pytorch`, in a process of its own."""
    command = [MXNET_PYTHON, "-m", "tests.support.sick_runs", str(logdir)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:

        def train(steps):
            print(steps, file=process.stdin, flush=True)
            assert process.stdout.readline() == "trained\n"

        yield train
    assert process.returncode == 0


def _train_gluon(logdir):
    import mxnet as mx
    from mxboard import SummaryWriter
    from mxnet.gluon import Trainer, nn

    from gradlog import GradLogger

    mx.random.seed(0)
    net, body = nn.Sequential(), nn.Sequential()
    body.add(*(nn.Dense(16, "sigmoid") for _ in range(DEPTH)))
    net.register_child(body, "body")
    net.register_child(nn.Dense(1), TAG_NAME)
    net.initialize(mx.init.Uniform(0.25))
    trainer = Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
    with SummaryWriter(logdir, verbose=False) as writer:
        GradLogger(writer, every=1).attach(net)
        for line in sys.stdin:
            for _ in range(int(line)):
                inputs, targets = mx.nd.random.randn(32, 16), mx.nd.random.randn(32, 1) + 2
                with mx.autograd.record():
                    loss = (net(inputs) - targets).square()
                loss.backward()
                trainer.step(32)
            writer.flush()
            print("trained", flush=True)


if __name__ == "__main__":
    _train_gluon(sys.argv[1])
