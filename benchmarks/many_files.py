"""Times the reading of many small runs, of many scalars, and of plain histograms."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from torch.utils.tensorboard.summary import histogram
from torch.utils.tensorboard.writer import SummaryWriter

from benchmarks.measure import print_table
from gradlog.analysis.reader import Log
from gradlog.format import wire
from tests.support.logs import batch, split, write, write_trace

RUNS, SCALARS, TENSORS, STEPS = 200, 1_000_000, 100, 200
FILE = "events.out.tfevents.1.benchmark"


def write_runs(top: Path) -> None:
    rng = np.random.default_rng(0)
    tensors = {f"{number}.weight": rng.normal(size=(8, 8)) for number in range(10)}
    for run in range(RUNS):
        directory = top / f"lr={run // 10}" / f"seed {run % 10}"
        write(directory, dict.fromkeys(range(0, 300, 20), tensors))
        write_trace(directory, *split(batch(rng.uniform(1, 2, (300, 10)), loss=1.0), 50))


def write_scalars(top: Path) -> None:
    write(top, {0: {"w": [1.0]}})
    with (top / FILE).open("wb") as file:
        for number in range(SCALARS):
            value = wire.scalar_value(f"train/metric_{number % 10}", number)
            file.write(wire.summary_event(1.0 + number, number // 10, [value]))


def write_histograms(top: Path) -> None:
    with SummaryWriter(top) as writer:
        bins = writer.default_bins
    gradient = np.random.default_rng(0).normal(size=10_000)
    tags = [f"grads/{number}.weight" for number in range(TENSORS)]
    summaries = [histogram(tag, gradient, bins).SerializeToString() for tag in tags]
    with (top / FILE).open("wb") as file:
        for step in range(STEPS):
            file.writelines(wire.summary_event(1.0 + step, step, [each]) for each in summaries)


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def row(title: str, write_log: Callable[[Path], None]) -> list[str]:
    with tempfile.TemporaryDirectory() as top:
        write_log(Path(top))
        log = Log(top, "grads/*")
        first, again = cpu_seconds(log.refresh), cpu_seconds(lambda: (log.refresh(), log.problems))
    return [title, f"{first:.2f} s", f"{again * 1e3:.1f} ms"]


def main() -> None:
    logs = {
        f"{RUNS} runs of 300 steps": write_runs,
        f"{SCALARS:,} scalars": write_scalars,
        f"{TENSORS * STEPS:,} plain histograms with default bins": write_histograms,
    }
    rows = (row(title, write_log) for title, write_log in logs.items())
    print_table(["Log", "First read", "Refresh with nothing new"], rows)


if __name__ == "__main__":
    main()
