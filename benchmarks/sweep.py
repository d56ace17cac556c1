"""How soon the table of a large sweep draws, and whether one step's spike in one run shows."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.dashboard import PATIENCE_MS, timed
from benchmarks.measure import print_table, verdict
from gradlog.analysis.reader import read
from gradlog.capture.counter import is_due
from gradlog.dashboard.page import write_page
from gradlog.format import wire
from gradlog.format.record import GRADIENT, Entry, Layout, Record, pack
from gradlog.format.table import Table
from gradlog.format.trace import TraceEncoder
from tests.support.browser import chromium, open_tab, tensorboard
from tests.support.logs import batch, sketch_of, split
from tests.support.sweeps import tip_of_spike

TABLE, CHARTS = ".sweep tbody tr", ".app[aria-busy=false] canvas"


def name_of(run: int) -> str:
    return f"lr={1 + run // 10}e-4/seed {run % 10}"


def write_sweep(logdir: Path, options: argparse.Namespace, spike: tuple[int, int]) -> None:
    """Each run has a trace and the default schedule's records, without their stock histograms."""
    rng, steps, tensors = np.random.default_rng(0), np.arange(options.steps), options.tensors
    names = [
        f"blocks.{n // 4}.linear{n // 2 % 2}.{('weight', 'bias')[n % 2]}" for n in range(tensors)
    ]
    layout = Layout([Entry(GRADIENT, name, (2000,), "float32") for name in names])
    table = Table.concatenate([sketch_of(rng.normal(0, 2e-3, 2000)) for _ in names])
    for run in range(options.runs):
        norms = 0.09 * np.exp(0.2 * rng.standard_normal((len(steps), tensors)))
        if run == spike[0]:
            norms[spike[1], tensors // 2] = 1000
        loss = (2 + 8 / (1 + steps / 500)) * np.exp(0.03 * rng.standard_normal(len(steps)))
        path, encoder = logdir / name_of(run) / "events.out.tfevents.1.benchmark", TraceEncoder()
        path.parent.mkdir(parents=True)
        with path.open("wb") as file:
            for rows in split(batch(norms, names=names, loss=loss, wall_times=1.0 + steps), 100):
                file.write(encoder.encode(rows, scalars=False))
                for step in (step for step in rows.steps.tolist() if is_due("auto", step)):
                    record = wire.record_value(pack(Record(step, 1.0 + step, layout, table)))
                    file.write(wire.summary_event(1.0 + step, step, [record]))


def in_the_tab(browser: Any, url: str, spike: tuple[int, int]) -> Iterator[list[str]]:
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_default_timeout(PATIENCE_MS)
    responses: list[Any] = []
    page.on("response", lambda one: "/plugin/gradlog/" in one.url and responses.append(one))
    start = time.perf_counter()
    frame = open_tab(page, url)
    frame.wait_for_selector(TABLE)
    yield ["Read the logs and draw the table", f"{time.perf_counter() - start:.1f} s", ""]
    sizes = [len(response.body()) for response in responses]
    responses.clear()

    def reload() -> None:
        with frame.expect_navigation():
            frame.evaluate("location.reload()")

    def sort(key: str) -> None:
        frame.click(f".sweep th[data-key={key}] button")

    yield timed("Draw the table, once loaded", frame, reload, TABLE)
    yield timed("Sort it", frame, lambda: sort("loss"), "[data-key=loss][aria-sort]")
    sort("finding")
    first = frame.locator(TABLE).first
    x, y, height = tip_of_spike(first)
    visible = first.locator("th").inner_text() == name_of(spike[0]) and height > 10
    yield [
        "One step's spike",
        f"{height:.0f} px high",
        verdict("visible in the first row", visible),
    ]
    yield timed("Click it, and draw its run", frame, lambda: page.mouse.click(x, y), CHARTS)
    step = dict(part.partition("=")[::2] for part in page.url.split("&")).get("step")
    yield ["The step opened", str(step), verdict(str(spike[1]), step == str(spike[1]))]
    largest = max(sizes + [len(response.body()) for response in responses]) / 1e6
    yield ["Largest response, unzipped", f"{largest:.2f} MB", verdict("5 MB", largest < 5)]


def in_the_page(browser: Any, logdir: Path, path: Path) -> Iterator[list[str]]:
    start = time.perf_counter()
    write_page(read(logdir), path)
    seconds = time.perf_counter() - start
    yield ["Write the page", f"{path.stat().st_size / 1e6:.1f} MB in {seconds:.1f} s", ""]
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_default_timeout(PATIENCE_MS)
    yield timed("Open the page, and draw the table", page, lambda: page.goto(path.as_uri()), TABLE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--tensors", type=int, default=50)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    spike = options.runs * 2 // 3, options.steps * 5 // 8 + 1
    print(f"{options.runs} runs of {options.tensors} tensors by {options.steps:,} steps\n")
    with tempfile.TemporaryDirectory() as directory, chromium() as browser:
        logdir = Path(directory, "log")
        write_sweep(logdir, options, spike)
        with tensorboard(logdir) as url:
            rows = list(in_the_tab(browser, url, spike))
        rows += in_the_page(browser, logdir, Path(directory, "page.html"))
    print_table(["Measure", "Result", "Target"], rows)


if __name__ == "__main__":
    main()
