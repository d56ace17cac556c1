"""Picks a kernel that has proved itself on a device, for either framework."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gradlog.notices import warn


@dataclass(frozen=True)
class Choice:
    device: str
    name: str | None  # None if no kernel passed
    module: Any
    failures: dict[str, str]  # why each kernel that came first was passed over

    def kernel(self) -> Any:
        if self.name is None:
            raise RuntimeError(f"no kernel works on {self.device}: {self.reasons()}")
        return self.module

    def reasons(self) -> str:
        return "; ".join(f"the {name} kernel {why}" for name, why in self.failures.items())


def choose(
    framework: str,
    device: str,
    suitable: Sequence[str],
    forced: str | None,
    check: Callable[[str, Any], None],
) -> Choice:
    """Tries the forced kernel or else the first suitable one, then the operator kernel."""
    failures: dict[str, str] = {}
    for name in dict.fromkeys([forced or suitable[0], "ops"]):
        if name not in suitable:
            failures[name] = "was named in GRADLOG_KERNEL but cannot read this device"
            continue
        try:
            module = importlib.import_module(f"gradlog.kernels.{framework}_{name}")
            check(name, module)
        except Exception as error:
            failures[name] = f"failed its self-check ({type(error).__name__}: {error})"
            continue
        choice = Choice(device, name, module, failures)
        if failures:
            warn(
                f"on {device}, {choice.reasons()}. The slower operator kernel is used instead. "
                "`gradlog doctor` repeats the check."
            )
        return choice
    return Choice(device, None, None, failures)
