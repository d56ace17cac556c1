"""One logged step of gradlog and of its peers, on gradients that already exist."""

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from gradlog import GradLogger

Step = Callable[[], object]


def _summary_writer(directory: str) -> Any:
    from torch.utils.tensorboard import SummaryWriter  # the GPU benchmark runs without it

    return SummaryWriter(directory)


class IdleOptimizer(torch.optim.Optimizer):
    """Its step runs the hooks and nothing else."""

    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__(net.parameters(), {})

    def step(self, closure: Any = None) -> None:
        pass


def holding(gradients: Sequence[torch.Tensor]) -> torch.nn.Module:
    """A model with these gradients, whose parameters share their memory."""
    net = torch.nn.ParameterList(gradients)
    for parameter, gradient in zip(net, gradients):
        parameter.grad = gradient
    return net


@contextlib.contextmanager
def gradlog_step(
    net: torch.nn.Module, *, through_writer: bool = False, every: int = 1, **options: Any
) -> Iterator[tuple[Step, str]]:
    """A function that takes an optimizer step and flushes it, and the directory it goes to."""
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        writer = stack.enter_context(_summary_writer(directory)) if through_writer else directory
        logger = stack.enter_context(GradLogger(writer, every=every, **options).attach(net))
        optimizer, flush = IdleOptimizer(net), (writer if through_writer else logger).flush
        yield lambda: (optimizer.step(), flush()), directory


@contextlib.contextmanager
def add_histogram_step(net: torch.nn.Module) -> Iterator[tuple[Step, str]]:
    with tempfile.TemporaryDirectory() as directory, _summary_writer(directory) as sw:

        def step() -> None:
            for name, parameter in net.named_parameters():
                sw.add_histogram(f"gradients/{name}", parameter.grad, 0)
            sw.flush()

        yield step, directory


@contextlib.contextmanager
def wandb_reduction(gradients: Sequence[torch.Tensor]) -> Iterator[Step | None]:
    """What `wandb.watch` runs in each hook, with no run started and its result dropped."""
    if importlib.util.find_spec("wandb") is None:
        yield None
        return
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
    from wandb.integration.torch.wandb_torch import TorchHistory

    reduce = TorchHistory().log_tensor_stats
    with mock.patch("wandb.run", SimpleNamespace(_log=lambda *_, **__: None)):
        yield lambda: [reduce(each, "gradient") for each in gradients]
