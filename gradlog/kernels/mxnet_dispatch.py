"""Sketches any list of MXNet arrays: dense or sparse, in any number of contexts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import mxnet as mx
import numpy as np

from gradlog.format.sketch import Sketch, add_zeros, merge
from gradlog.kernels import Pending
from gradlog.kernels.mxnet_arrays import Array, size_of, stored, undisturbed
from gradlog.kernels.mxnet_choice import choice_for


def sketch(arrays: Sequence[Array], bins: int | None = None) -> Pending:
    """Starts one sketch per array. The arrays may be overwritten as soon as this returns."""
    with undisturbed():
        sizes = [size_of(array) for array in arrays]
        started = [
            (indices, choice_for(ctx).kernel().sketch([stored(arrays[i]) for i in indices], bins))
            for ctx, indices in _by_context(arrays).items()
        ]

    def finish() -> list[Sketch]:
        found = {i: s for indices, pending in started for i, s in zip(indices, pending())}
        return [
            add_zeros(found[i], size - found[i].count) if size else _empty(bins)
            for i, size in enumerate(sizes)
        ]

    return finish


def known_finite(arrays: Sequence[Array]) -> bool:
    """True if no value is NaN or inf; False if one is, or if telling would wait for a device."""
    with undisturbed():
        for context, indices in _by_context(arrays).items():
            all_finite = getattr(choice_for(context).kernel(), "all_finite", None)
            if all_finite is None or not all_finite([stored(arrays[i]) for i in indices]):
                return False
    return True


def _by_context(arrays: Sequence[Array]) -> dict[mx.Context, list[int]]:
    """Leaves out empty arrays, which most operators refuse."""
    indices: dict[mx.Context, list[int]] = {}
    for index, array in enumerate(arrays):
        if size_of(array):
            indices.setdefault(array.context, []).append(index)
    return indices


def _empty(bins: int | None) -> Sketch:
    return replace(merge([]), bins=None if bins is None else np.zeros(bins, np.int64))
