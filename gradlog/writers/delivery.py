"""Encodes and writes events off the training thread, in order, from a bounded queue."""

from __future__ import annotations

import atexit
import functools
import multiprocessing.util
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from gradlog.notices import Notices
from gradlog.writers.sinks import open_sink

DEPTH = 4
PATIENCE_SECONDS = 15.0
IDLE_SECONDS = 2.0

# Waits for the device and returns the framed event, or None if there is nothing to write.
Job = Callable[[], bytes | None]


class Holder(Protocol):
    """Something that holds captured steps back."""

    def release(self, final: bool, /) -> None: ...

    def explain_silence(self) -> None: ...


_deliveries: weakref.WeakSet[Delivery] = weakref.WeakSet()


class Delivery:
    def __init__(self, writer: Any, notices: Notices) -> None:
        self.sink = open_sink(writer)
        self.holders: list[Holder] = []
        self.failed = False
        self._writer, self._notices = writer, notices
        self._process = os.getpid()
        self._jobs: deque[Job] = deque()  # the first is being worked on
        self._changed = threading.Condition()
        self._has_worker = self._has_unflushed = False
        self._writing_since: float | None = None
        _deliveries.add(self)
        _flush_at_exit()
        if not isinstance(writer, (str, os.PathLike)):
            _flush_before(writer, "flush")
            _flush_before(writer, "close")

    @property
    def is_inherited(self) -> bool:
        """A forked child must not write, or wait on locks and threads that it does not have."""
        return os.getpid() != self._process

    def submit(self, job: Job) -> None:
        with self._changed:
            if self.failed:
                return
            self._jobs.append(job)  # before any wait, which Ctrl-C may cut short
            self._changed.notify_all()
            if self._has_worker:
                self._wait_until(lambda: len(self._jobs) <= DEPTH)
                return
            self._has_worker = True
        try:
            threading.Thread(target=self._work, name="gradlog-writer", daemon=True).start()
        except RuntimeError:  # no new threads once the interpreter is exiting
            self._work(linger=0)

    def flush(self, final: bool = False) -> None:
        """Returns once every captured step is in the file, or the writer has failed."""
        if self.is_inherited:
            return
        for holder in self.holders[:]:
            holder.release(final)
        if self._jobs or self._has_unflushed:
            self.submit(self._flush_sink)
        self.drain()

    def drain(self) -> None:
        with self._changed:
            self._wait_until(lambda: not self._jobs)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not self.failed and not condition():
            self._changed.wait(0.5)
            since = self._writing_since
            if since is not None and time.monotonic() - since > PATIENCE_SECONDS:
                self._fail(f"a write has not returned for {PATIENCE_SECONDS:g} seconds")

    def _work(self, linger: float = IDLE_SECONDS) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._jobs, linger):
                    self._has_worker = False
                    return
            self._deliver(self._jobs[0])
            with self._changed:
                self._jobs.popleft()
                self._changed.notify_all()

    def _deliver(self, job: Job) -> None:
        try:
            event = job()
        except Exception as error:
            self._notices.fault(error)
            return
        if event is not None:
            self._has_unflushed = True
            self._use_sink(lambda: self.sink.write(event))

    def _flush_sink(self) -> None:
        self._use_sink(self.sink.flush)
        self._has_unflushed = False

    def _use_sink(self, action: Callable[[], None]) -> None:
        if self.failed:
            return
        self._writing_since = time.monotonic()
        try:
            action()
        except Exception as error:
            self._fail(f"{type(error).__name__}: {error}")
        self._writing_since = None

    def _fail(self, cause: str) -> None:
        """Gives up for good: events after a partly written one could not be read."""
        self.failed = True
        self._notices.warn(
            "fault of the writer",
            f"cannot write to {self.sink.directory!r} ({cause}). Logging stops; training goes on.",
        )


def _flush_before(writer: Any, method_name: str) -> None:
    """Makes the writer's own flush or close wait for the steps that gradlog still holds."""
    method = getattr(writer, method_name)
    if hasattr(method, "flushes_gradlog"):
        return

    @functools.wraps(method)
    def flushing(*args: Any, **kwargs: Any) -> Any:
        for delivery in list(_deliveries):
            if delivery._writer is writer:
                delivery.flush(final=method_name == "close")
        return method(*args, **kwargs)

    flushing.flushes_gradlog = True  # type: ignore[attr-defined]
    setattr(writer, method_name, flushing)


def _flush_at_exit() -> None:
    # The last one registered runs first, and so before tensorboardX's, which closes its writer.
    atexit.unregister(_flush_all)
    atexit.register(_flush_all)
    _flush_at_worker_exit(os.getpid())


@functools.cache
def _flush_at_worker_exit(process: int) -> None:
    """A multiprocessing worker leaves through os._exit, which skips atexit."""
    multiprocessing.util.Finalize(None, _flush_all, exitpriority=100)


def _flush_all() -> None:
    for delivery in list(_deliveries):
        if not delivery.is_inherited:
            delivery.flush(final=True)
            for holder in delivery.holders:
                holder.explain_silence()
