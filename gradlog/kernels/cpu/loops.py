# mypy: disable-error-code="arg-type, call-arg, call-overload, var-annotated"
# Numba's stubs describe its types and intrinsics as Python sees them, not as compiled code does.
"""The compiled loops of the CPU kernel. They read raw memory and hold no GIL.

A span is a row (address, length, format). Each is read once, in blocks that stay in the L1 cache:
a vectorised pass finds slots and moments, then a scalar pass counts the slots.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import carray, float32, float64, int32, int64, types, uint16, uint32, uint64
from numba.extending import intrinsic

from gradlog.format.sketch import (
    FIRST_POSITIVE,
    FLOAT32_MAX,
    INF_SLOT,
    NAN_SLOT,
    SLOTS,
    ZERO_SLOT,
)

FLOAT32, FLOAT16, BFLOAT16, FLOAT64 = range(4)
FORMATS = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16, "float64": FLOAT64}
ITEM_BYTES = (4, 2, 2, 8)

BLOCK = 4096
# Neighbours count into different tables, so equal values do not wait on each other's store.
LANES = 4
# Tables exactly 16 kB apart would share cache sets.
STRIDE = SLOTS + 48
MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000

Array = Any  # a Numba array


def _compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def compile_function(function: Callable[..., Any]) -> Any:
        options.update(nogil=True, error_model="numpy")
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # a read-only install with no writable cache directory
            return numba.njit(**options)(function)

    return compile_function


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(int64), generate


def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def _bits_of(_: Any, value: Any) -> Any:
    return int32(float32), _bitcast


@intrinsic
def _value_of(_: Any, bits: Any) -> Any:
    return float32(int32), _bitcast


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, word = context.get_value_type(types.voidptr), ir.IntType(32)
        function = builder.module.declare_intrinsic(
            "llvm.prefetch", [pointer], ir.FunctionType(ir.VoidType(), [pointer, *[word] * 3])
        )
        builder.call(function, [builder.inttoptr(args[0], pointer), word(0), word(3), word(1)])

    return types.void(int64), generate


@_compiled(inline="always")
def _ordered(bits: Any) -> Any:
    """An integer that sorts as the float32 with these bits does; its own inverse."""
    return int32(bits ^ ((bits >> 31) & MAGNITUDE))


@_compiled(inline="always")
def _slot(bits: Any) -> Any:
    bucket = int32((_ordered(bits) >> 20) + FIRST_POSITIVE)
    return uint16(bucket if int32(bits & MAGNITUDE) else int32(ZERO_SLOT))


@_compiled()
def _as_float32(address: int, length: int, form: int, buffer: Array) -> Array:
    """The bits of a block of float32 or half values, widened into `buffer` if they are halves."""
    if form == FLOAT32:
        return carray(_pointer(address), length, int32)
    halves = carray(_pointer(address), length, uint16)
    if form == BFLOAT16:
        for i in range(length):
            buffer[i] = int32(halves[i]) << 16
    else:
        for i in range(length):
            magnitude = int32(halves[i] & 0x7FFF)
            bits = int32((magnitude << 13) + (112 << 23))
            subnormal = _bits_of(float32(magnitude) * float32(2.0**-24))
            bits = subnormal if magnitude < 0x400 else bits
            bits = int32(bits | INFINITY) if magnitude >= 0x7C00 else bits
            buffer[i] = bits | (int32(halves[i] & 0x8000) << 16)
    return buffer[:length]


@_compiled()
def _as_float64(address: int, length: int, form: int, buffer: Array, wide: Array) -> Array:
    if form == FLOAT64:
        return carray(_pointer(address), length, float64)
    bits = _as_float32(address, length, form, buffer)
    for i in range(length):
        wide[i] = _value_of(bits[i])
    return wide[:length]


@_compiled(fastmath={"reassoc", "contract"})
def _scan_finite(bits: Array, slots: Array, moments: Array) -> bool:
    """The fast pass. Returns False, with `moments` untouched, if a value is not finite."""
    low, high = int32(MAGNITUDE), int32(-MAGNITUDE)
    total = squares = 0.0
    for i in range(len(bits)):
        low, high = min(low, _ordered(bits[i])), max(high, _ordered(bits[i]))
        slots[i] = _slot(bits[i])
        value = float64(_value_of(bits[i]))
        total += value
        squares += value * value
    if high >= INFINITY or low < -INFINITY:
        return False
    moments[0] = min(moments[0], _value_of(_ordered(low)))
    moments[1] = max(moments[1], _value_of(_ordered(high)))
    moments[2] += total
    moments[3] += squares
    return True


@_compiled()
def _scan_any(values: Array, slots: Array, moments: Array) -> None:
    """The general pass, for float64 and for blocks that hold NaN or inf."""
    low, high, total, squares = moments[0], moments[1], 0.0, 0.0
    for i in range(len(values)):
        value = values[i]
        if not np.isfinite(value):
            slots[i] = NAN_SLOT if np.isnan(value) else INF_SLOT
            continue
        # Setting the last bit keeps a value too small for float32 from counting as zero.
        narrow = _bits_of(float32(min(max(value, -FLOAT32_MAX), FLOAT32_MAX)))
        slots[i] = _slot(int32(narrow | (value != 0)))
        low, high = min(low, value), max(high, value)
        total += value
        squares += value * value
    moments[0], moments[1] = low, high
    moments[2] += total
    moments[3] += squares


@_compiled()
def _count(slots: Array, length: int, tables: Array, upcoming: int, item_bytes: int) -> None:
    """Counts one block while the next, at `upcoming`, is fetched from memory."""
    differing = uint16(0)
    for i in range(length):
        differing = uint16(differing | (slots[i] ^ slots[0]))
    if not differing:
        tables[slots[0]] += length
        return
    for group in range(length // 16):
        _prefetch(upcoming + group * 16 * item_bytes)
        for i in range(16):
            slot = slots[uint64(group * 16 + i)]
            tables[uint64(slot + (i % LANES) * STRIDE)] += uint32(1)
    for i in range(length - length % 16, length):
        tables[slots[i]] += uint32(1)


@_compiled()
def sketch_spans(
    spans: Array, buckets: Array, counts: Array, tallies: Array, moments: Array
) -> int:
    """Fills the arguments of `sketch.from_occupied`. Returns how many buckets it wrote."""
    tables = np.zeros(LANES * STRIDE, np.uint32)
    slots = np.empty(BLOCK, np.uint16)
    buffer, wide = np.empty(BLOCK, np.int32), np.empty(BLOCK, np.float64)
    used = 0
    for row in range(len(spans)):
        address, length, form = spans[row, 0], spans[row, 1], spans[row, 2]
        item_bytes = ITEM_BYTES[form]
        own = moments[row]
        own[0], own[1], own[2], own[3] = np.inf, -np.inf, 0.0, 0.0
        for start in range(0, length, BLOCK):
            size, block = min(BLOCK, length - start), address + start * item_bytes
            if form == FLOAT64 or not _scan_finite(
                _as_float32(block, size, form, buffer), slots, own
            ):
                _scan_any(_as_float64(block, size, form, buffer, wide), slots, own)
            _count(slots, size, tables, block + BLOCK * item_bytes, item_bytes)
        whole = tables[:SLOTS]
        for lane in range(1, LANES):
            part = tables[lane * STRIDE : lane * STRIDE + SLOTS]
            for slot in range(SLOTS):
                whole[slot] += part[slot]
        for slot in range(INF_SLOT):
            if whole[slot]:
                buckets[used], counts[used] = slot, whole[slot]
                used += 1
        tallies[row, 0], tallies[row, 1] = used, length
        for slot in range(INF_SLOT, SLOTS):
            tallies[row, 2 + slot - INF_SLOT] = whole[slot]
        for slot in range(len(tables)):
            tables[slot] = 0
    return used


@_compiled()
def bin_spans(spans: Array, ranges: Array, counts: Array) -> None:
    """Counts each span into a row of equal-width bins, given as (low, width) in `ranges`."""
    bins = counts.shape[1]
    tables = np.zeros((4, bins + 1), np.uint32)
    places = np.empty(BLOCK, np.uint32)
    buffer, wide = np.empty(BLOCK, np.int32), np.empty(BLOCK, np.float64)
    for row in range(len(spans)):
        address, length, form = spans[row, 0], spans[row, 1], spans[row, 2]
        low, width = ranges[row, 0], ranges[row, 1]
        per_width = 1.0 / width
        for start in range(0, length, BLOCK):
            size = min(BLOCK, length - start)
            values = _as_float64(address + start * ITEM_BYTES[form], size, form, buffer, wide)
            for i in range(size):
                value = values[i]
                place = np.floor((value - low) * per_width)
                # Rounding can put a value one bin off the edges that are written.
                place -= 1.0 if value < place * width + low else 0.0
                place += 1.0 if value >= (place + 1.0) * width + low else 0.0
                place = place if place < bins - 1.0 else bins - 1.0
                place = place if place > 0.0 else 0.0
                places[i] = int32(place if abs(value) < np.inf else bins)
            if form == FLOAT64:
                _settle(values, places, low, width, bins)
            for i in range(size):
                tables[i & 3, places[i]] += uint32(1)
        for index in range(bins):
            counts[row, index] = tables[:, index].sum()
        tables[:] = 0


@_compiled()
def _settle(values: Array, places: Array, low: float, width: float, bins: int) -> None:
    """Searches for the bin of each float64 that rounding or overflow has misplaced."""
    for i in range(len(values)):
        value, place = values[i], int64(places[i])
        if place == bins or place * width + low <= value < (place + 1) * width + low:
            continue
        first, last = 0, bins - 1
        while first < last:
            middle = (first + last + 1) // 2
            if value >= middle * width + low:
                first = middle
            else:
                last = middle - 1
        places[i] = first


@_compiled()
def sum_squares(spans: Array) -> Array:
    totals = np.zeros(len(spans))
    buffer, wide = np.empty(BLOCK, np.int32), np.empty(BLOCK, np.float64)
    for row in range(len(spans)):
        address, length, form = spans[row, 0], spans[row, 1], spans[row, 2]
        for start in range(0, length, BLOCK):
            size = min(BLOCK, length - start)
            for value in _as_float64(address + start * ITEM_BYTES[form], size, form, buffer, wide):
                totals[row] += value * value
    return totals
