"""Threads and signal handlers lose nothing and mix nothing."""

import threading

import numpy as np
import pytest

from gradlog import GradLogger
from tests.support.blocks import LR
from tests.support.events import logged
from tests.support.mxnet_jobs import GluonJob, both_kinds
from tests.support.threads import PATIENCE_SECONDS, handling, together


@both_kinds
def test_models_in_threads_each_log_their_own_gradients(tmp_path, kind, notices):
    jobs, barrier = [kind(0), kind(1)], threading.Barrier(2, timeout=PATIENCE_SECONDS)

    def work(seed):
        with GradLogger(tmp_path / str(seed), every=1, **kind.options).attach(jobs[seed].net):
            jobs[seed].train(pause=barrier.wait)

    together(lambda: work(0), lambda: work(1))
    assert notices() == []
    for seed, job in enumerate(jobs):
        job.assert_logged(tmp_path / str(seed))
        np.testing.assert_equal(job.weights(), kind(seed).train().weights())


@both_kinds
def test_another_logger_comes_and_goes_in_the_middle_of_each_step(tmp_path, kind):
    job, visitors = kind(), []

    def visit():
        visitors.append(visitor := kind(1))
        with GradLogger(tmp_path / str(len(visitors)), **kind.options).attach(visitor.net):
            visitor.train(2)

    with GradLogger(tmp_path / "main", **kind.options).attach(job.net):
        job.train(3, pause=lambda: together(visit))
    job.assert_logged(tmp_path / "main")
    assert len(visitors) == 3
    for number, visitor in enumerate(visitors, 1):
        visitor.assert_logged(tmp_path / str(number))


@both_kinds
@pytest.mark.parametrize("caller", ["thread", "signal"])
def test_a_flush_in_the_middle_of_an_update_loses_nothing(tmp_path, kind, caller, notices):
    job = kind()
    logger = GradLogger(tmp_path, **kind.options).attach(job.net)

    def interrupt():
        together(logger.flush) if caller == "thread" else send_signal()

    def rate(updates):
        if updates == 2:
            interrupt()
        return LR

    (job.optimizer if kind is GluonJob else job.net)._optimizer.lr_scheduler = rate
    with handling(logger.flush) as send_signal, logger:
        job.train(3, pause=interrupt)
    assert notices() == []
    job.assert_logged(tmp_path)
    assert all(any("ratio" in tag for tag in one.scalars) for one in logged(tmp_path))


@both_kinds
def test_a_close_from_another_thread_keeps_the_earlier_steps(tmp_path, kind):
    job = kind()
    logger = GradLogger(tmp_path, **kind.options).attach(job.net)
    job.train(2).train(2, pause=lambda: together(logger.close))
    job.assert_logged(tmp_path, {0: 0, 1: 1})
    np.testing.assert_equal(job.weights(), kind().train(4).weights())
