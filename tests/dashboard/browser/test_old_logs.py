"""Gradients that a loop of `add_histogram` wrote with tensorboardX and with MXBoard."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.browser import cell_colours, open_tab, settled
from tests.support.charts import CLEAR, figure, page_of, visit
from tests.support.sick_runs import MXNET_PYTHON

pytestmark = pytest.mark.slow

# Each prints the norm of its last gradient. Their protobuf classes need processes of their own.
TENSORBOARDX = """
import sys, torch
from tensorboardX import SummaryWriter

net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
with SummaryWriter(sys.argv[1]) as writer:
    for step in range(6):
        net.zero_grad()
        net(torch.randn(32, 8)).square().mean().backward()
        for name, parameter in net.named_parameters():
            writer.add_histogram(f"grads/{name}", parameter.grad, step)
print(net[0].weight.grad.norm().item())
"""
MXBOARD = """
import sys, mxnet as mx
from mxboard import SummaryWriter

net = mx.gluon.nn.Sequential()
net.add(mx.gluon.nn.Dense(8, prefix="0."), mx.gluon.nn.Dense(1, prefix="1."))
net.initialize(mx.init.Uniform(0.5))
with SummaryWriter(sys.argv[1], verbose=False) as writer:
    for step in range(6):
        with mx.autograd.record():
            loss = net(mx.nd.random.randn(32, 8)).square().mean()
        loss.backward()
        for name, parameter in net.collect_params().items():
            writer.add_histogram(f"grads/{name}", parameter.grad(), step, bins=1000)
print(net[0].weight.grad().norm().asscalar())
"""


def test_the_tab_and_the_page_draw_the_histograms_of_older_writers(page, serve, tmp_path):
    writers = {"tensorboardX": (sys.executable, TENSORBOARDX), "mxboard": (MXNET_PYTHON, MXBOARD)}
    norms = {
        run: float(subprocess.check_output([python, "-c", script, tmp_path / run], timeout=300))
        for run, (python, script) in writers.items()
    }

    def check(app):
        expect(app.locator(".label")).to_have_count(4)
        runs = settled(app).locator(".titles .name").all_inner_texts()
        assert sorted(runs) == sorted(norms)
        assert CLEAR not in cell_colours(app, "1.weight", 0) + cell_colours(app, "1.weight", 1)
        app.get_by_title("0.weight").click()
        expect(figure(app, "Step")).to_have_text(["5", "5"])
        shown = list(map(float, figure(app, "Norm").all_inner_texts()))
        assert shown == pytest.approx([norms[run] for run in runs], rel=6e-3)
        expect(app.locator(".about")).to_contain_text("as logged")

    check(visit(page, page_of(tmp_path, histograms="grads/*")))
    with serve(tmp_path) as url:
        tab = open_tab(page, url)
        tab.get_by_text("Read as gradients").click()
        check(tab)
