"""A new user's first run: 8 tensors, a loss of their own, and one batch with wrong targets."""

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from gradlog import GradLogger
from tests.support.loops import mlp

SPIKE = 157


def train_with_one_liner(logdir, factor=1000.0, clips=False, **options):
    torch.manual_seed(0)
    net = mlp(8, 16, 16, 16, 1)
    optimizer = torch.optim.AdamW(net.parameters())
    with SummaryWriter(logdir) as sw, GradLogger(sw, **options).attach(net):
        for step in range(300):
            optimizer.zero_grad()
            x = torch.randn(32, 8)
            targets = x.mean(1, keepdim=True) * (factor if step == SPIKE else 1)
            (loss := (net(x) - targets).square().mean()).backward()
            if clips:
                nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
            sw.add_scalar("loss", loss.item(), step)
