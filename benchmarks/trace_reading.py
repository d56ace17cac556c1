"""Times `gradlog report` on a long trace, and on one of a tenth the length.

Each is a process of its own, start-up included. The log takes about 1.4 GB of temporary disk.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import print_table, verdict
from benchmarks.reading import Cost, python_cost, summaries
from gradlog.format import wire
from gradlog.format.trace import TraceEncoder
from tests.support.logs import batch, split

BLOCK = 1000


def write_log(path: Path, steps: int, tensors: int, rows: int, every: int) -> tuple[int, str]:
    """A healthy run in batches of `rows`, with a record at each `every`. Returns its one spike."""
    rng, encoder = np.random.default_rng(0), TraceEncoder()
    # The records go without their stock histograms, which would fill 3 GB more.
    # A summary's first value (field 1) has a tensor (field 8), whose string (8) is the record.
    records = [wire.field(memoryview(one), 1) for one in summaries(tensors)]
    records = [wire.record_value(bytes(wire.field(wire.field(one, 8), 8))) for one in records]
    names = [f"encoder.layers.{n // 2}.{'bias' if n % 2 else 'weight'}" for n in range(tensors)]
    spike = steps // 2 + 37
    sizes = 10 ** rng.uniform(-2, 0, tensors)
    with path.open("wb") as file:
        for start in range(0, steps, BLOCK):
            at = np.arange(start, min(start + BLOCK, steps))
            norms = sizes * np.exp(0.2 * rng.standard_normal((len(at), tensors)))
            norms[at == spike, tensors // 2] = 1000
            loss = (2 + 8 / (1 + at / 500)) * np.exp(0.03 * rng.standard_normal(len(at)))
            for one in split(batch(norms, start, names, loss=loss), rows):
                file.write(encoder.encode(one, scalars=True))
            for step in at[at % every == 0].tolist():
                record = records[step // every % len(records)]
                file.write(wire.summary_event(1.0 + step, step, [record]))
    return spike, names[tensors // 2]


def cost(steps: int, options: argparse.Namespace) -> tuple[Cost, int]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "events.out.tfevents.1.benchmark")
        write_log(path, steps, options.tensors, options.rows, options.every)
        return python_cost("-m", "gradlog", "report", directory), path.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rows", type=int, default=20, help="updates in a batch")
    parser.add_argument("--every", type=int, default=100, help="steps from record to record")
    options = parser.parse_args()
    (short, _), (long, size) = cost(options.steps // 10, options), cost(options.steps, options)
    print(f"{options.tensors} tensors by {options.steps:,} steps, {size / 1e6:,.0f} MB\n")
    longer = long.seconds / short.seconds
    memory = ["Peak memory", f"{long.megabytes:.0f} MB", verdict("1 GB", long.megabytes <= 1000)]
    time = [
        "Time against a tenth of the steps",
        f"{longer:.1f} times ({long.seconds:.1f} s against {short.seconds:.1f} s)",
        verdict("at most 10 times", longer <= 10),
    ]
    print_table(["Measure", "Result", "Target"], [memory, time])


if __name__ == "__main__":
    main()
