"""The trace of a run, as arrays with a row for each update."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlog.format.names import SHARD
from gradlog.format.observations import Observed
from gradlog.format.sketch import Floats, Ints
from gradlog.format.trace import (
    HAS_LOSS,
    LEFT_OUT,
    MISSING,
    ONE_RANK,
    SKIPPED,
    SUMMED,
    UNNUMBERED,
    Source,
    TraceBatch,
)
from gradlog.runs.batches import BLOCK_CELLS, Batches
from gradlog.runs.grid import merged_order
from gradlog.runs.setups import rate_names, setups_of

if TYPE_CHECKING:
    import pandas

Mask = NDArray[np.bool_]

# A clip factor comes from two norms, so one just under 1 may be only their rounding.
CLIPPED_BELOW = 0.999


class Prefix(NamedTuple):
    """Identifies the first updates of a trace."""

    batches: Batches
    names: list[str]
    updates: int
    rows: Ints


class Trace:
    """The rows that models and ranks wrote for one update are merged into one.

    Each array is made when it is first asked for. A trace does not change when its log does.
    """

    def __init__(
        self,
        batches: Batches,
        standing: Ints,
        sources: dict[int, Source],
        numbered: bool | None = True,
        joined: bool = False,
        setups: Sequence[Observed] = (),
    ) -> None:
        """`standing` has the rows to use, by step, part and the order of their `sources`.

        `numbered` chooses the rows that took a step number, or the others. None chooses both.
        """
        self._batches, self._standing, self._sources = batches, standing, sources
        self._numbered, self._joined, self._setups = numbered, joined, setups
        unnumbered = batches.rows["flags"][standing] & UNNUMBERED != 0
        self._rows = standing if numbered is None else standing[unnumbered != numbered]
        self._opens = _opens(
            self._field("step"), self._field("part"), self._field("flags") & UNNUMBERED
        )
        self._starts = np.flatnonzero(self._opens)

    @classmethod
    def of(cls, batches: Batches, rows: Ints, setups: Sequence[Observed] = ()) -> Trace:
        """From some of the batches' rows, all of which have names. `setups` name the groups."""
        streams, sources = batches.streams[rows], batches.sources
        used = np.flatnonzero(np.bincount(streams)).tolist()
        known = {stream: source for stream in used if (source := sources[stream])}
        models = list(dict.fromkeys(source.model for source in known.values()))
        order = sorted(known, key=lambda n: (models.index(known[n].model), known[n].rank or 0))
        shares = np.zeros(len(sources), np.int32)
        shares[order] = _shares([known[stream] for stream in order])
        standing = _standing(batches.rows, rows, shares[streams])
        return cls(batches, standing, {stream: known[stream] for stream in order}, setups=setups)

    def _with(self, standing: Ints, sources: dict[int, Source] | None = None) -> Trace:
        sources = self._sources if sources is None else sources
        return Trace(self._batches, standing, sources, self._numbered, self._joined, self._setups)

    def of_model(self, model: str | None) -> Trace:
        """The rows of the model that was attached under this name."""
        own = {stream: one for stream, one in self._sources.items() if one.model == model}
        kept = np.isin(self._batches.streams[self._standing], list(own))
        return self._with(self._standing[kept], own)

    def at_steps(self, steps: Ints) -> Trace:
        """The rows of these steps, with the same names."""
        kept = np.isin(self._batches.rows["step"][self._standing], steps)
        return self._with(self._standing[kept])

    def with_shards_joined(self) -> Trace:
        return Trace(
            self._batches,
            self._standing,
            self._sources,
            self._numbered,
            joined=True,
            setups=self._setups,
        )

    @cached_property
    def attempts_skipped(self) -> Trace:
        """The attempts that took no step number. Each carries that of the next update."""
        return Trace(self._batches, self._standing, self._sources, False, self._joined)

    def with_skipped_attempts(self) -> Trace:
        """With the attempts that took no step number, each before the update whose step it has."""
        return Trace(self._batches, self._standing, self._sources, None, self._joined)

    def prefix(self, updates: int) -> Prefix:
        end = self._starts[updates] if updates < len(self) else len(self._rows)
        return Prefix(self._batches, self.names, updates, self._rows[:end])

    def starts_with(self, prefix: Prefix) -> bool:
        """Whether those updates, perhaps of an earlier state of the log, are still its first."""
        own = self.prefix(prefix.updates)
        is_same_log = own.batches is prefix.batches and own.names == prefix.names
        return is_same_log and np.array_equal(own.rows, prefix.rows)

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def models(self) -> list[str | None]:
        return list(dict.fromkeys(source.model for source in self._sources.values()))

    @cached_property
    def _names_by_stream(self) -> dict[int, list[str]]:
        return {
            stream: [SHARD.sub("", name) if self._joined else name for name in source.names]
            for stream, source in self._sources.items()
        }

    @cached_property
    def names(self) -> list[str]:
        return merged_order(self._names_by_stream.values())

    def _field(self, name: str) -> NDArray[Any]:
        return np.asarray(self._batches.rows[name][self._rows])

    def _merged(self, values: NDArray[Any], merge: np.ufunc) -> NDArray[Any]:
        if len(self) == len(values):
            return values
        with np.errstate(all="ignore"):
            return np.asarray(merge.reduceat(values, self._starts))

    @cached_property
    def steps(self) -> Ints:
        """Ascending. A step repeats where several updates share one value of the user's step."""
        return self._field("step")[self._starts]

    @cached_property
    def parts(self) -> Ints:
        return self._field("part")[self._starts]

    @cached_property
    def wall_times(self) -> Floats:
        return self._merged(self._field("wall_time"), np.maximum)

    @cached_property
    def skipped(self) -> Mask:
        """Whether no update was made from a row's gradients."""
        return self._merged(self._field("flags") & (SKIPPED | UNNUMBERED) != 0, np.logical_or)

    @cached_property
    def left_out(self) -> Mask:
        """Whether it was the option `skip` that kept a row's gradients from the weights."""
        return self._merged(self._field("flags") & LEFT_OUT != 0, np.logical_or)

    @cached_property
    def has_loss(self) -> Mask:
        return self._merged(self._field("flags") & HAS_LOSS != 0, np.logical_or)

    @cached_property
    def loss_is_summed(self) -> Mask:
        """Whether backward started from a loss for each sample, so that `loss` is their sum."""
        return self._merged(self._field("flags") & SUMMED != 0, np.logical_or)

    @cached_property
    def loss_is_one_ranks(self) -> Mask:
        """Whether other ranks trained too, and their losses are not in `loss`."""
        flags = self._field("flags")
        ranks = self._merged((flags & HAS_LOSS != 0).astype(np.int64), np.add)
        is_alone = ranks <= len(self.models)
        return np.asarray(
            self._merged(flags & ONE_RANK != 0, np.logical_or) & is_alone & self.has_loss
        )

    @cached_property
    def loss_scale(self) -> Floats:
        return self._merged(self._field("loss_scale"), np.fmax)

    @cached_property
    def overflows(self) -> Ints:
        return self._merged(self._field("overflows"), np.maximum)

    @cached_property
    def skipped_updates(self) -> int:
        """How many updates were skipped in all, including those after the last numbered row."""
        both = Trace(self._batches, self._standing, self._sources), self.attempts_skipped
        # A resumed logger counts from 0 again, and a damaged batch loses rows, so use both counts.
        counted = max(int(one.overflows.max(initial=0)) for one in both)
        return max(counted, sum(int(one.skipped.sum()) for one in both))

    @cached_property
    def loss(self) -> Floats:
        """That of the first model that has one, averaged over the ranks that wrote it."""
        models, numbers = self.models, np.zeros(len(self._batches.sources), np.int32)
        numbers[list(self._sources)] = [models.index(one.model) for one in self._sources.values()]
        has_loss = self._field("flags") & HAS_LOSS != 0
        model = np.where(has_loss, numbers[self._batches.streams[self._rows]], len(models))
        used = has_loss & (model == self._merged(model, np.minimum)[self._opens.cumsum() - 1])
        total = self._merged(np.where(used, self._field("loss"), 0.0), np.add)
        with np.errstate(all="ignore"):
            return np.asarray(total / self._merged(used.astype(np.int32), np.add))

    @cached_property
    def lr(self) -> Floats:
        """Rows by the parameter groups of the first model that has the row."""
        return self._batches.rates(self._rows[self._starts])

    @cached_property
    def groups(self) -> list[str]:
        """For each column of `lr`, the name of its parameter group, or else its number."""
        setups = setups_of(each for each in self._setups if [each.model] == self.models[:1])
        return rate_names(setups, self.lr.shape[1])

    def _of_first_model(self, name: str) -> NDArray[Any]:
        return self._field(name)[self._starts]

    @cached_property
    def weight(self) -> Floats:
        """The norm of one of the first model's tensors after each update, or NaN."""
        return self._of_first_model("weight")

    @cached_property
    def batch(self) -> Ints:
        """A digest of the first model's inputs, or 0 if they were not seen."""
        return self._of_first_model("batch")

    @cached_property
    def batch_size(self) -> Floats:
        """Their rows over all passes, or NaN if they were not seen."""
        return self._of_first_model("batch_size")

    @cached_property
    def input_absmax(self) -> Floats:
        """Their largest magnitude. NaN if they held one, or were not seen."""
        return self._of_first_model("input_absmax")

    @cached_property
    def float_absmax(self) -> Floats:
        """The same without masks and integer inputs, such as labels. 0 if there were no others."""
        return self._of_first_model("float_absmax")

    def _joint(self, norms: Floats) -> Floats:
        joint = self._merged(np.maximum(norms, 0.0), np.hypot)
        return np.where(self._merged(norms < 0, np.logical_and), np.nan, joint)

    @cached_property
    def global_norm(self) -> Floats:
        """NaN or inf if any tensor's norm is, and NaN if no tensor has a gradient."""
        return self._joint(self._batches.totals(self._rows))

    @cached_property
    def any_nonfinite(self) -> Mask:
        """Whether each row has a tensor that is not finite. It needs no array of rows by names."""
        return self._merged(~np.isfinite(self._batches.totals(self._rows)), np.logical_or)

    @cached_property
    def clip(self) -> Floats:
        """The global norm that the optimizers got, over the one before clipping."""
        own = self._field("clip").astype(np.float64)
        lowest, highest = (self._merged(own, merge) for merge in (np.minimum, np.maximum))
        if not (lowest < highest).any():
            return lowest
        with np.errstate(all="ignore"):
            after = self._joint(own * np.maximum(self._batches.totals(self._rows), 0.0))
            return np.where(lowest < highest, after / self.global_norm, lowest)

    def blocks(self, within: slice = slice(None)) -> Iterator[tuple[slice, Floats]]:
        """Some rows at a time and their norms by names, with MISSING where there is no gradient."""
        column = {name: column for column, name in enumerate(self.names)}
        columns = {n: [column[name] for name in own] for n, own in self._names_by_stream.items()}
        size = BLOCK_CELLS // (len(self.names) + 1) + 1
        edges = np.append(self._starts, len(self._rows))
        first, stop, _ = within.indices(len(self))
        for start in range(first, stop, size):
            end = min(start + size, stop)
            written = slice(edges[start], edges[end])
            rows, places = self._rows[written], self._opens[written].cumsum() - 1
            streams = self._batches.streams[rows]
            if (streams == streams[0]).all() and self._names_by_stream[streams[0]] == self.names:
                yield slice(start, end), self._batches.norms(rows)
                continue
            block = np.full((end - start, len(self.names)), MISSING)
            for stream in np.unique(streams).tolist():
                cells = np.ix_(places[streams == stream], columns[stream])
                block[cells] = _join(block[cells], self._batches.norms(rows[streams == stream]))
            yield slice(start, end), block

    def as_batches(self, within: slice) -> Iterator[TraceBatch]:
        """Some rows at a time, as one logger of the first model would have written them."""
        flags = self._merged(self._field("flags"), np.bitwise_or)
        for rows, norms in self.blocks(within):
            yield TraceBatch(
                model=self.models[0],
                rank=None,
                names=tuple(self.names),
                steps=self.steps[rows],
                parts=self.parts[rows],
                wall_times=self.wall_times[rows],
                flags=flags[rows],
                norms=norms,
                clip=self.clip[rows],
                loss=self.loss[rows],
                loss_scale=self.loss_scale[rows],
                overflows=self.overflows[rows],
                lr=self.lr[rows],
                weight=self.weight[rows],
                batch=self.batch[rows],
                batch_size=self.batch_size[rows],
                input_absmax=self.input_absmax[rows],
                float_absmax=self.float_absmax[rows],
            )

    @cached_property
    def norm(self) -> Floats:
        """Rows by names. NaN where a tensor had no gradient, and NaN or inf where not finite."""
        norm = np.empty((len(self), len(self.names)))
        for rows, block in self.blocks():
            norm[rows] = np.where(block < 0, np.nan, block)
        return norm

    @cached_property
    def nonfinite(self) -> Mask:
        """Rows by names: whether the tensor's gradient held NaN or inf."""
        nonfinite = np.zeros((len(self), len(self.names)), bool)
        for rows, block in self.blocks():
            nonfinite[rows] = ~np.isfinite(block)
        return nonfinite

    def to_pandas(self) -> pandas.DataFrame:
        """A row for each update, with a column for each rate and for each tensor's norm."""
        import pandas

        table: dict[str, Any] = {"step": self.steps}
        for name in ("global_norm", "clip", "loss", "loss_scale", "overflows", "skipped"):
            table[name] = getattr(self, name)
        table |= {f"lr/{group}": rates for group, rates in zip(self.groups, self.lr.T)}
        norms = pandas.DataFrame(self.norm, columns=[f"norm/{name}" for name in self.names])
        return pandas.concat([pandas.DataFrame(table), norms], axis=1)

    def __repr__(self) -> str:
        return f"<Trace: {len(self)} updates, {len(self.names)} tensors>"


def _opens(*keys: NDArray[Any]) -> Mask:
    """Where a series of equal keys begins."""
    opens = np.ones(len(keys[0]), bool)
    opens[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
    return opens


def _join(first: Floats, second: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.where(first < 0, second, np.where(second < 0, first, np.hypot(first, second)))


def _shares(sources: list[Source]) -> list[int]:
    """Numbers the parts of a step that merge: each model, rank, and logger of other tensors."""
    shares: list[tuple[Source, set[str]]] = []
    numbers = []
    for source in sources:
        same = (
            number
            for number, (other, names) in enumerate(shares)
            if (other.model, other.rank or 0) == (source.model, source.rank or 0)
            and not names.isdisjoint(source.names)
        )
        numbers.append(next(same, len(shares)))
        if numbers[-1] == len(shares):
            shares.append((source, set()))
        shares[numbers[-1]][1].update(source.names)
    return numbers


def _standing(table: NDArray[Any], rows: Ints, shares: NDArray[np.int32]) -> Ints:
    """The rows by step. One is written again when a second optimizer adds to its update."""
    steps = table["step"][rows]
    if (steps[1:] > steps[:-1]).all():
        return rows
    keys = shares, table["part"][rows], table["flags"][rows] & UNNUMBERED == 0, steps
    order = np.lexsort((table["wall_time"][rows], *keys))
    return rows[order[np.roll(_opens(*(key[order] for key in keys)), -1)]]
