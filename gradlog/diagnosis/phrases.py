"""Lists and figures in the sentences of findings, right for one thing as for many."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from gradlog.wording import counted, times


def joined(items: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def in_ranges(numbers: Sequence[int]) -> str:
    """Such as "0, 3 to 7, 9, 10", for ascending numbers."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        own = [str(number) for _, number in pairs]
        parts += [f"{own[0]} to {own[-1]}"] if len(own) > 2 else own
    return ", ".join(parts)


def some_tensors(names: Sequence[str]) -> str:
    """One by its name, and several by their count and an example."""
    return names[0] if len(names) == 1 else f"{counted(len(names), 'tensor')}, such as {names[0]}"


def the_last(count: int, noun: str) -> str:
    return f"the last {noun if count == 1 else counted(count, noun)}"


def multiple_of(ratio: float, size: str) -> str:
    """Such as "60% of its size" or "2.5 times its size". Near 1, a factor would say nothing."""
    if ratio < 2:
        return f"{ratio:.0%} of {size}"
    return f"{ratio:.2g} times {size}" if ratio < 10 else f"{times(ratio)} {size}"


def told_apart(first: float, second: float) -> tuple[str, str]:
    """Both with two digits, or with as many as it takes to show a change."""
    digits = next((n for n in range(2, 7) if f"{first:.{n}g}" != f"{second:.{n}g}"), 2)
    return f"{first:.{digits}g}", f"{second:.{digits}g}"
