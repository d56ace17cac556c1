"""The `gradlog` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from gradlog import __version__, doctor
from gradlog.analysis.difference import command as diff
from gradlog.analysis.reader import Log, Run, read
from gradlog.analysis.report import compare, show
from gradlog.analysis.report.runs import print_sizes
from gradlog.analysis.report.screen import Screen
from gradlog.analysis.sizes import SIZES, NothingToCompare, sizes
from gradlog.analysis.summary import comparison, summarize
from gradlog.dashboard.page import write_page
from gradlog.diagnosis.finding import SEVERITIES, Finding
from gradlog.diagnosis.findings import in_order
from gradlog.diagnosis.history import finite, histories
from gradlog.diagnosis.rules.underflow import flushed_in_words, flushed_shares
from gradlog.format.locations import shown
from gradlog.notices import listed
from gradlog.running import command as running
from gradlog.wording import printable

FOUND_TROUBLE, COULD_NOT_REPORT = 1, 2
# What a shell reports of a program that SIGINT or SIGPIPE has ended.
INTERRUPTED, PIPE_CLOSED = 130, 141
LONG_LOG_BYTES = 32 << 20
MOST_HINTS = 3


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    if words[:1] == ["run"]:
        return running.main(words[1:], owns_process=argv is None)
    options = _parse(words)
    try:
        status: int = options.carry_out(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`; Python must not flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (OSError, NothingToCompare) as error:
        return _give_up(str(error))
    except KeyboardInterrupt:
        return INTERRUPTED


def _parse(words: list[str]) -> argparse.Namespace:
    """Options may stand between paths, which argparse allows only in a command's own parser."""
    parser, commands = _parsers()
    if not words:
        parser.print_help(sys.stderr)
        parser.exit(COULD_NOT_REPORT)
    options, left_over = parser.parse_known_args(words)
    if not left_over:
        return options
    if words[0] != options.command:
        return parser.parse_args(words)
    chosen = argparse.Namespace(command=options.command)
    return commands[options.command].parse_intermixed_args(words[1:], chosen)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """That of `gradlog`, and each command's."""
    parser = argparse.ArgumentParser(
        prog="gradlog",
        description="Logs the gradients of a training run, and says which layer is in trouble.",
        epilog="For a command's options: gradlog COMMAND --help",
    )
    parser.add_argument("--version", action="version", version=f"gradlog {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    commands.add_parser("run", help=running.ABOUT)  # it has a parser of its own
    report = _add_reader(commands, "report", "say which layers are in trouble, and what to try")
    output = report.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the whole report as JSON")
    output.add_argument("--brief", action="store_true", help="print the findings without tables")
    report.add_argument(
        "--all", action="store_true", help="show every run and tensor, however many there are"
    )
    report.add_argument(
        "--float16",
        action="store_true",
        help="also say what share of the gradient values float16 and float8 would flush to zero",
    )
    report.add_argument(
        "--attempt",
        metavar="N",
        type=int,
        help="report on attempt N, counted from 1, of the runs that were restarted",
    )
    compare = _add_reader(commands, "compare", "show one row for each run, the worst first")
    compare.add_argument("--json", action="store_true", help="print the rows as JSON")
    by_layer = compare.add_argument_group("to set layers side by side over the runs instead")
    by_layer.add_argument(
        "--layers", metavar="GLOB", action="append", help="which layers; repeatable; default: all"
    )
    by_layer.add_argument("--size", choices=SIZES, help="whose RMS to show; default: output")
    by_layer.add_argument("--step", metavar="N", type=int, help="default: the last that runs share")
    compare.set_defaults(attempt=None, float16=False)
    difference = commands.add_parser("diff", help="say where two runs first differ")
    diff.add_options(difference)
    difference.set_defaults(carry_out=diff.main)
    check = commands.add_parser(
        "doctor",
        help="check the installation",
        description="Show the installed versions, and check and time the kernel of each device.",
    )
    check.set_defaults(carry_out=lambda _: doctor.main())
    return parser, commands.choices


def _add_reader(
    commands: argparse._SubParsersAction[argparse.ArgumentParser], name: str, about: str
) -> argparse.ArgumentParser:
    """Adds a command that reads logs, with the options that those share."""
    command = commands.add_parser(name, help=about, description=f"{about.capitalize()}.")
    command.set_defaults(carry_out=_report)
    command.add_argument(
        "logdirs", metavar="LOGDIR", nargs="+", help="a log directory, URL or event file"
    )
    command.add_argument(
        "--histograms",
        metavar="GLOB",
        action="append",
        default=[],
        help="take the add_histogram tags that match, such as 'grads/*', as gradients; repeatable",
    )
    command.add_argument(
        "--join", action="store_true", help="read each launch with the one that it continues"
    )
    command.add_argument("--html", metavar="FILE", help="also write the dashboard as one page")
    command.add_argument(
        "--fail-on",
        choices=SEVERITIES,
        help=f"exit with status {FOUND_TROUBLE} if a finding is at least this severe",
    )
    return command


def _report(options: argparse.Namespace) -> int:
    with _progress_bar() as progress:
        log = read(options.logdirs, progress, histograms=options.histograms, join=options.join)
    if not log.runs:
        return _give_up(_why_empty(log, options))
    if log.histogram_globs:
        _say(f"runs with only plain histograms were left out. {_histograms_hint(log, options)}")
    for hint in _join_hints(log, options):
        _say(hint)
    if options.attempt is not None:
        if not (chosen := _attempts_numbered(log, options.attempt)):
            most = max(len(run.attempts) for run in log.runs.values())
            why = f"they go from 1 to {most}" if most > 1 else "no run was restarted"
            return _give_up(f"cannot show attempt {options.attempt}: {why}")
        log.runs = chosen
    findings = in_order(finding for run in log.runs.values() for finding in run.findings)
    if options.html:
        try:
            write_page(log, options.html)
        except OSError as error:
            return _give_up(f"cannot write {shown(options.html)!r}: {error.strerror or error}")
    _print(log, findings, options)
    failed = options.fail_on and any(finding.reaches(options.fail_on) for finding in findings)
    return FOUND_TROUBLE if failed else 0


def _attempts_numbered(log: Log, number: int) -> dict[str, Run]:
    restarted = (run.attempts for run in log.runs.values() if len(run.attempts) > 1)
    return {one.name: one for own in restarted for one in own if one.attempt.number == number}


def _print(log: Log, findings: list[Finding], options: argparse.Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Screen(sys.stdout)
    command = _command_line(options, command="report")
    flushed = list(_flushed(log)) if options.float16 else []
    if options.command == "compare" and (
        options.layers or options.size or options.step is not None
    ):
        asked = options.size or SIZES[0], options.layers or ["*"], options.step
        print_sizes(console, log, sizes(log.runs.values(), *asked), options.json)
    elif options.json:
        data = (summarize if options.command == "report" else comparison)(log, findings)
        if options.float16:
            data["float16"] = [{"run": run, "model": model, **own} for run, model, own in flushed]
        console.out(json.dumps(data, indent=2, allow_nan=False))
    elif options.command == "report":
        show(console, log, findings, command, tables=not options.brief, whole=options.all)
        for run, model, shares in flushed:
            where = f"Run {log.label_of(run)}" + (f", model {model}" if model else "")
            console.print(printable(f"{where}: {flushed_in_words(shares)}"))
    else:
        compare(console, log, command)


def _flushed(log: Log) -> Iterator[tuple[str, str | None, dict[str, float]]]:
    """The run, the model and its shares, for each model that logged a gradient other than zero."""
    for run in log.runs.values():
        for history in map(finite, histories(run)):
            with np.errstate(all="ignore"):
                shares = flushed_shares(history) if len(history.steps) else {}
            if shares and np.isfinite(list(shares.values())).all():
                yield run.name, history.model, shares


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    columns = "Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", visible=False)
        yield lambda done, total: bar.update(
            task, completed=done, total=total, visible=total >= LONG_LOG_BYTES
        )


def _command_line(options: argparse.Namespace, **changes: object) -> str:
    """A command that reads the same log, ready to paste. A password in a URL stays hidden."""
    wanted = argparse.Namespace(**vars(options) | changes)
    flags = [word for glob in wanted.histograms for word in ("--histograms", glob)]
    flags += ["--join"] if wanted.join else []
    return shlex.join(["gradlog", wanted.command, *map(shown, wanted.logdirs), *flags])


def _join_hints(log: Log, options: argparse.Namespace) -> Iterator[str]:
    for name, candidates in list(log.undecided.items())[:MOST_HINTS]:
        yield (
            f"{log.label_of(name)} may continue any of {listed(candidates)}, and the log does not "
            "say which. To read it with one, name both directories after --join"
        )
    if log.resumed:
        chains = [" + ".join(chain) for chain in log.chains.values() if len(chain) > 1]
        each = "them" if len(chains) == 1 else "each"
        yield (
            f"resumed in another folder: {listed(chains)}. "
            f"To read {each} as one run: {_command_line(options, join=True)}"
        )


def _histograms_hint(log: Log, options: argparse.Namespace) -> str:
    globs = (options.histograms if log.runs else []) + log.histogram_globs
    return f"To read them as gradients: {_command_line(options, histograms=globs)}"


def _why_empty(log: Log, options: argparse.Namespace) -> str:
    where, globs = repr(str(log.logdir)), " or ".join(map(repr, options.histograms))
    lacks = f"no gradlog records and no tag like {globs}" if globs else "no gradlog records"
    if log.histogram_globs:
        return f"{where} has {lacks}, only plain histograms. {_histograms_hint(log, options)}"
    for path in options.logdirs:
        if os.path.isfile(path) and "tfevents" not in os.path.basename(path) and log.problems:
            return f"{path!r} is not an event file; name the directory that the writer was given"
    if log.problems:
        return f"no record could be read: {log.problems[0]}"
    if log.files:
        return (
            f"{where} has event files but {lacks}; write some with GradLogger(writer).attach(net)"
        )
    return f"{where} has no event files; name the directory that the writer was given"


def _give_up(reason: str) -> int:
    _say(reason)
    return COULD_NOT_REPORT


def _say(message: str) -> None:
    print(f"gradlog: {printable(message)}", file=sys.stderr)
