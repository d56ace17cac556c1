"""tests/core runs in both environments, tests/mxnet in MXNet's, and the rest in PyTorch's."""

import pytest

pytest.register_assert_rewrite("tests.support")
