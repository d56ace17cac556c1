"""The package as users get it: installed away from the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.events import steps
from tests.support.wheel import ROOT, install_wheel

pytestmark = pytest.mark.slow


def install_from_git(directory):
    target = directory / "installed"
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", target]
    subprocess.run([*command, f"git+{ROOT.as_uri()}"], check=True, capture_output=True)
    return target


@pytest.mark.parametrize("install", [install_wheel, install_from_git])
def test_the_installed_package_runs_the_examples_and_tells_sick_from_healthy(tmp_path, install):
    target = install(tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    def run(python, *arguments):
        environment = {**os.environ, "PYTHONPATH": str(target)}
        return subprocess.run(
            [python, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    found = run(sys.executable, "-c", "import gradlog; print(gradlog.__file__)").stdout
    assert found.startswith(str(target)) and (target / "gradlog/py.typed").exists()
    assert (target / "gradlog/kernels/cuda/kernel.cu").exists()
    readme = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
    first = run(sys.executable, "-c", readme[1])
    assert steps(tmp_path / "runs/first")[-1] == 90, first.stderr
    trained = run(sys.executable, "examples/digits.py", "--logdir", "my runs", "--steps", "30")
    assert "--logdir 'my runs'" in trained.stdout, trained.stderr
    for name, status in (("healthy", 0), ("sick", 1)):
        report = run(
            sys.executable, "-m", "gradlog", "report", f"my runs/{name}", "--fail-on=warning"
        )
        assert report.returncode == status, report.stdout + report.stderr

    gluon = run(ROOT / ".venv/mxnet/bin/python", "examples/digits_gluon.py", "--steps", "5")
    assert steps(tmp_path / "runs/gluon") == [0, 1, 2, 3, 4], gluon.stderr
