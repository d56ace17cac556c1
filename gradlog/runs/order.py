"""The order in which runs are listed."""

from __future__ import annotations

import re

# A minus is a sign only after "=". The parts of 1.2.10 are whole numbers, and no decimals.
_NUMBER = re.compile(
    r"((?:(?<==)-)?(?:(?<!\d\.)\d+\.\d+(?!\.?\d)|(?<![^=_-])\.\d+|\d+)(?:e[-+]?\d+)?)"
)

NameKey = tuple[list[str | float], str]


def by_name(name: str) -> NameKey:
    """Numbers go by their value: width=256 before width=1024, and lr=3e-5 before lr=0.001."""
    parts = _NUMBER.split(name.casefold())
    return [float(part) if at % 2 else part for at, part in enumerate(parts)], name
