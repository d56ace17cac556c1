"""What `gradlog report` and `gradlog compare` print in a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gradlog.analysis.reader import Log, Run
from gradlog.analysis.report.restarts import print_restarts
from gradlog.analysis.report.runs import joint_verdict, print_runs
from gradlog.analysis.report.screen import Screen
from gradlog.analysis.report.tensors import tensor_tables
from gradlog.analysis.report.text import STYLES, some, text
from gradlog.analysis.summary import overflows, tally
from gradlog.analysis.sweep import Summary, summary
from gradlog.diagnosis.finding import ERROR, WARNING, Finding
from gradlog.diagnosis.opening import opening
from gradlog.diagnosis.scope import TOO_SHORT, scope
from gradlog.format.record import OUTPUT, names_by_reason
from gradlog.wording import counted

# A report on more runs than this is a summary.
MANY_RUNS = 5
# The summary lists every run with an error or a warning, and others up to this many in all.
LISTED_RUNS = 20


def show(
    console: Screen, log: Log, findings: list[Finding], command: str, tables: bool, whole: bool
) -> None:
    """The setup, the findings, the tables, and last the verdict. `whole` leaves nothing out.

    `command` is the `gradlog report` that reads this log.
    """
    one_by_one = whole or len(log.runs) <= MANY_RUNS
    for run in log.runs.values() if one_by_one else ():
        _print_opening(console, run, is_named=len(log.runs) > 1)
    if not findings and all(scope(run).too_short for run in log.runs.values()):
        console.print(Text(f"No findings. The log is {TOO_SHORT}.\n", "bold"))
    elif not findings:
        console.print(Text("No findings.\n", "bold green"))
    if one_by_one:
        console.show(*(part for finding in findings for part in _finding(log, finding)))
        for run in log.runs.values() if tables else ():
            console.show(*_run(run, console.options, whole))
        verdicts = [_verdict(run) for run in log.runs.values()]
    else:
        rows = summary(log.runs.values())
        console.show(*_each_kind_once(log, findings))
        if tables:
            _print_worst_runs(console, rows)
        more = Text("This is a summary. For more, name one run's directory or add --all.", "dim")
        verdicts = [more, joint_verdict(log, rows)]
    print_restarts(console, log, command, one_by_one)
    console.show(*_unread(log), *verdicts)


def compare(console: Screen, log: Log, command: str) -> None:
    rows = summary(log.runs.values())
    print_runs(console, rows)
    console.print()
    print_restarts(console, log, command, one_by_one=False)
    console.show(*_unread(log), joint_verdict(log, rows))


def _print_opening(console: Screen, run: Run, is_named: bool) -> None:
    if not (lines := opening(run)):
        return
    if is_named:
        console.print(text(f"Setup of {run.label}", "bold"))
    for line in lines:
        indent = len(line) - len(line.lstrip())
        console.show(Padding(text(line.lstrip()), (0, 0, 0, indent), expand=False))
    console.print()


def _each_kind_once(log: Log, findings: list[Finding]) -> Iterator[RenderableType]:
    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.severity, finding.kind), []).append(finding)
    for first, *others in alike.values():
        yield from _finding(log, first, others)


def _print_worst_runs(console: Screen, rows: Summary) -> None:
    listed = max(sum(row["severity"] in (ERROR, WARNING) for row in rows), LISTED_RUNS)
    print_runs(console, Summary(rows[:listed]))
    if rest := rows[listed:]:
        console.print(f"and {counted(len(rest), 'more run')}, with no error or warning")
    console.print()


def _finding(log: Log, finding: Finding, alike: Sequence[Finding] = ()) -> Iterator[RenderableType]:
    is_obvious = list(log.runs) == ["."]
    run = "" if is_obvious else f" of run {log.label_of(finding.run)}"
    phase = f" ({finding.phase})" if finding.phase else ""
    yield Text.assemble(
        text(f"{finding.severity}: {finding.kind}", f"bold {STYLES[finding.severity]}"),
        " in " if finding.name else "",
        text(finding.name, "bold"),
        text(f" at step {finding.step}{run}{phase}"),
    )
    yield Padding(text(finding.message), (0, 0, 0, 2), expand=False)
    details = Table.grid(padding=(0, 1))
    if finding.tensors not in ((), (finding.name,)):
        details.add_row(Text("Affects", "dim"), text(some(finding.tensors)))
    details.add_row(Text("Try".ljust(len("Affects")), "dim"), text(finding.advice))
    if alike:
        runs = some(list(dict.fromkeys(log.label_of(one.run) for one in alike)))
        details.add_row(Text("Also", "dim"), text(f"{len(alike):,} more of this kind, in {runs}"))
    yield Padding(details, (0, 0, 1, 2), expand=False)


def _run(run: Run, screen: ConsoleOptions, whole: bool) -> Iterator[RenderableType]:
    heading = f": {counted(len(run.steps), 'logged step')}"
    if len(run.steps):
        heading += f" from {run.steps[0]} to {run.steps[-1]}"
    if skipped_steps := overflows(run):
        heading += f"; {_who_skips(run)} skipped {skipped_steps:,}"
    if not len(run.trace):
        heading += "; no trace"
    yield Text.assemble(text(f"Run {run.label}", "bold"), heading)
    yield from tensor_tables(run, screen, whole)
    by_reason = names_by_reason(run.skipped_of(OUTPUT) | run.skipped)
    for reason, names in by_reason.items():
        listed = ", ".join(names) if whole else some(names)
        yield Text.assemble(text(f"Skipped ({reason}): ", "dim"), text(listed))
    if by_reason:
        yield ""


def _who_skips(run: Run) -> str:
    if run.trace.left_out.any():
        return "gradlog and the loss scaler" if len(run.trace.attempts_skipped) else "gradlog"
    scales = np.append(run.trace.loss_scale, run.trace.attempts_skipped.loss_scale)
    return "the loop" if len(scales) and (scales == 1).all() else "the loss scaler"


def _unread(log: Log) -> list[Text]:
    return [text(f"Not read: {problem}", STYLES[WARNING]) for problem in log.problems]


def _verdict(run: Run) -> Text:
    counts = {severity: count for severity, count in tally(run.findings).items() if count}
    words = ", ".join(counted(count, severity) for severity, count in counts.items())
    style = STYLES[next(iter(counts))] if counts else "green"
    own = scope(run)
    seen = (
        f"; {own}"
        if len(run.trace) or run.from_histograms or (own.too_short and not counts)
        else ""
    )
    return Text.assemble(text(f"Run {run.label}: ", "bold"), (words or "no findings", style), seen)
