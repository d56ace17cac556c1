"""`gradlog.diff`: where two runs first differ."""

from __future__ import annotations

import math
import numbers
import os
from typing import NamedTuple

from gradlog.analysis.reader import Log, Run, read
from gradlog.diagnosis.difference.comparison import RTOL, Comparison, NothingInCommon, compare
from gradlog.diagnosis.difference.difference import Difference
from gradlog.format.locations import shown
from gradlog.notices import listed, warn

Source = str | os.PathLike[str] | Log | Run
MOST_CHOICES = 20


class _Opened(NamedTuple):
    run: Run
    label: str
    problems: list[str]


def diff(a: Source, b: Source, rtol: float = RTOL) -> Difference | None:
    """The first difference of two runs, or None if they agree to within `rtol`.

    Each is a directory, a URL, a `Log` with one run, or a `Run`. Raises ValueError if one holds
    several runs or none, or if the two have nothing to compare.
    """
    found = comparison(a, b, rtol)
    if found.drift and not found.difference:
        warn(found.drift)
    return found.difference


def comparison(a: Source, b: Source, rtol: float = RTOL) -> Comparison:
    """The same, with what was compared and what could not be."""
    if isinstance(rtol, bool) or not isinstance(rtol, numbers.Real):
        raise TypeError(f"rtol must be a number, such as 1e-3; got {rtol!r}")
    if not (math.isfinite(rtol) and 0 <= float(rtol) < 1):
        raise ValueError(f"rtol must be at least 0 and under 1, such as 1e-3; got {rtol!r}")
    first, second = _open(a), _open(b)
    labels = ("A", "B") if first.label == second.label else (first.label, second.label)
    found = compare(first.run, second.run, labels, float(rtol))
    return found._replace(left_out=[*found.left_out, *first.problems, *second.problems])


def _open(source: Source) -> _Opened:
    if isinstance(source, Run):
        return _Opened(source, source.label, [])
    if not isinstance(source, (str, os.PathLike, Log)):
        kind = type(source).__name__
        raise TypeError(f"a run must be a directory, a URL, a Log or a Run; got {kind}")
    log = source if isinstance(source, Log) else read(source)
    where = shown(str(log.logdir))
    if not log.runs:
        why = f": {log.problems[0]}" if log.problems else ""
        lacked = "gradlog records" if log.files else "event files"
        raise NothingInCommon(f"{where!r} has no {lacked}{why}")
    if len(log.runs) > 1:
        choices = listed(list(log.runs), MOST_CHOICES)
        raise ValueError(f"{where!r} holds {len(log.runs)} runs; choose one of {choices}")
    [run] = log.runs.values()
    return _Opened(run, run.label, log.problems)
