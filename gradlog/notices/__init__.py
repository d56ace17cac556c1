"""How gradlog speaks up without stopping training."""

from __future__ import annotations

import copy
import logging
import traceback
import warnings
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gradlog.interruptions import raise_if_from_handler
from gradlog.notices.callers import Line, users_line


class GradlogWarning(UserWarning):
    """Something is not logged, or the gradients are in trouble."""


# By file, what Python's filters have shown. They tell the warnings of one line apart by their text.
_shown: dict[str, dict[Any, Any]] = {}


def warn(message: str, origin: Line | None = None) -> None:
    """Points at the user's line. On a thread that has none, or at exit, `origin` stands in."""
    file, number, module = users_line() or origin or Notices.latest_origin
    try:
        warnings.warn_explicit(
            f"gradlog: {message}", GradlogWarning, file, number, module, _shown.setdefault(file, {})
        )
    except GradlogWarning as warning:  # under `-W error`, which must not end a run either
        logging.getLogger("gradlog").warning("%s", warning)


@dataclass
class _Said:
    topics: set[str] = field(default_factory=set)
    has_failed: bool = False


class Notices:
    """Gives each warning once."""

    # For warnings that belong to no one logger, as a kernel's do.
    latest_origin: ClassVar[Line] = Line("<gradlog>", 0, "gradlog")

    def __init__(self) -> None:
        self._said, self._origin = _Said(), users_line()

    def from_here(self) -> Notices:
        """The same notices, for a model that the user's present line attaches."""
        notices = copy.copy(self)
        notices._origin = users_line() or self._origin
        Notices.latest_origin = notices._origin or Notices.latest_origin
        return notices

    @property
    def has_failed(self) -> bool:
        """Whether an error has said why steps are missing."""
        return self._said.has_failed

    @has_failed.setter
    def has_failed(self, has_failed: bool) -> None:
        self._said.has_failed = has_failed

    def warn(self, message: str, topic: str | None = None) -> None:
        """A `topic` stands for one warning whose words vary, as when they quote a value."""
        if (key := topic or message) not in self._said.topics:
            self._said.topics.add(key)
            warn(message, self._origin)

    def fault(self, error: Exception) -> None:
        raise_if_from_handler(error)
        self.has_failed, kind = True, type(error).__name__
        places = [
            f"{each.f_code.co_filename}:{line}"
            for each, line in traceback.walk_tb(error.__traceback__)
        ]
        self.warn(
            f"a step was not logged because of {kind}: {error}. Training goes on.",
            topic=f"{kind} at {places[-1:]}",
        )
        logging.getLogger("gradlog").debug("the step failed", exc_info=error)


def listed(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
