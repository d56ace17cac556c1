"""The user's own step: a record is due on reaching or passing a multiple."""

import mxnet as mx
import numpy as np
import pytest

from gradlog import GradLogger
from tests.support.mxnet_jobs import both_kinds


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
