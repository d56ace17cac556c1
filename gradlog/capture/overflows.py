"""Counts the updates that a loss scaler skips."""

from __future__ import annotations

from gradlog.capture.source import Scaling, Tensor


def is_handled(overflow: float, loss_scale: float) -> bool:
    """An overflow is routine until the scale has fallen below 1: then the scale is not to blame."""
    return overflow != 0 and loss_scale >= 1


class Overflows:
    def __init__(self, count: int = 0) -> None:
        self.on_host = count
        self.on_device: float | Tensor = 0.0

    def skips(self, scaling: Scaling) -> bool:
        """True if it is known, without a wait, that the scaler skips this update.

        A flag that is still on its device is counted there.
        """
        if not isinstance(scaling.overflow, float):
            self.on_device = (scaling.overflow > 0) + self.on_device
            return False
        return bool(scaling.overflow) and is_handled(scaling.overflow, float(scaling.loss_scale))

    def total(self) -> int:
        """Waits for the device."""
        return self.on_host + int(self.on_device)
