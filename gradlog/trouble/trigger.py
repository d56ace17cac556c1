"""Says on the training thread that an update is worth a full record."""

from __future__ import annotations

import math

import numpy as np

from gradlog.format.sketch import Floats
from gradlog.trouble.past import TENSOR_USES, NormPast, TensorPast, Window

# The global norm jumps at this share of a spike's height, so that every spike gets its record.
OF_BAR = 0.75
# One tensor jumps at this many times its recent peak.
TENSOR_JUMP = 10
# It must then be this share of the usual global norm, which rounding noise is not.
TENSOR_SHARE = 1e-3
# The loss jumps by this many times its recent spread, once it has `LOSS_START` values.
LOSS_SPREADS = 5
LOSS_START = 10
# The jump is also these shares of its usual size and of its starting size.
OF_USUAL_LOSS, OF_STARTING_LOSS = 0.25, 0.1


class JumpTrigger:
    """`norms` has a finite norm for each tensor, 0 if it has none. `loss` is NaN for none."""

    def __init__(self, tensors: int) -> None:
        self._norm, self._tensors, self._losses = NormPast(), TensorPast(tensors), Window()
        self._loss_bar, self._starting_loss = math.inf, 0.0

    def is_jump(self, norms: Floats, loss: float) -> bool:
        """Whether the global norm, one tensor or the loss has jumped against its recent past."""
        if loss > self._loss_bar:
            return True
        past = self._tensors
        # A tensor that has just joined, by unfreezing or in its turn, has not jumped.
        if _joint(norms * (past.uses > 0)) >= OF_BAR * self._norm.bar:
            return True
        jumped = norms / TENSOR_JUMP > past.peaks
        if not jumped.any():
            return False
        matters = norms >= TENSOR_SHARE * self._norm.usual
        return bool((jumped & matters & (past.uses >= TENSOR_USES)).any())

    def learn(self, norms: Floats, loss: float) -> None:
        self._norm.learn(_joint(norms))
        self._tensors.learn(norms, norms > 0, 1)
        if not math.isfinite(loss):
            return
        self._losses.add(float(loss))
        if len(self._losses) >= LOSS_START:
            low, usual, high = self._losses.levels()
            if len(self._losses) == LOSS_START:
                self._starting_loss = abs(usual)
            self._loss_bar = usual + max(
                LOSS_SPREADS * (high - low),
                OF_USUAL_LOSS * abs(usual),
                OF_STARTING_LOSS * self._starting_loss,
            )


def _joint(norms: Floats) -> float:
    # Unlike `dot`, this never warns of an overflow and never wakes other threads.
    return math.sqrt(np.einsum("i,i", norms, norms))
