"""Trains a healthy and a sick CNN on scikit-learn's digits, logging both with gradlog."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

import torch
from rich.progress import track
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from gradlog import GradLogger


def cnn(activation: type[nn.Module]) -> nn.Module:
    blocks = [(nn.Conv2d(16 if depth else 1, 16, 3, padding=1), activation()) for depth in range(8)]
    features = nn.Sequential(*(layer for block in blocks for layer in block))
    if activation is nn.ReLU:
        for convolution, _ in blocks:
            nn.init.kaiming_normal_(convolution.weight)
    net = nn.Sequential()
    net.features, net.flatten, net.classifier = features, nn.Flatten(), nn.Linear(16 * 8 * 8, 10)
    return net


def train(net: nn.Module, logdir: Path, steps: int) -> float:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)

    with SummaryWriter(logdir) as sw:
        GradLogger(sw, every=5, updates=True, activations=True, guard=True).attach(net)

        for step in track(range(steps), description=f"{logdir.name:8}"):
            batch = torch.randint(1500, (64,))
            loss = nn.functional.cross_entropy(net(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            sw.add_scalar("loss", loss.item(), step)

    with torch.no_grad():
        return (net(images[1500:]).argmax(1) == labels[1500:]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", type=Path, default=Path("runs/demo"))
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    # Eight sigmoids in a row shrink the gradient on its way to the first layers.
    for run, activation in (("healthy", nn.ReLU), ("sick", nn.Sigmoid)):
        torch.manual_seed(0)
        for earlier in (args.logdir / run).glob("events.out.tfevents.*"):
            earlier.unlink()
        accuracy = train(cnn(activation), args.logdir / run, args.steps)
        print(f"{run}: {accuracy:.0%} of the held-out digits are right")

    tensorboard = shutil.which("tensorboard", path=Path(sys.executable).parent) or "tensorboard"
    print("\nTo look at the gradients:", shlex.join([tensorboard, "--logdir", str(args.logdir)]))


if __name__ == "__main__":
    main()
