"""Compares the findings on trainings that were logged both by gradlog and by `add_histogram`."""

import argparse
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import gradlog
from benchmarks.measure import print_table
from tests.support import trainings
from tests.support.histogram_loops import BINS, GLOB, HistogramLoop, TrainerWithHistograms
from tests.support.judging import alarms, is_found

RUNS = ("dense", *BINS)
HEALTHY = "healthy, with no warning"

# This holds a case's name, its row of the table, and for each run its findings and whether they
# are right.
Judged = tuple[str, str, list[tuple[list[Any], bool]]]


def findings_in(logdir: str) -> list[list[Any]]:
    log = gradlog.read(logdir, histograms=GLOB)
    return [log[run].findings if run in log.runs else [] for run in RUNS]


def planted(seed: int) -> Iterator[Judged]:
    for name in [*trainings.FAULTS, *trainings.HEALTHY]:
        fault = trainings.FAULTS.get(name)
        with tempfile.TemporaryDirectory() as logdir:
            torch.manual_seed(seed)
            case = fault.case if fault else trainings.HEALTHY[name]
            case(TrainerWithHistograms(Path(logdir), 40))
            found = findings_in(logdir)
        judged = [(own, is_found(fault, own) if fault else not alarms(own)) for own in found]
        yield name, f"`{fault.kind}` found" if fault else HEALTHY, judged


class Both:
    """Attaches several loggers. Only the first is told of the losses."""

    def __init__(self, *loggers: Any) -> None:
        self._loggers = loggers

    def attach(self, net: Any, name: str | None = None) -> None:
        for logger in self._loggers:
            logger.attach(net, name)

    def losses(self, **losses: Any) -> None:
        self._loggers[0].losses(**losses)


def held_out(every: int) -> Iterator[Judged]:
    from benchmarks.held_out import __main__ as cases  # it imports Transformers

    for name in [*cases.REPORTS, *cases.HEALTHY]:
        report = cases.REPORTS.get(name)
        with tempfile.TemporaryDirectory() as logdir:
            loop = HistogramLoop(Path(logdir), every)
            with gradlog.GradLogger(Path(logdir, RUNS[0])) as logger, loop:
                train, args = (report.train, [False]) if report else (cases.HEALTHY[name], [])
                outcome = cases.seeded(train, Both(logger, loop), *args)
            found = findings_in(logdir)
        if report:
            met = [any(report.is_met_by(each, outcome) for each in own) for own in found]
            yield name, f"`{report.kind}` found", list(zip(found, met))
        else:
            yield name, HEALTHY, [(own, not alarms(own)) for own in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the planted faults")
    parser.add_argument("--held-out", action="store_true", help="run benchmarks.held_out's cases")
    parser.add_argument("--every", type=int, default=10, help="steps between their histograms")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    runs: Counter[str] = Counter()
    right: Counter[tuple[str, str]] = Counter()
    for name, row, judged in held_out(options.every) if options.held_out else planted(options.seed):
        runs[row] += 1
        for run, (found, is_right) in zip(RUNS, judged):
            right[row, run] += is_right
            if not is_right:
                got = [(one.kind, one.name, one.step) for one in alarms(found)]
                print(f"- {name}, {run}: {got}", flush=True)
    print()
    rows = ([row, str(n), *(str(right[row, run]) for run in RUNS)] for row, n in runs.items())
    print_table(["Runs", "In all", "gradlog", *BINS], rows)


if __name__ == "__main__":
    main()
