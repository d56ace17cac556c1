"""The story above the heat map, the colourings and the layer view's panels, in the page."""

import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from gradlog import GradLogger
from tests.support import logs
from tests.support.browser import cell_colours
from tests.support.charts import (
    CLEAR,
    GREY,
    RED,
    brightest,
    cells,
    colour_at,
    figure,
    hover,
    line_tip,
    page_of,
    picked,
    strip,
    visit,
)
from tests.support.loops import fit, loss_of, mlp
from tests.support.made_up_traces import NAMES, MadeUp

pytestmark = pytest.mark.slow


def write(directory, run, logged_steps=(0,), **columns):
    logs.write_trace(directory, run.batch(**columns))
    logs.write(directory, {step: dict(zip(NAMES, run.norms[step])) for step in logged_steps})


def titles(page):
    return page.locator(".strip h3 span")


def numbers(locator):
    return [float(text.replace(",", "")) for text in locator.all_inner_texts()]


def is_orange(colour):
    return colour[0] > colour[2] + 100


def test_the_story_of_a_real_run_has_the_loops_own_figures(page, tmp_path):
    torch.manual_seed(0)
    net, scaler = nn.Linear(8, 1), torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=50)
    optimizer, seen = torch.optim.SGD(net.parameters(), lr=0.01), {}
    with SummaryWriter(tmp_path) as writer, GradLogger(writer).attach(net):
        for step in range(120):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = rate = 0.01 / (1 + step)
            loss = net(torch.randn(64, 8) * (40 if step == 83 else 1)).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(net.parameters(), 5.0).item()
            seen[step] = [loss.item(), rate, scaler.get_scale(), norm, min(norm, 5.0)]
            scaler.step(optimizer)
            scaler.update()
            writer.add_scalar("val/<b>accuracy", step / 200, step)

    visit(page, page_of(tmp_path))
    expect(titles(page)).to_have_text(["Loss", "Learning rate", "Loss scale", "Global norm"])
    norm = strip(page, "Global norm").locator(".plot")
    norm.click(position=line_tip(norm))
    expect(picked(page)).to_have_text("step 83")
    assert numbers(page.locator(".strip data")) == pytest.approx(seen[83], rel=2e-3)

    page.get_by_role("button", name="Scalars").click()
    page.get_by_label("val/<b>accuracy").check()
    page.reload()
    expect(strip(page, "val/<b>accuracy").locator("data")).to_have_text("0.415")

    spike = ".mark:has-text('exploding') path"
    page.locator(spike).click()
    expect(figure(page, "Step")).to_have_text("83")
    (after,) = numbers(figure(page, "Norm after clipping"))
    assert numbers(figure(page, "Norm"))[0] > 10 * after
    mark, cursor = (page.locator(one).bounding_box() for one in (spike, ".cursor"))
    assert mark["x"] + mark["width"] / 2 == pytest.approx(
        cursor["x"] + cursor["width"] / 2, abs=1.5
    )


@pytest.mark.parametrize("trace", [True, False])
def test_a_scalar_is_drawn_where_it_was_written_whatever_its_steps_count(page, tmp_path, trace):
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with SummaryWriter(tmp_path) as writer, GradLogger(writer, every=1, trace=trace).attach(net):
        for step in range(120):
            fit(optimizer, lambda: loss_of(net), 1)
            writer.add_scalar("tokens", step + 500 * (step == 79), step * 4096)
            for part in range(2):
                writer.add_scalar("batches", 500 * (step == 79 and not part), 2 * step + part)
            if step % 20 == 19:
                writer.add_scalar("epochs", 500 * (step == 79), step // 20)
            if step >= 30:
                writer.add_scalar("late", 500 * (step - 30 == 79), step - 30)

    visit(page, page_of(tmp_path))
    page.get_by_role("button", name="Scalars").click()
    for tag in ("tokens", "batches", "epochs", "late"):
        page.get_by_label(tag, exact=True).check()
    page.keyboard.press("Escape")
    for tag in ("tokens", "batches", "epochs", "late"):
        expect(strip(page, tag).get_by_text("placed by time")).to_have_count(int(tag != "late"))
        plot = strip(page, tag).locator(".plot")
        plot.click(position={"x": 5, "y": 5})
        expect(picked(page)).not_to_have_text("step 79")
        plot.click(position=line_tip(plot))
        expect(picked(page)).to_have_text("step 79")
    expect(strip(page, "tokens").locator("data")).to_have_text("579")


def test_a_strip_with_no_data_takes_no_room(page, tmp_path):
    logs.write(tmp_path, {step: {"w": [1.0]} for step in range(5)})
    visit(page, page_of(tmp_path))
    expect(page.locator(".story h3")).to_have_text(["Global norm"])
    expect(page.get_by_role("button", name="Scalars")).to_be_hidden()


def test_a_run_with_only_a_trace_has_a_heat_map_and_states_its_scope(page, tmp_path):
    run = MadeUp()
    write(tmp_path, run, [], clip=np.where(run.at % 4, 1, 0.5))
    visit(page, page_of(tmp_path), "layer=0.weight&step=7")
    scope = "400 steps traced and 0 logged, loss seen, 25% clipped."
    expect(page.locator(".scope")).to_contain_text(scope)
    assert CLEAR not in cell_colours(page, "0.weight")
    assert numbers(figure(page, "Norm")) == pytest.approx([run.norms[7, 0]], rel=5e-3)


@pytest.mark.parametrize("steps", [400, 6000])
def test_a_spike_three_steps_before_a_nan_leaves_both_visible(page, tmp_path, steps):
    run = MadeUp(steps)
    run.norms[-4, 8], run.norms[-1] = 480, np.nan
    write(tmp_path, run, [0, steps - 1])
    visit(page, page_of(tmp_path))
    colours = cell_colours(page, "4.weight")
    assert RED in colours[brightest(page, "4.weight").max() + 1 :]

    norm = strip(page, "Global norm").locator(".plot")
    assert line_tip(norm)["y"] < 6
    norm.click(position=line_tip(norm), force=True)
    expect(picked(page)).to_have_text(f"step {steps - 4:,}")
    norm.locator(".nonfinite").click()
    expect(picked(page)).to_have_text(f"step {steps - 1:,}")
    for severity, step in (("warning", steps - 4), ("error", steps - 1)):
        page.locator(f".mark.{severity} path").click()
        expect(figure(page, "Step")).to_have_text(f"{step:,}")


def test_the_colouring_by_change_shows_where_a_spike_began(page, tmp_path):
    run = MadeUp(100, noise=0.05)
    run.norms[:, 3] *= 1e-4
    run.norms[60:64, 3] *= 50
    run.norms[62:64] *= 20
    write(tmp_path, run)
    visit(page, page_of(tmp_path), "metric=change")
    assert [name for name in NAMES if is_orange(colour_at(page, name, 0.605))] == ["1.bias"]
    assert not any(is_orange(colour_at(page, name, 0.595)) for name in NAMES)
    shown = hover(page, cells(page, "1.bias"), 0.605).locator("dd").inner_text()
    past = np.exp(np.log(run.norms[28:60, 3]).mean())
    assert float(shown[1:]) == pytest.approx(run.norms[60, 3] / past, rel=5e-3)


def test_compared_runs_share_one_axis_and_can_be_coloured_by_their_ratio(page, tmp_path):
    long, short = MadeUp(200), MadeUp(200)
    long.norms[50:, 4] *= 30
    write(tmp_path / "long", long)
    logs.write_trace(tmp_path / "short", logs.split(short.batch(), 100)[0])
    visit(page, page_of(tmp_path), "run=long&versus=short&metric=norm")
    assert colour_at(page, "0.weight", 0.49, 0) == colour_at(page, "0.weight", 0.49, 1)
    assert colour_at(page, "0.weight", 0.51, 1) == CLEAR

    page.get_by_label("Ratio of the runs").check()
    assert [name for name in NAMES if is_orange(colour_at(page, name, 0.4))] == ["2.weight"]
    assert colour_at(page, "2.weight", 0.6) == CLEAR
    for side, text in enumerate(["×30", "÷30"]):  # noqa: RUF001
        tooltip = hover(page, cells(page, "2.weight").nth(side), 0.4)
        expect(tooltip.locator("dd").first).to_contain_text(text)


def test_a_ratio_to_zero_is_not_given_as_a_figure(page, tmp_path):
    alive, dead = MadeUp(200), MadeUp(200)
    dead.norms[:, NAMES.index("2.weight")] = 0
    write(tmp_path / "alive", alive)
    write(tmp_path / "dead", dead)
    visit(page, page_of(tmp_path), "run=alive&versus=dead&metric=norm")
    page.get_by_label("Ratio of the runs").check()
    for side, text in enumerate(["over ×1e38", "0"]):  # noqa: RUF001
        tooltip = hover(page, cells(page, "2.weight").nth(side), 0.4)
        expect(tooltip.locator("dd").first).to_have_text(text)


def test_each_model_of_a_gan_is_on_its_own_steps(page, tmp_path):
    torch.manual_seed(0)
    generator, critic = nn.Linear(4, 8), nn.Linear(8, 1)
    turns = [(critic, 1)] * 5 + [(generator, -1)]
    optimizers = {net: torch.optim.SGD(net.parameters(), 1e-4) for net in (generator, critic)}
    norms = {generator: [], critic: []}
    with GradLogger(tmp_path).attach(generator, "G").attach(critic, "D"):
        for net, sign in turns * 80:
            net.zero_grad()
            (sign * critic(generator(torch.randn(32, 4))).mean()).backward()
            norms[net].append(nn.utils.get_total_norm([p.grad for p in net.parameters()]).item())
            optimizers[net].step()

    url = page_of(tmp_path)
    for metric in ("absmax", "rms"):
        visit(page, url, f"metric={metric}")
        assert CLEAR not in cell_colours(page, "G/weight") + cell_colours(page, "D/weight")
    expect(hover(page, cells(page, "G/weight"), 60.5 / 80)).to_contain_text("step 60")
    page.mouse.down()
    page.mouse.up()
    expect(picked(page)).to_have_text(["step 302 of D", "step 60 of G"])
    shown = numbers(strip(page, "Global norm").locator("data"))
    assert shown == pytest.approx([norms[critic][302], norms[generator][60]], rel=2e-3)

    for key in ("+", "+", "ArrowRight"):
        page.keyboard.press(key)
    expect(figure(page, "Step")).to_have_text("61")
    assert CLEAR not in cell_colours(page, "G/weight")
    page.get_by_title("D/weight").click()
    expect(figure(page, "Step")).to_have_text("307")


def test_the_layer_view_shows_slices_and_the_norm_of_each_loss(page, tmp_path):
    experts = nn.ParameterDict({"experts": torch.ones(4, 3, 3), "gate": torch.ones(2)})
    optimizer = torch.optim.SGD(experts.parameters(), lr=0.0)
    with GradLogger(tmp_path, every=1, slices={"experts": 0}).attach(experts) as logger:
        for step in range(10):
            optimizer.zero_grad()
            policy = (experts["experts"].sum((1, 2)) * torch.tensor([1.0, 2, step < 5, 0])).sum()
            value = 0.5 * experts["experts"][0].sum() + experts["gate"].sum()
            logger.losses(policy=policy, value=value)
            (policy + value).backward()
            optimizer.step()

    visit(page, page_of(tmp_path), "layer=experts&step=7")
    page.get_by_role("button", name="Slices").click()
    expect(page.locator(".figures td")).to_have_text(["7", "4.5", "6", "0", "0"])
    slices = page.locator(".slices")
    box = slices.bounding_box()
    slices.click(position={"x": box["width"] * 0.25, "y": box["height"] * 0.55})
    expect(figure(page, "Slice 2")).to_have_text("3")
    pixel = "(c) => [...c.getContext('2d').getImageData(c.width - 2, c.height * 0.6, 1, 1).data]"
    assert tuple(slices.locator("canvas").evaluate(pixel)) == GREY

    page.get_by_role("button", name="Losses").click()
    expect(page.locator(".figures td")).to_have_text(["2", f"{3 * 6**0.5:.2f}", "1.5"])
    expect(hover(page, page.locator(".losses"), 0.75)).to_contain_text("step 7policy6.708value1.5")
    page.get_by_title("gate").click()
    expect(page.get_by_role("button", name="Slices")).to_be_hidden()


def test_what_plain_histograms_lack_is_unknown_and_not_zero(page, tmp_path):
    rng = np.random.default_rng(0)
    with SummaryWriter(tmp_path) as writer:
        for step in range(10):
            values = rng.normal(0, 1, 500) * (rng.random(500) < 0.5)
            writer.add_histogram("grads/w", values, step, bins=64)
            writer.add_scalar("train/loss", 10 - step, step)
    url = page_of(tmp_path, histograms="grads/*")
    visit(page, url, "layer=w&step=9")
    assert numbers(figure(page, "Norm")) == pytest.approx([np.linalg.norm(values)], rel=5e-3)
    expect(figure(page, "Zeros")).to_have_text("unknown")
    expect(page.locator(".distribution .unknown")).to_be_visible()
    expect(titles(page)).to_have_text(["train/loss", "Global norm"])

    visit(page, url, "metric=zero_share")
    assert set(cell_colours(page, "w")) == {CLEAR}
    expect(hover(page, cells(page, "w"), 0.5)).to_contain_text(re.compile("Zero shareunknown$"))


@pytest.mark.parametrize(("width", "height"), [(390, 800), (1280, 536)])
def test_a_small_window_with_a_layer_open_has_room_for_each_chart(page, tmp_path, width, height):
    run = MadeUp()
    run.norms[200, 0] = 480
    write(tmp_path, run, clip=0.5, loss_scale=1024.0)
    page.set_viewport_size({"width": width, "height": height})
    visit(page, page_of(tmp_path), "layer=0.weight&step=200")
    for chart in (".plot >> nth=-1", ".cells >> nth=0", ".distribution"):
        box = page.locator(chart).bounding_box()
        assert box["width"] > 220 and box["x"] + box["width"] <= width
    page.locator(".heatmap").evaluate("(map) => (map.scrollTop = 1e4)")
    story, layer = (page.locator(part).bounding_box() for part in (".story", ".layer"))
    room_for_rows = layer["y"] - story["y"] - story["height"]
    assert room_for_rows >= 8 * cells(page, "0.bias").bounding_box()["height"]
    expect(strip(page, "Global norm")).to_be_in_viewport(ratio=0.9)


def test_a_loss_scale_has_all_its_digits_and_a_lone_step_a_dot(page, tmp_path):
    logs.write_trace(tmp_path, logs.batch([[1.0]], loss_scale=65536.0))
    visit(page, page_of(tmp_path), "step=0")
    scale = strip(page, "Loss scale")
    expect(scale.locator("data, .side-label")).to_have_text(["65,536", "65,536"])
    assert scale.locator(".dot").bounding_box()["width"] >= 5


def test_a_run_compared_with_a_clipped_one_is_in_the_key(page, tmp_path):
    write(tmp_path / "clipped", MadeUp(20), clip=0.5)
    write(tmp_path / "free", MadeUp(20))
    visit(page, page_of(tmp_path), "run=clipped&versus=free")
    key = strip(page, "Global norm").locator(".side p")
    expect(key).to_have_text(["before clipping", "after clipping", "free"])


def test_the_nearest_logged_step_is_offered_only_if_it_is_in_view(page, tmp_path):
    write(tmp_path, MadeUp(), [0, 300])
    url, offer = page_of(tmp_path), page.get_by_role("button", name="Go to step")
    visit(page, url, "layer=0.weight&step=100&from=90&to=310")
    expect(offer).to_have_text("Go to step 300")
    visit(page, url, "layer=0.weight&step=100&from=90&to=110")
    expect(offer).to_be_hidden()


def test_a_finding_leaves_a_panel_that_does_not_show_it(page, tmp_path):
    experts = nn.ParameterDict({"experts": torch.ones(2, 3)})
    optimizer = torch.optim.SGD(experts.parameters(), lr=0.0)
    with GradLogger(tmp_path, slices={"experts": 0}).attach(experts):
        for step in range(80):
            optimizer.zero_grad()
            (experts["experts"].sum() * (1000 if step == 60 else 1)).backward()
            optimizer.step()
    visit(page, page_of(tmp_path), "layer=experts&panel=slices")
    page.locator(".finding > a", has_text="exploding").click()
    expect(page.locator(".distribution")).to_be_visible()
