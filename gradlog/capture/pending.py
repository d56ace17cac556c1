"""A step's record while it is being captured. Nothing here waits for a device."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from typing import NamedTuple

from gradlog.capture.plan import Listing
from gradlog.capture.reading import ONE, ZERO, Names, Number, Reading
from gradlog.format.record import Layout


class Part(NamedTuple):
    reading: Reading
    only: frozenset[str] | None = None  # the names that count, if not all do
    frozen: Names = ()  # these count only if they hold more than zeros


class Alarm(NamedTuple):
    """Non-finite gradients as they were first seen, and where they began."""

    gradients: Part
    origin: list[str]


# Waits for the device, and says whether the gradients held NaN or inf.
Check = Callable[[], Alarm | None]


class PendingRecord:
    def __init__(self, step: int, listing: Listing) -> None:
        self.step, self.listing = step, listing
        self.wall_time = time.time()
        self.when = "update"
        self.is_tentative = False
        self.has_old_listing = False  # which parameters are frozen may have changed since
        self.awaited = set(listing.trainable)  # parameters that no optimizer has updated yet
        self.parts: list[Part] = []  # the first that has a name counts
        self.unseen: Layout | None = None  # a skip for each layer, which a read replaces
        self.checks: list[Check] = []
        self.loss_scale, self.overflows = ONE, ZERO
        self.overflow: Number | None = ZERO  # None if only the gradients can tell
        self.identity: Reading | None = None  # gradients by which replicas know each other
        self.is_provisional = False  # it is of a pass that may turn out to be no step
        self._unconfirmed: list[Callable[[bool], None]] = []
        self.has_news = False  # something has been added since it was last published

    def add(self, part: Part, replace: bool = True) -> None:
        self.parts.insert(0 if replace else len(self.parts), part)
        self.has_news = True

    def add_check(self, check: Check) -> None:
        self.checks.append(check)
        self.has_news = True

    def identify_by(self, reading: Reading) -> None:
        self.identity, self.has_news = self.identity or reading, True

    def when_confirmed(self, action: Callable[[bool], None]) -> None:
        """Runs `action` once it is known whether these gradients made a step."""
        if self.is_provisional:
            self._unconfirmed.append(action)
            self.has_news = True
        else:
            action(True)

    def confirm(self, was_used: bool) -> None:
        actions, self._unconfirmed = self._unconfirmed, []
        for action in actions:
            action(was_used)

    def keep_only_alarms(self) -> None:
        """The record is then written only if a check finds NaN or inf."""
        self.parts, self.is_tentative = [], False

    def snapshot(self) -> PendingRecord:
        """A copy to publish. If this one grows, it is published again and replaces the copy."""
        self.has_news = False
        other = copy.copy(self)
        other.parts, other.checks = self.parts[:], self.checks[:]
        return other
