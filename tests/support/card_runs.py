"""Real trainings whose findings name several places, and a sweep with runs logged by hand."""

import contextlib
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

from gradlog import GradLogger, GradlogWarning
from tests.support.loops import Experts, fit, loss_of, mlp

# The last of these is the run's last step.
SPIKES = [80, 130, 170, 199]
RATES = ["lr=1e-3", "lr=0.01", "lr=0.03", "lr=0.1", "lr=0.3"]


@contextlib.contextmanager
def logger_of(directory, **options):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GradlogWarning)
        with GradLogger(directory, **options) as logger:
            yield logger


def train_with_spikes(directory, **options):
    """Targets far too large raise every layer's gradient. Returns each spike's largest tensor."""
    with logger_of(directory, **options) as logger:
        net, carriers = mlp(8, 64, 64, 1), []
        logger.attach(net)
        optimizer = torch.optim.SGD(net.parameters(), 0.003)
        for step in range(SPIKES[-1] + 1):
            optimizer.zero_grad()
            x = torch.randn(256, 8)
            F.mse_loss(net(x), x[:, :1].abs() * (1000 if step in SPIKES else 1)).backward()
            if step in SPIKES:
                carriers.append(max(net.named_parameters(), key=lambda p: p[1].grad.norm())[0])
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
    return carriers


def train_starved(directory, stacked):
    """Experts 6 and 7 of the first block never get a token, nor do 3 to 7 of the second."""
    with logger_of(directory, every=5) as logger:
        net = nn.Module()
        net.blocks = nn.ModuleList([Experts(stacked, 6), Experts(stacked, 3)])
        logger.attach(net)
        optimizer = torch.optim.AdamW(net.parameters())
        fit(optimizer, lambda: sum(loss_of(block, size=128) for block in net.blocks), 40)


def train_plainly(directory, rate=0.05, steps=30, nan_at=None, bias=True, **options):
    with logger_of(directory, **options) as logger:
        net, count = mlp(bias=bias), iter(range(steps))
        logger.attach(net)
        optimizer = torch.optim.SGD(net.parameters(), rate)
        fit(optimizer, lambda: loss_of(net) * (torch.nan if next(count) == nan_at else 1), steps)


def train_by_hand(directory, how, steps=range(12)):
    """Logs the steps with `how`, which is "log" or "add_histogram"."""
    net = mlp()
    with SummaryWriter(directory) as writer, logger_of(writer) as logger:

        def log(step):
            if step in steps and how == "log":
                logger.log(net, step)
            elif step in steps:
                for name, parameter in net.named_parameters():
                    writer.add_histogram(f"grads/{name}", parameter.grad, step)

        fit(torch.optim.SGD(net.parameters(), 0.05), lambda: loss_of(net), steps[-1] + 1, log)


def write_mixed_sweep(logdir):
    for name in RATES:
        train_plainly(logdir / name, float(name[3:]))
    train_plainly(logdir / "nan", nan_at=20)
    train_by_hand(logdir / "old", "add_histogram")
    for how in ("log", "add_histogram"):
        train_plainly(logdir / f"again by {how}")
        train_by_hand(logdir / f"again by {how}", how)
