"""A gradient that is spread over contexts. It is added up a piece at a time, never whole."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from mxnet import nd

from gradlog.kernels.mxnet_arrays import Array, Group, size_of

PIECE = 1 << 20


class Sum:
    """Stands for the elementwise sum of dense arrays, in the context of the first."""

    def __init__(self, addends: Sequence[Array]) -> None:
        first = addends[0]
        self.addends = addends
        self.shape, self.dtype, self.context = first.shape, first.dtype, first.context


class Adder:
    """Every piece goes through the same two buffers, so the engine cannot make them all at once."""

    def __init__(self) -> None:
        self._buffers = functools.cache(
            lambda context, dtype: [nd.empty(PIECE, context, dtype) for _ in range(2)]
        )

    def pieces(self, group: Group) -> Iterator[tuple[Array, bool]]:
        """A group's values as arrays, and for each whether the next one overwrites it."""
        for array in group:
            if isinstance(array, Sum):
                yield from ((piece, True) for piece in self._add(array))
            else:
                yield array, False

    def _add(self, whole: Sum) -> Iterator[Array]:
        size = size_of(whole)
        flat = [addend.reshape(size) for addend in whole.addends]
        for start in range(0, size, PIECE):
            first, *others = (addend[start : start + PIECE] for addend in flat)
            total, fetched = (b[: len(first)] for b in self._buffers(whole.context, whole.dtype))
            first.copyto(total)
            for other in others:
                nd.elemwise_add(total, other.copyto(fetched), out=total)
            yield total
