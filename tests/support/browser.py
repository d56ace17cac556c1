"""A real TensorBoard on loopback, and Chromium to look at it."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

QUIET_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.contextmanager
def tensorboard(logdir, *flags, python=sys.executable, installed=None):
    """Yields its URL. `installed` is a folder from which it imports gradlog."""
    environment = os.environ | ({"PYTHONPATH": str(installed)} if installed else {})
    command = [python, "-m", "tensorboard.main", "--host=127.0.0.1", "--port=0"]
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        with output.open("w") as file:
            process = subprocess.Popen(
                [*command, f"--logdir={logdir}", *flags],
                stdout=file,
                stderr=file,
                cwd=scratch,
                env=environment,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + 120
            while not (found := re.search(r"http://127\.0\.0\.1:\d+/\S*", output.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, output.read_text()
                time.sleep(0.1)
            yield found[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # with its data server
            process.wait(30)


@contextlib.contextmanager
def chromium():
    """The one on PATH, or else Playwright's own."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        with playwright.chromium.launch(executable_path=path, args=QUIET_FLAGS) as browser:
            yield browser


def open_tab(page, url, fragment=""):
    """Opens TensorBoard at the gradlog tab, and returns the tab's frame."""
    page.goto(f"{url}#gradlog{fragment}")
    return tab_of(page)


def tab_of(page):
    frame = page.wait_for_selector("iframe[src*=gradlog]").content_frame()
    frame.wait_for_selector(".app", state="attached")
    return frame


def cell_colours(frame, name, side=0, y=1):
    """The colour (red, green, blue, alpha) of each pixel along a line of a row's heat map."""
    pixels = frame.evaluate(
        """([name, side, y]) => {
          const label = [...document.querySelectorAll(".label")].find((one) => one.title === name);
          const canvas = label.parentNode.querySelectorAll("canvas")[side];
          const line = (y + canvas.height) % canvas.height;
          return [...canvas.getContext("2d").getImageData(0, line, canvas.width, 1).data];
        }""",
        [name, side, y],
    )
    return [tuple(pixels[at : at + 4]) for at in range(0, len(pixels), 4)]
