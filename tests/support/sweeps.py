"""Sweeps of made-up traces, for the tests of the report and of the table of runs."""

import re

import numpy as np

from tests.support.logs import write, write_trace
from tests.support.made_up_traces import NAMES, MadeUp

SPIKE_STEP = 237
# The runs of `write_sweep`, the worst first.
WORST_FIRST = ["nan", "spike", "lr=3e-4/seed 0", "lr=1e-4/seed 0", "untraced"]


def write_run(directory, seed=0, spike=False, nan=False, loss=1.0, lr=1e-3, clip=1.0):
    made = MadeUp(seed=seed)
    if spike:
        made.norms[SPIKE_STEP, NAMES.index("3.weight")] = 500
    if nan:
        made.norms[-3:], made.loss[-3:] = np.nan, np.nan
    made.loss[-1] *= loss / np.nan_to_num(made.loss[-1], nan=1.0)
    write_trace(directory, made.batch(lr=np.full(len(made.at), lr), clip=clip))
    logged = {step: made.norms[step, :, None] for step in (0, 100, SPIKE_STEP, 300)}
    write(directory, {step: dict(zip(NAMES, norms)) for step, norms in logged.items()})


def write_sweep(logdir):
    write_run(logdir / "nan", nan=True)
    write_run(logdir / "spike", spike=True, loss=0.25, clip=np.where(np.arange(400) % 4, 1, 0.5))
    write_run(logdir / "lr=1e-4/seed 0", loss=0.4, lr=1e-4)
    write_run(logdir / "lr=3e-4/seed 0", loss=0.6, lr=3e-4)
    write(logdir / "untraced", {step: {"a": [3.0], "b": [4.0]} for step in range(3)})


def tip_of_spike(row):
    """Where a row's sparkline is highest on the screen, and how far that is above its median."""
    path = row.locator("path").last
    box = row.locator("svg").bounding_box()
    points = np.array(re.findall(r"[ML](\S+) ([\d.]+)", path.get_attribute("d")), float)
    x, y = points[points[:, 1].argmin()]
    return box["x"] + x * box["width"], box["y"] + y, np.median(points[:, 1]) - y
