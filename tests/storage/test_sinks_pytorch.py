"""The three kinds of writer that PyTorch users have, in good health and in bad."""

import signal
import threading

import pytest
import tensorboardX
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.tensorflow_stub.io import gfile
from torch.utils.tensorboard import SummaryWriter

from gradlog import GradLogger
from gradlog.kernels.pytorch import kernels
from tests.support.events import events, steps
from tests.support.models import loss_of, mlp, train
from tests.support.processes import run_python
from tests.support.warm import run_warm

pytestmark = pytest.mark.slow

WRITERS = {"torch": SummaryWriter, "tensorboardX": tensorboardX.SummaryWriter}
OPENERS = {
    "directory": "writer = sys.argv[1]",
    "torch": "from torch.utils.tensorboard import SummaryWriter as W; writer = W(sys.argv[1])",
    "tensorboardX": "from tensorboardX import SummaryWriter as W; writer = W(sys.argv[1])",
}
PRELUDE = """
import os, sys, torch
from gradlog import GradLogger
from tests.support.models import mlp, train, loss_of
{}
net = mlp()
logger = GradLogger(writer, every=1).attach(net)
"""


def script(kind, body, directory, run=run_warm, **options):
    return run(PRELUDE.format(OPENERS[kind]) + body, directory, **options)


@pytest.mark.parametrize("finish", ["flush", "close"])
@pytest.mark.parametrize("kind", WRITERS)
def test_the_writers_own_flush_and_close_leave_every_step_on_disk(tmp_path, kind, finish):
    sw, stepped, unstepped = WRITERS[kind](str(tmp_path)), mlp(), mlp()
    GradLogger(sw).attach(stepped).attach(unstepped, "held back")
    train(stepped, 5)
    loss_of(unstepped).backward()
    getattr(sw, finish)()
    assert steps(tmp_path) == [0, 1, 2, 3, 4, 0]
    sw.close()


def test_flush_completes_a_file_that_is_written_whole_as_on_remote_storage(tmp_path, monkeypatch):
    monkeypatch.delattr(gfile.LocalFileSystem, "append")
    net = mlp()
    with SummaryWriter(tmp_path) as sw, GradLogger(sw).attach(net) as logger:
        train(net, 3)
        logger.flush()
        assert steps(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize("kind", WRITERS)
def test_events_share_the_writers_file_and_stock_tensorboard_loads_them(tmp_path, kind):
    net = mlp()
    with WRITERS[kind](str(tmp_path)) as sw:
        noise = threading.Thread(target=lambda: [sw.add_scalar("own", i, i) for i in range(500)])
        with GradLogger(sw, every=1, tags="all").attach(net):
            noise.start()
            train(net, 50)
        noise.join()
        sw.add_scalar("own", 500, 500)  # the writer is still the user's
    assert len(list(tmp_path.iterdir())) == 1
    loaded = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    assert len(loaded.Scalars("own")) == 501
    assert len(loaded.Histograms("gradients/0.weight")) == 50
    assert len(loaded.Scalars("grad_norm/0.weight")) == 50
    assert loaded.SummaryMetadata("gradlog/record").plugin_data.plugin_name == "gradlog"


@pytest.mark.parametrize("kind", WRITERS)
def test_a_closed_writer_is_reopened_and_left_closed(tmp_path, kind, notices):
    sw, net = WRITERS[kind](str(tmp_path)), mlp()
    with GradLogger(sw, every=1).attach(net):
        train(net, 2)
        sw.close()
        train(net, 20)
    assert steps(tmp_path) == list(range(22))
    assert sw.file_writer is None and notices() == []


def test_a_writer_whose_thread_died_gives_one_warning(tmp_path, notices):
    sw, net = SummaryWriter(tmp_path), mlp()
    sw.file_writer.event_writer._async_writer._worker.stop()
    with GradLogger(sw, every=1).attach(net):
        train(net, 30)
    (notice,) = notices()
    assert "thread has died" in notice and steps(tmp_path) == list(range(30))


@pytest.mark.parametrize("kind", OPENERS)
def test_a_full_disk_that_stays_so_is_told_of_and_training_and_exit_go_on(tmp_path, kind):
    result = script(
        kind,
        "import resource, signal\n"
        "train(net); logger.flush()\n"
        "sys.dont_write_bytecode = True  # a file that the limit cuts short would be kept\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\n"
        "train(net, 60); logger.close(); print('finished')",
        tmp_path,
        check=False,
    )
    assert result.stdout == "finished\n"
    _, began, ended = result.stderr.split("gradlog: ")
    assert "File too large" in began and "They are lost" in ended


def test_an_error_inside_gradlog_costs_only_the_steps_it_hits(tmp_path, monkeypatch, notices):
    net = mlp()
    with GradLogger(tmp_path).attach(net):
        with monkeypatch.context() as broken:
            broken.setattr(kernels, "sketch", lambda *_: [][0])
            train(net, 3)
        train(net, 2)
    assert steps(tmp_path) == [3, 4]
    (notice,) = notices()
    assert notice.startswith("gradlog: ") and "IndexError" in notice


@pytest.mark.filterwarnings("error")
def test_warnings_as_errors_do_not_stop_training(tmp_path, caplog):
    net = mlp()
    with GradLogger(tmp_path, step=lambda: 1 / 0).attach(net):
        train(net, 3)
    assert len(caplog.messages) == 1 and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("kind", "ending", "status"),
    [
        ("torch", "pass", 0),
        ("tensorboardX", "raise RuntimeError", 1),
        (
            "directory",
            "import signal; signal.signal(2, signal.default_int_handler); signal.raise_signal(2)",
            -signal.SIGINT,
        ),
    ],
)
def test_exit_an_exception_and_ctrl_c_lose_no_step(tmp_path, kind, ending, status):
    body = "del logger\nfor _ in range(5): net.zero_grad(); loss_of(net).backward()\n"
    # Exit handlers run in an order that depends on that of the imports.
    assert script(kind, body + ending, tmp_path, run_python, check=False).returncode == status
    assert steps(tmp_path) == [0, 1, 2, 3, 4]


def test_after_sigkill_the_file_reads(tmp_path):
    body = """
from gradlog import read
from tests.support.waiting import eventually
train(net, 5)
eventually(lambda: [len(run.steps) for run in read(writer).runs.values()] == [5])
os.kill(os.getpid(), 9)
"""
    assert script("directory", body, tmp_path, check=False).returncode == -signal.SIGKILL
    assert steps(tmp_path) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", OPENERS)
def test_a_forked_child_writes_nothing_but_can_make_its_own_logger(tmp_path, kind):
    body = """
import multiprocessing
def work():
    train(net, 20); logger.log(net); logger.close()
    GradLogger(sys.argv[1] + "-worker").attach(net)
    for _ in range(2): net.zero_grad(); loss_of(net).backward()
torch.set_num_threads(1)
train(net, 2)
child = multiprocessing.get_context("fork").Process(target=work)
child.start(); child.join()
assert child.exitcode == 0
for _ in torch.utils.data.DataLoader(range(2), num_workers=2): train(net)
"""
    script(kind, body, tmp_path / "run")
    assert steps(tmp_path / "run") == [0, 1, 2, 3]
    assert steps(tmp_path / "run-worker") == [0, 1]


def test_a_directory_begins_with_the_file_version_and_has_one_record_a_step(tmp_path):
    net = mlp()
    with GradLogger(tmp_path, trace=False).attach(net):
        train(net, 2)
    first, start, *others = events(tmp_path)
    assert (first.file_version, start.summary.value[0].tag) == ("brain.Event:2", "gradlog/start")
    tagged = [(each.step, each.summary.value[0].tag) for each in others]
    assert [each for each in tagged if each[1] != "gradlog/observation"] == [
        (step, "gradlog/record") for step in (0, 1)
    ]
