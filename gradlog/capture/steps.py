"""Numbers the updates of a model."""

from __future__ import annotations

from gradlog.options import Options


class Steps:
    """Several optimizers share a step; the next begins when a parameter is updated again."""

    def __init__(self, options: Options, upcoming: int) -> None:
        self._options = options
        self.upcoming = upcoming  # the number that the next step gets, unless the user gives one
        self.current: int | None = None
        self._updated: frozenset[int] | set[int] = frozenset()

    def begins(self, keys: frozenset[int]) -> bool:
        """Notes an update of these parameters. True if it begins a step."""
        if self._options.step is None and self._updated and self._updated.isdisjoint(keys):
            if isinstance(self._updated, frozenset):
                self._updated = set(self._updated)
            self._updated |= keys
            return False
        self._updated = keys
        return self.advance()

    def advance(self) -> bool:
        """Moves to the next step. False if the user's own step has not moved."""
        step = self.peek()
        moved = step != self.current
        self.current, self.upcoming = step, step + 1
        return moved

    def peek(self) -> int:
        return self.upcoming if self._options.step is None else int(self._options.step())

    def restart(self, upcoming: int) -> None:
        self.upcoming, self.current, self._updated = upcoming, None, frozenset()

    def next_may_be_due(self) -> bool:
        step, is_due = self.peek(), self._options.is_due
        # A user's counter may move between backward and the update.
        return is_due(step) or (self._options.step is not None and is_due(step + 1))
