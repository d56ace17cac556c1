"""The threads that help a caller through its tasks.

The caller works through the tasks as well, and waits only for those that a helper has begun. So
helpers may be busy, stopped or impossible to start, and a signal handler may call at any point.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

MAX_THREADS = 32

Task = TypeVar("Task")
Result = TypeVar("Result")


class _Job:
    def __init__(self, work: Callable[[Any], Any], tasks: Sequence[Any], helpers: int) -> None:
        self._work, self._waiting = work, deque(enumerate(tasks))
        self.seats = [threading.Lock() for _ in range(helpers)]  # each held while a helper works
        self.results: dict[int, Any] = {}
        self.errors: list[Exception] = []

    def drain(self) -> None:
        while True:
            try:
                index, task = self._waiting.popleft()
            except IndexError:
                return
            try:
                self.results[index] = self._work(task)
            except Exception as error:
                self.errors.append(error)

    def finish(self) -> None:
        """Waits even through Ctrl-C, since the memory that helpers read may be freed next."""
        self._waiting.clear()
        try:
            for seat in self.seats:
                with seat:
                    pass
        except BaseException:
            self.finish()
            raise


class _Pool:
    def __init__(self) -> None:
        # Unlike the other queues, this one may be used from a signal handler or a finaliser.
        self._calls: queue.SimpleQueue[tuple[_Job, int] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def ask(self, job: _Job) -> None:
        with contextlib.suppress(RuntimeError):  # no thread starts once the interpreter is exiting
            while len(self._threads) < len(job.seats):
                thread = threading.Thread(target=self._serve, name="gradlog-kernel", daemon=True)
                thread.start()
                self._threads.append(thread)
        for seat in range(min(len(job.seats), len(self._threads))):
            self._calls.put((job, seat))

    def stop(self) -> None:
        self._calls.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _serve(self) -> None:
        while self._help():
            pass
        self._calls.put(None)  # for the next thread, which may not have started yet

    def _help(self) -> bool:
        call = self._calls.get()
        if call is None:
            return False
        job, seat = call
        if job.seats[seat].acquire(blocking=False):
            try:
                job.drain()
            finally:
                job.seats[seat].release()
        return True


# By process, since a forked child inherits no threads.
_pools: dict[int, _Pool] = {}


def in_threads(work: Callable[[Task], Result], tasks: Sequence[Task], threads: int) -> list[Result]:
    """The result of each task, from at most `threads` threads, the caller's included."""
    helpers = min(threads, MAX_THREADS, len(tasks)) - 1
    if helpers < 1:
        return [work(task) for task in tasks]
    job = _Job(work, tasks, helpers)
    try:
        _pools.setdefault(os.getpid(), _Pool()).ask(job)
        job.drain()
    finally:
        job.finish()
    if job.errors:
        raise job.errors[0]
    return [job.results[index] for index in range(len(tasks))]


def stop_threads() -> None:
    """Ends the CPU kernel's threads. A running read goes on, and a later one restarts them."""
    if pool := _pools.pop(os.getpid(), None):
        pool.stop()
