"""Hands the memory of MXNet CPU arrays to the Numba kernel."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence

import numpy as np
from mxnet.base import _LIB, check_call

from gradlog.kernels import Pending, numba_cpu, numba_loops
from gradlog.kernels.mxnet_arrays import Array, Group, dtype_name, size_of
from gradlog.kernels.mxnet_sums import Adder

MAX_SPAN = 1 << 30
MAX_SPANS = 256  # per batch


def sketch(groups: Sequence[Group], bins: int | None) -> Pending:
    sketches = numba_cpu.sketch(lambda: _batches(groups), len(groups), bins, thread_count())
    return lambda: sketches


def all_finite(groups: Sequence[Group]) -> bool:
    return numba_cpu.all_finite(lambda: _batches(groups), thread_count())


def _batches(groups: Sequence[Group]) -> Iterator[list[numba_cpu.Span]]:
    adder = Adder()
    spans: list[numba_cpu.Span] = []
    kept_alive = []
    for owner, group in enumerate(groups):
        for piece, is_overwritten in adder.pieces(group):
            array, dtype = _readable(piece)
            kept_alive.append(array)
            address, size = address_of(array), size_of(array)
            item_bytes = np.dtype(array.dtype).itemsize
            spans += (
                numba_cpu.Span(owner, address + at * item_bytes, min(MAX_SPAN, size - at), dtype)
                for at in range(0, size, MAX_SPAN)
            )
            if is_overwritten or len(spans) >= MAX_SPANS:
                yield spans
                spans, kept_alive = [], []
    if spans:
        yield spans


def _readable(array: Array) -> tuple[Array, str]:
    dtype = dtype_name(array)
    return (array, dtype) if dtype in numba_loops.FORMATS else (array.astype("float64"), "float64")


def address_of(array: Array) -> int:
    """Uses MXNet's C API, since every public way to read an array copies it.

    The call also puts an array that is in one of MKLDNN's padded layouts back in the plain one.
    """
    array.wait_to_read()
    address = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    assert address.value is not None
    return address.value


def thread_count() -> int:
    """Asks the OpenMP runtime that MXNet is linked to, since MXNet has no getter of its own."""
    threads = int(_LIB.omp_get_max_threads()) if hasattr(_LIB, "omp_get_max_threads") else 1
    return min(threads, int(os.environ.get("MXNET_OMP_MAX_THREADS") or threads))
