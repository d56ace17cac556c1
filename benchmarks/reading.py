"""Times `gradlog report` against TensorBoard's EventAccumulator loading the same log.

Each is a process of its own, start-up included. The larger log takes about 6 GB of temporary disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradlog.format import wire
from gradlog.format.wire import field
from tests.support.logs import entries, event

ACCUMULATOR = """
import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
assert EventAccumulator(sys.argv[1]).Reload().Tags()["histograms"]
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


def measure(*arguments: str) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)


def report(directory: str) -> Cost:
    return sorted(measure("-m", "gradlog", "report", directory) for _ in range(3))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    variants = summaries(options.tensors)
    with tempfile.TemporaryDirectory() as directory:
        size = write_log(Path(directory), variants, options.steps)
        ours, peer = report(directory), measure("-c", ACCUMULATOR, directory)
        write_log(Path(directory), variants, options.steps * 10)
        tenfold = report(directory)

    print(f"{options.tensors} tensors by {options.steps:,} logged steps, {size / 1e6:,.0f} MB\n")
    print("| Measure | Result | Target | Met |\n|---|---|---|---|")
    share = ours.seconds / peer.seconds
    longer, larger = tenfold.seconds / ours.seconds, tenfold.megabytes / ours.megabytes
    rows = [
        (
            "Time against `EventAccumulator`",
            f"{share:.3f} ({ours.seconds:.1f} s against {peer.seconds:.1f} s)",
            "under 0.2",
            share < 0.2,
        ),
        ("Peak memory", f"{ours.megabytes:.0f} MB", "within 500 MB", ours.megabytes <= 500),
        (
            "Time at ten times the steps",
            f"{longer:.1f} times ({tenfold.seconds:.1f} s)",
            "at most 10 times",
            longer <= 10,
        ),
        (
            "Memory at ten times the steps",
            f"{larger:.1f} times ({tenfold.megabytes:,.0f} MB)",
            "at most 10 times",
            larger <= 10,
        ),
    ]
    for *cells, met in rows:
        print("|", " | ".join([*cells, "yes" if met else "no"]), "|")


if __name__ == "__main__":
    main()
