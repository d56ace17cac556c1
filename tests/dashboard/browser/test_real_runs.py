"""Real training, a real TensorBoard with gradlog from its wheel, and Chromium."""

import sys

import pytest
from playwright.sync_api import expect

from tests.support import sick_runs
from tests.support.browser import cell_colours, open_tab, tensorboard
from tests.support.charts import figure
from tests.support.events import logged
from tests.support.sick_runs import MXNET_PYTHON, TAG_NAME

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("load_fast", ["true", "false"])
@pytest.mark.parametrize(
    ("training", "python"),
    [(sick_runs.pytorch, sys.executable), (sick_runs.mxboard, MXNET_PYTHON)],
    ids=["pytorch", "mxboard"],
)
def test_a_user_finds_the_sick_layer_and_watches_the_run_grow(
    page, serve, installed, tmp_path, training, python, load_fast
):
    logdir = tmp_path / "my logs"
    server = serve(logdir, f"--load_fast={load_fast}", python=python, installed=installed)
    with training(logdir / "run 1") as train:
        train(20)
        with server as url:
            tab = open_tab(page, url)
            expect(tab.locator(".story h2")).to_have_text("run 120 logged steps")
            first, last = (cell_colours(tab, f"{n}.weight")[0] for n in ("body.0", TAG_NAME))
            assert first[1] + 100 < last[1]  # green rises along the colour scale

            tab.locator(".finding", has_text="vanishing").get_by_role("link").first.click()
            expect(tab.locator(".layer h2")).to_contain_text("body.0.weight")
            expect(tab.locator("[aria-selected=true]")).to_have_text("body.0.weight")
            assert "layer=body.0.weight&step=0" in page.url
            shown = float(figure(tab, "Norm").inner_text())
            written = logged(logdir)[0].norm("body.0.weight")
            assert shown == pytest.approx(written, rel=5e-3)

            train(5)
            expect(tab.locator(".story h2")).to_contain_text("25 logged steps")

            tab.get_by_role("treeitem", name=f"{TAG_NAME}.weight").click()
            expect(tab.locator(".layer h2 .name")).to_have_text(f"{TAG_NAME}.weight")
            tab.locator(".distribution").hover()
            expect(tab.get_by_role("tooltip")).to_contain_text(TAG_NAME)
            assert tab.locator("img").count() == 0

            listing = page.request.get(f"{url}data/plugins_listing").json()
            assert listing["gradlog"]["enabled"]


def test_the_wheel_holds_the_front_end_and_is_what_tensorboard_serves(page, installed, tmp_path):
    styles = installed / "gradlog/dashboard/static/base.css"
    styles.write_text(styles.read_text() + "/* from the wheel */")
    with tensorboard(tmp_path, installed=installed) as url:
        assert "from the wheel" in page.request.get(f"{url}data/plugin/gradlog/base.css").text()
