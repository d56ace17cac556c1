"""The pool of host buffers, with events that the test fires in place of a device."""

import pytest
import torch

from gradlog.kernels.tensors.transfer import Download, Pool


class Event:
    recorded = done = False

    def record(self):
        self.recorded = True

    def query(self):
        return self.done

    def synchronize(self):
        assert self.recorded
        self.done = True


class CountingPool(Pool):
    def __init__(self):
        super().__init__(self.allocate)
        self.allocated = 0

    def allocate(self, size):
        self.allocated += 1
        return torch.empty(size, dtype=torch.uint8)

    def start(self, value, size=100, event=None):
        raw = torch.full((size,), value, dtype=torch.uint8)
        download = Download(raw, self, event or Event())
        return lambda: download.result().tolist()


@pytest.fixture
def pool():
    return CountingPool()


def test_starting_a_download_waits_for_nothing(pool):
    events = [Event() for _ in range(300)]
    pendings = [pool.start(i % 256, event=event) for i, event in enumerate(events)]
    assert not any(event.done for event in events)
    assert [pending()[0] for pending in pendings] == [i % 256 for i in range(300)]


def test_buffers_number_no_more_than_were_in_use_at_once(pool):
    for step in range(20):
        pendings = [pool.start(step, 100 + step) for _ in range(3)]
        assert [pending() for pending in pendings] == [[step] * (100 + step)] * 3
    assert pool.allocated == 3


def test_a_second_read_is_not_changed_by_the_buffers_next_use(pool):
    first = pool.start(1)
    first()
    pool.start(2)()
    assert first() == [1] * 100 and pool.allocated == 1


def test_a_dropped_buffer_is_reused_only_once_the_device_has_written_it(pool):
    event = Event()
    pool.start(1, event=event)
    held = [pool.start(2)]
    assert pool.allocated == 2 and not event.done
    event.done = True
    held.append(pool.start(3))
    assert pool.allocated == 2
    assert [pending()[0] for pending in held] == [2, 3]


def test_a_buffer_made_in_inference_mode_is_reused_outside_it(pool):
    with torch.inference_mode():
        pool.start(1)()
    assert pool.start(2)() == [2] * 100 and pool.allocated == 1
