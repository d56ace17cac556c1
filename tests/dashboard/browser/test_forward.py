"""Outputs, update ratios, the setup and the batch of real trainings, in the tab and the page."""

import shutil
import warnings

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import gradlog
from tests.support.browser import cell_colours, open_tab, settled, tensorboard
from tests.support.charts import CLEAR, cells, figure, hover, page_of, picked, strip, visit
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

NAME = "<img src=x onerror=alert(1)>"
THAW, EVAL, NAN = 12, 25, 3


class Net(nn.Module):
    """Its modules run in the reverse of the order in which they were made."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 1)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1))
        self.add_module(NAME, nn.Linear(4, 8))

    def forward(self, x):
        x = self.model(getattr(self, NAME)(x))[None, None]
        return self.head(nn.functional.scaled_dot_product_attention(x, x, x)[0, 0])


def train(logdir, steps=40, compiled=False, nan=None, **options):
    torch.manual_seed(0)
    net = Net()
    net.model.requires_grad_(False)
    rest = [*net.model.parameters(), *getattr(net, NAME).parameters()]
    groups = [
        {"params": net.head.parameters(), "name": "top", "lr": 0.01},
        {"params": rest, "name": NAME, "weight_decay": 0.25},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.002)
    call = torch.compile(net, backend="eager") if compiled else net
    with warnings.catch_warnings(), gradlog.GradLogger(logdir, **options).attach(net):
        warnings.simplefilter("ignore")
        for step in range(steps):
            net.model.requires_grad_(step >= THAW)
            net.train(step < EVAL)
            x = torch.rand(16 + step, 4)
            x[0, 0] = float("nan") if step == nan else 2 + step / 100
            optimizer.zero_grad()
            (call(x) - 1).square().mean().backward()
            optimizer.step()


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    train(logdir / "default")
    train(logdir / "exact", updates=True)
    train(logdir / "compiled", 3, compiled=True)
    train(logdir / "nan", 5, nan=NAN)
    return logdir


@pytest.fixture(scope="module")
def run(logdir):
    return gradlog.read(logdir)["default"]


@pytest.fixture(scope="module", params=["tab", "page"])
def url(request, logdir):
    if request.param == "page":
        yield page_of(logdir)
        return
    with tensorboard(logdir) as url:
        yield url


@pytest.fixture
def show(page, url):
    def show(fragment, run="default", versus=""):
        fragment = f"run={run}&versus={versus}&{fragment}".rstrip("&")
        if url.startswith("file:"):
            return visit(page, url, fragment)
        page.goto("about:blank")
        return settled(open_tab(page, url, f"&{fragment}"))

    page.set_viewport_size({"width": 1280, "height": 720})
    return show


def stat(run, metric, kind, name, step):
    value = run.stat(metric, kind)[run.steps.tolist().index(step), run.names_of(kind).index(name)]
    return pytest.approx(value, rel=5e-3)


def choices(frame):
    return frame.get_by_label("Colour by").locator("option").all_inner_texts()


def unfold(frame, *names):
    for name in names:
        frame.locator(".setup summary", has=frame.get_by_text(name, exact=True)).click()


def test_outputs_are_rows_in_execution_order_and_open_in_the_layer_view(show, run):
    frame = show("step=5")
    frame.get_by_label("Colour by").select_option(label="Output size")
    expect(frame.get_by_role("treeitem")).to_have_text([NAME, "model.0", "model.1", "head"])
    expect(hover(frame, cells(frame, "head"), 0.5)).to_contain_text("Output size")
    frame.get_by_role("treeitem", name="head").click()
    expect(frame.locator(".layer h2")).to_contain_text("output")
    expect(frame.locator(".distribution")).to_be_visible()
    assert float(figure(frame, "RMS").inner_text()) == stat(run, "rms", "output", "head", 5)


def test_attention_logits_are_a_colouring(show, run):
    (name,) = run.names_of("attention")
    frame = show(f"metric=attention&layer={name}&step=5")
    assert CLEAR not in cell_colours(frame, name)
    assert float(figure(frame, "RMS").inner_text()) == stat(run, "rms", "attention", name, 5)


def test_hidden_outputs_give_their_reason(show):
    frame = show("", run="compiled")
    frame.get_by_label("Colour by").select_option(label="Output size (not seen)")
    expect(frame.get_by_role("status")).to_contain_text("compiled or scripted region")
    expect(frame.locator(".skipped")).to_contain_text("compiled or scripted region")


def test_the_update_ratio_comes_from_the_sample_and_stands_beside_an_exact_one(show, run):
    frame = show("metric=update_ratio&layer=head.weight&step=5")
    truth = stat(run, "update_ratio", "update", "head.weight", 5)
    assert CLEAR not in cell_colours(frame, "head.weight")
    assert not [text for text in choices(frame) if "sample" in text.lower()]
    expect(frame.locator(".layer h2")).to_contain_text("update, from a sample")
    expect(frame.locator(".layer .sample path.line")).to_be_visible()
    assert float(figure(frame, "Update ratio").inner_text()) == truth

    frame = show("metric=weight&layer=head.weight&step=14")
    frame.get_by_role("button", name="Go to step 10").click()
    expect(figure(frame, "Step")).to_have_text("10")
    weight = stat(run, "rms", "weight", "head.weight", 10)
    assert float(figure(frame, "Weight RMS").inner_text()) == weight

    for panel in "magnitudes", "sample":
        frame = show(f"metric=update_ratio&layer=head.weight&step=5&panel={panel}", versus="exact")
        assert list(map(float, figure(frame, "Update ratio").all_inner_texts())) == [truth] * 2


def test_the_setup_is_the_one_in_force_at_the_picked_step(show, page):
    frame = show(f"step={THAW - 1}")
    expect(frame.locator(".opening")).to_contain_text("All 121 values train")
    expect(strip(frame, "Learning rate").locator("p > span")).to_have_text(["top", NAME])
    unfold(frame, "Modules", "Groups", NAME)
    expect(frame.locator(".setup dl")).to_contain_text("weight_decay0.25")
    expect(frame.locator(".setup .leaf")).to_have_text(["head9 train", f"{NAME}40 train"])
    module = frame.locator(".setup summary", has=frame.get_by_text("model", exact=True))
    expect(module).to_have_text("model72 frozen")
    page.keyboard.press("Shift+ArrowRight")
    expect(frame.locator(".setup h3")).to_have_text(f"From step {THAW}")
    expect(module).to_have_text("model72 train")
    assert frame.locator("img").count() == 0
    expect(show("").locator(".setup summary").first).to_contain_text("eval mode")


def test_the_batch_of_the_picked_step_is_in_sight(show, run):
    expect(show("").locator("aside .batch")).to_be_hidden()
    frame = show("step=17")
    unfold(frame, "Modules", "Groups", "top", NAME)
    batch = frame.locator("aside .batch")
    expect(batch).to_contain_text("33 rows, largest magnitude 2.17")
    expect(batch.locator("code")).to_have_text(f"{run.trace.batch[17] % 2**32:08x}")
    expect(batch).to_be_in_viewport(ratio=0.95)
    expect(show(f"step={NAN}", run="nan").locator("aside .batch")).to_contain_text("magnitude NaN")


def test_a_finding_about_the_whole_model_opens_its_step_and_no_layer(show):
    frame = show("layer=head.weight")
    frame.locator(".finding > a", has_text="the whole model").click()
    expect(picked(frame)).to_have_text(f"step {EVAL}")
    expect(frame.locator(".layer")).to_be_hidden()


def test_a_notebook_shows_the_outputs_and_the_batch(page, run):
    page.set_content(run._repr_html_())
    frame = settled(page.wait_for_selector("iframe").content_frame())
    frame.get_by_label("Colour by").select_option(label="Output size")
    cells(frame, "head").click(position={"x": 3, "y": 5})
    expect(frame.locator("aside .batch")).to_contain_text("16 rows")
    expect(frame.locator(".setup h3")).to_have_text("From step 0")


def check_nothing_new_is_offered(page, url):
    frame = visit(page, url, "step=1")
    assert not [text for text in choices(frame) if "Output" in text or "logit" in text]
    expect(frame.locator("aside .setup")).to_be_hidden()
    expect(frame.locator("aside .batch")).to_be_hidden()
    expect(visit(page, url, "metric=output").get_by_role("status")).to_contain_text("no output")


@pytest.mark.parametrize("fixture", sorted(path.name for path in ROOT.glob("tests/fixtures/*_1")))
def test_an_old_log_offers_no_empty_control(page, tmp_path, fixture):
    shutil.copytree(ROOT / "tests/fixtures" / fixture, tmp_path / "old")
    check_nothing_new_is_offered(page, page_of(tmp_path))


def test_plain_histograms_offer_no_empty_control(page, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_histogram("grads/w", torch.randn(50), step)
    check_nothing_new_is_offered(page, page_of(tmp_path, histograms="grads/*"))
