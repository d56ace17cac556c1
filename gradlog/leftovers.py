"""Tells a model that is still in use from one that an interactive shell merely remembers."""

from __future__ import annotations

import re
import sys
import traceback

# The variables in which Python's prompt and IPython keep the results that they have shown.
_SHOWN = re.compile(r"_+|_\d+")


def is_left_over(net: object) -> bool:
    """Whether no variable of the user's names it, but a shown result or the last error does."""
    variables = [name for name, each in vars(sys.modules["__main__"]).copy().items() if each is net]
    if variables:
        return all(map(_SHOWN.fullmatch, variables))
    frames = traceback.walk_tb(getattr(sys, "last_traceback", None))
    return any(each is net for frame, _ in frames for each in frame.f_locals.values())
