"""What `gradlog run` says when the script has ended. It uses stderr, as stdout may be data."""

from __future__ import annotations

import contextlib
import io
import os
import shlex
import sys

from gradlog.analysis.reader import Log, Run, read
from gradlog.analysis.report import show
from gradlog.analysis.report.screen import Screen
from gradlog.diagnosis.findings import in_order
from gradlog.format.locations import local_path, shown
from gradlog.running.session import Session, current_session, say

FOUND_TROUBLE, NOTHING_LOGGED = 1, 2


def finish() -> int:
    """Closes the loggers and prints the report. Returns the status that `--fail-on` asks for."""
    session = current_session()
    settings = session.settings
    session.end()
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()  # where both go to one file, the report comes last
    if not session.reports:
        return 0
    logdirs = [each for each in (session.logdir, *session.script_logdirs) if _has_files(each)]
    log = _this_launch(list(dict.fromkeys(logdirs)), settings.start_time)
    if log is None:
        _remove_if_empty(session)
        say(f"nothing was logged: {_why_nothing(session)}.")
        return NOTHING_LOGGED if settings.fail_on else 0
    places = [_short(each) for each in dict.fromkeys(logdirs)]
    command = shlex.join(["gradlog", "report", *places])
    findings = in_order(finding for run in log.runs.values() for finding in run.findings)
    with contextlib.suppress(OSError, ValueError):
        if isinstance(sys.__stderr__, io.TextIOWrapper):
            console = Screen(sys.__stderr__)
            console.print()
            show(console, log, findings, command, tables=False, whole=False)
    say(f"the log is in {', '.join(places)}")
    say(f"for the whole report: {command}")
    say(f"to view it: {shlex.join(['tensorboard', '--logdir', places[0]])}")
    failed = settings.fail_on and any(each.reaches(settings.fail_on) for each in findings)
    return FOUND_TROUBLE if failed or session.should_have_stopped else 0


def _has_files(logdir: str) -> bool:
    path = local_path(logdir)
    return path is None or any(files for _, _, files in os.walk(path))


def _this_launch(logdirs: list[str], start_time: float) -> Log | None:
    """A directory may hold earlier runs, which say nothing of this one."""
    try:
        log = read(logdirs) if logdirs else None
    except FileNotFoundError:
        return None
    if log is not None:
        log.runs = {name: run for name, run in log.runs.items() if _last_time(run) >= start_time}
    return log if log is not None and log.runs else None


def _last_time(run: Run) -> float:
    return max([*run.trace.wall_times, *(each.wall_time for each in run.notes)], default=0.0)


def _remove_if_empty(session: Session) -> None:
    if session.settings.is_default_logdir:
        with contextlib.suppress(OSError):
            os.rmdir(session.logdir)


def _why_nothing(session: Session) -> str:
    if session.script_logdirs:
        return "no model trained under the script's own logger"
    if session.saw_step and not session.has_trained:
        return "an optimizer stepped, but its tensors are the parameters of no module"
    if session.has_trained:
        return "no update of a model was seen"
    return "no model trained. gradlog run looks for PyTorch modules and Gluon blocks"


def _short(logdir: str) -> str:
    """As the user's shell would name it."""
    start = current_session().settings.start_directory + os.sep
    return shown(logdir).removeprefix(start)
