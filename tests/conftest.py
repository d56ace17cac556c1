"""The tests are laid out as the package is.

Each framework has an environment of its own. A test whose path names a framework runs in that
one, the browser and GPU tests run in PyTorch's, and the rest run in both.
"""

import importlib.util
import re
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

ELSEWHERE = "pytorch|browser|gpu" if importlib.util.find_spec("torch") is None else "mxnet"


def pytest_ignore_collect(collection_path):
    own_part = collection_path.relative_to(Path(__file__).parent)
    return bool(re.search(ELSEWHERE, own_part.as_posix())) or None


@pytest.fixture
def notices(recwarn):
    """A function that returns the text of gradlog's warnings so far."""
    return lambda: [str(w.message) for w in recwarn if w.category.__name__ == "GradlogWarning"]
