"""The table of a real sweep in which some runs were logged by hand."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_tab, visible_text
from tests.support.card_runs import RATES, train_plainly, write_mixed_sweep
from tests.support.charts import page_of

pytestmark = pytest.mark.slow

LONG = "model=transformer_encoder_large,optimizer=adamw,warmup=1000,decay=0.01,seed=12345"


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("sweep")
    write_mixed_sweep(logdir)
    train_plainly(logdir / LONG)
    return logdir


def row(frame, run):
    return frame.locator(".sweep tbody tr", has=frame.get_by_label(f"Compare {run}", exact=True))


def assert_is_whole_and_true(page, frame):
    expect(frame.locator(".sweep .problems")).to_contain_text("run 'old': only plain histograms")
    expect(frame.locator(".sweep .problems")).to_contain_text("rerun in 'again by add_histogram'")
    expect(frame.locator(".sweep .problems")).to_be_in_viewport(ratio=1)
    expect(row(frame, "again by log")).to_contain_text("attempt 2")
    expect(frame.locator(".sweep thead")).to_contain_text("Clippedshare of updates")
    for part in (frame.locator(".sweep thead"), row(frame, LONG), row(frame, "nan")):
        assert visible_text(part) == part.text_content()

    frame.locator(".sweep thead").get_by_role("button", name="Run").click()
    expect(frame.locator(".sweep tbody th", has_text="lr=")).to_have_text(RATES)

    blame = row(frame, "nan").locator(".worst a")
    expect(blame).to_have_text("error: NaN or inf at step 20")
    blame.click()
    expect(frame.locator(".finding.error")).to_contain_text("a layer that cannot be told")
    assert "step=20" in page.url and "layer=" not in page.url


def test_the_page_lists_every_run_in_order_and_blames_no_layer(page, logdir):
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(f"{page_of(logdir)}#table=runs")
    assert_is_whole_and_true(page, page)


def test_so_does_the_tab_and_it_offers_to_read_the_histograms(page, serve, logdir):
    page.set_viewport_size({"width": 1280, "height": 720})
    with serve(logdir) as url:
        tab = open_tab(page, url, "&table=runs")
        assert_is_whole_and_true(page, tab)
        tab.locator(".all-runs").click()
        tab.get_by_role("button", name="Read the histograms as gradients").click()
        expect(row(tab, "old")).to_be_visible()
        expect(row(tab, "again by add_histogram")).to_contain_text("attempt 2")
        expect(tab.locator(".sweep .problems")).to_be_empty()
