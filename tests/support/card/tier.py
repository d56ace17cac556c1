"""A pytest plugin that runs tests on the simulated card: `pytest -p tests.support.card.tier`.

A test that is marked `gpu` runs as it would on a real one. Any other was written for the CPU. Its
tensors are put on the card, and it fails if gradlog makes the training thread wait.
"""

import contextlib
import os
import sys
import zlib

import pytest

from tests.support import card
from tests.support.card.library import Unsupported
from tests.support.card.waits import is_called_by

LAGS = 1, 2, 3
# These promise their caller a result, and so wait by design.
WAITING_CALLS = "flush", "detach", "state_dict", "load_state_dict", "attach", "close", "_flush"
# The waits that docs/scale.md lists. tests/card/test_waits.py says when they may come.
KNOWN_WAITS = "_find_copies", "compare", "is_left_out"


def pytest_addoption(parser):
    parser.addoption("--lag", type=int, help=f"by default each test has its own, one of {LAGS}")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    try:
        card.install(LAGS[0])
    except Unsupported as error:
        # A machine whose pip gives a CUDA build can still run the rest of `make test`.
        print(f"These tests were not run: {error}.")
        sys.exit("CI" in os.environ)


@pytest.fixture(scope="session")
def checked_kernel():
    """The self-check waits, and compiles the kernel."""
    import torch

    from gradlog.kernels.pytorch import kernels
    from tests.support.kernel_suite import DTYPES

    assert kernels.chooser.choice_for(torch.device("cuda:0"), DTYPES).name == "cuda"


@pytest.fixture(autouse=True)
def on_the_card(request, checked_kernel):
    from tests.support.card.hooks import optimizers

    seed, lag = zlib.crc32(request.node.name.encode()), request.config.getoption("lag")
    optimizers.clear()
    card.installed().restart(LAGS[seed % len(LAGS)] if lag is None else lag, seed)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("gpu"):
        return (yield)
    with moved_to_card():
        return (yield)


@contextlib.contextmanager
def moved_to_card():
    """What the test itself reads is a peek, or its oracle would keep the card from lagging."""
    import torch

    import gradlog

    def is_allowed(wait):
        return not wait.is_made_in(gradlog) or wait.is_under(gradlog, *WAITING_CALLS, *KNOWN_WAITS)

    as_numpy = torch.Tensor.numpy
    with pytest.MonkeyPatch.context() as patch, torch.device("cuda:0"):
        patch.setattr(card.installed(), "is_peek", lambda: not is_called_by(gradlog, torch.amp))
        patch.setattr(torch.Tensor, "numpy", lambda self, **how: as_numpy(self.cpu(), **how))
        with card.installed().forbid_waits(is_allowed):
            yield
