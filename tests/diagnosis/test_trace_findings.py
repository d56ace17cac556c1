"""The rules on made-up traces, read back from files. test_diagnosis_pytorch.py has real runs."""

import functools
import json

import numpy as np
import pytest

from gradlog import read
from gradlog.cli import main
from gradlog.format.trace import HAS_LOSS, MISSING
from tests.support.logs import split, write, write_trace
from tests.support.made_up_traces import NAMES, MadeUp

pytestmark = pytest.mark.filterwarnings("error")


def findings_in(directory, run, **columns):
    write_trace(directory, *split(run.batch(**columns), 50))
    return read(directory)["."].findings


@pytest.fixture
def judge(tmp_path):
    return functools.partial(findings_in, tmp_path)


def brief(findings):
    return [(one.kind, one.severity, one.name, one.step) for one in findings]


def record(run, step):
    rng = np.random.default_rng(step)
    shapes = [(16, 16), (16,)] * 6
    return {n: rng.standard_normal(s) * x for n, s, x in zip(NAMES, shapes, run.norms[step])}


@pytest.mark.parametrize("noise", [0.0, 0.1, 0.3, 0.6, 1.0])
def test_noise_is_no_trouble(judge, noise):
    assert judge(MadeUp(5000, noise=noise)) == []


@pytest.mark.parametrize(
    "loss",
    [
        lambda run: run.loss * np.exp(-run.at / 40 + run.rng.standard_normal(len(run.at))),
        lambda run: 0.1 * run.rng.standard_normal(len(run.at)).cumsum(),
        lambda run: run.loss - 5 + run.at / 200,
        lambda run: 0.1 + run.at / 10,
        lambda run: 1.5 + np.sin(run.at / 20),
        lambda run: run.loss * (1 + 0.6 * (run.at > 500)),
        lambda run: run.loss * 0,
    ],
    ids=["near zero", "walk", "negative", "actor", "waves", "harder data", "zero"],
)
def test_a_loss_that_wanders_raises_no_warning(judge, loss):
    run = MadeUp(1000)
    assert not any(one.reaches("warning") for one in judge(run, loss=loss(run)))


def test_the_hard_batches_of_a_converged_model_are_no_growth(judge):
    run = MadeUp(400, noise=0.05)
    is_hard = (run.at > 60) & (run.at % 5 == 0)
    run.norms *= np.where(is_hard, np.minimum(1.05 ** (run.at - 60), 400), 1)[:, None]
    assert not any(one.reaches("warning") for one in judge(run))


def test_a_spike_is_named_for_its_tensors_with_their_shares(judge):
    run = MadeUp()
    run.norms[237, [8, 9]] = 40, 30
    (finding,) = judge(run)
    assert brief([finding]) == [("exploding", "warning", "4.weight", 237)]
    assert finding.tensors == ("4.weight", "4.bias")
    assert "4.weight (64%), 4.bias (36%)" in finding.message
    assert "spiked to 50, which is " in finding.message
    assert finding.evidence["share/4.weight"] == pytest.approx(0.64, abs=0.01)


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize(
    ("columns", "name", "began"),
    [
        (slice(8, 10), "4.weight", ""),
        (slice(0, 10), "0.weight", "4.weight"),
        (slice(0, 12), "5.weight", ""),
    ],
    ids=["one layer", "and those before it", "all layers"],
)
def test_a_spike_is_named_for_its_main_carrier_and_says_where_it_began(
    tmp_path, traced, columns, name, began
):
    run = MadeUp(40)
    run.norms[30, columns] *= 300
    write(tmp_path, {step: record(run, step) for step in range(40)})
    write_trace(tmp_path, *[run.batch()] * traced)
    (finding,) = read(tmp_path)["."].findings
    assert brief([finding]) == [("exploding", "warning", name, 30)]
    assert finding.message.partition("began at ")[2].partition(",")[0] == began


@pytest.mark.parametrize("factor", [1.0, 0.01])
def test_a_loop_that_has_clipped_a_spike_is_not_told_to_clip(judge, factor):
    run = MadeUp()
    run.norms[237] *= 100
    (finding,) = judge(run, clip=np.where(run.at == 237, factor, 1.0))
    assert ("clip the gradient norm" in finding.advice) == (factor == 1)
    assert "that step's batch" in finding.advice


def test_a_spike_is_judged_against_the_recent_past(judge):
    run = MadeUp(1000)
    run.norms *= run.ramp(0, 300, 1 / 50)[:, None]
    run.norms[800] *= 15
    assert brief(judge(run)) == [("exploding", "warning", "5.weight", 800)]


def test_a_spike_of_several_steps_is_dated_from_its_first(judge):
    run = MadeUp()
    run.norms[200:206] *= np.array([4, 7, 15, 40, 20, 5])[:, None]
    (finding,) = judge(run)
    assert (finding.step, finding.evidence["peak_step"]) == (200, 203)


def test_a_small_tensor_can_spike_alone_but_rounding_noise_cannot(judge):
    run = MadeUp()
    run.norms[:, [3, 5]] *= 1e-2, 1e-8
    run.norms[[300, 200], [3, 5]] *= 300
    assert brief(judge(run)) == [("exploding", "warning", "1.bias", 300)]


def test_spikes_get_one_finding_for_each_place(judge):
    run = MadeUp(700)
    run.norms[[150, 330, 600], [2, 2, 8]] = 50, 90, 50
    first, second = judge(run)
    assert (first.name, first.step, first.evidence["later_spikes"]) == ("1.weight", 150, 1)
    assert (second.name, second.step) == ("4.weight", 600)


def test_a_penalty_on_every_sixteenth_step_is_a_note(judge):
    run = MadeUp()
    run.norms[15::16] *= 30
    assert brief(judge(run)) == [("exploding", "note", "0.weight", 15)]


@pytest.mark.parametrize("used", [np.s_[200:], np.s_[49::50]], ids=["unfrozen", "now and then"])
def test_a_large_tensor_that_joins_is_no_trouble(judge, used):
    run = MadeUp()
    run.norms[:, 0] = MISSING
    run.norms[used, 0] = 100
    assert judge(run) == []


@pytest.mark.parametrize(
    ("starts", "words"),
    [
        ((200, 220, 230), "The learning rate moved first, at step 201, then the gradient"),
        ((400, 200, 215), "The gradient moved first"),
        ((400, 215, 200), "The loss moved first"),
    ],
)
def test_a_divergence_is_one_finding_that_says_what_moved_first(judge, starts, words):
    run = MadeUp()
    run.lr *= run.ramp(starts[0], 30, 50)
    run.norms *= run.ramp(starts[1], 5, 40)[:, None]
    run.loss *= run.ramp(starts[2], 10, 20)
    (finding,) = judge(run)
    assert (finding.kind, finding.severity) == ("diverging", "warning")
    assert 0 <= finding.step - min(starts[1:]) <= 3
    assert words in finding.message


@pytest.mark.parametrize(("loss", "flags"), [(np.nan, 0), (1.0, HAS_LOSS)])
def test_the_norm_alone_can_diverge(judge, loss, flags):
    run = MadeUp()
    run.norms[:, 8] *= run.ramp(200, 60, 300)
    (finding,) = judge(run, loss=loss, flags=flags)
    assert (finding.kind, finding.name) == ("diverging", "4.weight")
    assert 200 < finding.step < 230


def test_a_norm_that_climbs_while_the_loss_falls_is_no_trouble(judge):
    run = MadeUp()
    run.norms *= run.ramp(150, 60, 40)[:, None]
    assert judge(run, loss=2.3 * run.ramp(160, 80, 0.1)) == []


def test_a_spike_from_which_the_loss_does_not_recover_is_a_divergence(judge):
    run = MadeUp()
    run.norms[250, 8], run.loss[251:] = 100, 3
    (finding,) = judge(run)
    assert brief([finding]) == [("diverging", "warning", "4.weight", 250)]
    assert "The gradient moved first, at step 250, then the loss at 251" in finding.message


def test_a_rise_that_the_run_recovers_from_is_a_note_and_hides_no_later_one(judge):
    run = MadeUp(900)
    run.loss[200:400] = 3
    assert [(one.severity, one.step) for one in judge(run)] == [("note", 200)]
    run.loss[850:] = 30
    run.norms[850:] *= 6
    assert [(one.severity, one.step) for one in judge(run)] == [("warning", 850)]


@pytest.mark.parametrize(("growth", "severity"), [(1.1, "note"), (3, "warning")])
def test_a_loss_that_leaps_from_its_first_value_diverges_if_the_weights_do(judge, growth, severity):
    run = MadeUp(60)
    run.loss[2:] = 30
    found = judge(run, weight=run.ramp(0, 3, growth))
    assert [(one.kind, one.severity, one.step) for one in found] == [("diverging", severity, 2)]


@pytest.mark.parametrize(
    ("norm", "rate", "severity"),
    [(1, 1, "note"), (2.5, 1, "note"), (6, 1, "warning"), (1, 3, "warning")],
)
def test_a_loss_that_climbs_is_a_warning_only_if_something_agrees(judge, norm, rate, severity):
    run = MadeUp()
    run.loss *= run.ramp(200, 20, 20)
    run.norms *= run.ramp(200, 20, norm)[:, None]
    run.lr *= run.ramp(190, 20, rate)
    assert [(one.kind, one.severity) for one in judge(run)] == [("diverging", severity)]


def test_a_climb_by_design_hides_no_later_divergence(judge):
    run = MadeUp(900)
    run.loss *= run.ramp(200, 20, 8) * run.ramp(700, 40, 30)
    run.norms *= run.ramp(700, 40, 20)[:, None]
    (finding,) = judge(run)
    assert (finding.kind, finding.severity) == ("diverging", "warning")
    assert 700 <= finding.step <= 720


@pytest.mark.parametrize(("fading", "kinds"), [(30, []), (0.1, ["exploding"])])
def test_the_start_of_a_harder_task_is_no_spike_but_one_bad_batch_is(judge, fading, kinds):
    run = MadeUp()
    left = (run.at >= 200) * np.exp(-abs(run.at - 200) / fading)
    run.loss *= 1 + 9 * left
    run.norms *= 1 + 15 * left[:, None] ** 10
    assert [one.kind for one in judge(run) if one.reaches("warning")] == kinds


@pytest.mark.parametrize(
    "columns",
    [{"clip": np.where(np.arange(400) == 200, 0.5, 1)}, {"loss": -1.0}],
    ids=["clipped", "signed"],
)
def test_a_spike_must_be_higher_if_it_was_clipped_or_the_loss_is_signed(tmp_path, columns):
    run = MadeUp(noise=0.05)
    run.norms[200] *= 12
    assert findings_in(tmp_path / "plain", run)
    assert not findings_in(tmp_path / "low", run, **columns)
    run.norms[200] *= 2
    assert findings_in(tmp_path / "high", run, **columns)


@pytest.mark.parametrize(
    ("rows", "columns", "factor", "is_spike"),
    [
        (1, slice(None), 100, False),
        (8, slice(None), 30, False),
        (1, 3, 100, False),
        (4096, slice(None), 32, False),
        (1, slice(None), 1000, True),
        (64, slice(None), 30, True),
        (64, 3, 200, True),
        (np.nan, slice(None), 30, True),
    ],
)
def test_a_spike_that_the_batch_size_explains_is_none(judge, rows, columns, factor, is_spike):
    run = MadeUp()
    run.norms[:, 3] /= 10
    run.norms[237, columns] *= factor
    found = judge(run, batch_size=np.where(run.at == 237, rows, 128))
    assert [(one.kind, one.step) for one in found] == [("exploding", 237)] * is_spike


def test_a_spike_must_stand_clear_of_earlier_outliers_that_were_none(judge):
    run = MadeUp(noise=0.02)
    run.norms[:10] *= 5
    run.norms[[150, 220, 350]] *= np.array([7, 11, 40])[:, None]
    assert [(one.kind, one.step) for one in judge(run)] == [("exploding", 350)]


def test_batches_that_grow_for_good_under_a_summed_loss_raise_no_warning(judge):
    run = MadeUp()
    factor = np.where(run.at < 200, 1, 16)
    run.norms *= factor[:, None]
    found = judge(run, loss=run.loss * factor, batch_size=8 * factor)
    assert not any(one.reaches("warning") for one in found)


def test_a_negative_loss_can_diverge(judge):
    run = MadeUp()
    run.loss += run.ramp(200, 20, 50) - 4
    run.norms *= run.ramp(200, 20, 5)[:, None]
    assert [one.kind for one in judge(run)] == ["diverging"]


def test_growth_from_the_first_steps_is_exploding(judge):
    run = MadeUp(60)
    run.norms *= 1.4 ** run.at[:, None]
    ((kind, _, _, step),) = brief(judge(run, loss=2.0**run.at))
    assert kind == "exploding"
    assert step <= 10


def test_records_taken_at_spikes_do_not_bias_the_other_rules(judge, tmp_path):
    run, spikes = MadeUp(), [310, 340, 370, 390]
    run.norms[spikes, 10] *= 1e7
    write(tmp_path, {step: record(run, step) for step in [0, 100, 200, *spikes]})
    assert brief(judge(run)) == [("exploding", "warning", "5.weight", 310)]


def test_steps_from_before_the_trace_are_judged_on_their_records(judge, tmp_path):
    run = MadeUp()
    old = {step: record(run, step) for step in range(20)}
    write(tmp_path, old | {15: {name: 100 * values for name, values in old[15].items()}})
    assert brief(judge(run, steps=run.at + 20)) == [("exploding", "warning", "0.weight", 15)]


def test_no_findings_states_its_scope(judge, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    run = MadeUp()
    write(tmp_path, {0: record(run, 0)})
    judge(run, clip=np.where(run.at < 100, 0.5, 1))
    main(["report", str(tmp_path), "--brief"])
    scope = "no findings; 400 steps traced and 1 logged, loss seen, 25% clipped"
    assert scope in capsys.readouterr().out
    main(["report", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["runs"][0]["scope"] == {
        "traced_steps": 400,
        "logged_steps": 1,
        "loss_seen": True,
        "clipped_share": 0.25,
        "too_short": False,
    }


@pytest.mark.parametrize("steps", [19, 20])
def test_a_run_that_is_too_short_to_judge_says_so(judge, tmp_path, capsys, monkeypatch, steps):
    monkeypatch.setenv("COLUMNS", "200")
    judge(MadeUp(steps))
    for command in ("report", "compare"):
        main([command, str(tmp_path)])
        assert capsys.readouterr().out.count("too short to judge") == 2 * (steps < 20)
        main([command, str(tmp_path), "--json"])
        (run,) = json.loads(capsys.readouterr().out)["runs"]
        assert run.get("scope", run)["too_short"] == (steps < 20)


def random_run(seed):
    run = MadeUp(np.random.default_rng(seed).integers(1, 300), seed)
    for values in (run.norms, run.norms[:, 3], run.norms[:, 8], run.loss, run.lr):
        for _ in range(run.rng.integers(4)):
            start = run.rng.integers(len(run.at))
            rows = slice(start, start + run.rng.choice([1, 20, 300]))
            with np.errstate(all="ignore"):
                values[rows] *= run.rng.choice([0, 1e-200, 1e-3, 50, 1e9, 1e200, np.nan, np.inf])
    return run


def test_any_trace_gives_well_formed_findings(tmp_path):
    kinds = set()
    for seed in range(40):
        run = random_run(seed)
        for finding in findings_in(tmp_path / str(seed), run):
            if finding.kind != "nonfinite":
                assert finding.step in run.at, seed
                assert finding.name in finding.tensors, seed
                assert np.isfinite(list(finding.evidence.values())).all(), seed
                kinds.add(finding.kind)
    assert kinds >= {"exploding", "diverging"}
