"""Loops that need `optimizer=` or `gradient=` to log what the update really gets."""

import re

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from gradlog import GradLogger
from tests.support.events import logged
from tests.support.mxnet_jobs import ByHand, GluonJob, MasterJob, ModuleJob
from tests.support.options import EVERYTHING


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
