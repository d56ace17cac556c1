"""Slices that get no gradient for a long time, such as the experts that a router never picks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradlog.diagnosis.dating import began, norms_of
from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History, Mask, once
from gradlog.diagnosis.phrases import in_ranges, joined
from gradlog.diagnosis.series import highest
from gradlog.format.sketch import Floats, Ints
from gradlog.runs.trace import Trace

# A slice is idle at a step if its norm is at most this share of the strongest slice's.
NEXT_TO_NONE = 1e-3
# It is starved if it is idle in this share of the logged steps from some step to the end.
MOSTLY = 0.9
# That must be at least this many logged steps, over this many steps.
FEWEST_RECORDS, FEWEST_STEPS = 5, 10
# It must be idle in one of this many last logged steps.
LAST_RECORDS = 2
# With few tokens, experts are idle by chance. Starving must be less likely than this.
BY_CHANCE = 1e-3
# It is a warning if this share of the slices starve, or one does for this share of the run.
MANY, LONG = 0.25, 0.5
# While the others too are idle more often than this, a router is still settling, and a few slices
# that it has used before are only a note.
RARELY_IDLE = 0.05

_LISTED = re.compile(r"(.*experts?[._](?:expert_)?)(\d+)\.")
# The end of a name, from the part that is called "experts" on.
_EXPERTS = re.compile(r"(^|[./])experts?($|[._].*)")
_ROUTER = re.compile("rout|gat(e|ing)", re.IGNORECASE)
_EXPERT_ADVICE = (
    "The router sends them next to no tokens. Add or raise its load-balancing loss, make sure that "
    "it is part of the loss you call backward on, and check the router's initialisation and rate."
)
_SLICE_ADVICE = "Look for a mask, a gate stuck at zero or a saturated softmax in these slices."


class _Sliced(NamedTuple):
    name: str
    norms: Floats  # steps by slices
    tensors: list[tuple[str, ...]]  # that hold each slice
    numbers: Sequence[int]

    @property
    def are_experts(self) -> bool:
        return bool(re.search("expert|moe", self.tensors[0][0], re.IGNORECASE))

    def __str__(self) -> str:
        if not self.are_experts:
            return f"{len(self.tensors)} slices of {self.name}"
        layer = _EXPERTS.sub("", self.name)
        return f"{len(self.tensors)} experts" + (f" in {layer}" if layer else "")


class _Starved(NamedTuple):
    sliced: _Sliced
    slices: Ints
    since: int
    is_warning: bool

    def __str__(self) -> str:
        numbers = in_ranges(sorted(self.sliced.numbers[at] for at in self.slices))
        which = "number" if len(self.slices) == 1 else "numbers"
        return f"{len(self.slices)} of the {self.sliced} ({which} {numbers})"

    @property
    def share(self) -> float:
        return len(self.slices) / len(self.sliced.tensors)

    def traced_shares(self, trace: Trace) -> Floats:
        """The starved slices' norms over the strongest's: always 1 if one tensor stacks them."""
        squares = [np.nansum(norms_of(trace, own) ** 2, axis=1) for own in self.sliced.tensors]
        return np.asarray(np.sqrt(np.array(squares)[self.slices] / np.max(squares, axis=0)).T)


def starved(history: History) -> list[Finding]:
    stacked = (
        _Sliced(name, norms, [(name,)] * norms.shape[1], range(norms.shape[1]))
        for name, norms in history.slices.items()
    )
    judged = (_judge(each, history.steps) for each in (*stacked, *_expert_lists(history)))
    found = [each for each in judged if each is not None]
    if not found:
        return []
    worst = max(found, key=lambda each: (each.is_warning, each.share))
    held = (name for each in found for at in each.slices for name in each.sliced.tensors[at])
    tensors, name = tuple(dict.fromkeys(held)), worst.sliced.tensors[worst.slices[0]][0]
    # The stacked weights of one layer's experts all say the same.
    message = f"No gradient, or next to none, reached {joined([*dict.fromkeys(map(str, found))])}."
    evidence = {"starved": len(worst.slices), "slices": len(worst.sliced.tensors)}
    advice = _EXPERT_ADVICE if worst.sliced.are_experts else _SLICE_ADVICE
    details = tensors, message, advice, evidence
    severity = WARNING if worst.is_warning else NOTE
    step = began(history, worst.since, worst.traced_shares, NEXT_TO_NONE)
    return [history.finding("starved", severity, step, *details, name=name)]


@once
def explained_by_routing(history: History) -> Mask:
    """The tensors whose gradients are missing or zero only because an expert got no token."""
    explained, lists = np.zeros(len(history.names), bool), list(_expert_lists(history))
    column = {name: at for at, name in enumerate(history.names)}
    is_empty = history.skipped_as("no_gradient", "stale") | (history.nonzero == 0)
    for sliced in (each for each in lists if (each.norms > 0).any()):
        for norms, names in zip(sliced.norms.T, sliced.tensors):
            own = [column[name] for name in names]
            explained[own] = ~(is_empty[:, own] & (norms > 0)[:, None]).any(axis=0)
    # A router's bias has a zero for each such expert.
    counts = {norms.shape[1] for norms in (*history.slices.values(), *(e.norms for e in lists))}
    is_router = [bool(_ROUTER.search(name)) for name in history.names]
    return explained | (history.is_bias & is_router & np.isin(highest(history.count), [*counts]))


def _expert_lists(history: History) -> Iterator[_Sliced]:
    """Experts that are modules in a list, as slices of that list."""
    lists: dict[str, dict[int, list[int]]] = {}
    unreached = history.skipped_as("no_gradient", "stale")
    is_seen = history.logged | unreached
    for column in np.flatnonzero(is_seen.any(axis=0)).tolist():
        if match := _LISTED.match(history.names[column]):
            lists.setdefault(match[1], {}).setdefault(int(match[2]), []).append(column)
    for prefix, experts in lists.items():
        squares = np.where(unreached, 0.0, history.norm**2)
        norms = np.column_stack([np.sqrt(squares[:, own].sum(axis=1)) for own in experts.values()])
        tensors = [tuple(history.names[column] for column in own) for own in experts.values()]
        yield _Sliced(prefix.removesuffix("expert_")[:-1], norms, tensors, list(experts))


def _judge(sliced: _Sliced, steps: Ints) -> _Starved | None:
    strongest = highest(sliced.norms, axis=1)
    counts = np.isfinite(sliced.norms).all(axis=1) & (strongest > 0)
    if counts.sum() < FEWEST_RECORDS:
        return None
    steps, idle = steps[counts], (sliced.norms <= NEXT_TO_NONE * strongest[:, None])[counts]
    from_here, remaining = idle[::-1].cumsum(axis=0)[::-1], np.arange(len(steps), 0, -1)
    starts = idle & (from_here >= MOSTLY * remaining[:, None]) & idle[-LAST_RECORDS:].any(axis=0)
    starts &= ((remaining >= FEWEST_RECORDS) & (steps[-1] - steps >= FEWEST_STEPS))[:, None]
    onsets, lasting = starts.argmax(axis=0), starts.any(axis=0)
    healthy = ~(lasting & (np.arange(len(steps))[:, None] >= onsets))
    often = (idle & healthy).sum() / max(healthy.sum(), 1)
    missed = from_here[onsets, np.arange(len(onsets))]
    lasting &= often ** (MOSTLY * missed) * len(onsets) < BY_CHANCE
    if not lasting.any():
        return None
    since = int(steps[onsets[lasting].min()])
    is_long = steps[-1] - since >= LONG * (steps[-1] - steps[0])
    is_long &= often <= RARELY_IDLE or since == steps[0]
    return _Starved(sliced, np.flatnonzero(lasting), since, is_long or lasting.mean() >= MANY)
