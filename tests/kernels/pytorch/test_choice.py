"""The self-check, the fallback, GRADLOG_KERNEL and `gradlog doctor`."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from gradlog import doctor
from gradlog.kernels import torch_choice, torch_dispatch, torch_numba, torch_ops
from gradlog.notices import GradlogWarning
from tests.support.oracle import assert_sketch

FAULTS = {
    "counts": lambda sketch: replace(sketch, buckets=sketch.buckets + 1),
    "range": lambda sketch: replace(sketch, max=np.nextafter(sketch.max, 0)),
    "sum": lambda sketch: replace(sketch, sum=sketch.sum * 1.001),
    "norm": lambda sketch: replace(sketch, sum_squares=min(sketch.sum_squares, 3e38)),
    "bins": lambda sketch: replace(sketch, bins=sketch.bins[::-1]),
}


@pytest.fixture(autouse=True)
def unchosen(monkeypatch):
    monkeypatch.delenv("GRADLOG_KERNEL", raising=False)
    monkeypatch.setattr(doctor, "SIZES", doctor.SIZES[:1])
    torch_choice._choice.cache_clear()
    yield
    torch_choice._choice.cache_clear()


def spoil(monkeypatch, kernel, fault):
    sound = kernel.sketch
    monkeypatch.setattr(kernel, "sketch", lambda *args: lambda: list(map(fault, sound(*args)())))


def assert_falls_back(match):
    with pytest.warns(GradlogWarning, match=match) as caught:
        for _ in range(2):
            assert_sketch(torch_dispatch.sketch([torch.tensor([1.0, -2])], 2)()[0], [1, -2], 2)
    assert len(caught) == 1
    assert torch_choice.kernel_for(torch.device("cpu")) is torch_ops


@pytest.mark.parametrize("part", FAULTS)
def test_a_wrong_kernel_is_replaced_with_one_warning(part, monkeypatch):
    spoil(monkeypatch, torch_numba, FAULTS[part])
    assert_falls_back(f"numba kernel failed its self-check .*wrong {part}")


@pytest.mark.parametrize("name", ["numba", "triton"])
def test_a_missing_kernel_is_replaced_with_one_warning(name, monkeypatch):
    monkeypatch.setenv("GRADLOG_KERNEL", name)
    monkeypatch.setitem(sys.modules, f"gradlog.kernels.torch_{name}", None)
    assert_falls_back(f"{name} kernel failed .*ModuleNotFoundError")


def test_triton_without_the_interpreter_says_why_it_cannot_read_cpu_tensors(monkeypatch):
    monkeypatch.setenv("GRADLOG_KERNEL", "triton")
    assert_falls_back("TRITON_INTERPRET=1")


def test_with_no_sound_kernel_nothing_is_sketched(monkeypatch):
    for kernel in (torch_numba, torch_ops):
        spoil(monkeypatch, kernel, FAULTS["counts"])
    with pytest.raises(RuntimeError, match="no kernel works on cpu"):
        torch_dispatch.sketch([torch.ones(2)])


def test_numba_is_not_loaded_when_another_kernel_is_named():
    code = """
import sys, tempfile, torch, gradlog
net = torch.nn.Linear(2, 2)
net(torch.ones(2)).sum().backward()
with tempfile.TemporaryDirectory() as folder, gradlog.GradLogger(folder) as logger:
    logger.log(net)
print([name for name in ("numba", "triton", "gradlog.kernels.torch_ops") if name in sys.modules])
"""
    env = {**os.environ, "GRADLOG_KERNEL": "ops"}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert "torch_ops" in loaded and "numba" not in loaded


def test_doctor_names_the_kernel_and_its_throughput(capsys):
    assert doctor.main() == 0
    output = capsys.readouterr().out
    assert f"torch {torch.__version__}" in output and f"numpy {np.__version__}" in output
    assert "cpu: numba kernel, self-check passed" in output and "GB/s" in output


def test_doctor_fails_when_the_self_check_does(capsys, monkeypatch):
    spoil(monkeypatch, torch_numba, FAULTS["counts"])
    assert doctor.main() == 1
    output = capsys.readouterr().out
    assert "cpu: ops kernel" in output and "FAILED: the numba kernel" in output


def test_doctor_explains_a_wrong_kernel_name(capsys, monkeypatch):
    monkeypatch.setenv("GRADLOG_KERNEL", "cuda")
    assert doctor.main() == 1
    assert "must be one of numba, triton, ops" in capsys.readouterr().out


def test_doctor_runs_with_no_framework(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert doctor.main() == 0
    assert "torch is not installed" in capsys.readouterr().out


def test_doctor_reports_a_framework_that_does_not_load(capsys, monkeypatch, tmp_path):
    (tmp_path / "mxnet.py").write_text("raise AttributeError('no np.bool')")
    monkeypatch.syspath_prepend(tmp_path)
    assert doctor.main() == 1
    assert "mxnet FAILED (AttributeError: no np.bool)" in capsys.readouterr().out
