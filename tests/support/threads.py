"""Runs code in other threads and in signal handlers."""

import contextlib
import signal
import threading

PATIENCE_SECONDS = 60


def together(*actions):
    """Runs each action in a thread of its own, and fails if one raises or hangs."""
    errors = []

    def guarded(action):
        try:
            action()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=guarded, args=(each,), daemon=True) for each in actions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE_SECONDS)
    if errors:
        raise errors[0]
    assert not any(thread.is_alive() for thread in threads)


@contextlib.contextmanager
def handling(action):
    """Yields a function that runs `action` in a signal handler."""
    previous = signal.signal(signal.SIGUSR1, lambda *_: action())
    try:
        yield lambda: signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
