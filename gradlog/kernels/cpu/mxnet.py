"""Hands the memory of MXNet CPU arrays to the Numba kernel."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator

import numpy as np
from mxnet.base import _LIB, check_call

from gradlog.format.sketch import Floats, Ints
from gradlog.format.table import Table
from gradlog.kernels.cpu import loops, spans
from gradlog.kernels.future import Future
from gradlog.kernels.kernel import Array, Parts
from gradlog.kernels.ndarrays.arrays import dtype_name, size_of
from gradlog.kernels.ndarrays.sums import Adder


def sketch(parts: Parts, bins: int | None) -> Future[Table]:
    return Future.of(spans.sketch(lambda: _batches(parts), parts.rows, bins, thread_count()))


def norms(parts: Parts) -> Future[Floats]:
    return Future.of(spans.norms(lambda: _batches(parts), parts.rows, thread_count()))


def _batches(parts: Parts) -> Iterator[Ints]:
    """A batch ends at each copy, so that only one is held at a time."""
    adder = Adder()
    batch: list[int] = []
    for owner, whole in zip(parts.owners.tolist(), parts.arrays):
        for piece in adder.pieces(whole):
            array, dtype = _readable(piece)
            batch += address_of(array), size_of(array), loops.FORMATS[dtype], owner
            if array is not whole:
                yield np.array(batch).reshape(-1, 4)
                batch = []
    if batch:
        yield np.array(batch).reshape(-1, 4)


def _readable(array: Array) -> tuple[Array, str]:
    dtype = dtype_name(array)
    return (array, dtype) if dtype in loops.FORMATS else (array.astype("float64"), "float64")


def address_of(array: Array) -> int:
    """Private API: MXNet's C API, since every public way to read an array copies it.

    The call also puts an array that is in one of MKLDNN's padded layouts back in the plain one.
    """
    array.wait_to_read()
    address = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    assert address.value is not None
    return address.value


def thread_count() -> int:
    """Private API: asks the OpenMP runtime that MXNet is linked to, since MXNet has no getter."""
    threads = int(_LIB.omp_get_max_threads()) if hasattr(_LIB, "omp_get_max_threads") else 1
    return min(threads, int(os.environ.get("MXNET_OMP_MAX_THREADS") or threads))
