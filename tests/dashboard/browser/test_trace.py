"""The page of a run that has a trace."""

import numpy as np
from playwright.sync_api import expect

import gradlog
from gradlog.dashboard.page import write_page
from tests.support import logs
from tests.support.made_up_traces import NAMES, MadeUp


def show(page, directory, run, logged_steps):
    logs.write_trace(directory, run.batch(clip=np.where(run.at % 4, 1, 0.5)))
    logs.write(directory, {s: dict(zip(NAMES, MadeUp().norms[s % 400])) for s in logged_steps})
    write_page(gradlog.read(directory), directory / "page.html")
    page.goto((directory / "page.html").as_uri())


def test_a_spike_between_records_is_drawn_and_its_finding_opens(page, tmp_path):
    run = MadeUp(1300)
    run.norms[1237, 8] = 480
    show(page, tmp_path, run, range(0, 1300, 100))
    expect(page.locator(".norm h3")).to_have_text("Norm before clipping")
    plot = page.locator(".norm .plot")
    plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 30})
    expect(page.get_by_role("tooltip")).to_contain_text("to 480")
    page.locator(".finding", has_text="step 1,237").get_by_role("link").click()
    expect(page.locator(".layer h2 .name")).to_have_text("4.weight")


def test_a_run_with_only_a_trace_states_its_scope(page, tmp_path):
    show(page, tmp_path, MadeUp(), [])
    expect(page.locator(".findings")).to_contain_text("No findings.")
    scope = "400 steps traced and 0 logged, loss seen, 25% clipped."
    expect(page.locator(".scope")).to_contain_text(scope)
    expect(page.locator(".norm .line")).to_be_visible()
