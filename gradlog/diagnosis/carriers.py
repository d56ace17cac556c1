"""Which tensors carry a rise of the gradient norm, and where it began."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradlog.format.names import layer_numbers, layer_of
from gradlog.format.sketch import Floats
from gradlog.wording import percent

# A tensor has risen at this many times its usual norm. On a log scale, it must also have come half
# as far as the tensor that carries most.
RISEN = 3
# A rise has spread through some layers if more than this share of them rose.
SPREAD = 0.5
# A rise that has spread toward the input began in its last layer, if that carries this share.
SOURCE_SHARE = 0.1
# At most this many tensors are listed with their shares, and none below `SMALLEST_SHARE`.
MOST_LISTED, SMALLEST_SHARE = 3, 0.02


_SHARE = "share/"


class Carriers(NamedTuple):
    name: str  # the one that carries most
    source: str  # where it began; the first of them if it is everywhere
    tensors: tuple[str, ...]  # all that rose, in model order
    shares: dict[str, float]  # of the rise in the squared norm, largest first
    everywhere: bool

    @property
    def sentence(self) -> str:
        parts = ", ".join(f"{name} ({percent(share)})" for name, share in self.shares.items())
        if self.everywhere:
            return f"Gradients rose from the first layer to the last, most in {parts}."
        if layer_of(self.source) == layer_of(self.name):
            return f"The gradient's rise is in {parts}."
        return (
            f"The gradient's rise is in {parts}. It probably began at {self.source}, since no "
            "later layer has it."
        )

    @property
    def evidence(self) -> dict[str, float]:
        return {_SHARE + name: share for name, share in self.shares.items()}


def shares_in(evidence: Mapping[str, float]) -> dict[str, float]:
    """The inverse of `Carriers.evidence`."""
    return {key.removeprefix(_SHARE): evidence[key] for key in evidence if key.startswith(_SHARE)}


def carriers(names: Sequence[str], norms: Floats, usual: Floats) -> Carriers:
    """A tensor without a positive `usual` norm has no past to rise from, and is left out."""
    judged = (usual > 0) & (norms > 0)
    if not (judged & (norms > usual)).any():
        judged, usual = norms >= 0, np.zeros(len(norms))
    with np.errstate(all="ignore"):
        top = norms[judged].max()
        excess = np.where(judged & (norms > usual), (norms / top) ** 2 - (usual / top) ** 2, 0.0)
        shares, rises = np.nan_to_num(excess / excess.sum()), norms / usual
    leader = int(shares.argmax())
    risen = judged & (rises >= max(RISEN, np.sqrt(rises[leader])))
    risen[leader] = True

    layers = layer_numbers(names)
    present, reached = np.unique(layers[judged]), np.unique(layers[risen])
    spread = reached[0] == present[0] and len(reached) > SPREAD * (present <= reached[-1]).sum()
    everywhere = bool(spread and reached[-1] == present[-1])
    in_last = np.where(risen & (layers == reached[-1]), shares, 0.0)
    if everywhere:
        source = int(risen.argmax())
    elif spread and in_last.sum() >= SOURCE_SHARE:
        # Backward hands a rise on toward the input, so it began in the last layer that has it.
        source = int(in_last.argmax())
    else:
        source = leader
    largest = np.argsort(-shares, kind="stable")[:MOST_LISTED].tolist()
    listed = [at for at in largest if at == leader or shares[at] >= SMALLEST_SHARE]
    return Carriers(
        names[leader],
        names[source],
        tuple(names[at] for at in np.flatnonzero(risen).tolist()),
        {names[at]: float(shares[at]) for at in listed},
        everywhere and len(present) > 1,
    )
