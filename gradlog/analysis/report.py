"""The report in a terminal: findings first, then a table of each run's tensors."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gradlog.analysis.findings import Finding
from gradlog.analysis.reader import Log, Run
from gradlog.analysis.rules.finding import ERROR, NOTE, WARNING, counted
from gradlog.analysis.scope import scope
from gradlog.analysis.summary import latest, overflows, tally
from gradlog.format.record import ACTIVATION, GRADIENT, names_by_reason
from gradlog.format.sketch import Floats
from gradlog.trouble.wording import printable

STYLES = {ERROR: "red", WARNING: "yellow", NOTE: "cyan"}
BARS, ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-~=+*#"
SPARK_WIDTH = 12
OTHER_COLUMNS_WIDTH = 40


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def sparkline(norms: Floats, bars: str = BARS, width: int = SPARK_WIDTH) -> str:
    """On a log scale of at least a decade. A cell shows the highest of its steps.

    `inf` draws as "!", zero as "0", and NaN, for a step not logged, as a space.
    """
    starts = np.unique(np.arange(width) * len(norms) // width)
    cells = np.fmax.reduceat(norms, starts)
    logs = np.log10(cells[np.isfinite(cells) & (cells > 0)])
    low, high = logs.min(initial=np.inf), logs.max(initial=-np.inf)

    def draw(cell: float) -> str:
        if not 0 < cell < math.inf:
            return "!" if cell > 0 else "0" if cell == 0 else " "
        height = 0.5 + (math.log10(cell) - (low + high) / 2) / max(high - low, 1.0)
        return bars[min(int(height * len(bars)), len(bars) - 1)]

    return "".join(map(draw, cells.tolist()))


def show(console: Console, log: Log, findings: list[Finding], tables: bool = True) -> None:
    parts: list[RenderableType] = []
    for finding in findings:
        parts += _finding(finding)
    if not findings:
        parts += [Text("No findings.", "bold green"), ""]
    if tables:
        for run in log.runs.values():
            parts += _run(run, [one for one in findings if one.run == run.name], console.options)
    parts += (_text(f"Not read: {problem}", STYLES[WARNING]) for problem in log.problems)
    for run in log.runs.values():
        parts.append(_verdict(run, [one for one in findings if one.run == run.name]))
    for part in parts:
        console.print(part)


def _some(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _finding(finding: Finding) -> Iterator[RenderableType]:
    run = "" if finding.run == "." else f" of run {finding.run}"
    phase = f" ({finding.phase})" if finding.phase else ""
    yield Text.assemble(
        _text(f"{finding.severity}: {finding.kind}", f"bold {STYLES[finding.severity]}"),
        " in " if finding.name else "",
        _text(finding.name, "bold"),
        _text(f" at step {finding.step}{run}{phase}"),
    )
    yield Padding(_text(finding.message), (0, 0, 0, 2), expand=False)
    details = Table.grid(padding=(0, 1))
    if finding.tensors not in ((), (finding.name,)):
        details.add_row(Text("Affects", "dim"), _text(_some(finding.tensors)))
    details.add_row(Text("Try".ljust(len("Affects")), "dim"), _text(finding.advice))
    yield Padding(details, (0, 0, 1, 2), expand=False)


def _run(run: Run, findings: list[Finding], screen: ConsoleOptions) -> Iterator[RenderableType]:
    heading = f": {counted(len(run.steps), 'logged step')}"
    if len(run.steps):
        heading += f" from {run.steps[0]} to {run.steps[-1]}"
    if skipped_steps := overflows(run):
        heading += f"; {_who_skips(run)} skipped {skipped_steps:,}"
    if not len(run.trace):
        heading += "; no trace"
    yield Text.assemble(_text(f"Run {run.name}", "bold"), heading)
    for kind, title in ((GRADIENT, "gradient"), (ACTIVATION, "gradient at output of")):
        if run.names_of(kind):
            yield _table(run, kind, title, findings, screen)
            yield ""
    by_reason = names_by_reason(run.skipped)
    for reason, names in by_reason.items():
        yield Text.assemble(_text(f"Skipped ({reason}): ", "dim"), _text(_some(names)))
    if by_reason:
        yield ""


def _who_skips(run: Run) -> str:
    scales = np.append(run.trace.loss_scale, run.trace.attempts_skipped.loss_scale)
    return "the loop" if len(scales) and (scales == 1).all() else "the loss scaler"


def _table(
    run: Run, kind: str, title: str, findings: list[Finding], screen: ConsoleOptions
) -> Table:
    bars = ASCII_BARS if screen.ascii_only else BARS
    prefix = _prefix_to_lift(run.names_of(kind), screen.max_width - OTHER_COLUMNS_WIDTH)
    rows = latest(run, kind)
    norms = run.stat("norm", kind)
    norms[run.stat("nans", kind) + run.stat("infs", kind) > 0] = np.inf
    # Reversed, so that a tensor shows its most severe finding.
    flags = {name: finding for finding in reversed(findings) for name in finding.tensors}
    has_updates = any(not math.isnan(row["update_ratio"]) for row in rows)

    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False, header_style="dim")
    table.add_column(_text(f"{title} {prefix}*" if prefix else title), overflow="fold")
    table.add_column("norm by step", no_wrap=True)
    for heading in ("last rms", "zeros", "update")[: 2 + has_updates]:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("", no_wrap=True)
    for column, row in enumerate(rows):
        finding = flags.get(row["name"])
        style = STYLES[finding.severity] if finding else ""
        telling = "bold " if finding and finding.name == row["name"] else ""
        rms = "NaN" if row["nans"] else "inf" if row["infs"] else _number(row["rms"])
        numbers = [rms, _share(row["zero_share"]), _number(row["update_ratio"])]
        table.add_row(
            _text(row["name"].removeprefix(prefix), telling + style),
            Text(sparkline(norms[:, column], bars), style),
            *map(Text, numbers[: 2 + has_updates]),
            Text(finding.kind if finding else "", telling + style),
        )
    return table


def _prefix_to_lift(names: list[str], room: int) -> str:
    """The leading parts that all names share, where the names would not fit with them."""
    shared = os.path.commonprefix(names)  # noqa: RUF071 (names, not paths)
    return shared[: shared.rfind(".") + 1] if max(map(len, names)) > room else ""


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.1e}" if value else "0"


def _share(share: float) -> str:
    return "" if math.isnan(share) else f"{math.floor(share * 100)}%"  # 100% means all


def _verdict(run: Run, findings: list[Finding]) -> Text:
    counts = {severity: count for severity, count in tally(findings).items() if count}
    words = ", ".join(counted(count, severity) for severity, count in counts.items())
    style = STYLES[next(iter(counts))] if counts else "green"
    seen = f"; {scope(run)}" if len(run.trace) else ""
    return Text.assemble(_text(f"Run {run.name}: ", "bold"), (words or "no findings", style), seen)
