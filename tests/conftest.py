"""The tests are laid out as the package is.

Each framework has an environment of its own. A test whose path names a framework runs in that
one, and the browser and GPU tests run in PyTorch's. The rest can run in either. `make test` runs
them in MXNet's, since no other test reaches most of their code with the oldest NumPy, and repeats
in PyTorch's those that are marked `both_environments`.
"""

import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest

# TensorFlow imports Keras as soon as TensorBoard loads it, which fixes the backend.
os.environ["KERAS_BACKEND"] = "torch"
# Test processes share the cores, and a thread that waits for a busy core holds up its whole pool.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Where a test asks for more threads, those that wait must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

pytest.register_assert_rewrite("tests.support")

TORCH_PATHS, MXNET_PATHS = "pytorch|browser|gpu", "mxnet"
HERE, ELSEWHERE = (
    (TORCH_PATHS, MXNET_PATHS) if importlib.util.find_spec("torch") else (MXNET_PATHS, TORCH_PATHS)
)


def path_matches(pattern, path):
    return bool(re.search(pattern, path.relative_to(Path(__file__).parent).as_posix()))


def is_marked_slow(path):
    """Reads the mark of a whole file from its text, since many slow files are slow to import."""
    mark = r"^pytestmark = .*\bpytest\.mark\.slow\b"
    return path.suffix == ".py" and bool(re.search(mark, path.read_text("utf-8"), re.MULTILINE))


def pytest_addoption(parser):
    parser.addoption(
        "--no-repeats",
        action="store_true",
        help="leave out the tests that need no framework, unless marked both_environments",
    )


def pytest_ignore_collect(collection_path, config):
    if config.option.markexpr == "not slow" and is_marked_slow(collection_path):
        return True
    return path_matches(ELSEWHERE, collection_path) or None


def pytest_collection_modifyitems(config, items):
    if config.option.no_repeats:
        items[:] = [
            item
            for item in items
            if path_matches(HERE, item.path) or item.get_closest_marker("both_environments")
        ]
    # Files with slow tests go first, so that the workers end together on short ones.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    from tests.support.heap import set_aside_heap

    set_aside_heap()


@pytest.fixture
def notices(recwarn):
    """A function that returns the text of gradlog's warnings so far."""
    return lambda: [str(w.message) for w in recwarn if w.category.__name__ == "GradlogWarning"]


@pytest.fixture
def two_threads():
    """PyTorch and gradlog's kernel each share out large tensors, as they do for most users."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `gradlog` into a pipe, and returns its status, stdout and stderr."""
    from gradlog.cli import main

    monkeypatch.setenv("COLUMNS", "80")
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def terminal(command, monkeypatch):
    """As `command`, but stdout is a plain terminal and not a pipe."""

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setenv("TERM", "dumb")
            patch.setattr(sys.stdout, "isatty", lambda: True)
            return command(*arguments)

    return run
