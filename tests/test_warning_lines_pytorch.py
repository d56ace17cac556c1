"""A warning points at the user's line, whichever thread gives it."""

import linecache
import math
import re
import threading
import warnings

import pytest
import torch

from gradlog import GradLogger
from gradlog.notices import warn
from tests.support.launches import gradlog_run, python, write_script
from tests.support.loops import fit, loss_of, mlp

SCRIPT = """
import torch
net = torch.nn.Linear(2, 1)
{attach}
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for _ in range(3):
    optimizer.zero_grad()
    net(torch.full((1, 2), torch.nan)).sum().backward()
    optimizer.step()
"""


def lines(caught):
    return [linecache.getline(each.filename, each.lineno).strip() for each in caught]


def printed_lines(stderr):
    """The file that each warning names, and the source line that Python shows under it."""
    return re.findall(r"([^/\s]+):\d+: GradlogWarning: .*\n  (.*)", stderr)


def test_a_warning_of_the_training_thread_names_the_call(tmp_path, recwarn):
    with GradLogger(tmp_path) as logger:
        logger.losses()
    assert lines(recwarn) == ["logger.losses()"]


def test_the_workers_warnings_name_the_line_that_attached_their_model(tmp_path, recwarn):
    first, second = mlp(), mlp()
    with GradLogger(tmp_path) as logger:
        logger.attach(first, "first")
        logger.attach(second, "second")
        for net in (first, second):
            fit(torch.optim.SGD(net.parameters(), 0.1), lambda n=net: loss_of(n) * math.nan, 2)
            logger.flush()
    assert lines(recwarn) == ['logger.attach(first, "first")', 'logger.attach(second, "second")']


def test_a_thread_with_none_of_the_users_code_names_the_last_attach(tmp_path, recwarn):
    with GradLogger(tmp_path).attach(net := mlp()):
        thread = threading.Thread(target=warn, args=["as from autograd's thread on a GPU"])
        thread.start()
        thread.join()
        fit(torch.optim.SGD(net.parameters(), 0.1), lambda: loss_of(net), 1)
    assert lines(recwarn) == ["with GradLogger(tmp_path).attach(net := mlp()):"]


@pytest.mark.parametrize("action", ["default", "module", "once"])
def test_warnings_of_one_line_silence_only_their_own_repeats(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        for message in ("one", "another", "one"):
            warn(f"{message} under {action}")
    assert [str(each.message).split()[1] for each in caught] == ["one", "another"]


@pytest.mark.slow
def test_a_trainers_callback_names_the_call_of_fit(tmp_path, recwarn):
    from tests.support.trainers import lightning_launch

    lightning_launch(tmp_path, 1, rate=math.inf)
    own = [each for each in recwarn if "gradlog:" in str(each.message)]
    assert set(lines(own)) == {"trainer.fit("}


@pytest.mark.slow
def test_a_script_is_named_during_training_and_at_exit(tmp_path):
    used, unused = "GradLogger('a').attach(net)", "GradLogger('b').attach(idle)"
    attach = f"from gradlog import GradLogger\n{used}\nidle = torch.nn.Linear(1, 1)\n{unused}"
    stderr = python(tmp_path, write_script(tmp_path, SCRIPT.format(attach=attach))).stderr
    assert sorted(printed_lines(stderr)) == [("train.py", used), ("train.py", unused)]


@pytest.mark.slow
def test_gradlog_run_names_a_line_of_the_script(tmp_path):
    stderr = gradlog_run(tmp_path, write_script(tmp_path, SCRIPT.format(attach=""))).stderr
    assert printed_lines(stderr) == [
        ("train.py", "net(torch.full((1, 2), torch.nan)).sum().backward()")
    ]
