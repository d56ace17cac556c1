"""Says on the training thread that an update is worth a full record."""

from __future__ import annotations

import math

import numpy as np

from gradlog.diagnosis.past import (
    JUMP,
    REGULAR,
    TENSOR_JUMP,
    TENSOR_SHARE,
    TENSOR_USES,
    NormPast,
    TensorPast,
    Window,
)
from gradlog.format.sketch import Floats

# The loss jumps by this many times its recent spread.
LOSS_SPREADS = 5
# It is judged once it has this many values.
LOSS_START = 10
# The jump is also these shares of its usual size and of its starting size.
OF_USUAL_LOSS, OF_STARTING_LOSS = 0.25, 0.25
_FEW = 4096


class JumpTrigger:
    """`norms` has a finite norm for each tensor, 0 if it has none. `loss` is NaN for none.

    It keeps the same past as the rule on spikes and has lower bars, so every spike is a jump.
    """

    def __init__(self, tensors: int) -> None:
        self._norm, self._tensors, self._losses = NormPast(), TensorPast(tensors), Window()
        self._loss_bar, self._starting_loss = math.inf, 0.0

    def is_jump(self, norms: Floats, loss: float) -> bool:
        """Whether the global norm, one tensor or the loss has jumped against its recent past."""
        if loss > self._loss_bar:
            return True
        past, bar = self._tensors, JUMP * self._norm.bar
        if _joint(norms) >= bar and _joint(norms * (past.uses >= REGULAR * past.rows)) >= bar:
            return True
        lowered = norms / TENSOR_JUMP
        if not np.count_nonzero(lowered > past.older_peaks):
            return False
        jumped, matters = lowered > past.peaks, norms >= TENSOR_SHARE * self._norm.usual
        return bool((jumped & matters & (past.uses >= TENSOR_USES)).any())

    def learn(self, norms: Floats, loss: float) -> None:
        self._norm.learn(_joint(norms))
        self._tensors.learn(norms, np.sign(norms), 1)
        if math.isfinite(loss) and (seen := self._losses.add(float(loss))) >= LOSS_START:
            low, usual, high = self._losses.levels()
            if seen == LOSS_START:
                self._starting_loss = abs(usual)
            self._loss_bar = usual + max(
                LOSS_SPREADS * (high - low),
                OF_USUAL_LOSS * abs(usual),
                OF_STARTING_LOSS * self._starting_loss,
            )


def _joint(norms: Floats) -> float:
    # This never warns of an overflow. Over so few values it wakes no other thread.
    joint = math.sqrt(
        np.vdot(norms, norms) if len(norms) < _FEW else np.einsum("i,i", norms, norms)
    )
    return joint if 1e-150 < joint < math.inf else math.hypot(*norms.tolist())
