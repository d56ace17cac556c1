import contextlib
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, tensorboard
from tests.support.charts import page_of
from tests.support.wheel import install_wheel

expect.set_options(timeout=30_000)

STORED = "cookies,local_storage,indexeddb"


# A browser for the whole session would leave Playwright's event loop in the way of other tests.
@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """A profile on disk keeps TensorBoard's compiled scripts, which halves the cost of a visit."""
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return install_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module", params=["tab", "page"])
def url(request, logdir):
    """Of the module's `logdir`."""
    if request.param == "page":
        yield page_of(logdir)
    else:
        with tensorboard(logdir) as url:
            yield url


@pytest.fixture
def errors():
    """What went wrong in the browser. A test fails if it leaves anything here."""
    return []


@pytest.fixture
def page(browser, errors):
    def note_outside(request):
        if not request.url.startswith(("http://127.0.0.1:", "file:", "data:", "blob:")):
            errors.append(f"fetched {request.url}")

    page, origins = browser.new_page(), set()
    page.set_viewport_size({"width": 1280, "height": 800})
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("dialog", lambda dialog: (errors.append("a name ran as script"), dialog.dismiss()))
    page.on("request", note_outside)
    page.on("framenavigated", lambda frame: origins.update(re.findall("^http://[^/]+", frame.url)))
    yield page
    page.close()
    # TensorBoard stores its theme and its settings, which the next test must not inherit.
    session = browser.new_cdp_session(browser.pages[0])
    for origin in origins:
        session.send("Storage.clearDataForOrigin", {"origin": origin, "storageTypes": STORED})
    session.detach()
    assert errors == []


@pytest.fixture
def serve(page):
    """As `tensorboard`, but the page leaves first, or it would log that its server is gone."""

    @contextlib.contextmanager
    def serve(*arguments, **options):
        with tensorboard(*arguments, **options) as url:
            yield url
            page.goto("about:blank")

    return serve
