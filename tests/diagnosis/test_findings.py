"""The rules on made-up gradients. test_diagnosis_pytorch.py judges them on real runs."""

import json

import numpy as np
import pytest

from gradlog import read
from gradlog.cli import main
from gradlog.diagnosis.findings import find
from gradlog.format.record import ACTIVATION, WEIGHT, skip
from tests.support.logs import entries, write

SPARSE = [*range(10), *range(10, 100, 10)]
NAN = np.full((16, 16), np.nan)


def model(step, sizes=(1e-2,) * 4, prefix=""):
    rng = np.random.default_rng(step)
    return {
        f"{prefix}{layer}.{part}": rng.standard_normal(shape) * size
        for layer, size in enumerate(sizes)
        for part, shape in (("weight", (16, 16)), ("bias", (16,)))
    }


def scaled(tensors, factor, *names):
    return {name: t * factor if name in (names or tensors) else t for name, t in tensors.items()}


def found(directory):
    return [(one.kind, one.severity, one.name, one.step) for one in find(read(directory)["."])]


@pytest.fixture
def judge(tmp_path):
    def run(tensors_at, steps=range(20), **notes):
        write(tmp_path, {step: tensors_at(step) for step in steps}, **notes)
        return found(tmp_path)

    return run


@pytest.mark.parametrize("steps", [[0], range(2), range(5), SPARSE])
def test_steady_gradients_have_no_findings(judge, steps):
    assert judge(model, steps) == []


def test_a_bias_of_rounding_noise_is_no_fault(judge):
    assert judge(lambda s: scaled(model(s), 10.0 ** -(7 + s % 4), "0.bias", "1.bias")) == []


def test_zeros_in_the_first_steps_are_no_fault(judge):
    findings = judge(lambda s: scaled(model(s), 1e-7 * max(s - 1, 0), "0.weight"), range(5))
    assert {severity for _, severity, _, _ in findings} <= {"note"}


@pytest.mark.parametrize("steps", [range(5), SPARSE])
def test_a_steady_decline_toward_the_input_is_one_finding(judge, tmp_path, steps):
    sizes = 10.0 ** np.arange(-7, 0)
    assert judge(lambda s: model(s, sizes), steps) == [("vanishing", "warning", "0.weight", 0)]
    (finding,) = find(read(tmp_path)["."])
    assert finding.tensors[:4] == ("0.weight", "0.bias", "1.weight", "1.bias")
    assert "6.weight" not in finding.tensors
    assert finding.evidence["ratio"] == pytest.approx(1e6, rel=0.2)


def test_a_decline_is_found_in_the_second_branch_of_a_model(judge):
    sizes = [1e-1, 1e-1, *10.0 ** np.arange(-7, 0)]
    assert judge(lambda s: model(s, sizes)) == [("vanishing", "warning", "2.weight", 0)]


def test_one_layer_that_passes_almost_nothing_is_vanishing(judge):
    sizes = [2e-9, 1e-9, 1e-2, 1e-2]
    assert judge(lambda s: model(s, sizes)) == [("vanishing", "warning", "1.weight", 0)]


def test_a_fall_of_the_whole_model_to_rounding_noise_is_a_note(judge):
    findings = judge(lambda s: scaled(model(s), max(0.2**s, 1e-7)))
    assert [one[:2] for one in findings] == [("vanishing", "note")]


def test_a_fall_of_any_size_that_levels_off_is_a_note(judge):
    findings = judge(lambda s: scaled(model(s), 1e-20 ** (1 - 0.7**s)))
    assert [one[:2] for one in findings] == [("vanishing", "note")]


def test_one_very_easy_batch_at_the_end_is_no_collapse(judge):
    findings = judge(lambda s: scaled(model(s), 1e-12 if s == 19 else max(0.3**s, 1e-5)))
    assert [one[:2] for one in findings] == [("vanishing", "note")]


def test_a_plunge_of_the_whole_model_is_a_warning(judge):
    findings = judge(lambda s: scaled(model(s), 1e-6 if s >= 12 else 1))
    assert [(kind, level, step) for kind, level, _, step in findings] == [
        ("vanishing", "warning", 12)
    ]


@pytest.mark.parametrize(
    ("units_off", "expected"),
    [
        (lambda step: 14, [("dead", "warning", "1.weight", 0)]),
        (lambda step: 8 * (step >= 9), [("dead", "warning", "1.weight", 9)]),
        (lambda step: min(step, 14), [("dead", "note", "1.weight", 14)]),
        (lambda step: 8, []),
    ],
)
def test_a_layer_with_many_units_off_is_judged_by_how_it_lost_them(judge, units_off, expected):
    def tensors(step):
        return scaled(model(step), np.arange(16) >= units_off(step), "1.weight", "1.bias")

    assert judge(tensors) == expected


def test_models_are_judged_apart(judge, tmp_path):
    judge(lambda s: model(s, [1e-6] * 4, "small/"), model="small")
    assert judge(lambda s: model(s, [10] * 4, "large/"), range(10, 20), model="large") == []
    spike = {15: model(15, [1e-3] * 4, "small/")}
    write(tmp_path, spike, model="small")
    assert found(tmp_path) == [("exploding", "warning", "small/0.weight", 15)]


def test_shards_are_judged_as_whole_tensors(judge):
    def shard(step, rank):
        # The first shard of layer 1 is all zeros, as the unused rows of an embedding are.
        tensors = scaled(model(step), rank, "1.weight", "1.bias")
        tensors = scaled(tensors, 100 if step == 7 else 1)
        return {f"{name}/shard_rank{rank}": values for name, values in tensors.items()}

    judge(lambda s: shard(s, 0), rank=0)
    assert judge(lambda s: shard(s, 1), rank=1) == [("exploding", "warning", "2.weight", 7)]


def test_a_spike_in_one_layer_is_named_for_it(judge):
    def tensors(step):
        return scaled(model(step, [1, 1e-2, 1]), 1000 if step == 12 else 1, "1.weight")

    assert judge(tensors) == [("exploding", "warning", "1.weight", 12)]


def test_slow_growth_is_dated_from_its_start(judge):
    ((kind, _, _, step),) = judge(lambda s: scaled(model(s), 1.2 ** max(s - 20, 0)), range(60))
    assert kind == "exploding"
    assert 20 < step <= 28


def test_a_hard_batch_after_convergence_is_no_spike(judge):
    def tensors(step):
        return scaled(model(step), 0.9 if step == 18 else max(0.3**step, 0.1 ** (2 + step % 3)))

    assert judge(tensors) == []


def test_a_jump_out_of_a_calm_stretch_is_a_spike_even_below_the_first_steps(judge):
    def tensors(step):
        return scaled(model(step), 0.5 if step == 18 else max(0.3**step, 5e-3))

    assert judge(tensors) == [("exploding", "warning", "1.weight", 18)]


def test_unfreezing_a_large_layer_is_no_spike(judge):
    def tensors(step):
        return {**model(step), "big": np.ones((9, 9)) if step >= 10 else skip("frozen")}

    assert judge(tensors) == []


def test_optimizers_that_take_turns_are_no_fault(judge):
    def tensors(step):
        generator = np.ones((9, 9)) if step % 5 == 4 else skip("no_gradient")
        return {**model(step), "generator": generator}

    assert judge(tensors, SPARSE) == []


def test_dead_units_are_named_for_their_layer_without_biases_too(judge):
    def tensors(step):
        weights = {name: t for name, t in model(step).items() if "weight" in name}
        return scaled(weights, step < 8, "0.weight", "1.weight", "2.weight")

    assert judge(tensors) == [("dead", "warning", "1.weight", 8)]


def test_logged_weights_tell_which_of_several_silent_layers_is_off(judge, tmp_path):
    silent = {name: t * (name == "3.bias") for name, t in model(0).items()}
    assert judge(lambda s: silent) == [("dead", "warning", "2.weight", 0)]
    assert "weights=True" in find(read(tmp_path)["."])[0].advice
    weights = entries({**model(0), "1.bias": np.full(16, -9.0)}, WEIGHT)
    assert judge(lambda s: entries(silent) + weights) == [("dead", "warning", "1.weight", 0)]


def test_layers_that_die_in_turn_are_one_finding(judge):
    def tensors(step):
        first = scaled(model(step), step < 5, "0.weight", "0.bias", "1.weight")
        return scaled(first, step < 9, "1.bias", "2.weight")

    assert judge(tensors) == [("dead", "warning", "0.weight", 5)]


def test_zeros_in_only_the_last_logged_step_are_a_note(judge):
    def tensors(step):
        return scaled(model(step), step < 19, "0.weight", "0.bias", "1.weight")

    assert judge(tensors) == [("dead", "note", "0.weight", 19)]


def test_a_layer_that_is_often_zero_is_not_dead(judge):
    assert judge(lambda s: scaled(model(s), s % 4 == 0, "1.weight", "1.bias")) == []


@pytest.mark.parametrize(("decay", "severity"), [(1.0, "warning"), (0.6, "note")])
def test_a_flat_loss_is_a_note_only_after_convergence(judge, decay, severity):
    findings = judge(lambda s: scaled(model(s), decay**s * (s < 10)))
    assert [(kind, level, step) for kind, level, _, step in findings] == [("dead", severity, 10)]


def test_frozen_tensors_are_no_fault_and_unreached_ones_are(judge):
    skips = {"a": skip("frozen"), "b": skip("grad_req_null"), "c": skip("stale")}
    assert judge(lambda s: {**skips, **model(s)}) == [("no_gradient", "warning", "c", 0)]


def test_a_log_of_nothing_but_skips_is_judged(judge):
    assert judge(lambda s: {"w": skip("no_gradient")}) == [("no_gradient", "warning", "w", 0)]


def test_what_float16_would_lose_of_a_float32_run_is_said_only_if_asked(judge, tmp_path, capsys):
    assert judge(lambda s: model(s, [1e-7] * 4)) == []
    main(["report", str(tmp_path)])
    assert "float16" not in capsys.readouterr().out.replace(tmp_path.name, "")
    main(["report", str(tmp_path), "--float16"])
    assert f"Run {tmp_path.name}: float16 would flush 24%" in capsys.readouterr().out
    main(["report", str(tmp_path), "--float16", "--json"])
    values = np.concatenate([t.ravel() for s in range(20) for t in model(s, [1e-7] * 4).values()])
    flushed = (values.astype(np.float16) == 0).mean()
    (shares,) = json.loads(capsys.readouterr().out)["float16"]
    assert shares["fp16_share"] == pytest.approx(flushed, abs=0.01)
    assert shares["fp8_e4m3_share"] == 1


@pytest.mark.parametrize("scale", [1.0, 1024.0])
def test_advice_names_float16_only_if_the_run_shows_it(judge, tmp_path, scale):
    judge(lambda s: scaled(model(s), 0), loss_scale=scale)
    (finding,) = find(read(tmp_path)["."])
    assert ("float16" in finding.advice) == (scale > 1)


@pytest.mark.parametrize(
    ("scale", "expected"),
    [(1.0, [("underflow", "warning")]), (2.0, [("underflow", "warning")]), (65536.0, [])],
)
def test_underflow_allows_for_the_loss_scale(judge, scale, expected):
    def tensors(step):
        wide = model(step, [1e-7 * scale] * 4)
        return {name: t.astype(np.float16).astype(float) / scale for name, t in wide.items()}

    assert [one[:2] for one in judge(tensors, loss_scale=scale, overflows=3)] == expected


def test_a_scaler_on_a_float32_model_loses_nothing(judge):
    def tensors(step):
        return scaled(model(step, [1e-18] * 4), np.arange(16) > 2)

    assert [one[:2] for one in judge(tensors, loss_scale=65536.0)] == [("underflow", "note")]


def test_growth_that_ends_in_overflow_is_blamed_for_it(judge, tmp_path):
    judge(lambda s: scaled(model(s), np.inf if s > 12 else 30.0 ** max(s - 7, 0)))
    overflow, growth = find(read(tmp_path)["."])
    assert (overflow.step, growth.kind, growth.step) == (13, "exploding", 8)
    assert "exploded first, from step 8" in overflow.advice


def test_nonfinite_values_are_traced_to_the_last_tensor_that_has_them(judge, tmp_path):
    def tensors(step):
        return scaled(model(step), np.nan if step >= 6 else 1, "0.weight", "0.bias", "1.weight")

    assert judge(tensors) == [("nonfinite", "error", "1.weight", 6)]
    assert find(read(tmp_path)["."])[0].tensors == ("0.weight", "0.bias", "1.weight")


def test_a_source_that_cannot_be_told_is_not_claimed(judge, tmp_path):
    judge(lambda s: scaled(model(s), np.nan if s > 23 else 1), SPARSE)
    (finding,) = find(read(tmp_path)["."])
    assert (finding.step, finding.evidence["source_known"]) == (30, False)
    assert "cannot be told" in finding.message
    assert "after 20" in finding.message
    assert "guard=True" in finding.advice


def test_the_guard_then_the_weights_name_the_source(judge, tmp_path):
    spread = entries(scaled(model(0), np.nan)) + entries({**model(0), "2.weight": NAN}, WEIGHT)
    assert judge(lambda s: spread, [3]) == [("nonfinite", "error", "2.weight", 3)]
    assert judge(lambda s: spread, [3], origin=["1.bias"]) == [("nonfinite", "error", "1.bias", 3)]


def test_a_resumed_run_is_cleared_of_the_steps_it_replaced(judge):
    judge(lambda s: scaled(model(s), np.nan), [10], origin=["1.bias"])
    assert judge(model) == []


def test_a_log_of_layers_alone_is_checked_for_nan(judge):
    layers = entries({"a": NAN, "b": NAN, "c": [1.0]}, ACTIVATION)
    assert judge(lambda s: layers, [0]) == [("nonfinite", "error", "b", 0)]


def random_log(seed):
    """A dict of steps to tensors, which hold more oddities the higher the seed."""
    rng = np.random.default_rng(seed)
    sizes = 10.0 ** rng.uniform(-20, 5, rng.integers(1, 7))
    oddities = [0.0, np.nan, 1e12, 1e-12, *map(skip, ("no_gradient", "not_updated", "frozen"))]
    plan = {name: (rng.integers(12), oddities[rng.integers(7)]) for name in model(0, sizes)}

    def tensors(step):
        own = model(step, sizes)
        for name, (start, oddity) in plan.items():
            if step >= start and rng.random() < seed / 40:
                own[name] = own[name] * oddity if isinstance(oddity, float) else oddity
        return own

    return {step: tensors(step) for step in SPARSE[: rng.integers(1, 15)]}


@pytest.mark.filterwarnings("error")
def test_any_log_gives_well_formed_findings(tmp_path):
    kinds = set()
    for seed in range(60):
        steps = random_log(seed)
        write(tmp_path / str(seed), steps)
        for finding in find(read(tmp_path / str(seed))["."]):
            assert finding.step in steps, seed
            assert finding.name in finding.tensors, seed
            assert set(finding.tensors) <= set(steps[0]), seed
            assert np.isfinite(list(finding.evidence.values())).all(), seed
            assert (finding.severity == "error") == (finding.kind == "nonfinite"), seed
            kinds.add(finding.kind)
    assert kinds >= {"nonfinite", "exploding", "vanishing", "dead", "no_gradient"}
