"""The table of all runs, in the tab and in the page."""

import shutil
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import open_tab
from tests.support.charts import page_of, picked
from tests.support.logs import batch, write, write_trace
from tests.support.made_up_traces import NAMES
from tests.support.sweeps import SPIKE_STEP, WORST_FIRST, tip_of_spike, write_run, write_sweep

pytestmark = pytest.mark.slow

NAN, SPIKE, FAST, SLOW, UNTRACED = WORST_FIRST


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("sweep")
    write_sweep(logdir)
    return logdir


@pytest.fixture(scope="module")
def file(logdir):
    return page_of(logdir)


@pytest.fixture
def in_page(page, file):
    page.goto(f"{file}#table=runs")
    return page


@pytest.fixture(params=["tab", "page"])
def frame(request, page, serve, logdir):
    if request.param == "page":
        yield request.getfixturevalue("in_page")
        return
    with serve(logdir) as url:
        yield open_tab(page, url, "&table=runs")


def names(frame):
    return expect(frame.locator(".sweep tbody th"))


def row(frame, run):
    return frame.locator(".sweep tbody tr", has=frame.get_by_label(f"Compare {run}", exact=True))


def opened(page, frame):
    """The view in the address, once a run is drawn."""
    expect(frame.locator(".sweep")).to_be_hidden()
    expect(frame.locator(".app")).to_have_attribute("aria-busy", "false")
    return dict(parse_qsl(urlsplit(page.url).fragment))


def test_the_table_has_the_worst_first_and_a_spike_leads_to_its_step_and_back(page, frame):
    names(frame).to_have_text(WORST_FIRST)
    figures = {
        NAN: ["399", "NaN", "1.00e-3", "NaN", "0%"],
        UNTRACED: ["2", "unknown", "unknown", "5", "unknown"],
    }
    for run, texts in figures.items():
        expect(row(frame, run).locator(".figure")).to_have_text(texts)
    expect(row(frame, NAN)).to_contain_text("error: NaN or inf")
    expect(row(frame, SPIKE)).to_contain_text(f"exploding in 3.weight at step\xa0{SPIKE_STEP}")
    assert row(frame, NAN).locator("path.nan").bounding_box()["height"] > 10

    x, y, height = tip_of_spike(row(frame, SPIKE))
    assert height > 10 > tip_of_spike(row(frame, SLOW))[2]
    page.mouse.click(x + 3, y + 8)
    view = opened(page, frame)
    assert (view["run"], view["step"]) == (SPIKE, str(SPIKE_STEP))
    page.evaluate("history.back()")
    expect(row(frame, SPIKE).locator("th a")).to_be_focused()


def test_sorting_puts_nan_highest_and_unknown_last_and_survives_a_reload(in_page):
    orders = [
        ("Loss", [NAN, FAST, SLOW, SPIKE, UNTRACED]),
        ("Loss", [SPIKE, SLOW, FAST, NAN, UNTRACED]),
        ("Run", [SLOW, FAST, NAN, SPIKE, UNTRACED]),
        ("Worst finding", WORST_FIRST),
        ("Clipped", [SPIKE, NAN, FAST, SLOW, UNTRACED]),
    ]
    for heading, order in orders:
        in_page.locator(".sweep thead").get_by_role("button", name=heading).click()
        names(in_page).to_have_text(order)
    in_page.get_by_label("Filter runs").fill("LR*seed")
    names(in_page).to_have_text([FAST, SLOW])
    in_page.reload()
    expect(in_page.locator(".sweep h1")).to_have_text("2 of 5 runs")
    expect(in_page.locator("[aria-sort=descending] button")).to_have_text("Clipped")


def test_a_row_opens_its_run_and_a_finding_its_layer(in_page):
    row(in_page, SLOW).locator(".figure").first.click()
    assert opened(in_page, in_page)["run"] == SLOW
    in_page.locator(".all-runs").click()
    row(in_page, SPIKE).locator(".worst b").click()
    expect(in_page.locator(".layer h2")).to_contain_text("3.weight")
    assert opened(in_page, in_page)["step"] == str(SPIKE_STEP)


def test_two_runs_are_picked_and_compared_by_keyboard_alone(in_page):
    def press(*keys):
        for key in keys:
            in_page.keyboard.press(key)

    names(in_page).to_have_text(WORST_FIRST)
    headings = in_page.locator(".sweep thead button").count()
    press("Tab", *["Tab"] * headings, "Tab")
    expect(in_page.get_by_label(f"Compare {NAN}")).to_be_focused()
    press("Space", "End", "ArrowUp", "Space", "ArrowUp", "Space")
    expect(in_page.locator(".sweep :checked")).to_have_count(2)
    press("Shift+Tab", *["Shift+Tab"] * headings, "Enter")
    view = opened(in_page, in_page)
    assert (view["run"], view["versus"]) == (SLOW, FAST)
    assert in_page.evaluate("document.activeElement.closest('.app') !== null")


def test_a_large_sweep_opens_on_a_table_that_fits_a_phone_and_keeps_names_as_text(page, tmp_path):
    odd = "<img src=x onerror=alert(1)>" + "w" * 80
    for name in (odd, *"abcdefgh"):
        write(tmp_path / name, {0: {odd: [np.nan]}})
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(page_of(tmp_path))
    names(page).to_have_text([odd, *"abcdefgh"])
    cells = page.locator(".sweep tbody :is(th, td), .sweep input[type=search], .sweep button")
    for box in (cell.bounding_box() for cell in cells.all()):
        assert box["width"] > 20 and box["x"] + box["width"] <= 390
    assert page.locator(".sweep svg").first.bounding_box()["width"] > 250


def test_a_live_sweep_keeps_the_focus_and_the_picked_run_as_rows_move(page, serve, tmp_path):
    for loss, name in enumerate("cba", 1):
        write_run(tmp_path / name, loss=loss / 4)
    with serve(tmp_path) as url:
        frame = open_tab(page, url, "&table=runs")
        names(frame).to_have_text(["a", "b", "c"])
        frame.get_by_label("Compare b").check()
        write_trace(tmp_path / "c", batch([[np.nan] * len(NAMES)], 400, NAMES, loss=np.nan))
        shutil.rmtree(tmp_path / "a")
        write_run(tmp_path / "d", loss=0.1)
        names(frame).to_have_text(["c", "b", "d"])
        expect(frame.get_by_label("Compare b")).to_be_focused()
        expect(frame.get_by_label("Compare b")).to_be_checked()


def test_a_spike_in_the_generator_of_a_gan_leads_to_the_generators_step(page, tmp_path):
    generator = np.ones((80, 1))
    generator[60] = 500
    critic = batch(np.ones((400, 1)), names=["D/w"], model="D")
    write_trace(tmp_path / "gan", critic, batch(generator, names=["G/w"], model="G"))
    page.goto(f"{page_of(tmp_path)}#table=runs")
    x, y, _ = tip_of_spike(row(page, "gan"))
    box = page.locator(".sweep svg").bounding_box()
    assert (x - box["x"]) / box["width"] == pytest.approx(60 / 80, abs=0.02)
    page.mouse.click(x, y + 8)
    expect(picked(page)).to_have_text(["step 302 of D", "step 60 of G"])
