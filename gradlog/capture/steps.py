"""Numbers the updates of a model, and says which are logged."""

from __future__ import annotations

from gradlog.options import Options

Keys = frozenset[int]  # the parameters of one optimizer


class Steps:
    """Several optimizers share a step; the next begins when a parameter comes up again.

    An optimizer that sits out a due step, as a GAN's generator may, is logged at its next update.
    """

    def __init__(self, options: Options, upcoming: int) -> None:
        self._options = options
        self.current: int | None = None
        self._moves_late = False
        self.restart(upcoming)

    def restart(self, upcoming: int) -> None:
        self.upcoming = upcoming  # the number that the next step gets, unless the user gives one
        self._foreseen, self.current = self.current, None  # the step as backward last saw it
        self.logged: set[int] | None = None  # parameters logged since the last due step
        self._round: Keys | set[int] = frozenset()  # parameters that have come up in this step
        self._numbered = self._overflowed = False
        self._active: set[Keys] = set()  # optimizers seen since the last due step
        self._owed: set[Keys] = set()

    def skip(self, keys: Keys) -> bool:
        """Notes an update that a loss scaler skips. True if it is the step's first."""
        self._join(keys)
        is_first, self._overflowed = not self._overflowed, True
        return is_first

    def begins(self, keys: Keys) -> bool:
        """Notes an update. True if it begins a step."""
        self._join(keys)
        began = (not self._numbered or self._options.step is not None) and self.advance()
        self._numbered = True
        if began and self.is_due():
            self.logged, self._owed, self._active = set(), self._active, set()
        self._active.add(keys)
        return began

    def claim(self, keys: Keys) -> bool:
        """Whether the update just noted is to be logged."""
        if self.logged is None or not self.logged.isdisjoint(keys):
            return False
        self.logged |= keys
        self._owed.discard(keys)
        return True

    def advance(self) -> bool:
        """Moves to the next step. False if the user's own step has not moved."""
        step = self.peek()
        self._moves_late |= self._foreseen not in (None, step)
        moved = step != self.current
        self.current, self.upcoming, self._foreseen = step, step + 1, None
        return moved

    def peek(self) -> int:
        return self.upcoming if self._options.step is None else int(self._options.step())

    def is_due(self) -> bool:
        return self.current is not None and self._options.is_due(self.current)

    def next_may_be_logged(self) -> bool:
        step = self.peek()
        if self._options.step is not None:
            # A user's counter may move between backward and the update, to anywhere.
            self._foreseen = step
            if self._moves_late or self.current is None:
                return True
        return self._options.is_due(step) or any(map(self._is_unlogged, self._owed))

    def _is_unlogged(self, keys: Keys) -> bool:
        return self.logged is not None and self.logged.isdisjoint(keys)

    def _join(self, keys: Keys) -> None:
        if self._round and self._round.isdisjoint(keys):
            if isinstance(self._round, frozenset):
                self._round = set(self._round)
            self._round |= keys
        else:
            self._round, self._numbered, self._overflowed = keys, False, False
