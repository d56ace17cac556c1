"""What a visitor with no manual and a window of 1280x720 can read, and what stays picked."""

import re
import subprocess
import sys

import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from gradlog import GradLogger
from tests.support.browser import open_tab, settled, visible_text
from tests.support.charts import figure, line_tip, page_of, picked, strip, visit
from tests.support.loops import fit, loss_of, mlp

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::gradlog.GradlogWarning")]

SLOW, FAST = (f"finetune_bert_base/learning_rate={rate}_seed0" for rate in ("1e-4", "3e-4"))
PREFIX = "pretrained_base_model_with_its_adapters.transformer_encoder_layers"
MODULE = f"{PREFIX}.11.feed_forward_network_output_projection"
LAYER = f"{MODULE}.weight"
BOTH = f"run={SLOW}&versus={FAST}"


def train(logdir, rate, autocast=None):
    def wrapped(name, module):
        outer = nn.Sequential()
        outer.add_module(name, module)
        return outer

    torch.manual_seed(0)
    blocks = (wrapped(MODULE.rpartition(".")[2], nn.Linear(8, 8)) for _ in range(12))
    net = nn.Sequential(*blocks)
    for name in reversed(PREFIX.split(".")):
        net = wrapped(name, net)
    optimizer = torch.optim.SGD(net.parameters(), rate)
    with GradLogger(logdir).attach(net):
        for _ in range(25):
            optimizer.zero_grad()
            with torch.autocast("cpu", autocast, enabled=bool(autocast)):
                outputs = net(torch.randn(16, 8))
            (outputs.float() - 1).square().mean().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    train(logdir / SLOW, 1e-4)
    train(logdir / FAST, 3e-4, torch.bfloat16)
    train(logdir / "half", 1e-4, torch.float16)
    return logdir


@pytest.fixture
def show(page, url):
    page.set_viewport_size({"width": 1280, "height": 720})
    if url.startswith("file"):
        return lambda fragment: visit(page, url, fragment)
    return lambda fragment: settled(open_tab(page, url, fragment and f"&{fragment}"))


def cut_off(app, selector):
    """The texts of the elements that reach beyond the window, or beyond a box that clips them."""
    texts = app.locator(selector).evaluate_all(
        """(elements) => elements.map((element) => {
          const range = new Range();
          range.selectNodeContents(element);
          const own = range.getBoundingClientRect();
          const edges = [new DOMRect(0, 0, innerWidth, innerHeight)];
          for (let box = element; box !== document.body; box = box.parentElement)
            if (getComputedStyle(box).overflow !== "visible")
              edges.push(box.getBoundingClientRect());
          const fits = (edge) => own.left > edge.left - 2 && own.right < edge.right + 2
            && own.top > edge.top - 2 && own.bottom < edge.bottom + 2;
          return edges.every(fits) ? null : element.textContent;
        })"""
    )
    assert texts, selector
    return list(filter(None, texts))


def test_nothing_is_cut_off_and_each_panel_says_what_it_shows(show):
    app = show(f"{BOTH}&layer={LAYER}&step=20&fold=none")
    expect(figure(app, "Update ratio")).to_have_count(2)
    for part in (".key > span", ".figures :is(th, td)", ".titles .name", ".layer .caption"):
        assert cut_off(app, part) == []
    assert cut_off(app, ".layer h2 *, .batch h2 small") == []
    row = app.locator("[aria-selected=true] .path")
    expect(row).to_be_in_viewport()
    shown = visible_text(row)
    assert "11." in shown and shown.endswith("weight") and len(shown) < len(LAYER)

    expect(app.locator(".story > .caption")).to_have_text(
        [re.compile("^Both runs by step"), re.compile("RMS, before clipping, at every step")]
    )
    expect(app.locator(".about")).to_contain_text("Magnitude of the elements, after any clipping")
    expect(app.locator(".layer .across")).to_have_text("step")
    expect(app.locator(".scope dt")).to_have_text(["traced", "logged", "clipped"])
    expect(app.locator(".skipped")).to_contain_text("the latest logged step leaves out")


def test_format_limits_are_drawn_for_a_run_in_that_format_or_on_request(show):
    app = show(f"{BOTH}&layer={LAYER}")
    names = app.locator(".limit-name", has_text="min")
    expect(app.locator(".limit")).to_have_count(0)
    app.get_by_label("Compare with").select_option("half")
    expect(names).to_have_text(["fp16 min"])
    app.get_by_role("button", name="Format limits").click()
    expect(names).to_have_text(["fp8 e4m3 min", "fp8 e5m2 min", "fp16 min"])
    assert cut_off(app, ".limit-name") == []


def test_the_pick_outlasts_another_colouring_and_the_layer_view(show, page):
    app = show(f"run=half&layer={LAYER}&step=7&fold=none")
    selected = app.locator("[aria-selected=true]")
    for metric, name in [("output", MODULE), ("rms", LAYER)]:
        app.get_by_label("Colour by").select_option(metric)
        expect(selected).to_have_attribute("title", name)
        expect(app.locator(".layer h2 .name")).to_have_text(name)
        expect(figure(app, "Step")).to_have_text("7")

    app.get_by_label("Close the layer view").click()
    expect(app.locator(".layer")).to_be_hidden()
    expect(selected).to_have_attribute("title", LAYER)
    expect(picked(app)).to_have_text("step 7")
    page.keyboard.press("Enter")
    expect(figure(app, "Step")).to_be_visible()
    expect(figure(app, "Step")).to_have_text("7")
    for _ in range(2):
        page.keyboard.press("Escape")
    expect(selected).to_have_count(0)
    expect(picked(app)).to_have_count(0)


def test_the_address_names_the_run_that_was_chosen_by_default(show, page):
    run = show("").get_by_label("Run", exact=True).input_value()
    assert page.evaluate("new URLSearchParams(location.hash.slice(1)).get('run')") == run


def test_a_page_of_an_abandoned_attempt_says_so(page, tmp_path):
    for steps in (12, 5):
        net = mlp()
        with GradLogger(tmp_path / "job").attach(net):
            fit(torch.optim.SGD(net.parameters(), 0.01), lambda net=net: loss_of(net), steps)
    notice, file = page.locator(".abandoned"), tmp_path / "first.html"
    command = [sys.executable, "-m", "gradlog", "report", tmp_path, "--attempt", "1"]
    subprocess.run([*command, "--html", file], check=True, timeout=120)
    visit(page, file.as_uri())
    expect(notice).to_contain_text("attempt 1 of “job”, which was abandoned")
    assert "abandoned attempt 1" in page.title()

    visit(page, page_of(tmp_path))
    expect(notice).to_have_count(0)
    page.get_by_role("link", name="Open").click()
    expect(notice).to_contain_text("attempt 1 of “job”, which was abandoned")


def test_each_scalar_of_a_gan_is_on_the_steps_that_it_counts(page, serve, tmp_path):
    torch.manual_seed(0)
    generator, critic = nn.Linear(4, 8), nn.Linear(8, 1)
    optimizers = {net: torch.optim.SGD(net.parameters(), 1e-4) for net in (generator, critic)}

    def update(net):
        net.zero_grad()
        critic(generator(torch.randn(32, 4))).mean().backward()
        optimizers[net].step()

    with SummaryWriter(tmp_path) as writer, GradLogger(writer) as logger:
        logger.attach(generator, "G").attach(critic, "D")
        for step in range(60):
            for turn in range(3 * step, 3 * step + 3):
                update(critic)
                writer.add_scalar("critic", turn == 100, turn)
            update(generator)
            writer.add_scalar("generator", step == 40, step)

    def check(app):
        for tag, step in {"generator": "step 40 of G", "critic": "step 100 of D"}.items():
            expect(strip(app, tag)).to_contain_text(f"steps of {step[-1]}")
            plot = strip(settled(app), tag).locator(".plot")
            plot.click(position=line_tip(plot))
            expect(picked(app).filter(has_text=step)).to_have_count(1)
            expect(strip(app, tag).locator("data")).to_have_text("1")

    chosen = "scalars=generator%0Acritic"
    check(visit(page, page_of(tmp_path), chosen))
    with serve(tmp_path) as url:
        check(open_tab(page, url, f"&{chosen}&from=90&to=150"))
