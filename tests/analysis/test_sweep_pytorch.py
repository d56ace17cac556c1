import numpy as np
import pytest
import torch

import gradlog
from tests.support.traces import joint, norms_of


def train(logdir, rate):
    """Returns the row that the run should get."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    groups = [{"params": net[0].parameters(), "lr": rate / 10}, {"params": net[2].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=rate)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    norms = []
    with gradlog.GradLogger(logdir).attach(net):
        for _ in range(37):
            optimizer.zero_grad()
            loss = (net(torch.randn(16, 8)) - 1).square().mean()
            loss.backward()
            norms.append(joint(norms_of(net)))
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    figures = {"loss": loss.item(), "lr": rate * 0.98**36, "norm": norms[-1]}
    return {"last_step": 36, "clip_rate": np.mean(np.array(norms) > 1)} | figures


def test_the_rows_of_a_real_sweep_hold_what_its_loops_saw(tmp_path):
    expected = [train(tmp_path / f"lr={rate}", rate) for rate in (0.05, 0.002, 0.01)]
    expected.sort(key=lambda row: -row["loss"])
    assert any(0 < row["clip_rate"] < 1 for row in expected)
    rows = gradlog.read(tmp_path).summary()
    assert [row["run"] for row in rows] == ["lr=0.002", "lr=0.01", "lr=0.05"]
    for row, truth in zip(rows, expected, strict=True):
        assert {key: row[key] for key in truth} == pytest.approx(truth, rel=1e-3)
