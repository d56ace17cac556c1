"""A gradient that is spread over contexts. It is added up a piece at a time, never whole."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from mxnet import nd

from gradlog.kernels.kernel import Array
from gradlog.kernels.ndarrays.arrays import size_of

PIECE = 1 << 20


class Sum:
    """Stands for the elementwise sum of dense arrays, in the context of the first."""

    def __init__(self, addends: Sequence[Array]) -> None:
        first = addends[0]
        self.addends = addends
        self.shape, self.dtype, self.context = first.shape, first.dtype, first.context
        self.ctx = self.context


class Adder:
    """Every piece goes through the same two buffers, so the engine cannot make them all at once."""

    def __init__(self) -> None:
        self._buffers = functools.cache(
            lambda context, dtype: [nd.empty(PIECE, context, dtype) for _ in range(2)]
        )

    def pieces(self, array: Array) -> Iterator[Array]:
        """The values as non-empty arrays. Each piece of a `Sum` overwrites the one before."""
        if isinstance(array, Sum):
            yield from self._add(array)
        elif size_of(array):
            yield array

    def _add(self, whole: Sum) -> Iterator[Array]:
        size = size_of(whole)
        flat = [addend.reshape(size) for addend in whole.addends] if size else []
        for start in range(0, size, PIECE):
            first, *others = (addend[start : start + PIECE] for addend in flat)
            total, fetched = (b[: len(first)] for b in self._buffers(whole.context, whole.dtype))
            first.copyto(total)
            for other in others:
                nd.elemwise_add(total, other.copyto(fetched), out=total)
            yield total
