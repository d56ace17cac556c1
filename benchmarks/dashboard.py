"""How soon the tab draws a long log of a large model, and whether one step's spike shows."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from gradlog.analysis.reader import read
from gradlog.dashboard.page import write_page
from gradlog.format import wire
from gradlog.format.record import GRADIENT, Entry, Layout, Record, pack
from gradlog.format.table import Table
from gradlog.writers.sinks import open_sink
from tests.support.browser import cell_colours, chromium, open_tab, tensorboard
from tests.support.logs import sketch_of

DRAWN = "document.querySelector('.app').ariaBusy === 'false'"
PATIENCE_MS = 600_000


def name_of(tensor: int) -> str:
    block, part = divmod(tensor, 10)
    return f"blocks.{block}.linear{part // 2}.{('weight', 'bias')[part % 2]}"


def write_log(logdir: Path, tensors: int, steps: int, spike: tuple[int, int]) -> None:
    """Records only. The tab skips the histograms, which would add 2 GB at the default size."""
    rng = np.random.default_rng(0)
    usual = [sketch_of(rng.normal(0, size, 2000)) for size in np.geomspace(2e-4, 2e-3, 64)]
    layout = Layout([Entry(GRADIENT, name_of(i), (2000,), "float32") for i in range(tensors)])
    levels = np.arange(tensors) * 48 // tensors
    sink = open_sink(logdir)
    for step in range(steps):
        sketches = [usual[level] for level in levels + rng.integers(0, 16, tensors)]
        if step == spike[0]:
            sketches[spike[1]] = sketch_of(rng.normal(0, 0.5, 2000))
        packed = pack(Record(step, time.time(), layout, Table.concatenate(sketches)))
        sink.write(wire.summary_event(time.time(), step, [wire.record_value(packed)]))


def seconds_until_painted(frame: Any, act: Any) -> float:
    start = time.perf_counter()
    act()
    frame.wait_for_function(DRAWN, timeout=PATIENCE_MS)
    frame.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    return time.perf_counter() - start


def measure(logdir: Path, steps: int, spike: tuple[int, int]) -> list[tuple[str, str, str, bool]]:
    with tensorboard(logdir) as url, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        responses: list[Any] = []
        page.on("response", lambda one: "/plugin/gradlog/" in one.url and responses.append(one))
        sizes: list[int] = []

        def weigh() -> None:
            sizes.extend(len(response.body()) for response in responses)
            responses.clear()

        frame = open_tab(page, url)
        shown = set()
        while not frame.evaluate(DRAWN):
            shown.add(frame.evaluate("document.querySelector('.placeholder progress')?.position"))
            page.wait_for_timeout(50)
        advances = len([position for position in shown if position and position > 0])
        weigh()

        def reload() -> None:
            with frame.expect_navigation():
                frame.evaluate("location.reload()")
            frame.wait_for_selector(".app", state="attached")

        name = name_of(spike[1])
        actions = {
            "Open the tab, once loaded": reload,
            "Change the metric": lambda: frame.select_option("select >> nth=2", "absmax"),
            "Unfold every group": lambda: frame.click("text=Unfold all"),
            "Open a layer": lambda: frame.click(f".label[title='{name}']"),
        }
        rows = []
        for label, act in actions.items():
            seconds = seconds_until_painted(frame, act)
            rows.append((label, f"{seconds:.2f} s", "under 2 s", seconds < 2))
            weigh()
        green = np.array(cell_colours(frame, name))[:, 1]

    bright = np.flatnonzero(green > green.max() - 20)
    visible = len(bright) < 10 and abs(bright.mean() / len(green) - spike[0] / steps) < 0.01
    largest = max(sizes) / 1e6
    return [
        *rows,
        ("Progress while loading", f"{advances} positions", "shown", advances > 0),
        ("Largest response, unzipped", f"{largest:.2f} MB", "under 5 MB", largest < 5),
        ("One step's spike in one tensor", f"{len(bright)} px wide", "visible", visible),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    spike = options.steps * 5 // 8 + 1, options.tensors // 2
    with tempfile.TemporaryDirectory() as directory:
        logdir, page = Path(directory, "log"), Path(directory, "page.html")
        write_log(logdir, options.tensors, options.steps, spike)
        rows = measure(logdir, options.steps, spike)
        start = time.perf_counter()
        write_page(read(logdir), page)
        written = f"{page.stat().st_size / 1e6:.1f} MB in {time.perf_counter() - start:.1f} s"

    print(f"| {options.tensors:,} tensors, {options.steps:,} steps | Result | Target | Met |")
    print("|---|---|---|---|")
    for label, result, target, met in rows:
        print(f"| {label} | {result} | {target} | {'yes' if met else 'NO'} |")
    print(f"| Self-contained page | {written} | none | |")


if __name__ == "__main__":
    main()
