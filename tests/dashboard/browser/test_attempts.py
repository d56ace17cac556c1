"""A restarted run in the tab and in the page."""

import pytest
import torch
from playwright.sync_api import expect

import gradlog
from tests.support.browser import open_tab, settled

pytestmark = pytest.mark.slow


def train(directory, steps, layers=2, nan_at=None):
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(layers)))
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
    with gradlog.GradLogger(directory, every=10, step=lambda: step).attach(net):
        for step in steps:
            optimizer.zero_grad()
            factor = float("nan") if step == nan_at else 1.0
            (net(torch.randn(64, 4)).square().mean() * factor).backward()
            optimizer.step()


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    with pytest.warns(gradlog.GradlogWarning):
        train(logdir / "rolled back", range(121), nan_at=110)
    train(logdir / "rolled back", range(50, 91))
    train(logdir / "shrunk", range(20), layers=4)
    train(logdir / "shrunk", range(20))
    for _ in range(6):
        train(logdir / "preempted", range(3))
    return logdir


@pytest.fixture
def show(page, url):
    def show(fragment):
        if url.startswith("http"):
            return settled(open_tab(page, url, f"&{fragment}"))
        page.goto(f"{url}#{fragment}")
        return settled(page)

    return show


def test_a_rollback_shows_the_new_attempt_and_offers_the_old(show, page):
    app = show("run=rolled back")
    titles, old = app.locator(".story h2 .name"), app.locator(".attempts li", has_text="Attempt 1")
    expect(app.locator(".attempts")).to_contain_text("rolled back has 1 earlier attempt.")
    expect(app.locator(".attempts [aria-current]")).to_contain_text("From step 50")
    expect(old).to_contain_text("Abandoned: steps 50–120")  # noqa: RUF001
    expect(app.locator(".scope")).to_contain_text("91 steps traced")
    expect(app.locator(".finding.error")).to_have_count(0)
    link = old.get_by_role("link", name="Open").get_attribute("href")

    old.get_by_role("link", name="Compare").click()
    expect(titles).to_have_text(["rolled back", "rolled back (attempt 1)"])
    app.locator(".finding.error > a").click()
    expect(app.locator(".layer")).to_be_visible()
    expect(titles).to_have_text(["rolled back", "rolled back (attempt 1)"])

    page.goto(link)
    expect(titles).to_have_text(["rolled back (attempt 1)"])
    expect(app.locator(".scope")).to_contain_text("121 steps traced")
    app.locator(".finding.error > a").click()
    expect(app.locator(".layer")).to_be_visible()
    expect(titles).to_have_text(["rolled back (attempt 1)"])


def test_a_rerun_with_a_smaller_model_shows_no_layer_of_the_old_one(show):
    app = show("run=shrunk&fold=none")
    layers = app.locator(".row:not(.group) .label .path")
    expect(layers).to_have_text(["0.weight", "1.weight"])
    app.get_by_label("Run", exact=True).select_option(label="shrunk (attempt 1)")
    expect(layers).to_have_text([f"{layer}.weight" for layer in range(4)])


def test_the_tab_offers_every_attempt_and_the_page_says_what_it_lacks(show, url):
    app = show("run=preempted")
    attempts = app.locator(".attempts")
    expect(attempts).to_contain_text("5 earlier attempts")
    attempts.get_by_text("Older", exact=True).click()
    numbers = (5, 4, 3, 2, 1) if url.startswith("http") else (5, 4, 3)
    expect(attempts.locator("b")).to_have_text(["Latest", *(f"Attempt {n}" for n in numbers)])
    assert ("tab also has 2 older ones" in attempts.inner_text()) == url.startswith("file")
