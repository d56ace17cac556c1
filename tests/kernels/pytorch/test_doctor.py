"""What `gradlog doctor` prints, and its exit status."""

import sys

import numpy as np
import pytest
import torch

from gradlog import doctor
from gradlog.kernels.cpu import pytorch as torch_numba
from tests.support.wrong_kernels import FAULTS, spoil

pytestmark = pytest.mark.usefixtures("unchosen")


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
    monkeypatch.setenv("GRADLOG_KERNEL", "fast")
    assert doctor.main() == 1
    assert "must be one of numba, cuda, triton, ops" in capsys.readouterr().out


def test_doctor_runs_with_no_framework(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert doctor.main() == 0
    assert "torch is not installed" in capsys.readouterr().out


def test_doctor_reports_a_framework_that_does_not_load(capsys, monkeypatch, tmp_path):
    (tmp_path / "mxnet.py").write_text("raise AttributeError('no np.bool')")
    monkeypatch.syspath_prepend(tmp_path)
    assert doctor.main() == 1
    assert "mxnet FAILED (AttributeError: no np.bool)" in capsys.readouterr().out
