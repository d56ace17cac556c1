"""The lines that a run's report opens with: its setup, and the loss's progress."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradlog.diagnosis.progress import progress_of
from gradlog.format.names import module_of
from gradlog.runs.run import RunData
from gradlog.runs.setups import EVAL, Setup
from gradlog.runs.trace import Trace
from gradlog.wording import counted, printable

MOST_PARTS, MOST_GROUPS, MOST_CHANGES = 3, 4, 3


def opening(run: RunData) -> list[str]:
    """A few lines for each model. Those after a model's first line are indented."""
    setups, lines = run.setups, []
    for model, rank in dict.fromkeys((each.model, each.rank) for each in setups):
        own = [each for each in setups if (each.model, each.rank) == (model, rank)]
        first, *details = _of_model(own, run.trace.of_model(model))
        whose = ", ".join(filter(None, [model, None if rank is None else f"rank {rank}"]))
        lines.append(f"{whose}: {first}" if whose else first[0].upper() + first[1:])
        lines += (f"  {each}" for each in details)
    return list(map(printable, lines))


def _of_model(setups: Sequence[Setup], trace: Trace) -> Iterator[str]:
    setup = setups[-1]
    yield "; ".join(filter(None, [_share(setup), _loss(trace)]))
    if setup.trainable and setup.frozen:
        yield f"Trains: {_parts(setup.trainable_by_module, setup.frozen_by_module)}"
        yield f"Frozen: {_parts(setup.frozen_by_module, setup.trainable_by_module)}"
    if in_eval := _in_eval(setup):
        yield f"In eval mode: {in_eval}"
    for kind, groups in itertools.groupby(enumerate(setup.groups), lambda g: g[1]["optimizer"]):
        has_rates = len(trace) and trace.lr.shape[1] == len(setup.groups)
        own = [_group(setup, at, trace.lr[:, at] if has_rates else ()) for at, _ in groups]
        yield f"{kind}: {_some(own, MOST_GROUPS, '; ')}"
    if changes := [
        f"step {new.step}, {_change(old, new)}" for old, new in itertools.pairwise(setups)
    ]:
        yield f"Changes: {_some(changes, MOST_CHANGES, '; ')}"


def _share(setup: Setup) -> str:
    total = setup.trainable + setup.frozen
    if total == 1:
        return f"its one value {'is frozen' if setup.frozen else 'trains'}"
    if not (setup.trainable and setup.frozen):
        return f"{'none of' if setup.frozen else 'all'} {_amount(total)} values train"
    share = 100 * setup.trainable / total
    figure = np.format_float_positional(share, 1 if share < 1 else 2, fractional=False, trim="-")
    return f"{'over 99' if share > 99 else figure}% of {_amount(total)} values train"


def _amount(count: int) -> str:
    for size, unit in (1e9, "B"), (1e6, "M"), (1e4, "K"):
        if count >= size * 0.9995:
            scaled = count / (1e3 if unit == "K" else size)
            return f"{scaled:.{int(scaled < 9.95)}f}{unit}"
    return f"{count:,}"


def _loss(trace: Trace) -> str | None:
    losses = trace.loss[trace.has_loss]
    if (progress := progress_of(losses)) is None:
        return "the loss was never finite" if len(losses) else None
    return str(progress) + ("" if np.isfinite(losses[-1]) else f", and ended as {losses[-1]}")


def _parts(own: Mapping[str, int], others: Mapping[str, int]) -> str:
    """The largest parts that hold none of the `others`. Like layers of a stack go together."""
    mixed = {parent for name in others for parent in _path(name)}
    sizes = Counter[str]()
    for name, size in own.items():
        sizes[next((each for each in _path(name) if each not in mixed), name)] += size
    return _some([f"{name} ({_amount(size)})" for name, size in _joined(sizes)], MOST_PARTS)


def _path(module: str) -> list[str]:
    """The modules from the model down to this one."""
    return [*_path(module_of(module)), module] if module else [""]


def _joined(sizes: Mapping[str, int]) -> list[tuple[str, int]]:
    """The largest first. Several parts with one last name become "*.name"."""
    alike: dict[str, list[str]] = {}
    for name in sizes:
        last = name.rpartition(".")[2]
        alike.setdefault(f"{module_of(name)}.*" if last.isdigit() else f"*.{last}", []).append(name)
    joined = {
        (names[0] or "the model") if len(names) == 1 else _label(label, names): sum(
            map(sizes.__getitem__, names)
        )
        for label, names in alike.items()
    }
    return sorted(joined.items(), key=lambda each: -each[1])


def _label(pattern: str, names: Sequence[str]) -> str:
    if not pattern.endswith("*"):
        return pattern
    numbers = _some([name.rpartition(".")[2] for name in names], 4)
    return f"layers {numbers}" if pattern == ".*" else f"{pattern[:-1]}{{{numbers}}}"


def _in_eval(setup: Setup) -> str:
    modes = setup.modes
    if set(modes.values()) == {EVAL}:
        return "the whole model"
    tops = [n for n in modes if modes[n] == EVAL and (not n or modes.get(module_of(n)) != EVAL)]
    return _some([name for name, _ in _joined(dict.fromkeys(tops, 1))], MOST_PARTS)


def _group(setup: Setup, place: int, rates: Any) -> str:
    group, rates = setup.groups[place], np.asarray(rates, float)
    rates = rates[np.isfinite(rates)] if np.isfinite(rates).any() else np.array([group["lr"]])
    peak, last = f"{rates.max():.3g}", f"{rates[-1]:.3g}"
    words = [f"lr {last}" if peak == last else f"lr up to {peak} and last {last}"]
    words = words if np.isfinite(rates[-1]) else ["lr unknown"]
    if isinstance(decay := group.get("weight_decay"), float) and decay:
        words.append(f"decay {decay:.3g}")
    name = group["name"] or (f"group {place}" if len(setup.groups) > 1 else "")
    return f"{name} at {', '.join(words)}" if name else ", ".join(words)


def _change(old: Setup, new: Setup) -> str:
    is_fresh = bool(new.groups) and all(group["fresh"] for group in new.groups)
    if new.is_launch:
        return "a new launch" + (" with no optimizer state" if is_fresh else "")
    if new.trainable != old.trainable:
        return "1 value trains" if new.trainable == 1 else f"{_amount(new.trainable)} values train"
    if new.modes != old.modes:
        evals = [list(each.modes.values()).count(EVAL) for each in (old, new)]
        return "eval mode" if evals[1] > evals[0] else "train mode"
    if new.trainable_by_module != old.trainable_by_module:
        return "other layers train"
    return "a new optimizer" if is_fresh else counted(len(new.groups), "group")


def _some(items: Sequence[str], most: int, separator: str = ", ") -> str:
    return separator.join(items[:most]) + (f" and {len(items) - most:,} more" * (len(items) > most))
