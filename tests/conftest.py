"""tests/core runs in both environments, tests/mxnet in MXNet's, and the rest in PyTorch's."""

import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture
def notices(recwarn):
    """A function that returns the text of gradlog's warnings so far."""
    return lambda: [str(w.message) for w in recwarn if w.category.__name__ == "GradlogWarning"]
