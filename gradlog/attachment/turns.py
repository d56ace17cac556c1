"""Keeps threads, signal handlers and finalisers from interrupting an event, with no deadlock."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

# A finaliser may run on a thread that the event itself is waiting for, so no wait is endless.
PATIENCE_SECONDS = 5.0


class Turns:
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._lock = threading.RLock()
        self._is_taken = False
        self._requests: deque[Callable[[], object]] = deque()

    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """For the loop's events. An error, or an event caused by another, gives None."""
        with self._lock:
            if self._is_taken:
                return None
            try:
                return self._take(function, args)
            finally:
                if self._requests:
                    self._serve()

    def request(self, action: Callable[[], object], wait: bool = True) -> None:
        """Runs `action` now if that is safe, and else as soon as the running event has ended."""
        self._requests.append(action)
        if self._lock.acquire(timeout=PATIENCE_SECONDS if wait else 0):
            try:
                if not self._is_taken:
                    self._serve()
            finally:
                self._lock.release()

    def _take(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            self._is_taken = True
            return function(*args)
        except Exception as error:
            self._on_error(error)
            return None
        finally:
            self._is_taken = False

    def _serve(self) -> None:
        while self._requests:
            self._take(self._serve_one, ())

    def _serve_one(self) -> None:
        # A signal handler may have served the request since the caller looked.
        if self._requests:
            self._requests.popleft()()
