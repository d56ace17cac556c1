"""Trains a case of trainings.py and says whether the findings are right."""

import warnings

import torch

from gradlog import GradlogWarning, read
from gradlog.diagnosis.carriers import shares_in
from gradlog.diagnosis.findings import find
from tests.support.trainings import Trainer


def findings_of(case, logdir, seed=0, steps=40):
    """The findings of the dense log and of the sparse one."""
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GradlogWarning)
        case(Trainer(logdir, steps))
    return [find(read(logdir)[run]) for run in ("dense", "sparse")]


def alarms(findings):
    return [finding for finding in findings if finding.reaches("warning")]


def is_found(fault, findings):
    """One alarm, of the planted kind at the planted layer and step."""
    raised = [finding for finding in alarms(findings) if finding.kind not in fault.also]
    return (
        [finding.kind for finding in raised] == [fault.kind]
        and fault.layer in ("", raised[0].name.partition(".")[0])
        and fault.first <= raised[0].step <= fault.last
        and is_named_for_main_carrier(raised[0])
    )


def is_named_for_main_carrier(finding):
    shares = shares_in(finding.evidence)
    return finding.name == max(shares, key=shares.get, default=finding.name)
