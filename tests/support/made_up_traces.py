"""Traces of a model of six layers, made from noise, for tests to plant trouble in."""

import numpy as np

from tests.support.logs import batch

NAMES = [f"{layer}.{part}" for layer in range(6) for part in ("weight", "bias")]


class MadeUp:
    """The loss falls from 3 to 0.5, and the norms are level."""

    def __init__(self, steps=400, seed=0, noise=0.15):
        self.rng = rng = np.random.default_rng(seed)
        self.at = np.arange(steps)
        wobble = noise * (rng.standard_normal((steps, 1)) + rng.standard_normal((steps, 12)) / 2)
        self.norms = np.tile([0.4, 0.1], 6) * np.exp(wobble)
        self.loss = (0.5 + 2.5 * np.exp(-self.at / 30)) * np.exp(0.05 * rng.standard_normal(steps))
        self.lr = np.full(steps, 1e-3)

    def ramp(self, start, length, factor):
        return factor ** np.clip((self.at - start) / length, 0, 1)

    def batch(self, **columns):
        return batch(self.norms, names=NAMES, **{"loss": self.loss, "lr": self.lr} | columns)
