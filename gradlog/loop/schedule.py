"""Which steps get a record."""

from __future__ import annotations


def is_due(every: int | str, step: int, previous: int | None = None) -> bool:
    """Whether a count that has moved from `previous` to `step` reached or passed a multiple."""
    automatic = 1 if step < 10 else 10 if step <= 1000 else 100
    past_multiple = step % (automatic if isinstance(every, str) else every)
    moved = step - previous if previous is not None and previous < step else 1
    return past_multiple < moved
