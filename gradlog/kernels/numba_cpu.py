"""The CPU kernel of both frameworks: shares spans of host memory among threads."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradlog.format.sketch import SLOTS, Ints, Sketch, bin_width, from_occupied, merge
from gradlog.kernels import numba_loops

# Below this many elements a thread costs more than it saves.
MIN_SHARE = 1 << 18
MAX_THREADS = 32

Result = TypeVar("Result")


class Span(NamedTuple):
    """Fewer than 2**31 contiguous values that belong to the tensor numbered `owner`."""

    owner: int
    address: int
    length: int
    dtype: str


# Makes the batches afresh. The memory of a batch stays valid until the next one is asked for.
Batches = Callable[[], Iterable[Sequence[Span]]]


def sketch(batches: Batches, owners: int, bins: int | None, threads: int) -> list[Sketch]:
    parts: list[list[Sketch]] = [[] for _ in range(owners)]
    for batch in batches():
        for share, sketches in _in_threads(_sketch_share, batch, threads):
            for owner, part in zip(share[:, 3].tolist(), sketches):
                parts[owner].append(part)
    wholes = [merge(own) for own in parts]
    if bins is not None:
        _add_bins(batches, wholes, bins, threads)
    return wholes


def all_finite(batches: Batches, threads: int) -> bool:
    return all(
        finite
        for batch in batches()
        for _, finite in _in_threads(numba_loops.spans_are_finite, batch, threads)
    )


def _sketch_share(share: Ints) -> list[Sketch]:
    most = int(np.minimum(share[:, 1], SLOTS).sum())
    buckets, counts = np.empty(most, np.int64), np.empty(most, np.int64)
    tallies, moments = np.empty((len(share), 5), np.int64), np.empty((len(share), 4))
    used = numba_loops.sketch_spans(share, buckets, counts, tallies, moments)
    return from_occupied(buckets[:used].copy(), counts[:used].copy(), tallies, moments)


def _add_bins(batches: Batches, sketches: list[Sketch], bins: int, threads: int) -> None:
    ranges = np.array([(s.min, bin_width(s.min, s.max, bins)) for s in sketches])
    totals = np.zeros((len(sketches), bins), np.int64)

    def bin_share(share: Ints) -> Ints:
        counts = np.empty((len(share), bins), np.int64)
        numba_loops.bin_spans(share, ranges[share[:, 3]], counts)
        return counts

    for batch in batches():
        for share, counts in _in_threads(bin_share, batch, threads):
            for owner, row in zip(share[:, 3].tolist(), counts):
                totals[owner] += row
    for whole, row in zip(sketches, totals):
        whole.bins = row


def _in_threads(
    work: Callable[[Ints], Result], spans: Sequence[Span], threads: int
) -> list[tuple[Ints, Result]]:
    own, *others = _shares(spans, threads)
    futures: list[Any] = []
    try:
        futures += (_pool(os.getpid()).submit(work, share) for share in others)
    except RuntimeError:  # no new threads once the interpreter is exiting
        wait(futures)
        return [(share, work(share)) for share in (own, *others)]
    try:
        first = work(own)
    finally:
        wait(futures)  # even on Ctrl-C: the memory they read may be freed once we return
    return [(own, first), *((share, future.result()) for share, future in zip(others, futures))]


def _shares(spans: Sequence[Span], threads: int) -> list[Ints]:
    """Rows of (address, length, format, owner), cut so that each thread has as many values."""
    total = sum(span.length for span in spans)
    size = -(-total // max(1, min(threads, MAX_THREADS, total // MIN_SHARE)))
    shares: list[list[tuple[int, int, int, int]]] = [[]]
    room = size
    for owner, address, length, dtype in spans:
        form = numba_loops.FORMATS[dtype]
        while length > room:
            shares[-1].append((address, room, form, owner))
            address, length = address + room * numba_loops.ITEM_BYTES[form], length - room
            shares.append([])
            room = size
        shares[-1].append((address, length, form, owner))
        room -= length
    return [np.array(share, np.int64).reshape(-1, 4) for share in shares]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process, since a forked child inherits no threads."""
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="gradlog-kernel")
