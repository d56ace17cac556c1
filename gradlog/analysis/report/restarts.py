"""Says which runs were restarted, and how to read what they abandoned."""

from __future__ import annotations

from rich.console import Console

from gradlog.analysis.reader import Log
from gradlog.analysis.report.text import some, text

LISTED_ATTEMPTS = 4


def print_restarts(console: Console, log: Log, command: str, one_by_one: bool) -> None:
    """`command` is the `gradlog report` that reads this log."""
    restarted = [
        run for run in log.runs.values() if run.attempt.number > 1 or run.attempt.abandoned
    ]
    if not restarted:
        return
    if one_by_one:
        for run in restarted:
            console.print(
                text(f"Run {run.label} was restarted. This is attempt {run.attempt.number}.")
            )
            for each in run.attempts[-LISTED_ATTEMPTS:]:
                console.print(f"  {each.attempt}")
    else:
        console.print(text(f"Restarted: {some([run.label for run in restarted])}"))
    if earlier := [run.attempt.number - 1 for run in restarted if run.attempt.number > 1]:
        console.print("Earlier attempts are not judged here. To read one:")
        # A command that was broken into lines could not be pasted.
        console.print(text(f"  {command} --attempt {earlier[0]}"), soft_wrap=True)
    console.print()
