"""Real training under clipping, with a spike and then a lasting NaN, on either framework.

The Gluon one runs as a script, in the MXNet environment. Each returns what its loop saw.
"""

import json
import math
import sys

# From step 1,000 on, every 100th is logged on schedule.
FIRST, SPIKE, NAN, END, MOST_NORM = 1000, 1134, 1260, 1420, 0.2
# The NaN begins in one element of SOURCE, and clipping spreads it to FINITE.
SOURCE, FINITE = "2.weight", "0.weight"


def pytorch(logdir, device="cpu", **options):
    """The norms of FINITE at each step from FIRST on, before and after clipping."""
    import torch
    from torch import nn

    from gradlog import GradLogger

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    optimizer, seen = torch.optim.SGD(net.parameters(), lr=1e-3), []
    poison = torch.tensor([[math.nan] + [0.0] * 7], device=device)
    net[2].weight.register_hook(lambda gradient: gradient + poison if step == NAN else gradient)
    with GradLogger(logdir, start_step=FIRST, **options).attach(net):
        for step in range(FIRST, END):
            optimizer.zero_grad()
            inputs, targets = torch.randn(64, 8).to(device), 1000.0 if step == SPIKE else 1.0
            (net(inputs) - targets).square().mean().backward()
            before = net[0].weight.grad.norm()
            nn.utils.clip_grad_norm_(net.parameters(), MOST_NORM)
            seen.append((before, net[0].weight.grad.norm()))
            optimizer.step()
    return [(before.item(), after.item()) for before, after in seen]


def gluon(logdir):
    """The same, up to the NaN."""
    import mxnet as mx
    from mxnet.gluon import Trainer, nn, utils

    from gradlog import GradLogger

    mx.random.seed(0)
    net = nn.Sequential()
    net.add(nn.Dense(8, in_units=8), nn.Activation("tanh"), nn.Dense(1, in_units=8))
    net.initialize(mx.init.Uniform(0.35))
    trainer, seen = Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-3}), []
    with GradLogger(logdir, start_step=FIRST).attach(net):
        for step in range(FIRST, NAN):
            with mx.autograd.record():
                outputs = net(mx.nd.random.randn(64, 8))
                loss = (outputs - (1000.0 if step == SPIKE else 1.0)).square() / 64
            loss.backward()
            before = net[0].weight.grad().norm().asscalar()
            utils.clip_global_norm([p.grad() for p in net.collect_params().values()], MOST_NORM)
            seen.append((float(before), float(net[0].weight.grad().norm().asscalar())))
            trainer.step(1)
    return seen


if __name__ == "__main__":
    where, logdir = sys.argv[1:]
    print(json.dumps(gluon(logdir) if where == "gluon" else pytorch(logdir, device=where)))
