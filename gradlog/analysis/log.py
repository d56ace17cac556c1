"""Finds the event files under a directory, and sorts their records into runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from gradlog.analysis.events import EventFile
from gradlog.analysis.run import RunData
from gradlog.format.unpack import Unreadable, unpack
from gradlog.format.wire import packed_record
from gradlog.notices import listed

if TYPE_CHECKING:
    import pandas

Progress = Callable[[int, int], None]
RunType = TypeVar("RunType", bound=RunData, covariant=True)


class LogData(Generic[RunType]):
    """The runs by name, each a `run_type`. It is empty until `refresh` is called."""

    def __init__(self, logdir: str | os.PathLike[str], run_type: type[RunType]) -> None:
        self.logdir = Path(os.path.expanduser(logdir))
        self.runs: dict[str, RunType] = {}
        self._run_type = run_type
        self._files: dict[Path, EventFile] = {}
        self._unlisted: list[str] = []

    @property
    def files(self) -> list[Path]:
        """The event files found, whether or not they hold records."""
        return list(self._files)

    @property
    def problems(self) -> list[str]:
        """What could not be read, and why."""
        return self._unlisted + [
            f"{path}: {problem}"
            for path, file in self._files.items()
            for problem in (*file.problems, file.tail)
            if problem
        ]

    def refresh(self, progress: Progress | None = None) -> bool:
        """Reads what was written since the last call, and says whether any run changed."""
        before = {name: run.revision for name, run in self.runs.items()}
        sizes = dict(self._event_files())
        self._forget_rewritten(sizes)
        self._files = {path: self._files.get(path) or EventFile(path) for path in sizes}

        unread = {path: max(sizes[path] - file.offset, 0) for path, file in self._files.items()}
        done, total = 0, sum(unread.values())
        for path, file in self._files.items():
            start = file.offset
            for event in file.new_events():
                self._take(file, event)
                if progress:
                    progress(done + min(file.offset - start, unread[path]), total)
            done += unread[path]
        if progress:
            progress(total, total)

        self.runs = {name: run for name, run in sorted(self.runs.items()) if len(run.steps)}
        return before != {name: run.revision for name, run in self.runs.items()}

    def _event_files(self) -> Iterator[tuple[Path, int]]:
        """Each event file and its size. Links are followed, but to no directory twice."""
        self._unlisted = []
        if self.logdir.is_file():
            yield self.logdir, self.logdir.stat().st_size
            return
        seen = {os.path.realpath(self.logdir)}
        for directory, folders, names in os.walk(self.logdir, True, self._not_listed, True):
            targets = {name: os.path.realpath(Path(directory, name)) for name in sorted(folders)}
            folders.clear()
            # A link such as `latest` must not take the name of the run it points to.
            for name in sorted(targets, key=lambda name: Path(directory, name).is_symlink()):
                if targets[name] not in seen:
                    seen.add(targets[name])
                    folders.append(name)
            for path in (Path(directory, name) for name in sorted(names) if "tfevents" in name):
                try:
                    if path.is_file():
                        yield path, path.stat().st_size
                except OSError as error:
                    self._not_listed(error)

    def _not_listed(self, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            self._unlisted.append(f"{error.filename}: cannot be read: {error.strerror}")

    def _run_name(self, path: Path) -> str:
        return "." if path == self.logdir else path.parent.relative_to(self.logdir).as_posix()

    def _forget_rewritten(self, present: dict[Path, int]) -> None:
        """A run that lost a file, or had one replaced, is read again from its start."""
        names = {
            self._run_name(path)
            for path, file in self._files.items()
            if path not in present or file.was_rewritten()
        }
        self._files = {p: f for p, f in self._files.items() if self._run_name(p) not in names}
        for name in names & self.runs.keys():
            self.runs[name].clear()

    def _take(self, file: EventFile, event: bytes) -> None:
        packed = packed_record(event)
        if packed is None:
            return
        try:
            record = unpack(packed)
        except Unreadable as reason:
            file.problems[str(reason)] = None
            return
        name = self._run_name(file.path)
        self.runs.setdefault(name, self._run_type(name)).add(record)

    def __getitem__(self, name: str) -> RunType:
        if name not in self.runs:
            raise KeyError(
                f"no run named {name!r}; the log has {listed(list(self.runs)) or 'none'}"
            )
        return self.runs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.runs)

    def to_pandas(self) -> pandas.DataFrame:
        """The rows of `RunData.to_pandas` for every run."""
        import pandas

        runs = list(self.runs.values()) or [self._run_type(".")]
        return pandas.concat([run.to_pandas() for run in runs], ignore_index=True)

    def __repr__(self) -> str:
        problems = f"; problems: {listed(self.problems)}" if self.problems else ""
        return f"<Log {str(self.logdir)!r}: runs {list(self.runs)}{problems}>"
