"""Waits for what another thread does in its own time."""

import time


def eventually(is_true, seconds=60):
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def loaded_index(monitor):
    """The first index that a monitor gives when it is not reading."""
    seen = []
    eventually(lambda: seen.append(monitor.index()) or not seen[-1]["loading"])
    return seen[-1]
