"""Threads, lifetime, the user's own step, and `optimizer=` and `gradient=` on MXNet."""

import gc
import re
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
from mxboard import SummaryWriter
from mxnet import autograd, gluon

from gradlog import GradLogger
from tests.support.blocks import LR, sgd, weights_of
from tests.support.events import assert_histogram, logged, steps
from tests.support.processes import run_python

PATIENCE_SECONDS = 60
EVERYTHING = {"weights": True, "updates": True, "activations": True, "guard": True}


class Job:
    """A model that draws on no shared random state, and the truth about its updates."""

    def train(self, count=12, pause=lambda: None):
        for _ in range(count):
            before = self.weights()
            self.backward(mx.nd.array(self.random.randn(6, 4)))
            pause()
            self.update()
            self.truths.append({n: (before[n] - each) / LR for n, each in self.weights().items()})
        return self

    def assert_logged(self, logdir, expected=None):
        """`expected` maps each logged step to its update. A later record replaces an earlier."""
        expected = expected or {step: step for step in range(len(self.truths))}
        records = {one.step: one for one in logged(logdir)}
        assert list(records) == list(expected)
        for step, update in expected.items():
            assert sorted(records[step].names()) == sorted(self.truths[update])
            for name, truth in self.truths[update].items():
                assert_histogram(records[step].gradient(name), truth, rtol=1e-3, atol=3e-6)


class GluonJob(Job):
    options = EVERYTHING

    def __init__(self, seed=0, has_trainer=True):
        self.random, self.truths = np.random.RandomState(seed), []
        self.net = gluon.nn.Sequential()
        self.net.add(gluon.nn.Dense(8, "tanh", in_units=4), gluon.nn.Dense(2, in_units=8))
        self.net.initialize()
        self.parameters = list(self.net.collect_params().values())
        for each in self.parameters:
            each.set_data(mx.nd.array(self.random.uniform(-0.5, 0.5, each.shape)))
        self.optimizer = sgd(self.parameters) if has_trainer else ByHand(self.parameters)

    def weights(self):
        return weights_of(self.net)

    def backward(self, inputs):
        with autograd.record():
            loss = self.net(inputs).square().mean()
        loss.backward()

    def update(self):
        self.optimizer.step(1)


class ModuleJob(Job):
    options = EVERYTHING | {"activations": False}

    def __init__(self, seed=0):
        self.random, self.truths = np.random.RandomState(seed), []
        dense = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="dense")
        self.net = mx.mod.Module(mx.sym.make_loss(dense.square().mean()), label_names=None)
        self.net.bind([("data", (6, 4))])
        shapes = {"dense_weight": (2, 4), "dense_bias": (2,)}
        self.net.set_params({n: mx.nd.array(self.random.rand(*s)) for n, s in shapes.items()}, {})
        self.net.init_optimizer(optimizer_params={"learning_rate": LR, "rescale_grad": 1.0})

    def weights(self):
        return {n: each.asnumpy().astype(float) for n, each in self.net.get_params()[0].items()}

    def backward(self, inputs):
        self.net.forward_backward(mx.io.DataBatch([inputs]))

    def update(self):
        self.net.update()


class ByHand:
    def __init__(self, parameters):
        self.parameters = parameters

    def step(self, batch_size):
        for each in self.parameters:
            each.data()[:] -= LR * each.grad()


class MasterJob(GluonJob):
    """Its Trainer holds copies of the weights, whose gradients are a quarter of the block's."""

    def __init__(self):
        super().__init__(has_trainer=False)
        self.masters = {}
        for each in self.parameters:
            master = self.masters[each] = gluon.Parameter(f"master_{each.name}", shape=each.shape)
            master.initialize()
            master.set_data(each.data())
        self.optimizer = sgd(list(self.masters.values()))

    def update(self):
        with autograd.record():
            total = sum((m.data() * each.grad() / 4).sum() for each, m in self.masters.items())
        total.backward()
        self.optimizer.step(1)
        for each, master in self.masters.items():
            each.set_data(master.data())


both_kinds = pytest.mark.parametrize("kind", [GluonJob, ModuleJob])


def together(*actions):
    with ThreadPoolExecutor(len(actions)) as pool:
        for future in [pool.submit(each) for each in actions]:
            future.result(PATIENCE_SECONDS)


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
    for number, visitor in enumerate(visitors, 1):
        visitor.assert_logged(tmp_path / str(number))


@both_kinds
@pytest.mark.parametrize("caller", ["thread", "signal"])
def test_a_flush_in_the_middle_of_an_update_loses_nothing(tmp_path, kind, caller, notices):
    job = kind()
    logger = GradLogger(tmp_path, **kind.options).attach(job.net)
    previous = signal.signal(signal.SIGUSR1, lambda *_: logger.flush())

    def interrupt():
        together(logger.flush) if caller == "thread" else signal.raise_signal(signal.SIGUSR1)

    def rate(updates):
        if updates == 2:
            interrupt()
        return LR

    (job.optimizer if kind is GluonJob else job.net)._optimizer.lr_scheduler = rate
    try:
        with logger:
            job.train(3, pause=interrupt)
    finally:
        signal.signal(signal.SIGUSR1, previous)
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


@both_kinds
def test_nothing_is_left_on_the_writer_or_the_model(tmp_path, kind):
    job = kind().train(1)
    with SummaryWriter(str(tmp_path), verbose=False) as writer:
        owners = [writer, job.net, *(job.net if kind is GluonJob else ())]
        before = [set(vars(each)) for each in owners]
        with GradLogger(writer, **kind.options).attach(job.net):
            job.train(2)
        assert [set(vars(each)) for each in owners] == before
        assert not any(getattr(each, "_forward_hooks", None) for each in owners)
    job.assert_logged(tmp_path, {0: 1, 1: 2})


def test_no_patch_or_thread_is_left_in_the_process(tmp_path):
    code = """
        import sys, threading
        import mxnet as mx
        from gradlog import GradLogger
        from tests.frameworks.mxnet.test_threads_and_lifetime import ByHand, GluonJob, ModuleJob

        def state():
            owners = mx.gluon.Trainer, mx.gluon.Block, mx.gluon.HybridBlock, mx.nd.NDArray
            owners += mx.autograd, mx.mod.Module, ByHand
            return [dict(vars(each)) for each in owners], threading.enumerate()

        before = state()
        for number, job in enumerate([GluonJob(), GluonJob(has_trainer=False), ModuleJob()]):
            with GradLogger(f"{sys.argv[1]}/{number}", **job.options) as logger:
                logger.attach(job.net, optimizer=getattr(job, "optimizer", None))
                job.train(2)
                assert state()[0] != before[0]
            assert state() == before, number
    """
    run_python(code, tmp_path)
    assert steps(tmp_path) == [0, 1] * 3


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        (GluonJob, gluon.Trainer, "_update"),
        (GluonJob, mx.nd.NDArray, "backward"),
        (ModuleJob, mx.mod.Module, "update"),
    ],
)
def test_a_patch_that_another_library_undoes_is_noticed(tmp_path, kind, owner, name, notices):
    job, original = kind(), getattr(owner, name)
    with pytest.MonkeyPatch.context() as library:
        library.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs))
        logger = GradLogger(tmp_path, **kind.options).attach(job.net)
        job.train(2)
    with logger:
        job.train(3)
    if not notices():
        job.assert_logged(tmp_path)


def test_memory_is_bounded_while_no_update_comes(tmp_path):
    job = GluonJob()

    def bytes_after(passes):
        for _ in range(passes):
            job.backward(mx.nd.ones((6, 4)))
        mx.nd.waitall()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with GradLogger(tmp_path, every=1, **EVERYTHING).attach(job.net):
        job.train(2)
        tracemalloc.start()
        try:
            settled = bytes_after(20)
            growth = bytes_after(100) - settled
        finally:
            tracemalloc.stop()
        job.train(1)
    assert growth < 200_000
    job.assert_logged(tmp_path)


def test_a_loop_with_no_optimizer_reaches_the_disk_with_no_flush(tmp_path):
    code = """
        import os, sys
        from gradlog import GradLogger
        from tests.frameworks.mxnet.test_threads_and_lifetime import GluonJob

        job = GluonJob(has_trainer=False)
        GradLogger(sys.argv[1], every=1).attach(job.net)
        job.train(16)
        os._exit(0)
    """
    run_python(code, tmp_path)
    # The writer may be a queue's length behind.
    assert steps(tmp_path)[:9] == list(range(9))


@both_kinds
@pytest.mark.parametrize("number", [int, np.int64, lambda each: mx.nd.array([each])])
def test_a_record_is_due_when_the_users_step_passes_a_multiple(tmp_path, kind, number, notices):
    job = kind()
    with GradLogger(tmp_path, every=10, step=lambda: number(7 * len(job.truths))).attach(job.net):
        job.train(6)
    assert notices() == []
    job.assert_logged(tmp_path, {0: 0, 14: 2, 21: 3, 35: 5})


@both_kinds
def test_a_fractional_step_warns_once(tmp_path, kind, notices):
    job = kind()
    with GradLogger(tmp_path, step=lambda: len(job.truths) / 2).attach(job.net):
        job.train(4)
    (warning,) = notices()
    assert "not an integer" in warning
    job.assert_logged(tmp_path, {0: 0, 1: 2})


def clipping_job(has_trainer=False):
    job = GluonJob(has_trainer=has_trainer)
    update = job.update

    def clip_and_update():
        gluon.utils.clip_global_norm([each.grad() for each in job.parameters], 0.05)
        update()

    job.update = clip_and_update
    return job


@pytest.mark.parametrize("make", [clipping_job, MasterJob])
def test_a_hard_loop_is_right_or_gets_one_warning_that_names_the_cure(tmp_path, make, notices):
    job = make()
    with GradLogger(tmp_path).attach(job.net):
        job.train(5)
    if notices():
        (warning,) = notices()
        assert re.search("optimizer=|gradient=", warning)
    else:
        job.assert_logged(tmp_path)


@pytest.mark.parametrize("has_trainer", [False, True])
def test_a_named_optimizer_is_read_at_its_step(tmp_path, has_trainer, notices):
    job = clipping_job(has_trainer)
    with GradLogger(tmp_path, **EVERYTHING).attach(job.net, optimizer=job.optimizer):
        job.train(4)
    assert notices() == []
    job.assert_logged(tmp_path)
    np.testing.assert_equal(job.weights(), clipping_job(has_trainer).train(4).weights())


def test_a_named_wrapper_around_a_trainer_makes_one_record_for_each_step(tmp_path, notices):
    class Wrapper:
        def step(self, batch_size):
            trainer.step(batch_size)

    job = GluonJob()
    trainer, job.optimizer = job.optimizer, Wrapper()
    with GradLogger(tmp_path).attach(job.net, optimizer=job.optimizer):
        job.train(3)
    assert notices() == []
    job.assert_logged(tmp_path)


@pytest.mark.parametrize("as_dict", [False, True])
def test_master_copies_are_logged_once_they_are_named(tmp_path, as_dict, notices):
    job = MasterJob()
    gradients = {each: master.grad() for each, master in job.masters.items()}
    with GradLogger(tmp_path) as logger:
        gradient = gradients if as_dict else lambda each: gradients[each]
        logger.attach(job.net, optimizer=job.optimizer, gradient=gradient)
        job.train(4)
    assert notices() == []
    job.assert_logged(tmp_path)


def test_one_odd_gradient_costs_only_that_tensor(tmp_path):
    job = GluonJob()
    with mx.np_shape():
        odd = mx.nd.zeros(0)
    with GradLogger(tmp_path) as logger:
        logger.attach(job.net, gradient=lambda p: odd if p is job.parameters[1] else p.grad())
        job.train(2)
    for truth in job.truths:
        del truth["0.bias"]
    job.assert_logged(tmp_path)
    assert all("0.bias" in one.skipped for one in logged(tmp_path))


def test_a_module_refuses_an_optimizer_and_can_still_be_attached(tmp_path):
    job = ModuleJob()
    with GradLogger(tmp_path) as logger:
        with pytest.raises(ValueError, match="optimizer="):
            logger.attach(job.net, optimizer=ByHand([]))
        logger.attach(job.net)
        job.train(2)
    job.assert_logged(tmp_path)
