"""The trace, which has a row for each update, and its packed form in batches.

docs/format.md is the specification.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
import struct
import zlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlog.format import wire
from gradlog.format.framing import frame
from gradlog.format.rewinds import Rewinds
from gradlog.format.sketch import Floats, Ints
from gradlog.format.tags import scope_of
from gradlog.format.unpack import Unreadable, inflate

TRACE_TAG = "gradlog/trace"
TRACE_VERSION = 2

# The norm of a tensor that had no gradient in an update.
MISSING = -1.0

# A loss scaler or the loop itself made no update from these gradients.
SKIPPED = 1
# The attempt took no step number, so it carries that of the next update.
UNNUMBERED = 2
# Without this bit, the loss is NaN because there was none.
HAS_LOSS = 4
# The loss is the writing rank's, and other ranks trained too.
ONE_RANK = 8
# The option `skip` left the update out, for one of these reasons.
AS_NONFINITE, AS_SPIKE = 16, 32
LEFT_OUT = AS_NONFINITE | AS_SPIKE
# Backward starts from a loss for each sample, as is usual in Gluon, so the loss is their sum.
SUMMED = 64

ROW = np.dtype(
    [(name, "<i8") for name in ("step", "part", "overflows")]
    + [("flags", "u1")]
    + [(name, "<f8") for name in ("wall_time", "loss", "loss_scale")]
    + [("clip", "<f4"), ("weight", "<f8"), ("batch", "<i8")]
    + [(name, "<f8") for name in ("batch_size", "input_absmax", "float_absmax")]
)
# The fields that version 2 added, each with its value where it was not measured.
UNMEASURED = {name: 0 if name == "batch" else math.nan for name in (ROW.names or ())[-5:]}
# Each version of a row has the fields of the one before it, and more at its end.
_ROWS = {1: np.dtype(ROW.descr[: -len(UNMEASURED)]), 2: ROW}
NORM_BYTES = 3

# The version and the key of the names. The compressed section and the norms follow.
_HEADER = struct.Struct("<B4s")
# The compressed section opens with its numbers of rows, of parameter groups and of name bytes.
_COUNTS = struct.Struct("<3I")
_RAW_DEFLATE = -15
# The names are in the first batches that use them, and again after this many rows without them.
_FIRST_COPIES, _ROWS_BETWEEN_COPIES = 2, 48
_MOST_SOURCES = 64


@dataclass(frozen=True, eq=False)
class TraceBatch:
    """Consecutive updates of one model on one rank. Each array has a row for each update.

    A later row with the same model, rank, step, part and `UNNUMBERED` bit replaces an earlier one.
    """

    model: str | None
    rank: int | None
    names: tuple[str, ...]
    steps: Ints
    parts: Ints  # counts the updates that share a step, from 0
    wall_times: Floats
    flags: NDArray[np.integer]
    norms: Floats  # by names, before clipping: NaN or inf if not finite, or MISSING
    clip: Floats  # NaN if unknown
    loss: Floats
    loss_scale: Floats
    overflows: Ints
    lr: Floats  # by parameter groups
    weight: Floats | float = math.nan  # the norm of one tensor's weights after the update
    batch: Ints | int = 0  # a digest of the model's inputs; 0 if they were not seen
    batch_size: Floats | float = math.nan  # their rows, over all passes
    # Their largest magnitude, and that of the floating-point ones. NaN too if they hold one.
    input_absmax: Floats | float = math.nan
    float_absmax: Floats | float = math.nan


class Source(NamedTuple):
    """What the columns of a batch's norms are."""

    model: str | None
    rank: int | None
    names: tuple[str, ...]


class UnpackedBatch(NamedTuple):
    key: bytes
    source: Source | None  # None if it must come from another batch with the same key
    rows: NDArray[Any]  # of ROW
    lr: Floats
    packed_norms: memoryview  # for `unpack_norms`; it ends the packed batch


def global_norms(norms: Floats) -> Floats:
    """Each row's norm over the tensors that have a gradient: NaN or inf if any of them is."""
    present = np.maximum(norms, 0.0)
    with np.errstate(all="ignore"):
        totals: Floats = np.sqrt(np.einsum("ij,ij->i", present, present))
        # Squares leave the range of float64 long before the norms do.
        if (extreme := (totals == np.inf) | (totals < 1e-150)).any():
            totals[extreme] = np.hypot.reduce(present[extreme], axis=1, initial=0.0)
    return totals


class _Stream:
    """What an encoder remembers of one source."""

    def __init__(self, source: Source) -> None:
        self.described = json.dumps(source._asdict(), separators=(",", ":")).encode()
        self.key = _key(self.described)
        self.copies = self.rows_since_copy = 0

    def names_for(self, rows: int) -> bytes:
        self.rows_since_copy += rows
        if self.copies >= _FIRST_COPIES and self.rows_since_copy < _ROWS_BETWEEN_COPIES:
            return b""
        self.copies, self.rows_since_copy = self.copies + 1, 0
        return self.described


class TraceEncoder:
    """Use one for all the batches that go to a run, from one thread at a time."""

    def __init__(self, may_have_points: bool = False, draws_clip: bool = False) -> None:
        """`may_have_points` if an earlier logger may have written the stock scalars."""
        self._draws_clip = draws_clip
        self._stream = functools.lru_cache(_MOST_SOURCES)(_Stream)
        self._last_drawn: dict[str, int] = {}
        self._rewinds = defaultdict[str, Rewinds](lambda: Rewinds(may_have_points))

    def encode(self, batch: TraceBatch, scalars: bool) -> bytes:
        """The framed events of one batch, with stock scalars for each step if `scalars` is set."""
        if not len(batch.steps):
            return b""
        steps, times = batch.steps.tolist(), batch.wall_times.tolist()
        scope = scope_of(batch.model, batch.rank)
        packed = _pack(batch, self._stream(Source(batch.model, batch.rank, batch.names)))
        drawn, last = self._scalars(batch, scope) if scalars else {}, len(steps) - 1
        # The last row's scalars share the batch's event, which keeps a batch of one row small.
        values = drawn | {last: [wire.tensor_value(TRACE_TAG, packed), *drawn.get(last, [])]}
        rewinds, events = self._rewinds[scope], []
        for row, own in values.items():
            event = wire.summary_event(times[row], steps[row], own)
            events.append(
                rewinds.announced(times[row], steps[row], event) if row in drawn else event
            )
        return b"".join(events)

    def _scalars(self, batch: TraceBatch, scope: str) -> dict[int, list[bytes]]:
        """The summary values by row, for the first update of each step."""
        firsts = np.flatnonzero((batch.parts == 0) & (batch.flags & UNNUMBERED == 0))
        steps = batch.steps[firsts].tolist()
        before = [self._last_drawn.get(scope), *steps]
        rows = [row for row, step, last in zip(firsts.tolist(), steps, before) if step != last]
        if steps:
            self._last_drawn[scope] = steps[-1]
        totals = np.where((batch.norms != MISSING).any(axis=1), global_norms(batch.norms), np.nan)
        columns = {_loss_tag(batch): batch.loss, "gradlog/norm_before_clipping": totals}
        if self._draws_clip:
            columns["gradlog/clip"] = batch.clip
        numbers = np.column_stack(list(columns.values())).tolist()
        return {
            row: [
                wire.scalar_value(tag + scope, number)
                for tag, number in zip(columns, numbers[row])
                if math.isfinite(number)
            ]
            for row in rows
            if any(map(math.isfinite, numbers[row]))
        }


def _loss_tag(batch: TraceBatch) -> str:
    """It says why this loss may differ from the one that the user draws."""
    summed = "_summed_over_batch" if (batch.flags & SUMMED).any() else ""
    one_rank = "_of_one_rank" if batch.rank is None and (batch.flags & ONE_RANK).any() else ""
    return f"gradlog/loss{summed}{one_rank}"


def _key(described: bytes) -> bytes:
    return hashlib.blake2b(described, digest_size=4).digest()


def _pack(batch: TraceBatch, stream: _Stream) -> bytes:
    count = len(batch.steps)
    if batch.norms.shape != (count, len(batch.names)) or len(batch.lr) != count:
        raise ValueError(f"the arrays do not fit {count} rows of {len(batch.names)} tensors")
    rows = np.empty(count, ROW)
    # The event gives the last row's step and time, and what is left compresses well.
    rows["step"] = batch.steps - batch.steps[-1]
    rows["wall_time"] = batch.wall_times - batch.wall_times[-1]
    rows["part"], rows["overflows"], rows["flags"] = batch.parts, batch.overflows, batch.flags
    with np.errstate(over="ignore"):
        rows["loss"], rows["loss_scale"], rows["clip"] = batch.loss, batch.loss_scale, batch.clip
    for name in UNMEASURED:
        rows[name] = getattr(batch, name)
    described = stream.names_for(count)
    counts = _COUNTS.pack(count, batch.lr.shape[1], len(described))
    section = b"".join([counts, rows.tobytes(), batch.lr.astype("<f8").tobytes(), described])
    return _HEADER.pack(TRACE_VERSION, stream.key) + _deflated(section) + _pack_norms(batch.norms)


def as_read(batch: TraceBatch) -> UnpackedBatch:
    """The batch as the reader of a log would get it."""
    packed = _pack(batch, _Stream(Source(batch.model, batch.rank, batch.names)))
    return unpack_batch(int(batch.steps[-1]), float(batch.wall_times[-1]), packed)


def _deflated(section: bytes) -> bytes:
    deflater = zlib.compressobj(wbits=_RAW_DEFLATE)
    return deflater.compress(section) + deflater.flush()


def key_of(content: memoryview) -> bytes:
    """This and the next two functions take batches that this process made, and check nothing."""
    return bytes(_HEADER.unpack_from(content)[1])


def names_in(content: memoryview) -> bytes:
    """Empty if the batch leaves them to another."""
    section = zlib.decompressobj(_RAW_DEFLATE).decompress(content[_HEADER.size :])
    return section[len(section) - _COUNTS.unpack_from(section)[2] :]


def with_names(event: bytes, batch: wire.PackedRecord, names: bytes) -> bytes:
    """The framed event, whose first value is `batch`, with these names in that."""
    inflater = zlib.decompressobj(_RAW_DEFLATE)
    section = inflater.decompress(batch.content[_HEADER.size :])
    count, groups, name_bytes = _COUNTS.unpack_from(section)
    if name_bytes:
        return frame([event])
    section = _COUNTS.pack(count, groups, len(names)) + section[_COUNTS.size :] + names
    packed = bytes(batch.content[: _HEADER.size]) + _deflated(section) + inflater.unused_data
    scalars_at = len(wire.tensor_value(TRACE_TAG, bytes(batch.content)))
    scalars = bytes(wire.field(memoryview(event), 5)[scalars_at:])
    values = [wire.tensor_value(TRACE_TAG, packed), scalars]
    return wire.summary_event(batch.wall_time, batch.step, values)


def _pack_norms(norms: Floats) -> bytes:
    """The top three bytes of each float64, rounded: its whole range, to one part in 8,192."""
    # Rounding could carry out of a NaN's payload, or turn the largest numbers into inf.
    usual = np.where(np.isnan(norms), np.nan, norms)
    usual[np.isfinite(norms) & (norms > 1e308)] = 1e308
    bits = np.ascontiguousarray(usual, "<f8").view("<u8") + np.uint64(1 << 39)
    return bytes(bits.view(np.uint8).reshape(-1, 8)[:, -NORM_BYTES:].tobytes())


def unpack_norms(packed: bytes | bytearray | memoryview, rows: int) -> Floats:
    wide = np.zeros((len(packed) // NORM_BYTES, 8), np.uint8)
    narrow = np.frombuffer(packed, np.uint8)
    for byte in range(NORM_BYTES):
        wide[:, byte - NORM_BYTES] = narrow[byte::NORM_BYTES]
    return wide.view("<f8").reshape(rows, len(wide) // rows)


def unpack_batch(step: int, wall_time: float, content: bytes | memoryview) -> UnpackedBatch:
    """Raises Unreadable with the reason if the batch is malformed, too large or too new."""
    try:
        return _unpack(step, wall_time, memoryview(content))
    except (ValueError, TypeError, LookupError, OverflowError, struct.error, zlib.error) as error:
        raise Unreadable(f"a malformed batch of the trace was left out ({error})") from error


def _unpack(step: int, wall_time: float, content: memoryview) -> UnpackedBatch:
    if content[0] > TRACE_VERSION:
        raise Unreadable(
            f"batches of the newer trace version {content[0]} were left out; this gradlog reads "
            f"version {TRACE_VERSION}, so upgrade it"
        )
    key = _HEADER.unpack_from(content)[1]
    inflater = zlib.decompressobj(_RAW_DEFLATE)
    section = inflate(content[_HEADER.size :], inflater)
    count, groups, name_bytes = _COUNTS.unpack_from(section)
    rates_at = _COUNTS.size + count * _ROWS[content[0]].itemsize
    names_at = rates_at + count * groups * 8
    norms = content[len(content) - len(inflater.unused_data) :]
    if not (inflater.eof and count and names_at + name_bytes == len(section)):
        raise ValueError("its sections do not add up to its size")
    if len(norms) % (count * NORM_BYTES) or (name_bytes and _key(section[names_at:]) != key):
        raise ValueError("its sections disagree")
    rows = _rows(np.frombuffer(bytearray(section[_COUNTS.size : rates_at]), _ROWS[content[0]]))
    rows["step"] += step
    rows["wall_time"] += wall_time
    lr = np.frombuffer(section[rates_at:names_at], "<f8").reshape(count, groups)
    return UnpackedBatch(key, _source(section[names_at:]) if name_bytes else None, rows, lr, norms)


def _rows(written: NDArray[Any]) -> NDArray[Any]:
    """In the present version."""
    if written.dtype == ROW:
        return written
    rows, known = np.empty(len(written), ROW), list(written.dtype.names or ())
    rows[known] = written
    rows[list(UNMEASURED)] = tuple(UNMEASURED.values())
    return rows


@functools.lru_cache(_MOST_SOURCES)
def _source(described: bytes) -> Source:
    content = json.loads(described)
    return Source(
        None if content["model"] is None else str(content["model"]),
        None if content["rank"] is None else int(content["rank"]),
        tuple(map(str, content["names"])),
    )
