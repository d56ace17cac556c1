"""Picking, moving between and zooming to steps, in the tab and in the page."""

import numpy as np
import pytest
from playwright.sync_api import expect

from gradlog.format.record import UPDATE, WEIGHT
from tests.support import logs
from tests.support.browser import cell_colours, open_tab, settled, tensorboard
from tests.support.charts import (
    brightest,
    cells,
    figure,
    hover,
    line_tip,
    page_of,
    picked,
    strip,
    visit,
)
from tests.support.made_up_traces import NAMES, MadeUp

pytestmark = pytest.mark.slow

USUAL = np.array([[1.0, -1.0], [1.0, -1.0]]) * 2e-3


def recorded(step):
    """Every step has a record. One tensor spikes, dips and is once mostly zeros; the other dies."""
    odd = {1234: USUAL * 900, 4321: USUAL * 1e-6, 3457: USUAL * [1, 0]}
    return {"a.weight": odd.get(step, USUAL), "b.weight": USUAL * (step < 2003)}


def updated(step):
    kinds = {WEIGHT: USUAL * 1000, UPDATE: USUAL * (1 + step)}
    own = [entry for kind, one in kinds.items() for entry in logs.entries({"w": one}, kind)]
    return logs.entries({"w": [0.123456789, 0.0, -1.0]}) + own


def write_trace(directory, run, logged_steps):
    logs.write_trace(directory, *logs.split(run.batch(), 1000))
    logs.write(directory, {step: dict(zip(NAMES, run.norms[step])) for step in logged_steps})


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    logs.write(logdir / "recorded", {step: recorded(step) for step in range(6000)})
    run = MadeUp(30_000)
    run.norms[12_347, 8] = 480
    write_trace(logdir / "traced", run, range(0, 30_000, 1000))
    write_trace(logdir / "short", MadeUp(156), [0])
    write_trace(logdir / "long", MadeUp(300), [0])
    logs.write(logdir / "updated", {step: updated(step) for step in range(10)})
    return logdir


@pytest.fixture(scope="module")
def url(logdir):
    with tensorboard(logdir) as url:
        yield url


@pytest.fixture(scope="module")
def file(logdir):
    return page_of(logdir)


@pytest.fixture(params=["tab", "page"])
def show(request, page, url, file):
    if request.param == "page":
        return lambda fragment: visit(page, file, fragment)
    return lambda fragment: settled(open_tab(page, url, f"&{fragment}"))


def press(page, frame, *keys):
    for key in keys:
        page.keyboard.press(key)
        settled(frame)


def test_a_click_gives_the_very_step_among_those_that_share_a_column(show):
    frame = show("run=recorded&layer=a.weight")
    row = cells(frame, "a.weight")
    bottom = row.bounding_box()["height"] - 2
    for y in (3, bottom):
        row.click(position={"x": brightest(frame, "a.weight")[0] + 0.4, "y": y})
        expect(figure(settled(frame), "Step")).to_have_text("1,234")
        expect(figure(frame, "Max")).to_have_text("1.8")

    upper, lower = (np.array(cell_colours(frame, "a.weight", y=y)) for y in (1, -2))
    row.click(position={"x": np.flatnonzero((upper != lower).any(axis=1))[0] + 0.4, "y": bottom})
    expect(figure(frame, "Step")).to_have_text("4,321")
    expect(figure(frame, "Max")).to_have_text("2.00e-9")

    frame.get_by_label("Colour by").select_option("zero_share")
    greens = np.array(cell_colours(settled(frame), "a.weight"))[:, 1]
    row.click(position={"x": greens.argmax() + 0.4, "y": 3})
    expect(figure(frame, "Step")).to_have_text("3,457")
    expect(figure(frame, "Zeros")).to_have_text("50%")

    frame.locator(".finding", has_text="step 2,003").get_by_role("link").first.click()
    expect(figure(frame, "Step")).to_have_text("2,003")
    expect(figure(frame, "Zeros")).to_have_text("100%")


def test_a_spike_between_records_opens_with_the_traces_figures(show):
    frame = show("run=traced")
    cells(frame, "4.weight").click(position={"x": brightest(frame, "4.weight")[0] + 0.4, "y": 3})
    expect(figure(frame, "Step")).to_have_text("12,347")
    expect(figure(frame, "Norm")).to_have_text("480")
    expect(figure(frame, "Zeros")).to_have_count(0)

    frame.get_by_role("button", name="Go to step 12,000").click()
    expect(figure(frame, "Zeros")).to_have_text("0%")
    norm = strip(frame, "Global norm").locator(".plot")
    norm.click(position=line_tip(norm))
    expect(picked(frame)).to_have_text("step 12,347")


def test_zooming_the_tab_reaches_single_steps(page, url):
    tab = settled(open_tab(page, url, "&run=traced&step=20001"))
    tab.get_by_title("0.weight").click()
    press(page, tab, *"+" * 11)
    expect(tab.get_by_text("Zoom out from steps 19,994–20,008")).to_be_visible()  # noqa: RUF001
    shown = hover(tab, cells(tab, "1.bias"), 8.5 / 15)
    expect(shown).to_contain_text("step 20,002")
    norm = MadeUp(30_000).norms[20_002, 3]
    assert float(shown.locator("dd").inner_text()) == pytest.approx(norm, rel=1e-3)


@pytest.mark.parametrize("runs", ["run=short&versus=long", "run=long&versus=short"])
def test_keys_follow_the_picked_step_past_the_end_of_the_shorter_run(page, file, runs):
    visit(page, file, f"{runs}&step=200&from=180&to=201&layer=0.weight")
    zoom = page.get_by_text("Zoom out from")
    for key, step, first, last in [
        ("ArrowRight", 201, 180, 201),
        ("ArrowRight", 202, 191, 212),
        ("ArrowLeft", 201, 191, 212),
        ("-", 201, 179, 222),
        ("+", 201, 190, 211),
    ]:
        press(page, page, key)
        expect(picked(page)).to_have_text(f"step {step}")
        expect(zoom).to_have_text(f"Zoom out from steps {first}–{last}")  # noqa: RUF001
    press(page, page, *"----", "Shift+ArrowLeft")
    expect(zoom).to_be_hidden()
    expect(picked(page)).to_have_text("step 200")


def test_quick_keys_each_count_and_the_arrows_stop_at_a_spike(page, url):
    tab = settled(open_tab(page, url, "&run=traced&step=12150"))
    tab.get_by_title("4.weight").click()
    for _ in range(5):
        page.keyboard.press("Shift+ArrowRight")
    expect(picked(tab)).to_have_text("step 12,155")
    visited = []
    for _ in range(6):
        press(page, tab, "ArrowRight")
        visited.append(picked(tab).inner_text())
    assert "step 12,347" in visited


def test_the_keyboard_alone_reaches_every_figure_and_keeps_its_focus(page, file):
    def focused():
        return page.locator(":focus")

    visit(page, file, "run=updated")
    page.get_by_label("Filter names").focus()
    press(page, page, "Tab", "Enter", "ArrowLeft")
    expect(figure(page, "Update ratio")).to_have_text("9.00e-3")
    expect(strip(page, "Global norm").locator("data")).to_have_text("1.008")
    press(page, page, "Tab", "Enter", "ArrowLeft")
    expect(focused()).to_have_text("Exact figures")
    expect(figure(page, "Step")).to_have_text("7")
    expect(figure(page, "Max")).to_have_text("0.1234568")
    expect(figure(page, "Zeros")).to_have_text("1 of 3")

    press(page, page, "Tab", "Tab", "Enter")
    expect(page.locator(".layer")).to_be_hidden()
    expect(focused()).to_have_attribute("title", "w")
    press(page, page, "+", "Shift+Tab")
    expect(focused()).to_contain_text("Zoom out")
    press(page, page, "Enter")
    expect(focused()).to_be_visible()


def test_a_hover_and_a_drag_outlast_the_runs_growth(page, serve, tmp_path):
    batches = logs.split(MadeUp(400).batch(), 100)
    logs.write_trace(tmp_path, batches[0])
    with serve(tmp_path) as url:
        tab = settled(open_tab(page, url))
        tooltip = hover(tab, strip(tab, "Learning rate").locator(".plot"), 0.503)
        expect(tooltip).to_contain_text("step 50")
        logs.write_trace(tmp_path, batches[1])
        expect(tooltip).to_contain_text("step 100")
        expect(tooltip).to_be_visible()

        box = strip(tab, "Loss").locator(".plot").bounding_box()
        page.mouse.move(box["x"] + box["width"] * 0.202, box["y"] + 5)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 5)
        logs.write_trace(tmp_path, *batches[2:])
        expect(tab.locator(".scope")).to_contain_text("400 steps traced")
        expect(tab.locator(".brush")).to_be_visible()
        page.mouse.move(box["x"] + box["width"] * 0.601, box["y"] + 5)
        page.mouse.up()
        expect(tab.get_by_text("Zoom out from steps 40–240")).to_be_visible()  # noqa: RUF001
