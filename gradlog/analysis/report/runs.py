"""The tables of a log's runs, and the line that sums them up."""

from __future__ import annotations

import json
from collections import Counter

from rich.table import Table
from rich.text import Text

from gradlog.analysis.reader import Log
from gradlog.analysis.report.screen import Screen
from gradlog.analysis.report.text import STYLES, text
from gradlog.analysis.sizes import LayerSizes
from gradlog.analysis.sweep import HEADINGS, Summary, cells, size_table
from gradlog.diagnosis.finding import ERROR, NOTE, WARNING
from gradlog.diagnosis.scope import TOO_SHORT, scope
from gradlog.wording import counted, printable

WORST = {ERROR: "an error", WARNING: "a warning", NOTE: "only notes", None: "no findings"}


def print_runs(console: Screen, rows: Summary) -> None:
    """In a pipe or a file, a run keeps to one line, however long its name is."""
    if not console.has_edge:
        console.out(rows)
        return
    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False, header_style="dim")
    for heading in HEADINGS[:2]:
        table.add_column(heading)
    for heading in HEADINGS[2:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        name, finding, *figures = cells(row)
        style = STYLES.get(row["severity"] or "", "green")
        table.add_row(text(name, "bold"), text(finding, style), *map(text, figures))
    console.show(table)


def print_sizes(console: Screen, log: Log, sizes: LayerSizes, as_json: bool) -> None:
    """A layer keeps to one line, however many runs there are."""
    if as_json:
        data = sizes.as_data() | {"problems": log.problems}
        console.out(json.dumps(data, indent=2, allow_nan=False))
        return
    lacking = {log.label_of(name): why for name, why in sizes.lacking.items()}
    sizes = sizes._replace(runs=[log.label_of(name) for name in sizes.runs], lacking=lacking)
    console.out(f"RMS of each {sizes.kind} at step {sizes.step}", style="bold")
    console.out(size_table(sizes))
    notes = [f"Run {name}: {why}" for name, why in sizes.lacking.items()]
    for note in *notes, *(f"Not read: {problem}" for problem in log.problems):
        console.out(printable(note), style=STYLES[WARNING])


def joint_verdict(log: Log, rows: Summary) -> Text:
    """Counts the runs by their worst finding. `rows` has the worst first."""
    counts = Counter(row["severity"] for row in rows)
    words = ", ".join(f"{count:,} with {WORST[severity]}" for severity, count in counts.items())
    untraced = sum(not len(run.trace) for run in log.runs.values())
    # A run with no trace is already counted apart.
    short = sum(scope(run).too_short for run in log.runs.values() if len(run.trace))
    return Text.assemble(
        (f"{counted(len(rows), 'run')}: ", "bold"),
        (words, STYLES.get(rows[0]["severity"] or "", "green")),
        f"; {short:,} {TOO_SHORT}" if short else "",
        f"; {untraced:,} with no trace" if untraced else "",
    )
