"""What `make demo` shows."""

import subprocess
import sys

import numpy as np
import pytest

import gradlog
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow


def demo(logdir, steps):
    command = [sys.executable, ROOT / "examples/digits.py", "--logdir", logdir, f"--steps={steps}"]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_the_one_liner_places_a_clipped_spike_and_an_earlier_demo_leaves_nothing(tmp_path):
    demo(tmp_path, 3)
    printed = demo(tmp_path, 100)
    log = gradlog.read(tmp_path)
    faults = [
        (one.run, one.kind, one.name, one.step)
        for run in log.runs.values()
        for one in run.findings
        if one.reaches("warning")
    ]
    assert faults == [
        ("sick", "vanishing", "features.0.weight", 0),
        ("spike", "exploding", "features.2.weight", 57),
    ]
    assert "gradlog: exploding at step 57" in printed.stderr
    assert (len(log.files), log.problems) == (3, [])

    spike = log["spike"]
    assert spike.steps.tolist() == sorted([*range(10), *range(10, 100, 10), 57])
    assert spike.trace.global_norm[57] > 100
    np.testing.assert_allclose(spike.global_norm[spike.steps == 57], 5.0, rtol=1e-3)
