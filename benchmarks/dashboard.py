"""How soon the tab draws a long log of a large model, and whether one step's spike shows.

One log has a record at every step. The other has a long trace, and takes 1.4 GB of temporary disk.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import trace_reading
from benchmarks.measure import print_table, verdict
from benchmarks.reading import python_cost
from gradlog.format import wire
from gradlog.format.record import GRADIENT, Entry, Layout, Record, pack
from gradlog.format.table import Table
from gradlog.storage.sinks import open_sink
from tests.support.browser import chromium, open_tab, tensorboard
from tests.support.charts import brightest, cells, figure, line_tip, picked, strip
from tests.support.logs import sketch_of

DRAWN = ".app[aria-busy=false]"
PATIENCE_MS = 1_800_000


class Spike(NamedTuple):
    step: int
    tensor: str


def name_of(tensor: int) -> str:
    block, part = divmod(tensor, 10)
    return f"blocks.{block}.linear{part // 2}.{('weight', 'bias')[part % 2]}"


def write_records(logdir: Path, tensors: int, steps: int) -> Spike:
    """Records only. The tab skips the histograms, which would add 2 GB at the default size."""
    rng, spike = np.random.default_rng(0), (steps * 5 // 8 + 1, tensors // 2)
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
    return Spike(spike[0], name_of(spike[1]))


def write_trace(logdir: Path, tensors: int, steps: int) -> Spike:
    logdir.mkdir()
    path = logdir / "events.out.tfevents.1.benchmark"
    return Spike(*trace_reading.write_log(path, steps, tensors, rows=20, every=100))


def timed(label: str, frame: Any, act: Callable[[], object], shown: str = DRAWN) -> list[str]:
    start = time.perf_counter()
    act()
    frame.wait_for_selector(shown)
    frame.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    seconds = time.perf_counter() - start
    return [label, f"{seconds:.2f} s", verdict("2 s", seconds < 2)]


def click_the_spike(frame: Any, spike: Spike) -> Iterator[list[str]]:
    """In the heat map, and then in the chart of the global norm."""
    row, step = cells(frame, spike.tensor), f"{spike.step:,}"
    row.scroll_into_view_if_needed()
    frame.evaluate("new Promise(requestAnimationFrame)")
    bright = brightest(frame, spike.tensor)
    yield ["One step's spike", f"{len(bright)} px wide", verdict("visible", 1 < len(bright) < 10)]
    yield timed("Click it", frame, lambda: row.click(position={"x": bright[0] + 0.4, "y": 3}))
    opened = figure(frame, "Step").inner_text()
    yield ["The step opened", opened, verdict(step, opened == step)]
    frame.press(".close", "Escape")
    frame.wait_for_selector(DRAWN)
    frame.press("[aria-selected=true]", "Escape")  # the second drops the picked step
    frame.wait_for_selector(DRAWN)
    norm = strip(frame, "Global norm").locator(".plot")
    norm.click(position=line_tip(norm))
    opened = picked(frame).inner_text().split()[1]
    yield ["The step picked in the norm", opened, verdict(step, opened == step)]


def in_the_tab(page: Any, url: str, spike: Spike) -> Iterator[list[str]]:
    finished: list[Any] = []
    page.on("requestfinished", lambda one: "/plugin/gradlog/" in one.url and finished.append(one))
    sizes: list[int] = []

    def weigh() -> None:
        while finished:
            sizes.append(len(finished.pop().response().body()))

    start, positions = time.perf_counter(), set()
    frame = open_tab(page, url)
    while not frame.locator(DRAWN).count():
        positions.add(frame.evaluate("document.querySelector('.placeholder progress')?.position"))
        page.wait_for_timeout(200)
        weigh()
    shown = any(position and position > 0 for position in positions)
    yield ["Load", f"{time.perf_counter() - start:.0f} s", verdict("progress shown", shown)]
    weigh()

    def reload() -> None:
        with frame.expect_navigation():
            frame.evaluate("location.reload()")
        frame.wait_for_selector(".app", state="attached")

    def colour_by(metric: str) -> None:
        frame.get_by_label("Colour by").select_option(metric)

    yield timed("Draw the tab, once loaded", frame, reload)
    yield timed("Colour by the largest magnitude", frame, lambda: colour_by("absmax"))
    yield timed("Colour by change", frame, lambda: colour_by("change"))
    yield timed("Colour by norm", frame, lambda: colour_by("norm"))
    yield timed("Unfold every group", frame, lambda: frame.click("text=Unfold all"))
    yield from click_the_spike(frame, spike)
    frame.get_by_title(spike.tensor).click()
    zooms = []
    for _ in range(spike.step.bit_length()):
        zooms.append(timed("Zoom in, at its slowest", frame, lambda: page.keyboard.press("+")))
        weigh()
    yield max(zooms, key=lambda row: float(row[1].split()[0]))
    largest = max(sizes) / 1e6
    yield ["Largest response, unzipped", f"{largest:.2f} MB", verdict("5 MB", largest < 5)]


def in_the_page(page: Any, logdir: Path, path: Path, spike: Spike) -> Iterator[list[str]]:
    cost = python_cost("-m", "gradlog", "report", str(logdir), "--html", str(path))
    written = f"{path.stat().st_size / 1e6:.1f} MB in {cost.seconds:.0f} s"
    yield ["Read the log and write the page", f"{written}, {cost.megabytes:.0f} MB of memory", ""]
    yield timed("Open the page", page, lambda: page.goto(f"{path.as_uri()}#fold=none&metric=norm"))
    yield from click_the_spike(page, spike)


def run(title: str, write: Callable[[Path, int, int], Spike], tensors: int, steps: int) -> None:
    print(f"{title}: {tensors:,} tensors by {steps:,} steps\n")
    with tempfile.TemporaryDirectory() as directory, chromium() as browser:
        logdir = Path(directory, "log")
        spike = write(logdir, tensors, steps)
        window = browser.new_context(viewport={"width": 1280, "height": 800})
        window.set_default_timeout(PATIENCE_MS)
        with tensorboard(logdir) as url, window.new_page() as page:
            print_table(["In the tab", "Result", "Target"], in_the_tab(page, url, spike))
        rows = in_the_page(window.new_page(), logdir, Path(directory, "page.html"), spike)
        print_table(["In the page", "Result", "Target"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"nargs": 2, "type": int, "metavar": ("TENSORS", "STEPS")}
    parser.add_argument("--records", default=[1000, 2000], **sizes)
    parser.add_argument("--trace", default=[300, 1_000_000], **sizes)
    parser.add_argument("--only", choices=["records", "trace"])
    options = parser.parse_args()
    if options.only != "trace":
        run("Records", write_records, *options.records)
    if options.only != "records":
        run("Trace", write_trace, *options.trace)


if __name__ == "__main__":
    main()
