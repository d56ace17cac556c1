"""The tab among TensorBoard's own: the runs that it lists, its start, and what it leaves them."""

import itertools
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect
from torch.utils.tensorboard import SummaryWriter

from tests.support import logs
from tests.support.browser import open_tab, settled, tab_of, tensorboard
from tests.support.charts import page_of
from tests.support.one_liner import SPIKE, train_with_one_liner
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def steps(odd=1.0):
    return {step: {"w": [0.5, odd if step == 4 else 1.0]} for step in range(6)}


def test_the_tab_lists_the_runs_of_a_logdir_spec_and_of_links(page, serve, tmp_path):
    for run in ("first", "second/exps/run_41"):
        logs.write(tmp_path / run, steps())
    (tmp_path / "second/best").symlink_to("exps/run_41")
    spec = f"--logdir_spec=old:{tmp_path}/first,new:{tmp_path}/second"
    with serve("", spec) as url:
        tab = settled(open_tab(page, url, "&run=new/exps/run_41"))
        options = tab.get_by_label("Run", exact=True).locator("option")
        expect(options).to_have_text(["new/best", "new/exps/run_41", "old"])
        names = options.evaluate_all("(options) => options.map(({ value }) => value)")
        eventually(lambda: sorted(page.request.get(f"{url}data/runs").json()) == names)
        expect(tab.locator(".story h2 .name")).to_have_text("new/exps/run_41")


def test_a_tab_opened_before_training_brings_up_itself_and_the_stock_tabs(page, serve, tmp_path):
    with serve(tmp_path, "--reload_interval=1") as url:
        tab = open_tab(page, url)
        expect(tab.locator(".placeholder")).to_contain_text("No gradients logged yet")
        expect(page.get_by_role("tab")).to_have_count(0)
        logs.write(tmp_path / "run", steps())
        expect(tab.locator(".story h2 .name")).to_have_text("run")
        for name in ("gradlog", "scalars", "histograms"):
            expect(page.get_by_role("tab", name=name)).to_be_visible()
        expect(tab.locator(".cells")).to_be_visible()


def test_a_page_left_open_shows_the_rerun_after_tensorboard_restarts(page, errors, tmp_path):
    logs.write(tmp_path / "run", steps())
    with tensorboard(tmp_path) as url:
        tab = open_tab(page, url, "&run=run&layer=w&step=4")
        nans = tab.locator(".figures tr", has_text="NaN").locator("td")
        expect(nans).to_have_text("0")
        expect(tab.locator(".findings")).to_contain_text("No findings")
        # A hidden page does not ask, so it never sees the new server while that is still reading.
        tab.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")

    shutil.rmtree(tmp_path / "run")
    logs.write(tmp_path / "run", steps(np.nan))
    with tensorboard(tmp_path, f"--port={urlsplit(url).port}"):
        tab.evaluate("delete document.hidden")
        expect(tab.locator(".finding.error")).to_be_visible()
        expect(nans).to_have_text("1")
        expect(tab.get_by_role("alert")).to_have_count(0)

        (tmp_path / "run").rename(tmp_path / "renamed")
        expect(tab.get_by_role("alert")).to_contain_text("This log has no run “run”")
        page.goto("about:blank")
    errors[:] = [error for error in errors if "net::ERR_" not in error]


def test_plain_histograms_are_offered_and_the_choice_is_in_the_link(page, serve, tmp_path):
    rng = np.random.default_rng(0)
    with SummaryWriter(tmp_path / "old") as writer:
        for step, (name, size) in itertools.product(range(6), {"fc1": 0.1, "fc2": 0.2}.items()):
            writer.add_histogram(f"grads/{name}", rng.normal(0, size, 50), step)
            writer.add_histogram(f"weights/{name}", rng.normal(0, 1, 50), step)
    page.goto(page_of(tmp_path))
    expect(page.locator(".placeholder")).to_contain_text("histograms=['grads/*']")

    with serve(tmp_path) as url:
        eventually(lambda: page.request.get(f"{url}data/runs").json())
        page.goto(url)
        page.get_by_role("tab", name="gradlog").click()
        tab = tab_of(page)
        tags, read = tab.get_by_label("Tags of gradient"), tab.get_by_text("Read as gradients")
        expect(tags).to_have_value("grads/*")
        tags.fill("none/*")
        read.click()
        expect(tab.locator(".placeholder h1")).to_have_text("No histogram matches none/*")
        tags.fill("grads/*")
        read.click()
        expect(tab.locator(".label .path")).to_have_text(["fc1", "fc2"])

        page.reload()
        tab = tab_of(page)
        expect(tab.locator(".label .path")).to_have_text(["fc1", "fc2"])
        expect(tab.locator(".scope")).to_contain_text("histograms")
        tab.get_by_text("Leave them out").click()
        expect(tab.locator(".placeholder h1")).to_have_text("This log has plain histograms")


def test_resumed_folders_can_be_read_as_one_run(page, serve, tmp_path):
    logs.write(tmp_path / "job/version_0", steps())
    logs.write(tmp_path / "job/version_1", {step: {"w": [1.0]} for step in range(3, 9)})
    with serve(tmp_path) as url:
        tab = open_tab(page, url)
        tab.get_by_text("Read resumed folders as one run").click()
        expect(tab.locator(".story h2 .name")).to_have_text(["job"])
        expect(tab.locator(".attempts")).to_contain_text("Abandoned: steps 3")
        expect(tab.locator("aside :focus")).to_have_count(1)
        page.go_back()
        expect(tab.locator(".story h2 .name")).to_have_text(["job/version_0", "job/version_1"])


def test_the_one_liner_leaves_the_stock_tabs_usable(page, serve, tmp_path, notices):
    train_with_one_liner(tmp_path / "run")
    page.set_viewport_size({"width": 1280, "height": 720})
    with serve(tmp_path) as url:
        points = f"{url}data/plugin/scalars/scalars?run=run&tag=loss"
        eventually(lambda: (answer := page.request.get(points)).ok and len(answer.json()) == 300)
        page.goto(f"{url}#scalars")
        cards = page.locator("tf-scalar-card")
        expect(cards).to_have_count(3)
        own = cards.filter(has=page.get_by_text("tag: loss", exact=True))
        expect(own.locator("vz-line-chart2")).to_be_in_viewport(ratio=0.5)

        page.get_by_role("tab", name="distributions").click()
        ticks = page.locator("tf-distribution-loader .y-axis .tick-label")
        expect(ticks.first).to_be_attached()
        assert max(abs(float(each)) for each in ticks.all_text_contents()) < 2

        # Time Series mixes in the histograms, whose group comes first whatever the scalars are.
        page.get_by_role("tab", name="time series").click()
        page.get_by_role("checkbox", name="Scalars", exact=True).click()
        expect(page.locator(".group-title")).to_have_text(["Pinned", "gradlog", "loss"])
        expect(page.locator(".group-title", has_text="loss")).to_be_in_viewport()

        tab = settled(open_tab(page, url, f"&run=run&layer=6.weight&step={SPIKE}"))
        expect(tab.locator(".findings")).to_contain_text(str(SPIKE))
