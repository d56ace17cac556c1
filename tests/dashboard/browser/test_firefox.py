"""The tab and the page in a second engine."""

import numpy as np
import pytest

from tests.support import logs
from tests.support.browser import tensorboard
from tests.support.charts import RED, page_of
from tests.support.firefox import firefox

pytestmark = pytest.mark.slow

ARROW_LEFT = "\ue012"


def check_the_dashboard(window):
    window.wait_for(".app[aria-busy=false] .row .cells")
    pixels = window.evaluate(
        """[...app.querySelectorAll(".cells canvas")].flatMap((canvas) =>
             [...canvas.getContext("2d").getImageData(0, 1, canvas.width, 1).data])"""
    )
    assert list(RED) in np.reshape(pixels, (-1, 4)).tolist()

    window.click(".finding.error > a")
    window.wait_for(".layer h2", "head")
    window.wait_for(".app[aria-busy=false] .figures", "Step7")
    window.press(ARROW_LEFT)
    window.wait_for(".figures", "Step6")
    window.wait_for(".layer .about", "Magnitude of the elements")
    assert window.evaluate(
        """[...app.querySelectorAll(".figures td")].every((cell) =>
             cell.getBoundingClientRect().bottom <= app.defaultView.innerHeight)"""
    )
    window.evaluate("history.go(-2)")
    window.wait_for("main:has(.layer[hidden])")

    window.click(".all-runs")
    window.wait_for(".sweep tbody", "NaN or inf")
    window.click(".sweep tbody tr:last-child th a")
    window.wait_for(".findings", "No findings")
    assert window.errors == []


def test_firefox_draws_and_drives_the_tab_and_the_page(tmp_path, tmp_path_factory):
    for run, odd in (("bad", np.nan), ("good", 1.0), ("other", 1.0)):
        steps = {n: {"stem": [0.5], "head": [0.5, odd if n == 7 else 1.0]} for n in range(10)}
        logs.write(tmp_path / run, steps)
    with tensorboard(tmp_path) as url, firefox(tmp_path_factory.mktemp("profile")) as window:
        for address in (f"{url}#gradlog", page_of(tmp_path)):
            window.goto(address)
            check_the_dashboard(window)
