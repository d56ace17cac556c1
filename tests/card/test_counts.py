"""What the logger adds to a step. docs/scale.md gives these counts."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.launches import CASES, LOGGED, added
from gradlog.kernels.operators import pytorch as operators
from gradlog.kernels.pytorch import kernels
from tests.support import card
from tests.support.card.basic import basic_device
from tests.support.loops import fit, logged, mlp
from tests.support.processes import ROOT

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CASES)
def test_a_step_adds_what_the_manual_says(name):
    card.installed().restart(1)
    more = added(CASES[name])
    cells = " | ".join(map(str, [name, more.launches, more.copies, more.events, more.waits]))
    assert f"| {cells} |" in (ROOT / "docs/scale.md").read_text("utf-8")


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if not (case.is_basic and case.step == LOGGED)]
)
def test_without_outputs_only_the_guards_launches_grow_with_the_model(name):
    case = CASES[name]._replace(options=CASES[name].options | {"outputs": False})
    few, many = (added(case, layers)._replace(pinned_buffers=0) for layers in (2, 12))
    grown = many - few
    assert grown._replace(launches=0) == (0,) * 5
    assert grown.launches <= (5 * 10 if "guard" in name else 0)


def test_norms_with_no_kernel_are_right_for_huge_and_tiny_values_in_one_wait(monkeypatch):
    monkeypatch.setattr(operators, "NORM_CHUNK", 20_000)
    normal = np.random.default_rng(0).standard_normal(50_001)
    cases = [normal[:size] * scale for size in (1, 77, 50_001) for scale in (1e-42, 1e-25, 1, 1e37)]
    cases += [[3e38] * 9, [0, 0], [1, math.inf], [math.inf, math.nan], [1e30, 1e-30]]
    tensors = [torch.tensor(np.array(each), dtype=torch.float32) for each in cases]
    with basic_device():
        kernels.prepare(on_card := [each.cuda() for each in tensors])
        before = card.installed().counts()
        norms = kernels.norms(on_card).result()
        work = card.installed().counts() - before
    np.testing.assert_allclose(norms, [each.double().norm() for each in tensors], 1e-5)
    assert (work.copies, work.waits) == (1, 1)


def fit_by_hand(net, loss, steps, before_step):
    for step in range(steps):
        loss().backward()
        before_step(step)
        for each in net.parameters():
            each.data.sub_(0.01 * each.grad)
            each.grad.data.zero_()


@pytest.mark.parametrize("options", [{}, {"when": "backward"}, {"guard": True}], ids=str)
@pytest.mark.parametrize("has_optimizer", [True, False])
def test_with_no_kernel_a_spike_and_a_nan_are_logged_as_on_the_cpu(
    tmp_path, has_optimizer, options
):
    def on(device):
        def train(logger):
            logger.attach(net := mlp(8, 4).to(device))
            factors = iter([*[1] * 55, 1e4, *[1] * 7, math.nan, 1])
            loop = net if not has_optimizer else torch.optim.SGD(net.parameters(), 0.01)
            (fit if has_optimizer else fit_by_hand)(
                loop,
                lambda: net(torch.randn(16, 8).to(device)).square().mean() * next(factors),
                65,
                lambda _: nn.utils.clip_grad_norm_(net.parameters(), 1.0),
            )

        run = logged(tmp_path / device, train, **options).run
        return (
            run.steps.tolist(),
            [(f.kind, f.step, f.phase) for f in run.findings],
            run.stat("norm"),
        )

    with basic_device():
        *exact, norms = on("cuda")
    *expected, expected_norms = on("cpu")
    assert exact == expected and {55, 63} <= set(exact[0])
    np.testing.assert_allclose(norms, expected_norms, 1e-4)
