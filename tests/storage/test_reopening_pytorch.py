"""SummaryWriters that are closed while a logger goes on, and the files that they then begin."""

import shutil
import threading

import pytest
import tensorboardX
import torch
import torch.utils.tensorboard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

from gradlog import GradLogger, probe, read
from tests.storage.test_sinks_queued_pytorch import listen, packages
from tests.support.events import steps
from tests.support.fault_cases import assert_has
from tests.support.models import loss_of, mlp, train

pytestmark = pytest.mark.slow


def drawn(directory, tag):
    return [each.step for each in EventAccumulator(str(directory)).Reload().Scalars(tag)]


@packages
@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_loop_that_closes_its_writer_each_epoch_loses_nothing(
    tmp_path, monkeypatch, package, is_tracked, notices
):
    # PyTorch's names end in this count, which here gains a digit.
    monkeypatch.setattr(event_file_writer._global_uid, "_value", 7)
    seen = listen(monkeypatch, package.FileWriter, "add_event") if is_tracked else []
    directory, net = tmp_path / "run", mlp()
    sw = package.SummaryWriter(str(directory), purge_step=0)
    with GradLogger(sw, every=1, tags="all").attach(net):
        for epoch in range(6):
            train(net, 4)
            sw.add_scalar("epoch", epoch, epoch)
            sw.close()
    sw.add_scalar("epoch", 6, 6)
    sw.close()
    assert_has(directory, list(range(24)))
    assert drawn(directory, "grad_norm/0.weight") == drawn(directory, "gradlog/loss")
    assert drawn(directory, "gradlog/loss") == list(range(24))
    assert drawn(directory, "epoch") == list(range(7))
    assert (len(seen), notices()) == (24 * is_tracked, [])
    for epoch, path in enumerate(sorted(directory.iterdir())[:6]):
        (alone := tmp_path / str(epoch)).mkdir()
        shutil.copy(path, alone)
        assert_has(alone, list(range(4 * epoch, 4 * epoch + 4)))


@packages
def test_a_rollback_between_reopenings_makes_one_new_attempt(tmp_path, package):
    sw, net, now = package.SummaryWriter(str(tmp_path)), mlp(), [0]
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with GradLogger(sw, every=1, step=lambda: now[0]).attach(net):
        for epoch in ([0, 1, 2], [3, 4, 2], [3, 4], [5]):
            for now[0] in epoch:
                train(net, 1, optimizer)
            sw.close()
    attempts = read(tmp_path)["."].attempts
    assert [each.trace.steps.tolist() for each in attempts] == [[*range(5)], [*range(6)]]


@packages
def test_a_writer_that_was_closed_before_attach_gets_every_model(tmp_path, package, notices):
    sw, first, second = package.SummaryWriter(str(tmp_path)), mlp(), mlp()
    sw.add_scalar("own", 1.0, 0)
    sw.close()
    with GradLogger(sw).attach(first).attach(second):
        train(first, 3)
        train(second, 3)
    assert sorted(steps(tmp_path)) == [0, 0, 1, 1, 2, 2]
    assert drawn(tmp_path, "own") == [0] and sw.file_writer is None
    (notice,) = notices()
    assert "logged as" in notice


@packages
def test_a_probe_reaches_a_closed_writer_and_leaves_it_closed(tmp_path, package):
    sw = package.SummaryWriter(str(tmp_path))
    sw.close()
    probe(torch.nn.Linear(2, 1), torch.ones(1, 2), writer=sw, step=4)
    assert steps(tmp_path) == [4] and sw.file_writer is None


@packages
def test_a_rerun_replaces_a_logger_that_has_reopened_its_writer(tmp_path, package, notices):
    kept = []
    for net in (mlp(), torch.nn.Sequential(mlp())):
        sw = package.SummaryWriter(str(tmp_path), filename_suffix=f".{len(kept)}")
        kept.append((net, logger := GradLogger(sw).attach(net)))
        sw.close()
        train(net, 3)
        logger.flush()
    for _, logger in kept:
        logger.close()
    first, second = read(tmp_path)["."].attempts
    assert (first.names[0], second.names[0], notices()) == ("0.weight", "0.0.weight", [])


@packages
def test_a_close_before_the_first_update_makes_no_step(tmp_path, package):
    sw, net = package.SummaryWriter(str(tmp_path)), mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with GradLogger(sw, every=1).attach(net):
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(3):
                loss_of(net).backward()
                sw.close()
            optimizer.step()
    assert_has(tmp_path, [0, 1])
    assert steps(tmp_path) == [0, 1]


@packages
def test_the_user_and_gradlog_do_not_reopen_the_writer_twice(tmp_path, monkeypatch, package):
    sw, net = package.SummaryWriter(str(tmp_path)), mlp()
    is_opening, may_open, original = threading.Event(), threading.Event(), package.FileWriter

    def slow(*arguments, **options):
        is_opening.set()
        assert may_open.wait(60)
        return original(*arguments, **options)

    with GradLogger(sw).attach(net):
        sw.close()
        monkeypatch.setattr(package, "FileWriter", slow)
        train(net, 2)
        assert is_opening.wait(60)
        threading.Timer(0.2, may_open.set).start()
        sw.add_scalar("own", 1.0, 0)
    assert sw.file_writer is not None
    sw.close()
    assert len(list(tmp_path.iterdir())) == 2
    assert (steps(tmp_path), drawn(tmp_path, "own")) == ([0, 1], [0])


def test_a_writer_that_does_not_write_to_disk_gets_no_file(tmp_path, notices):
    sw, net = tensorboardX.SummaryWriter(str(tmp_path / "run"), write_to_disk=False), mlp()
    with GradLogger(sw).attach(net):
        train(net, 2)
        sw.close()
        train(net, 2)
    (notice,) = notices()
    assert "does not write to disk" in notice and not list(tmp_path.iterdir())
