"""Finds the line of the user's own code that has led to a call into gradlog."""

from __future__ import annotations

import os
import sys
import sysconfig
from types import FrameType
from typing import NamedTuple

# They stand between a training script and gradlog, wherever they are installed.
_FRAMEWORKS = frozenset({
    "accelerate", "deepspeed", "ignite", "keras", "lightning", "lightning_fabric",
    "lightning_utilities", "mxboard", "mxnet", "pytorch_lightning", "tensorboardX", "torch",
    "transformers",
})  # fmt: skip
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep, "<frozen "
_COMMANDS = sysconfig.get_path("scripts") + os.sep


class Line(NamedTuple):
    """It holds no frame, and so keeps nothing of the user's alive."""

    file: str
    number: int
    module: str


def users_line() -> Line | None:
    """The innermost one on this thread. Installed code counts only if there is no other."""
    frame: FrameType | None = sys._getframe(1)
    installed = None
    while frame is not None:
        module = str(frame.f_globals.get("__name__", "<unknown>"))
        line = Line(frame.f_code.co_filename, frame.f_lineno or 0, module)
        if line.file.startswith(_OWN) or module.partition(".")[0] in (*_FRAMEWORKS, "gradlog"):
            pass
        elif _is_installed(line.file):
            installed = installed or line
        elif not line.file.startswith(_STANDARD):
            return line
        frame = frame.f_back
    return installed


def _is_installed(file: str) -> bool:
    return file.startswith(_COMMANDS) or any(
        f"{os.sep}{folder}{os.sep}" in file for folder in ("site-packages", "dist-packages")
    )
