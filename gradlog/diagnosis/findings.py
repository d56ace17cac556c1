"""The list of rules, and their findings on a log. docs/findings.md describes them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gradlog.diagnosis.causes import causes
from gradlog.diagnosis.finding import SEVERITIES, WARNING, Finding
from gradlog.diagnosis.history import History, histories
from gradlog.diagnosis.inputs import InputScan
from gradlog.diagnosis.progress import FirstLosses
from gradlog.diagnosis.rises import RiseScan, rise_warning
from gradlog.diagnosis.rule import Rule, observations_of
from gradlog.diagnosis.rules import (
    bad_input,
    clipping,
    dead,
    diverging,
    eval_mode,
    exploding,
    few_samples,
    growing,
    imbalance,
    loss_function,
    loss_scale,
    mistakes,
    no_gradient,
    nonfinite,
    not_learning,
    not_stepped,
    out_of_sync,
    resume,
    skipping,
    stalled,
    starved,
    step_size,
    stopped,
    underflow,
    unused,
    unused_optimizer,
    updated_twice,
    vanishing,
)
from gradlog.diagnosis.scans import LogScanner
from gradlog.format.locations import shown
from gradlog.format.observations import (
    BATCH,
    DIFFERED,
    EVAL_MODE,
    LOSS_GRAPH,
    NAN_LOSS,
    NOT_STEPPED,
    SCALED_CLIPPING,
    SETUP,
    UNTRAINED,
    UNUSED_OPTIMIZER,
    UPDATED_TWICE,
)
from gradlog.runs.order import by_name
from gradlog.runs.run import RunData

# Findings of one severity and step are reported in this order.
RULES = (
    Rule(mistakes.mistakes, observations_of(*mistakes.KINDS), has_forms=True),
    Rule(loss_function.loss_function, observations_of(LOSS_GRAPH), has_forms=True),
    Rule(loss_scale.loss_scale, scan=loss_scale.SkipScan, warning=loss_scale.warning),
    Rule(skipping.skipping, scan=skipping.LeftOutScan),
    Rule(clipping.clipping, observations_of(SCALED_CLIPPING)),
    Rule(out_of_sync.out_of_sync, observations_of(DIFFERED), warning=out_of_sync.warning),
    Rule(eval_mode.eval_mode, observations_of(EVAL_MODE)),
    Rule(few_samples.few_samples, few_samples.reads),
    Rule(updated_twice.updated_twice, observations_of(UPDATED_TWICE)),
    Rule(unused_optimizer.unused_optimizer, observations_of(UNUSED_OPTIMIZER)),
    Rule(resume.resume, observations_of(SETUP)),
    Rule(not_learning.not_learning, observations_of(SETUP, UNTRAINED), FirstLosses),
    Rule(bad_input.bad_input, scan=InputScan, has_forms=True),
    Rule(step_size.step_size, scan=FirstLosses, uses_sizes=True),
    Rule(growing.growing, scan=FirstLosses, uses_sizes=True),
    Rule(starved.starved),
    Rule(not_stepped.not_stepped, observations_of(NOT_STEPPED)),
    Rule(stalled.stalled),
    Rule(stopped.stopped, stopped.is_check, stopped.PauseScan),
    Rule(imbalance.imbalance),
    Rule(nonfinite.nonfinite, nonfinite.shows_nonfinite, warning=nonfinite.warning),
    Rule(nonfinite.left_out, nonfinite.was_left_out),
    Rule(nonfinite.nan_loss, observations_of(NAN_LOSS)),
    Rule(exploding.huge),
    Rule(exploding.rise_in_records),
    Rule(exploding.spikes, scan=RiseScan, warning=rise_warning),
    Rule(diverging.diverging, scan=RiseScan, warning=rise_warning),
    Rule(no_gradient.no_gradient),
    Rule(underflow.being_lost),
    Rule(vanishing.along_depth),
    Rule(dead.dead),
    Rule(unused.only_noise),
    Rule(vanishing.over_time),
    Rule(underflow.would_be_lost),
)
SCANS = tuple(dict.fromkeys(rule.scan for rule in RULES if rule.scan))


def find(run: RunData, scanner: LogScanner | None = None) -> list[Finding]:
    """What is wrong with a run, the most severe first. Pass the same `scanner` while it grows."""
    scanner = scanner or LogScanner()
    # NaN marks a missing value, and the rules rely on it comparing as false.
    with np.errstate(all="ignore"):
        return in_order(
            _with_batch(each, history.model, run)
            for history in histories(run)
            for each in _of_model(history, scanner)
        )


def _with_batch(finding: Finding, model: str | None, run: RunData) -> Finding:
    for each in run.observations(BATCH)[::-1] if finding.reaches(WARNING) else ():
        if (each.model, each.step) == (model, finding.step):
            return finding.with_batch(shown(str(run.batch_file(each))))
    return finding


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(
        findings, key=lambda one: (SEVERITIES.index(one.severity), by_name(one.run), one.step)
    )


def _of_model(history: History, scanner: LogScanner) -> list[Finding]:
    history.scans = scanner.scan(history.trace, SCANS)
    # Only the live rules can do without records.
    rules = [rule for rule in RULES if history.names or rule.is_live]
    found = causes({rule.find: rule.find(history) for rule in rules}, history)
    history.results.clear()  # they may refer to the history, and would keep its arrays alive
    return found
