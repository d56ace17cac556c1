"""Links, Back, the runs' names, the keyboard's place, and small windows."""

import re
from urllib.parse import quote

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import logs
from tests.support.browser import open_tab, settled, tensorboard, visible_text

pytestmark = pytest.mark.slow

SLOW, FAST = (f"a long study/learning_rate={rate}/seed 0" for rate in ("1e-4", "3e-4"))
BOTH = f"&run={quote(SLOW)}&versus={quote(FAST)}"


def steps(numbers, nan_at=None):
    def tensors(step):
        healthy = {f"layer{n}.weight": [0.5, -1.0] for n in range(20)}
        return healthy | ({"layer3.weight": [np.nan, 1.0]} if step == nan_at else {})

    return {step: tensors(step) for step in numbers}


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    for run, nan_at in {SLOW: None, FAST: None, "sick": 7, "growing": 2}.items():
        logs.write(logdir / run, steps(range(10), nan_at))
    return logdir


@pytest.fixture(scope="module")
def url(logdir):
    with tensorboard(logdir) as url:
        yield url


@pytest.fixture
def show(page, url):
    return lambda fragment: settled(open_tab(page, url, fragment))


def titles(tab):
    return tab.locator(".story h2 .name")


def test_back_returns_from_a_finding_to_the_shared_view(show, page):
    tab = show("&run=sick&filter=layer1&layer=layer12.weight&step=2")
    shared, layer = page.url, tab.locator(".layer h2 .name")
    tab.locator(".finding.error > a").click()
    expect(layer).to_have_text("layer3.weight")
    settled(tab)

    page.go_back()
    expect(layer).to_have_text("layer12.weight")
    expect(tab.get_by_label("Filter names")).to_have_value("layer1")
    assert page.url == shared
    page.go_forward()
    expect(layer).to_have_text("layer3.weight")


def test_back_undoes_one_click_or_one_stretch_of_keys(show, page):
    tab = show("&run=sick")
    visited = [page.url]
    for act in [
        lambda: tab.get_by_label("Colour by").select_option("norm"),
        lambda: tab.get_by_title("layer1.weight").click(),
        lambda: [(page.keyboard.press("ArrowLeft"), settled(tab)) for _ in range(3)],
        lambda: tab.get_by_label("Run", exact=True).select_option(SLOW),
        lambda: tab.get_by_label("Filter names").press_sequentially("layer1"),
    ]:
        act()
        visited.append(settled(tab).evaluate("parent.location.href"))
    assert len(set(visited)) == 6
    for earlier in reversed(visited[:-1]):
        page.go_back()
        expect(page).to_have_url(earlier)
    expect(titles(tab)).to_have_text(["sick"])
    expect(tab.get_by_label("Filter names")).to_have_value("")


def test_the_table_opens_a_run_and_back_returns_to_it(show, page):
    tab = show("&run=sick")
    tab.get_by_role("button", name="All 4 runs").press("Enter")
    expect(tab.locator(".sweep :focus")).to_have_count(1)
    tab.locator(".sweep").get_by_role("link", name=FAST).press("Enter")
    expect(titles(tab)).to_have_text([FAST])
    expect(tab.locator(".app :focus")).to_have_count(1)
    page.go_back()
    expect(tab.locator(".sweep tbody tr")).to_have_count(4)


@pytest.mark.parametrize(
    ("fragment", "notice"),
    [
        ("&run=<b>gone", "no run “<b>gone”. Showing “growing” instead."),
        ("&run=sick&versus=gone", "no run “gone” to compare with."),
        ("&run=sick//1", "no earlier attempt 1 of the run “sick”. Showing “sick” instead."),
    ],
)
def test_a_link_to_what_is_gone_gives_a_notice(show, page, fragment, notice):
    tab = show(fragment)
    expect(tab.get_by_role("alert")).to_have_text(f"This log has {notice}")
    tab.get_by_role("button", name="Dismiss").press("Enter")
    expect(tab.get_by_role("alert")).to_have_count(0)
    expect(tab.locator(".app :focus")).to_have_count(1)
    assert "gone" not in page.url


@pytest.mark.parametrize("width", [1280, 390])
def test_names_that_do_not_fit_still_tell_two_runs_apart(show, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    tab = show(f"{BOTH}&layer=layer1.weight")
    for place in (".run-menu .name", ".story h2 .name", ".figures .name"):
        first, second = map(visible_text, tab.locator(place).all())
        assert ("1e-4" in first, "3e-4" in second) == (True, True), (place, first, second)


def test_the_side_panel_keeps_its_focus_and_folds_while_the_run_grows(show, page, logdir):
    tab = show("&run=growing")
    advice = tab.locator(".finding.error summary").first
    advice.press("Enter")
    expect(tab.locator(".finding.error details[open]")).to_have_count(0)
    dead = {"layer0.weight": [0.0, 0.0]}
    later = steps(range(10, 40))
    logs.write(logdir / "growing", {step: later[step] | dead for step in later})
    expect(tab.locator(".finding")).to_have_count(2)
    expect(advice).to_be_focused()
    expect(tab.locator(".finding.error details[open]")).to_have_count(0)

    tab.locator(".others button").press("Enter")
    expect(titles(tab)).to_have_text(["sick"])
    expect(tab.locator("aside :focus")).to_have_count(1)


def test_arrow_keys_move_the_step_after_the_focused_button_has_gone(show, page):
    tab = show("&run=sick&layer=layer1.weight&step=4&from=2&to=6")
    tab.get_by_text("Zoom out from").press("Enter")
    expect(tab.get_by_text("Zoom out from")).to_be_hidden()
    expect(tab.locator(".app :focus")).to_have_count(1)
    page.keyboard.press("ArrowLeft")
    expect(page).to_have_url(re.compile("run=sick.*step=3"))


def test_a_link_to_a_layer_that_is_gone_says_so(show):
    layer = show("&run=sick&layer=gone.weight").locator(".layer")
    expect(layer).to_contain_text(re.compile(r"gone\.weight.*No gradient of this name"))


def test_a_phone_shows_the_charts_and_reaches_a_finding(show, page):
    page.set_viewport_size({"width": 390, "height": 740})
    tab = show("&run=sick")
    assert tab.locator(".cells").first.bounding_box()["width"] > 200
    tab.locator(".finding.error > a").click()
    expect(tab.locator("[aria-selected=true]")).to_be_in_viewport()
    expect(tab.locator(".distribution")).to_be_in_viewport(ratio=0.9)
    assert tab.locator(".distribution").bounding_box()["width"] > 150
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390

    tab = show(BOTH)
    expect(titles(tab)).to_have_count(2)
    assert min(cells.bounding_box()["width"] for cells in tab.locator(".cells").all()) > 100


def test_a_low_window_shows_rows_above_an_open_layer(show, page):
    page.set_viewport_size({"width": 1280, "height": 600})
    tab = show("&run=sick&layer=layer0.weight&step=3")
    uncovered = tab.locator(".label").evaluate_all(
        """(labels) => labels.filter((label) => {
          const { x, y, width, height } = label.getBoundingClientRect();
          return label.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }).length"""
    )
    assert uncovered >= 8
    expect(tab.locator(".distribution")).to_be_in_viewport(ratio=1)


def test_two_runs_stay_side_by_side_when_a_third_starts(page, serve, tmp_path):
    for run in "ab":
        logs.write(tmp_path / run, steps(range(3)))
    with serve(tmp_path) as url:
        tab = settled(open_tab(page, url))
        expect(titles(tab)).to_have_text(["a", "b"])
        logs.write(tmp_path / "c", steps(range(3)))
        expect(tab.locator(".all-runs")).to_have_text("All 3 runs")
        expect(titles(tab)).to_have_text(["a", "b"])
