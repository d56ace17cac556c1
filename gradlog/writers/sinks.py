"""Where framed events go: a directory of our own, or the file of the user's SummaryWriter.

Events are appended to a writer's file directly. Its queue would checksum them again in a Python
loop, and blocks for good once a full disk has killed its thread.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import socket
import threading
import time
import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from gradlog.format import wire


class Sink(ABC):
    directory: str

    @abstractmethod
    def write(self, event: bytes) -> None:
        """Appends a framed event and hands it to the operating system."""

    def is_closed(self) -> bool:
        return False

    def flush(self) -> None:  # noqa: B027
        """Completes what `write` leaves buffered, which only remote files do."""


class DirectorySink(Sink):
    """An event file of our own, made at the first write so that silent ranks leave none."""

    _numbers = itertools.count()

    def __init__(self, directory: str) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self._path: Path | None = None
        self._lock = threading.Lock()

    def write(self, event: bytes) -> None:
        with self._lock:
            self._append(event)

    def _append(self, event: bytes) -> None:
        # A notebook cell may delete the directory between runs.
        if self._path is None or not self._path.exists():
            now = time.time()
            stamp = f"{int(now):010}.{socket.gethostname()}.{os.getpid()}.{next(self._numbers):04}"
            Path(self.directory).mkdir(parents=True, exist_ok=True)
            self._path = Path(self.directory, f"events.out.tfevents.{stamp}.gradlog")
            event = wire.version_event(now) + event
        with self._path.open("ab") as file:
            file.write(event)


class _Internals(NamedTuple):
    file: Any
    worker: Any
    lock: Any = contextlib.nullcontext()


def _torch_internals(writer: Any) -> _Internals | None:
    """Private API: no public method takes serialised bytes. None once the writer is closed."""
    if writer.file_writer is None:
        return None
    events = writer._get_file_writer().event_writer
    return _Internals(events._general_file_writer, events._async_writer._worker)


def _tensorboardx_internals(writer: Any) -> _Internals | None:
    """Private API, as for torch. This writer appends an event in four parts, under its lock."""
    if writer.file_writer is None or not writer._write_to_disk:
        return None
    events = writer._get_file_writer().event_writer
    return _Internals(
        events._ev_writer._py_recordio_writer._writer, events._worker, events._ev_writer._lock
    )


def _mxboard_internals(writer: Any) -> _Internals | None:
    """Private API, as for torch. This writer opens its file at its first event."""
    events = writer._file_writer._event_writer
    if events._closed:
        return None
    if events._ev_writer._recordio_writer is None and events._worker.is_alive():
        events.flush()  # or its thread might be opening the file too
        events._ev_writer._init_if_needed()
    return _Internals(getattr(events._ev_writer._recordio_writer, "_writer", None), events._worker)


_INTERNALS = {
    "torch": _torch_internals,
    "tensorboardX": _tensorboardx_internals,
    "mxboard": _mxboard_internals,
}


class WriterSink(Sink):
    def __init__(self, writer: Any, package: str) -> None:
        self._writer = writer
        self._internals = _INTERNALS[package]
        self.directory = _canonical(getattr(writer, "logdir", None) or writer.get_logdir())
        self._internals(writer)  # here, on the thread that owns the writer, MXBoard's file opens

    def write(self, event: bytes) -> None:
        internals = self._internals(self._writer)
        if internals is None:
            raise OSError("the SummaryWriter is closed or does not write to disk")
        if not internals.worker.is_alive():
            raise OSError("the SummaryWriter's thread has died")
        with internals.lock:
            internals.file.write(event)
            if isinstance(internals.file, io.BufferedWriter):
                internals.file.flush()

    def is_closed(self) -> bool:
        return self._internals(self._writer) is None

    def flush(self) -> None:
        internals = self._internals(self._writer)
        if internals is not None:
            with internals.lock:
                internals.file.flush()


def _canonical(directory: str | os.PathLike[str]) -> str:
    name = os.fspath(directory)
    return name if "://" in name else os.path.realpath(name)


# TensorBoard's Python loader follows only the newest file of a run, so loggers share one.
_directories: weakref.WeakValueDictionary[tuple[int, str], Sink] = weakref.WeakValueDictionary()


def open_sink(writer: Any) -> Sink:
    if isinstance(writer, (str, os.PathLike)):
        if not os.fspath(writer) or "://" in os.fspath(writer):
            raise ValueError(
                f"writer must name a local directory; got {writer!r}. "
                "For remote storage, pass a SummaryWriter that writes there."
            )
        directory = _canonical(os.path.expanduser(writer))
        return _directories.setdefault((os.getpid(), directory), DirectorySink(directory))
    for base in type(writer).__mro__:
        package = base.__module__.partition(".")[0]
        if base.__name__ == "SummaryWriter" and package in _INTERNALS:
            return WriterSink(writer, package)
    raise TypeError(
        "writer must be a SummaryWriter of torch.utils.tensorboard, tensorboardX or MXBoard, "
        f"or a directory as str or Path; got {type(writer).__name__}"
    )
