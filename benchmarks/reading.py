"""Times `gradlog report` against TensorBoard's EventAccumulator loading the same log.

Each is a process of its own, start-up included. The larger log takes about 6 GB of temporary disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import print_table, verdict
from gradlog.format import wire
from gradlog.format.wire import field
from tests.support.logs import entries, event

ACCUMULATOR = """
import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
assert EventAccumulator(sys.argv[1]).Reload().Tags()["histograms"]
"""
# Linux starts a child's peak memory at its parent's, so a small process starts the measured one.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
VARIANTS = 8


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def summaries(tensors: int) -> list[bytes]:
    """A few steps' summaries as the logger writes them, for a long log to cycle through."""
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-4, -2, tensors)
    made = []
    for _ in range(VARIANTS):
        gradients = []
        for number, size in enumerate(sizes):
            part, shape = ("bias", 256) if number % 2 else ("weight", (128, 256))
            name = f"encoder.layers.{number // 2}.{part}"
            gradients += entries({name: size * rng.standard_t(5, shape)})
        # An event has 12 bytes of framing before it and 4 after, and field 5 is its summary.
        made.append(bytes(field(memoryview(event(0, gradients))[12:-4], 5)))
    return made


def write_log(directory: Path, variants: list[bytes], steps: int) -> int:
    with (directory / "events.out.tfevents.1.benchmark").open("wb") as file:
        file.write(wire.version_event(1.0))
        for step in range(steps):
            file.write(wire.summary_event(1.0 + step, step, [variants[step % len(variants)]]))
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def python_cost(*arguments: str) -> Cost:
    """The time and the peak memory of a new Python process."""
    command = [sys.executable, "-c", LAUNCHER, *arguments]
    seconds, kilobytes = map(float, subprocess.check_output(command).split())
    return Cost(seconds, kilobytes * 1024 / 1e6)


def report(directory: str) -> Cost:
    return sorted(python_cost("-m", "gradlog", "report", directory) for _ in range(3))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    variants = summaries(options.tensors)
    with tempfile.TemporaryDirectory() as directory:
        size = write_log(Path(directory), variants, options.steps)
        ours, peer = report(directory), python_cost("-c", ACCUMULATOR, directory)
        write_log(Path(directory), variants, options.steps * 10)
        tenfold = report(directory)

    print(f"{options.tensors} tensors by {options.steps:,} logged steps, {size / 1e6:,.0f} MB\n")
    share = ours.seconds / peer.seconds
    longer, larger = tenfold.seconds / ours.seconds, tenfold.megabytes / ours.megabytes
    rows = [
        [
            "Time against `EventAccumulator`",
            f"{share:.3f} ({ours.seconds:.1f} s against {peer.seconds:.1f} s)",
            verdict("under 0.2", share < 0.2),
        ],
        ["Peak memory", f"{ours.megabytes:.0f} MB", verdict("500 MB", ours.megabytes <= 500)],
        [
            "Time at ten times the steps",
            f"{longer:.1f} times ({tenfold.seconds:.1f} s)",
            verdict("at most 10 times", longer <= 10),
        ],
        [
            "Memory at ten times the steps",
            f"{larger:.1f} times ({tenfold.megabytes:,.0f} MB)",
            verdict("at most 10 times", larger <= 10),
        ],
    ]
    print_table(["Measure", "Result", "Target"], rows)


if __name__ == "__main__":
    main()
