"""Builds the wheel and installs it apart from the environment, as a user would get it."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGING_FILES = ("setup.cfg", "setup.py", "pyproject.toml", "README.md")


def build_wheel(directory):
    """The wheel's path. It is built from a copy, so that the tree gets no build folder."""
    source = Path(directory, "source")
    shutil.copytree(
        ROOT / "gradlog", source / "gradlog", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in PACKAGING_FILES:
        shutil.copy(ROOT / name, source)
    _module("build", "--wheel", "--no-isolation", "--outdir", directory, source)
    (wheel,) = Path(directory).glob("*.whl")
    return wheel


def install_wheel(directory):
    """Builds and installs under `directory`, and returns the folder to put on PYTHONPATH."""
    target = Path(directory, "installed")
    _module("pip", "install", "--no-deps", "--no-index", "--target", target, build_wheel(directory))
    return target


def _module(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
