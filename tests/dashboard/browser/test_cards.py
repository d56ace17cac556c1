"""Where the cards of real runs lead, in the tab and in the page."""

import contextlib

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_tab, settled, visible_text
from tests.support.card_runs import SPIKES, train_starved, train_with_spikes
from tests.support.charts import cells, page_of, picked, visit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("cards")
    train_starved(logdir / "listed", stacked=False)
    train_starved(logdir / "stacked", stacked=True)
    return logdir


@pytest.fixture(scope="module")
def carriers(logdir):
    return train_with_spikes(logdir / "spikes")


@pytest.fixture(params=["tab", "page"])
def show(request, page, serve, logdir, carriers):
    """Opens a run by its name, and returns the frame."""
    page.set_viewport_size({"width": 1280, "height": 720})
    with contextlib.ExitStack() as exits:
        url = exits.enter_context(serve(logdir)) if request.param == "tab" else page_of(logdir)

        def show(run):
            if request.param == "page":
                return visit(page, url, f"run={run}")
            page.goto("about:blank")
            return settled(open_tab(page, url, f"&run={run}"))

        yield show


def assert_opens(frame, link, name, step):
    link.click()
    expect(frame.locator(".layer h2 .name")).to_have_text(name)
    expect(frame.locator(".label[aria-selected=true]")).to_have_attribute("title", name)
    expect(picked(frame)).to_have_text(f"step {step}")


def test_a_spike_leads_to_each_carrier_and_to_each_later_spike(show, carriers):
    frame = show("spikes")
    card = frame.locator(".finding")
    assert visible_text(card) == card.text_content()
    assert_opens(frame, card.locator(".place"), carriers[0], SPIKES[0])
    links = card.locator(".carriers a").all()
    assert len(links) == 3
    for link in reversed(links):
        assert_opens(frame, link, link.inner_text(), SPIKES[0])
    for places in (card.locator(".repeats a").all(), frame.locator(".repeat path").all()[::-1]):
        for place, name, step in zip(places, carriers[1:], SPIKES[1:], strict=True):
            assert_opens(frame, place, name, step)


def test_each_starved_expert_has_a_link_and_a_row(show):
    frame = show("listed")
    card = frame.locator(".finding")
    expect(card).to_contain_text("blocks.0 (numbers 6, 7) and 5 of the 8 experts in blocks.1")
    assert_opens(frame, card.locator(".place"), "blocks.1.experts.3.weight", 0)
    expect(frame.locator(".layer")).to_contain_text("No logged step gave this tensor a gradient")
    card.get_by_text("14 tensors affected").click()
    for name in ("blocks.0.experts.7.weight", "blocks.1.experts.5.bias"):
        assert_opens(frame, card.locator(".names").get_by_role("link", name=name), name, 0)
        expect(cells(frame, name)).to_have_text("no gradient")
    expect(cells(frame, "blocks.1.experts.2.weight")).to_have_text("")

    frame = show("stacked")
    frame.get_by_text("2 tensors affected").click()
    assert_opens(frame, frame.locator(".finding .names a").first, "blocks.0.experts", 0)
    expect(frame.locator(".slices")).to_be_visible()
