"""The deferred path, with jobs that wait as they would for a device."""

import os
import threading
import time

from gradlog.notices import Notices
from gradlog.writers import delivery as delivery_module
from gradlog.writers.delivery import DEPTH, Delivery
from gradlog.writers.summaries import encode
from tests.support.events import steps
from tests.support.logs import record


def job(step, ready):
    def finish():
        assert ready.wait(60)
        return encode(record(step, [], time.time()))

    return finish


def test_steps_are_written_in_order_whenever_their_device_finishes(tmp_path):
    delivery, ready = Delivery(tmp_path, Notices()), [threading.Event() for _ in range(DEPTH)]
    for step, each in enumerate(ready):
        delivery.submit(job(step, each))
    assert steps(tmp_path) == []
    for each in reversed(ready):
        each.set()
    delivery.flush()
    assert steps(tmp_path) == list(range(DEPTH))


def test_a_full_queue_holds_training_back_and_loses_nothing(tmp_path):
    delivery, ready, submitted = Delivery(tmp_path, Notices()), threading.Event(), []

    def train():
        for step in range(3 * DEPTH):
            delivery.submit(job(step, ready))
            submitted.append(step)

    training = threading.Thread(target=train)
    training.start()
    training.join(1)
    assert training.is_alive() and len(submitted) <= DEPTH
    ready.set()
    training.join()
    delivery.flush()
    assert steps(tmp_path) == list(range(3 * DEPTH))


def test_a_job_that_raises_costs_only_its_step(tmp_path, notices):
    delivery, ready = Delivery(tmp_path, Notices()), threading.Event()
    ready.set()
    for each in (job(0, ready), lambda: 1 / 0, lambda: 1 / 0, job(3, ready)):
        delivery.submit(each)
    delivery.flush()
    assert steps(tmp_path) == [0, 3]
    (notice,) = notices()
    assert "ZeroDivisionError" in notice


def test_a_write_that_never_returns_is_given_up(tmp_path, notices, monkeypatch):
    monkeypatch.setattr(delivery_module, "PATIENCE_SECONDS", 0.2)
    delivery, ready = Delivery(tmp_path, Notices()), threading.Event()
    ready.set()
    delivery.submit(job(0, ready))
    delivery.flush()
    (path,) = tmp_path.iterdir()
    path.unlink()
    os.mkfifo(path)  # opening it blocks, as a lost network mount does
    for step in range(1, 3 * DEPTH):
        delivery.submit(job(step, ready))
    delivery.flush()
    (notice,) = notices()
    assert "has not returned" in notice
    path.read_bytes()
