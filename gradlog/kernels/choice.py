"""Picks, for each device, a kernel that has passed its self-check there."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from gradlog.kernels.kernel import Kernel
from gradlog.notices import warn

KERNEL_NAMES = ("numba", "triton", "ops")


def forced_kernel() -> str | None:
    name = os.environ.get("GRADLOG_KERNEL") or None
    if name is not None and name not in KERNEL_NAMES:
        raise ValueError(f"GRADLOG_KERNEL must be one of {', '.join(KERNEL_NAMES)}; got {name!r}")
    return name


class NoKernel(RuntimeError):
    """No kernel has passed its self-check on a device."""


@dataclass(frozen=True)
class Choice:
    device: str
    name: str | None  # None if no kernel passed
    module: Kernel | None
    failures: dict[str, str]  # why each kernel that came first was passed over

    def kernel(self) -> Kernel:
        if self.module is None:
            raise NoKernel(f"no kernel works on {self.device}: {self.reasons()}")
        return self.module

    def reasons(self) -> str:
        return "; ".join(f"the {name} kernel {why}" for name, why in self.failures.items())


class Chooser:
    """Takes no lock. Threads that come at once each run the check, and the first answer is kept."""

    def __init__(
        self,
        suitable: Callable[[Hashable], Sequence[str]],
        checked: Callable[[str, Hashable], Kernel],
    ) -> None:
        """`suitable` names a device's kernels, best first. `checked` loads one, or raises."""
        self._suitable, self._checked = suitable, checked
        self._choices: dict[tuple[Hashable, str | None], Choice] = {}
        self._choosing: set[int] = set()

    def choice_for(self, device: Hashable) -> Choice:
        forced = forced_kernel()
        if known := self._choices.get((device, forced)):
            return known
        thread = threading.get_ident()
        if thread in self._choosing:
            # A signal handler has interrupted the check, so a compiler may be half imported.
            return self._choose(device, "ops")
        try:
            self._choosing.add(thread)
            choice = self._choose(device, forced)
            kept = self._choices.setdefault((device, forced), choice)
        finally:
            self._choosing.discard(thread)
        if kept is choice and choice.name and choice.failures:
            warn(
                f"on {device}, {choice.reasons()}. The slower operator kernel is used instead. "
                "`gradlog doctor` repeats the check."
            )
        return kept

    def forget(self) -> None:
        """Makes the next read of each device repeat the check."""
        self._choices.clear()

    def _choose(self, device: Hashable, forced: str | None) -> Choice:
        """Tries the forced kernel or else the best suitable one, then the operator kernel."""
        suitable = self._suitable(device)
        failures: dict[str, str] = {}
        for name in dict.fromkeys([forced or suitable[0], "ops"]):
            if name not in suitable:
                failures[name] = "was named in GRADLOG_KERNEL but cannot read this device"
                continue
            try:
                return Choice(str(device), name, self._checked(name, device), failures)
            except Exception as error:
                failures[name] = f"failed its self-check ({type(error).__name__}: {error})"
        return Choice(str(device), None, None, failures)
