"""Encodes and writes events off the training thread, in order.

A signal handler or a finaliser may call in at any point, so nothing here waits under a lock.
"""

from __future__ import annotations

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from gradlog.notices import Notices
from gradlog.writers.sinks import open_sink

DEPTH = 4
PATIENCE_SECONDS = 15.0
IDLE_SECONDS = 2.0

# Waits for the device and returns the framed event, or None if there is nothing to write.
Job = Callable[[], bytes | None]


class _Ticket:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.is_done = False
        self.running = threading.Lock()
        self.running.acquire()


class BackgroundWriter:
    def __init__(self, writer: Any, notices: Notices) -> None:
        self.sink = open_sink(writer)
        self.failed = False
        self.owner: object = None  # kept alive for as long as there is work
        self._notices = notices
        self._process = os.getpid()
        self._tickets: deque[_Ticket] = deque()  # the first is being worked on
        self._timers: deque[tuple[float, Callable[[], None]]] = deque()
        self._wake_up: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._working = threading.Lock()
        self._thread: threading.Thread | None = None
        self._linger = IDLE_SECONDS
        self._has_unflushed = False
        self._writing_since: float | None = None

    @property
    def is_inherited(self) -> bool:
        """A forked child must not write, or wait on locks and threads that it does not have."""
        return os.getpid() != self._process

    def put(self, job: Job) -> None:
        if not self.failed:
            self._tickets.append(_Ticket(job))
            self._wake()

    def call_later(self, seconds: float, action: Callable[[], None]) -> None:
        """Runs `action` on the writer's thread. It must not wait for that thread."""
        if not self.failed:
            self._timers.append((time.monotonic() + seconds, action))
            self._wake()

    def hold_back(self) -> None:
        """Waits while the queue is full, so that a slow disk costs time and not memory."""
        if len(self._tickets) > DEPTH:
            self._wait_for(self._tickets.copy(), DEPTH)

    def flush(self) -> None:
        """Returns once every job so far is in the file, or the writer has failed."""
        if self._tickets or self._has_unflushed:
            self.put(self._flush_sink)
        self._wait_for(self._tickets.copy(), 0)

    def stop(self) -> None:
        """Ends the thread. A job that comes later is still written."""
        self._linger = 0.0
        self._wake_up.put(None)
        if self._thread not in (None, threading.current_thread()) and not self.failed:
            self._thread.join(PATIENCE_SECONDS)

    def _wait_for(self, tickets: deque[_Ticket], but_last: int) -> None:
        if len(tickets) <= but_last or self._thread is threading.current_thread():
            return
        ticket = tickets[-1 - but_last]
        while not (ticket.is_done or self.failed):
            self._wake()  # the call that put the job may have been interrupted before it did this
            if ticket.running.acquire(timeout=0.5):
                ticket.running.release()
            since = self._writing_since
            if since is not None and time.monotonic() - since > PATIENCE_SECONDS:
                self._fail(f"a write has not returned for {PATIENCE_SECONDS:g} seconds")

    def _wake(self) -> None:
        if self._wake_up.empty():
            self._wake_up.put(None)
        if not self._working.locked():
            try:
                threading.Thread(target=self._work, name="gradlog-writer", daemon=True).start()
            except RuntimeError:  # no new threads once the interpreter is exiting
                self._linger = 0.0
                self._work()

    def _work(self) -> None:
        # A job that arrives just as this thread gives up finds it working, and starts no other.
        while self._has_work() and self._working.acquire(blocking=False):
            try:
                self._thread = threading.current_thread()
                while self._tickets or self._is_woken():
                    if self._tickets:
                        self._deliver_first()
                    self._run_timers()
            finally:
                self._working.release()

    def _has_work(self) -> bool:
        return bool(self._tickets or (self._timers and self._linger))

    def _is_woken(self) -> bool:
        times = [when for when, _ in self._timers.copy()] if self._linger else []
        try:
            self._wake_up.get(
                timeout=max(min(times) - time.monotonic(), 0) if times else self._linger
            )
        except queue.Empty:
            return bool(times)
        return True

    def _run_timers(self) -> None:
        for _ in range(len(self._timers)):
            when, action = self._timers[0]
            if when > time.monotonic():
                self._timers.rotate(-1)
            else:
                self._timers.popleft()
                action()

    def _deliver_first(self) -> None:
        ticket = self._tickets[0]
        try:
            event = ticket.job()
            if event is not None:
                self._has_unflushed = True
                self._use_sink(lambda: self.sink.write(event))
        except Exception as error:
            self._notices.fault(error)
        self._tickets.popleft()
        ticket.is_done = True
        ticket.running.release()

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
