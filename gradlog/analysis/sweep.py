"""The tables of a sweep's runs, for `log.summary()` and `gradlog compare`."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gradlog.analysis.sizes import LayerSizes
from gradlog.diagnosis.diagnosed import DiagnosedRun
from gradlog.diagnosis.outcome import Outcome, outcome_of, worst_first
from gradlog.diagnosis.scope import TOO_SHORT
from gradlog.wording import percent, printable

if TYPE_CHECKING:
    import pandas

HEADINGS = ("run", "worst finding", "last step", "loss", "rate", "norm", "clipped")
UNKNOWN = "?"


class Summary(list[Outcome]):
    """A list of dicts that shows itself as a table."""

    def to_pandas(self) -> pandas.DataFrame:
        import pandas

        frame = pandas.DataFrame(self, columns=list(Outcome.__annotations__))
        steps = dict.fromkeys(["finding_step", "last_step"], "Int64")
        return frame.astype(steps | dict.fromkeys(["loss", "lr", "norm", "clip_rate"], "float64"))

    def __repr__(self) -> str:
        return _aligned([HEADINGS, *map(cells, self)])

    def _repr_html_(self) -> str:
        def line(tag: str, texts: Iterable[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in texts)}</tr>"

        body = "".join(line("td", cells(row)) for row in self)
        return f"<table><thead>{line('th', HEADINGS)}</thead><tbody>{body}</tbody></table>"


def summary(runs: Iterable[DiagnosedRun]) -> Summary:
    return Summary(sorted(map(outcome_of, runs), key=worst_first))


def cells(row: Outcome) -> tuple[str, ...]:
    """The texts under `HEADINGS`."""
    finding = f"{row['severity']}: {row['finding']} at {row['finding_step']}"
    return (
        printable(row["label"]),
        finding if row["findings"] else TOO_SHORT if row["too_short"] else "none",
        UNKNOWN if row["last_step"] is None else str(row["last_step"]),
        *map(_figure, (row["loss"], row["lr"], row["norm"])),
        UNKNOWN if row["clip_rate"] is None else percent(row["clip_rate"]),
    )


def size_table(sizes: LayerSizes) -> str:
    """A row for each layer and a column for each run, and then the last run's over the first's."""
    lines = [("layer", *map(printable, sizes.runs), "last/first")]
    known = [at for at, run in enumerate(sizes.runs) if run not in sizes.lacking]
    for layer, values in sizes.layers.items():
        first, last = values[known[0]], values[known[-1]]
        ratio = last / first if first and last is not None else None
        lines.append((printable(layer), *map(_figure, (*values, ratio))))
    return _aligned([line if len(known) > 1 else line[:-1] for line in lines])


def _aligned(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _figure(value: float | None) -> str:
    return UNKNOWN if value is None else "NaN" if math.isnan(value) else f"{value:.3g}"
