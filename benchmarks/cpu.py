"""One logged step on the CPU, flushed to its file, on real gradients of two pretrained models."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks.measure import bytes_in, median_seconds, milliseconds, print_table, verdict
from benchmarks.models import distilgpt2, resnet50
from benchmarks.torch_steps import add_histogram_step, gradlog_step, wandb_reduction

ROUNDS, REPEATS = 9, 7


class Cost(NamedTuple):
    seconds: float
    bytes_a_tensor: float


def costs(net: torch.nn.Module) -> dict[str, Cost]:
    """The contenders take turns in each round, so that a slow spell hits them all."""
    gradients = [each.grad for each in net.parameters()]
    contenders = {
        "add_histogram": lambda: add_histogram_step(net),
        "sum": lambda: contextlib.nullcontext((lambda: [each.sum() for each in gradients], None)),
        "writer": lambda: gradlog_step(net, through_writer=True),
        "directory": lambda: gradlog_step(net),
        "bins": lambda: gradlog_step(net, bins=1000),
    }
    rounds: dict[str, list[Cost]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, start in contenders.items():
            repeats = 1 if name == "add_histogram" else REPEATS
            with start() as (step, directory):
                seconds = median_seconds(step, repeats)
                size = bytes_in(directory) / (repeats + 1) / len(gradients) if directory else 0
            rounds[name].append(Cost(seconds, size))
    return {name: Cost(*map(statistics.median, zip(*own))) for name, own in rounds.items()}


def rows(net: torch.nn.Module, floors: tuple[int, int]) -> Iterator[list[str]]:
    cost = costs(net)
    (peer, size), floor = cost["add_histogram"], cost["sum"].seconds
    yield ["`add_histogram` loop", f"{milliseconds(peer)}, {size:,.0f} bytes a tensor", ""]
    with wandb_reduction([each.grad for each in net.parameters()]) as step:
        seconds = step and median_seconds(step, REPEATS)
    yield ["`wandb.watch`, its reduction alone", milliseconds(seconds) if seconds else "absent", ""]
    yield ["`grad.sum()` on each tensor", milliseconds(floor), ""]

    times = [cost["writer"].seconds, cost["directory"].seconds]
    for label, ours, least in zip(("through torch's writer", "to a directory"), times, floors):
        result = f"{milliseconds(ours)}, **{peer / ours:.1f}x** faster"
        yield [f"gradlog {label}", result, verdict(f"{least}x", peer / ours >= least)]
    yield ["gradlog against `grad.sum()`", f"{statistics.mean(times) / floor:.1f} times", "aim: 2"]
    size = cost["directory"].bytes_a_tensor
    yield ["gradlog's bytes a tensor", f"{size:,.0f}", verdict("2,000", size <= 2000)]
    yield ["gradlog with `bins=1000`", milliseconds(cost["bins"].seconds), ""]


def main() -> None:
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    for name, make, floors in (
        ("distilgpt2", distilgpt2, (20, 30)),
        ("ResNet-50", resnet50, (10, 25)),
    ):
        torch.manual_seed(0)
        net = make()
        sizes = [each.numel() for each in net.parameters()]
        title = f"{name}: {sum(sizes) / 1e6:.0f}M values in {len(sizes)} tensors"
        print_table([title, "Result", "Target"], rows(net, floors))


if __name__ == "__main__":
    main()
