"""Keeps the stock tabs from doubling back when a tag's steps do.

TensorBoard's Rust loader drops a tag's points from the step that is written again. Its Python
loader does so only in a file of version 1, at an event whose step is below that of the one before.
The usual signal, `SessionLog.START`, would also drop the user's scalars and other models' points.
"""

from __future__ import annotations

import math

from gradlog.format import wire


class Rewinds:
    """Follows the events that hold one set of tags."""

    def __init__(self, may_have_points: bool) -> None:
        """`may_have_points` if an earlier logger may have written these tags."""
        self._last_step = math.inf if may_have_points else -math.inf

    def announced(self, wall_time: float, step: int, event: bytes, has_all: bool = True) -> bytes:
        """The framed event, between those that tell the Python loader if its step goes back.

        The loader drops points only of the event's own tags. Unless it `has_all`, the others have
        yet to go back.
        """
        goes_back = step < self._last_step
        if has_all or not goes_back:
            self._last_step = step
        if not goes_back:
            return event
        before = wire.version_event(wall_time, version=1) + wire.summary_event(
            wall_time, step + 1, []
        )
        return before + event + wire.version_event(wall_time)
