"""Each feature of the tab, on logs whose every value is known."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from gradlog.format.record import ACTIVATION, UPDATE, WEIGHT, skip
from tests.support import logs
from tests.support.browser import cell_colours, open_tab, settled, tab_of, tensorboard
from tests.support.charts import CLEAR, GREY, RED, cells, colour_at, figure, hover

pytestmark = pytest.mark.slow

DARKEST = (68, 1, 84, 255)
ODD_RUN, ODD_NAME = "a&b=c #1 é", "50% <b>&amp;.weight"
SIGNS = np.array([1.0, -1.0, 1.0, -1.0])


def small(step, gain=1.0):
    gradients = {
        "stem.weight": SIGNS * 2e-3 * gain,
        "late.weight": SIGNS * 2e-3 if step >= 5 else skip("frozen"),
        "idle.bias": np.zeros(4),
        "head.weight": np.array([0.25, -0.125, 0.0, np.nan if step == 7 else 0.0625]),
        "norm.running_mean": skip("grad_req_null"),
    }
    return [
        *logs.entries(gradients),
        *logs.entries({"stem.weight": SIGNS * 2}, WEIGHT),
        *logs.entries({"stem.weight": SIGNS * 0.01}, UPDATE),
        *logs.entries({"stem": SIGNS * 3e-5}, ACTIVATION),
    ]


def deep(step):
    parts = [f"{part}.{leaf}" for part in ("ln", "attn.q", "attn.k") for leaf in ("weight", "bias")]
    tensors = {f"net.blocks.{b}.{part}": SIGNS * 2e-3 for b in range(30) for part in parts}
    if step == 3:
        tensors["net.blocks.27.attn.k.bias"] = np.array([np.inf, 1e-3, 1e-3, 1e-3])
    return tensors


def long(step):
    return {"w": SIGNS * {1234: 0.9, 600: 1e-9}.get(step, 2e-4)}


@pytest.fixture(scope="module")
def url(tmp_path_factory, installed):
    logdir = tmp_path_factory.mktemp("logs")
    logs.write(logdir / "small", {step: small(step) for step in range(10)})
    logs.write(logdir / "faint", {step: small(step, 1e-4)[:2] for step in range(10)})
    logs.write(logdir / "deep", {step: deep(step) for step in range(6)})
    logs.write(logdir / "long", {step: long(step) for step in range(2000)})
    tall = {f"blocks.{block}": SIGNS * (0.9 if block == 701 else 2e-4) for block in range(1000)}
    logs.write(logdir / "tall", {0: tall})
    logs.write(logdir / ODD_RUN, {0: {ODD_NAME: SIGNS}})
    logs.write(logdir / "frozen", {0: {"w": skip("frozen")}})
    with tensorboard(logdir, installed=installed) as url:
        yield url


@pytest.fixture
def show(page, url):
    return lambda fragment: settled(open_tab(page, url, fragment))


def names(tab):
    return settled(tab).locator(".label .path").all_text_contents()


def test_nonfinite_zero_and_missing_cells_each_look_their_own_way(show):
    tab = show("&run=small")
    assert names(tab) == ["stem.weight", "late.weight", "idle.bias", "head.weight"]
    red = np.flatnonzero([colour == RED for colour in cell_colours(tab, "head.weight")])
    width = cells(tab, "head.weight").bounding_box()["width"]
    assert (red.min() / width, red.max() / width) == pytest.approx((0.7, 0.8), abs=0.01)
    assert colour_at(tab, "idle.bias", 0.5) == GREY
    assert colour_at(tab, "late.weight", 0.45) == CLEAR
    assert colour_at(tab, "late.weight", 0.55) == colour_at(tab, "stem.weight", 0.55)
    expect(hover(tab, cells(tab, "late.weight"), 0.05)).to_contain_text("not logged")

    mark, row = tab.locator(".plot .nonfinite").bounding_box(), cells(tab, "head.weight")
    assert mark["x"] == pytest.approx(row.bounding_box()["x"] + 0.7 * width, abs=1)

    tab.get_by_text("frozen: grad_req is 'null'").click()
    expect(tab.locator(".skipped li")).to_have_text(["norm.running_mean"])


def test_each_metric_shows_its_own_figure(show):
    tab = show("&run=small")
    for label, name, value in [
        ("Gradient RMS", "stem.weight", "2.000e-3"),
        ("Gradient norm", "stem.weight", "4.000e-3"),
        ("Largest magnitude", "head.weight", "0.25"),
        ("Zero share", "head.weight", "25%"),
        ("Update ratio", "stem.weight", "5.000e-3"),
        ("Hidden-layer gradient", "stem", "3.000e-5"),
        ("Weight RMS", "stem.weight", "2"),
    ]:
        tab.get_by_label("Colour by").select_option(label=label)
        if label.startswith("Gradient"):  # this run has no trace
            label += " after clipping"
        tooltip = hover(settled(tab), cells(tab, name), 0.25)
        expect(tooltip).to_have_text(f"{name}small, step 2{label}{value}")


def test_what_is_absent_says_how_to_get_it(show, page):
    expect(show("&run=deep&metric=hidden").get_by_role("status")).to_contain_text(
        "activations=True"
    )
    expect(show("&run=frozen").get_by_role("status")).to_contain_text("No gradient was logged")
    expect(show("&run=deep&filter=zzz").get_by_role("status")).to_contain_text("No name matches")
    expect(show("&run=deep&from=50&to=60").locator(".story h2")).to_contain_text("no steps")
    stale = show("&run=gone&metric=constructor&layer=gone&step=x")
    expect(stale.locator(".layer")).to_contain_text("No gradient of this name")


def test_the_layer_view_gives_exact_figures_and_places_values_against_the_limits(show):
    tab = show("&run=small")
    cells(tab, "head.weight").click(position={"x": 3, "y": 5})
    tab.get_by_role("button", name="Format limits").click()
    settled(tab)
    expect(figure(tab, "Step")).to_have_text("0")
    values = hover(tab, tab.locator(".distribution"), 0.75).locator("dd").all_inner_texts()
    finite = np.array([0.25, -0.125, 0.0])
    exact = [np.sqrt(np.mean(finite**2)), np.linalg.norm(finite), 0.25, -0.125, finite.mean()]
    assert [float(value) for value in values[:5]] == pytest.approx(exact, rel=1e-6)
    assert values[5:] == ["1 of 4", "1", "0"]

    expect(tab.locator(".limit-name")).to_have_text(["fp8 e4m3 min", "fp8 e5m2 min", "fp16 min"])
    heights = tab.locator(".limit").evaluate_all("all => all.map((line) => line.y1.baseVal.value)")
    height_of = np.poly1d(np.polyfit([-9, -16, -24], heights, 1))
    inked = tab.locator(".distribution canvas").evaluate(
        "(c) => [...c.getContext('2d').getImageData(2, 0, 1, c.height - 40).data]"
    )
    rows = np.flatnonzero(inked[3::4])
    # 0.0625, 0.125 and 0.25 fill the octaves from 2**-4 to 2**-1.
    assert (rows.min(), rows.max() + 1) == pytest.approx((height_of(-1), height_of(-4)), abs=1)


def test_two_runs_share_one_scale(show):
    tab = show("&run=faint")
    tab.get_by_label("Compare with").select_option("small")
    assert names(tab) == ["stem.weight", "late.weight", "idle.bias", "head.weight"]
    assert colour_at(tab, "late.weight", 0.9, 0) == colour_at(tab, "late.weight", 0.9, 1)
    assert colour_at(tab, "stem.weight", 0.9, 0)[1] + 100 < colour_at(tab, "stem.weight", 0.9, 1)[1]
    assert colour_at(tab, "head.weight", 0.9, 0) == CLEAR
    tab.get_by_title("stem.weight").click()
    expect(figure(tab, "RMS after clipping")).to_have_text(["2.00e-7", "2.00e-3"])


def test_groups_fold_by_module_path_and_still_show_what_they_hold(show):
    tab = show("&run=deep")
    assert names(tab) == [f"net.blocks.{block}" for block in range(30)]
    tab.get_by_title("net.blocks.1", exact=True).click()
    inside = ["ln.weight", "ln.bias", "attn"]
    assert names(tab)[2:5] == [f"net.blocks.1.{name}" for name in inside]
    tab.get_by_text("Unfold all").click()
    assert len(names(tab)) == 30 * 8
    tab.get_by_text("Fold all", exact=True).click()
    assert len(names(tab)) == 30

    band = cells(tab, "net.blocks.27")
    box = band.bounding_box()
    band.hover(position={"x": box["width"] * 3.5 / 6, "y": box["height"] - 2})
    expect(tab.get_by_role("tooltip")).to_contain_text(re.compile(r"27\.attn\.k\.bias.*NaN or inf"))

    tab.get_by_label("Filter names").fill("BLOCKS.3.*q")
    assert names(tab) == ["net.blocks.3.attn.q.weight", "net.blocks.3.attn.q.bias"]


def test_a_finding_opens_its_layer_through_filters_and_folds(show):
    tab = show("&run=deep&filter=ln&metric=hidden&from=0&to=1")
    tab.locator(".finding.error > a").click()
    selected = tab.locator("[aria-selected=true]")
    expect(selected).to_have_text("net.blocks.27.attn.k.bias")
    expect(selected).to_be_in_viewport()
    expect(figure(tab, "Step")).to_have_text("3")
    expect(figure(tab, "Inf")).to_have_text("1")


def test_one_steps_spike_and_dip_survive_reduction_and_zooming_finds_the_step(show, page):
    tab = show("&run=long&layer=w")
    colours = cell_colours(tab, "w")
    spike = np.flatnonzero([colour[0] > 200 for colour in colours]).tolist()
    assert 1 < len(spike) < 6
    assert np.mean(spike) / len(colours) == pytest.approx(1234 / 2000, abs=0.005)
    assert DARKEST in cell_colours(tab, "w", y=-2)
    cells(tab, "w").click(position={"x": spike[0] + 0.4, "y": 5})
    expect(figure(tab, "Step")).to_have_text("1,234")

    box = cells(tab, "w").bounding_box()
    page.mouse.move(box["x"] + spike[0] - 8, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + spike[0] + 8, box["y"] + 5)
    page.mouse.up()
    colours = cell_colours(settled(tab), "w")
    place = float(np.flatnonzero([colour[0] > 200 for colour in colours]).mean()) / len(colours)
    expect(hover(tab, cells(tab, "w"), place)).to_contain_text(
        "step 1,234Gradient RMS after clipping0.9"
    )
    tab.get_by_text("Zoom out").click()
    assert "from=" not in page.url


def test_a_model_too_tall_for_the_window_folds_into_it_and_keeps_a_spike(show):
    tab = show("&run=tall&fold=all")
    expect(cells(tab, "blocks")).to_be_in_viewport(ratio=1)
    pixels = tab.locator(".cells canvas").evaluate(
        "(c) => [...c.getContext('2d').getImageData(c.width - 1, 0, 1, c.height).data]"
    )
    (bright,) = np.flatnonzero(np.array(pixels[0::4]) > 200)
    assert bright / (len(pixels) / 4) == pytest.approx(0.701, abs=0.003)


def test_the_url_keeps_the_view_across_a_reload_and_other_tabs(show, page):
    tab = show("")
    tab.get_by_label("Run", exact=True).select_option(ODD_RUN)
    tab.get_by_label("Colour by").select_option("norm")
    tab.get_by_label("Filter names").fill("% <b")
    cells(settled(tab), ODD_NAME).click()
    expect(tab.locator(".layer")).to_be_visible()
    page.get_by_role("tab", name="scalars").click()
    page.get_by_role("tab", name="gradlog").click()
    expect(tab.locator(".layer h2 .name")).to_have_text(ODD_NAME)

    page.reload()
    tab = tab_of(page)
    expect(tab.locator(".layer h2 .name")).to_have_text(ODD_NAME)
    expect(tab.get_by_label("Run", exact=True)).to_have_value(ODD_RUN)
    expect(tab.get_by_label("Colour by")).to_have_value("norm")
    expect(tab.get_by_label("Filter names")).to_have_value("% <b")


def test_the_keyboard_reaches_layers_steps_zoom_and_filter(show, page):
    tab = show("&run=small")
    tab.get_by_label("Filter names").focus()
    for key in ["Tab", "ArrowDown", "Enter"]:
        page.keyboard.press(key)
    expect(tab.locator(".layer h2")).to_contain_text("late.weight")
    for key in ["End", "ArrowLeft", "ArrowLeft"]:
        page.keyboard.press(key)
        settled(tab)
    expect(tab.locator(".layer h2")).to_contain_text("head.weight")
    expect(figure(tab, "NaN")).to_have_text("1")
    page.keyboard.press("+")
    expect(tab.get_by_text("Zoom out from steps 5–9")).to_be_visible()  # noqa: RUF001
    page.keyboard.press("0")
    expect(tab.get_by_text("Zoom out from")).to_be_hidden()
    page.keyboard.press("Escape")
    expect(tab.locator(".layer")).to_be_hidden()
    page.keyboard.type("/idle")
    assert names(tab) == ["idle.bias"]


def test_a_name_can_be_selected_without_opening_it(show, page):
    tab = show("&run=deep&fold=none")
    box = tab.get_by_title("net.blocks.0.ln.weight").locator(".path").bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 6)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 1, box["y"] + 6, steps=3)
    page.mouse.up()
    assert tab.evaluate("String(getSelection())") == "net.blocks.0.ln.weight"
    assert "layer=" not in page.url


def test_the_tab_follows_tensorboards_theme_switch(show, page):
    body = show("&run=small").locator("body")
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(body).to_have_css("background-color", "rgb(34, 35, 38)")
