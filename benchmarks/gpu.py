"""One logged step on a GPU, beside its peers and the card's measured bandwidth.

`--tiny` rehearses the same code on small CPU tensors under Triton's interpreter.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.measure import milliseconds, verdict
from benchmarks.torch_steps import add_histogram_step, gradlog_step, holding, wandb_reduction
from gradlog.format.table import Table
from gradlog.kernels.future import Future
from gradlog.kernels.pytorch import kernels
from gradlog.kernels.tensors import rows

Shapes = list[tuple[int, ...]]
Gradients = list[torch.Tensor]
Row = tuple[str, str, str]  # measure, result, target

FILLS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda gradient: gradient.normal_(0, 1e-3),
    "99% zeros": lambda gradient: gradient.normal_().sub_(2.326).relu_(),
    "constant": lambda gradient: gradient.fill_(0.3),
}


class Case(NamedTuple):
    model: str
    shapes: Shapes
    dtype: torch.dtype
    fill: str


def transformer_shapes(width: int, layers: int, vocabulary: int) -> Shapes:
    block: Shapes = [(width,)] * 4
    for outputs, inputs in [(3, 1), (1, 1), (4, 1), (1, 4)]:
        block += [(outputs * width, inputs * width), (outputs * width,)]
    return [(vocabulary, width), *block * layers]


def resnet50_shapes() -> Shapes:
    convolutions, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        convolutions.append((4 * width, inputs, 1, 1))  # the shortcut
        for _ in range(blocks):
            convolutions += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    with_norms = [shape for each in convolutions for shape in (each, each[:1], each[:1])]
    return [*with_norms, (1000, 2048), (1000,)]


def cases(tiny: bool) -> list[Case]:
    large = transformer_shapes(8, 0, 2100) if tiny else transformer_shapes(2048, 18, 50_257)
    resnet = resnet50_shapes()[: 3 if tiny else None]
    dtypes = torch.bfloat16, torch.float32
    return [
        *(Case("transformer", large, dtype, fill) for dtype in dtypes for fill in FILLS),
        *(Case("ResNet-50", resnet, dtype, "normal") for dtype in dtypes),
    ]


class Bench:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.repeats = 20 if self.on_gpu else 1
        source = torch.ones(1 << (27 if self.on_gpu else 20), device=device)
        copy = functools.partial(torch.empty_like(source).copy_, source)
        self.bandwidth = source.nbytes / min(self.queued(source.sum), self.queued(copy) / 2)

    def once(self, work: Callable[[], object]) -> float:
        self._wait()
        start = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - start

    def median(self, work: Callable[[], object], most: int = 20) -> float:
        work()
        return statistics.median(self.once(work) for _ in range(min(most, self.repeats)))

    def queued(self, work: Callable[[], object]) -> float:
        """Seconds a call when calls follow each other with no wait, as in training."""
        return self.median(lambda: [work() for _ in range(self.repeats)], 3) / self.repeats

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def rows(self, case: Case) -> Iterator[Row]:
        gradients = [
            FILLS[case.fill](torch.empty(shape, dtype=case.dtype, device=self.device))
            for shape in case.shapes
        ]
        start = functools.partial(kernels.sketch, gradients)
        reduction = self.median(lambda: start().result())
        yield "reduction, to sketches on the host", milliseconds(reduction), ""
        yield "of that, on the training thread", milliseconds(self._to_start(start)), ""
        binned = self.median(lambda: start(1000).result(), 3)
        yield "reduction with `bins=1000`", milliseconds(binned), ""
        share = sum(each.nbytes for each in gradients) / self.queued(start) / self.bandwidth
        large = case.model == "transformer"
        yield "share of bandwidth", f"{share:.0%}", verdict("70%", share >= 0.7) if large else ""
        yield "against `wandb.watch`'s reduction", *_ratio(self._wandb(gradients), reduction, 20)
        if case.fill == "normal":  # the peer takes most of the run's time
            ours, theirs = self._logged_step(gradients), self._add_histogram(gradients)
            yield "logged step, on disk", milliseconds(ours), ""
            yield "against `add_histogram`", *_ratio(theirs, ours, 200)
        size = _bytes_transferred(start) / len(gradients)
        yield "transferred a tensor", f"{size / 1e3:.1f} kB", verdict("32 kB", size <= 32e3)
        if self.on_gpu:
            peak, waits = _peak_memory(start), _synchronises(start)
            yield "device memory", f"{peak / 1e6:.1f} MB", verdict("64 MB", peak <= 64e6)
            yield "host synchronisation", "some" if waits else "none", verdict("none", not waits)

    def _to_start(self, start: Callable[[], Future[Table]]) -> float:
        times = []
        for _ in range(self.repeats):
            began = time.perf_counter()
            pending = start()
            times.append(time.perf_counter() - began)
            pending.result()
        return statistics.median(times)

    def _logged_step(self, gradients: Gradients) -> float:
        with gradlog_step(holding(gradients)) as (step, _):
            return self.median(step)

    def _add_histogram(self, gradients: Gradients) -> float | None:
        if importlib.util.find_spec("tensorboard") is None:
            return None
        with add_histogram_step(holding(gradients[-1:])) as (warm_up, _):
            warm_up()
        with add_histogram_step(holding(gradients)) as (step, _):
            return self.once(step)

    def _wandb(self, gradients: Gradients) -> float | None:
        with wandb_reduction(gradients) as step:
            return None if step is None else self.median(step, 3)


def _bytes_transferred(start: Callable[[], object]) -> int:
    with mock.patch.object(rows, "download", wraps=rows.download) as download:
        start()
    return sum(call.args[0].nbytes for call in download.call_args_list)


def _peak_memory(start: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    start()
    return torch.cuda.max_memory_allocated() - before


def _synchronises(start: Callable[[], object]) -> bool:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        try:
            start()
        except RuntimeError:
            return True
    return False


def _ratio(peer: float | None, ours: float, target: int) -> tuple[str, str]:
    if peer is None:
        return "absent", f"{target}x"
    return f"{peer / ours:.1f}x ({milliseconds(peer)})", verdict(
        f"{target}x", peer / ours >= target
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse with no GPU")
    tiny = parser.parse_args().tiny
    if tiny:
        os.environ.update(TRITON_INTERPRET="1", GRADLOG_KERNEL="triton")
        print("A rehearsal under the interpreter. These figures say nothing about a GPU.\n")
    elif not torch.cuda.is_available():
        print("PyTorch sees no GPU. --tiny rehearses the benchmark without one.", file=sys.stderr)
        return 1
    bench = Bench(torch.device("cpu" if tiny else "cuda:0"))
    kernel = kernels.chooser.choice_for(bench.device).name
    triton = getattr(sys.modules.get("triton"), "__version__", "absent")
    print(
        f"{'CPU' if tiny else torch.cuda.get_device_name(0)}, torch {torch.__version__}, "
        f"Triton {triton}, {kernel} kernel, measured bandwidth {bench.bandwidth / 1e9:.0f} GB/s\n"
    )
    print("| Gradients | Measure | Result | Target |\n|---|---|---|---|")
    for case in cases(tiny):
        size = sum(map(math.prod, case.shapes))
        dtype = str(case.dtype).removeprefix("torch.")
        label = f"{case.model}, {size:,} {dtype} in {len(case.shapes)} tensors, {case.fill}"
        for index, row in enumerate(bench.rows(case)):
            print("|", " | ".join(["" if index else label, *row]), "|", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
