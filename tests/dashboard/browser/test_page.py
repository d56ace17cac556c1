"""The self-contained page, from the command line and in a notebook."""

import subprocess
import sys

import nbclient
import nbformat
import pytest
from playwright.sync_api import expect

from tests.support import logs
from tests.support.browser import cell_colours
from tests.support.charts import RED

pytestmark = pytest.mark.slow

NAME = "</script><img src=x onerror=alert(1)>\"'"


@pytest.fixture
def logdir(tmp_path):
    for run, bad in (("good", 1.0), ("bad", float("nan"))):
        steps = {step: {NAME: [0.5, bad if step == 4 else 1.0], "b": [1e-3]} for step in range(6)}
        logs.write(tmp_path / "<i>logs" / run, steps)
    return tmp_path / "<i>logs"


def check_the_finding_opens(frame):
    frame.locator(".finding.error > a").click()
    expect(frame.locator(".layer h2 .name")).to_have_text(NAME)
    expect(frame.locator(".figures tr", has_text="NaN").locator("td").first).to_have_text("1")
    assert RED in cell_colours(frame, NAME)
    assert frame.locator("img").count() == 0


def test_the_report_writes_one_file_that_works_alone(page, logdir, tmp_path):
    file = tmp_path / "a page.html"
    command = [sys.executable, "-m", "gradlog", "report", logdir, "--html", file]
    subprocess.run(command, check=True, timeout=120)
    fetched = []
    page.on("request", lambda one: one.url.startswith("data:") or fetched.append(one.url))
    page.emulate_media(color_scheme="dark")
    page.goto(file.as_uri())
    expect(page.locator(".story h2 .name")).to_have_text(["bad", "good"])
    check_the_finding_opens(page)
    expect(page.locator("body")).to_have_css("background-color", "rgb(34, 35, 38)")
    assert fetched == [file.as_uri()]

    page.reload()
    expect(page.locator(".layer h2 .name")).to_have_text(NAME)
    page.get_by_label("Compare with").select_option("")
    expect(page.locator(".story h2 .name")).to_have_text(["bad"])


def test_a_run_shows_itself_in_a_notebook(page, logdir):
    cell = nbformat.v4.new_code_cell(f"import gradlog\ngradlog.read({str(logdir)!r})['bad']")
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), timeout=120)
    page.set_content(notebook.cells[0].outputs[-1].data["text/html"])
    check_the_finding_opens(page.wait_for_selector("iframe").content_frame())
