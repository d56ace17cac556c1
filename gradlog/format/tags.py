"""The families of tags that TensorBoard's own tabs show. docs/format.md lists their tags."""

from __future__ import annotations

HISTOGRAMS = frozenset({"gradients", "weights", "activation_gradients"})
# The loss and the norm, and all the scalars under `gradlog/`.
OVERVIEW, DETAILS = "overview", "gradlog"
FAMILIES = (
    "gradients",
    "weights",
    "activation_gradients",
    "update_ratio",
    OVERVIEW,
    DETAILS,
    "grad_norm",
)
# Scalars opens only its first two groups, and ours sort before "loss". A small screen has room
# for one row of two cards above the user's own.
DEFAULT_FAMILIES = frozenset(FAMILIES) - {DETAILS, "grad_norm"}


def scope_of(model: str | None, rank: int | None) -> str:
    """The ending of a scalar that is about a whole model."""
    return (f"/{model}" if model else "") + (f"/rank{rank}" if rank is not None else "")
