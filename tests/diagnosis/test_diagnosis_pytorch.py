"""Findings on real training runs. `python -m benchmarks.diagnosis` repeats them over more seeds."""

import re

import pytest

from tests.support import traced_runs
from tests.support.judging import alarms, findings_of, is_found
from tests.support.trainings import FAULTS, HEALTHY

pytestmark = pytest.mark.slow

# One with a plural, "1 times" among them, and a word that is doubled, as in "experts of experts".
CLUMSY = re.compile(r"(?<![\d.,])(?<!step )1 (?!is|has|was)[a-z]+s\b|\b([a-z]{3,}) (of |in )?\1\b")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_no_warning(tmp_path, name):
    steps = 21 if "distilgpt2" in name else 40
    for findings in findings_of(HEALTHY[name], tmp_path, steps=steps):
        assert alarms(findings) == []


@pytest.mark.parametrize("name", [name for name in HEALTHY if "distilgpt2" not in name])
def test_a_healthy_run_of_five_steps_raises_no_warning(tmp_path, name):
    assert alarms(findings_of(HEALTHY[name], tmp_path, seed=1, steps=5)[0]) == []


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_one_alarm_at_its_layer_and_step(tmp_path, name):
    for findings in findings_of(FAULTS[name].case, tmp_path):
        assert is_found(FAULTS[name], findings), findings
        assert not any(CLUMSY.search(each.message) for each in findings), findings


@pytest.mark.parametrize(
    "name",
    [
        "warm_up_and_cosine",
        "body_unfrozen_late",
        "spike_that_backward_carries_to_the_input",
        "warm_up_into_too_high_a_rate",
        "labels_that_turn_random",
    ],
)
def test_the_report_and_the_training_log_agree_on_a_longer_run(tmp_path, name):
    case = traced_runs.TUNED[name]
    findings, told = traced_runs.findings_of(case, tmp_path)
    assert case.is_met_by(findings), findings
    assert case.kind in told if case.kind else not told
