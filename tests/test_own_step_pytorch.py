"""The user's own step: a record is due on reaching or passing a multiple."""

import numpy as np
import pytest
import torch

from gradlog import GradLogger
from tests.support.events import logged
from tests.support.models import (
    LR,
    assert_gradients,
    implied_gradients,
    loss_of,
    mlp,
    sgd,
    weights_of,
)

LOOPS = ["plain", "moves_after_backward", "when_backward", "no_optimizer"]


def train_and_check_records(logdir, values, expected, loop="plain", every=10, **options):
    """Makes one update at each value. `expected` lists the updates that get a record."""
    net, truths, now = mlp(seed=7), [], values[0]
    optimizer = None if loop == "no_optimizer" else sgd(net)
    options |= {"when": "backward"} if loop == "when_backward" else {}
    with GradLogger(logdir, every=every, step=lambda: now, **options).attach(net):
        for value in values:
            before = weights_of(net)
            now = now if loop == "moves_after_backward" else value
            net.zero_grad()
            loss_of(net).backward()
            now = value
            if optimizer is None:
                for each in net.parameters():
                    each.data -= LR * each.grad
            else:
                optimizer.step()
            truths.append(implied_gradients(before, weights_of(net)))
    records = logged(logdir)
    assert [one.step for one in records] == [int(values[each]) for each in expected]
    for one, update in zip(records, expected):
        assert_gradients(one, truths[update])
    return records


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param([0, 7, 14, 21, 28, 35], [0, 2, 3, 5], id="strides"),
        pytest.param([64, 128, 192], [0, 1, 2], id="long_strides"),
        pytest.param([0, 1, 2, 995, 996, 1000], [0, 3, 5], id="one_jump"),
        pytest.param([0, 0, 0, 10, 10, 11, 20, 20], [0, 3, 6], id="repeats"),
        pytest.param([9, 10, 11, 8, 9, 10, 11], [1, 5], id="goes_back"),
        pytest.param([13, 14, 15, 20], [3], id="resumed_between_multiples"),
        pytest.param([0, 2**40 + 1, 2**40 + 2], [0, 1], id="beyond_32_bits"),
    ],
)
def test_a_record_is_due_on_passing_a_multiple(tmp_path, values, expected, loop, notices):
    train_and_check_records(tmp_path, values, expected, loop)
    assert notices() == []


def test_the_automatic_schedule_follows_a_step_that_counts_samples(tmp_path):
    train_and_check_records(
        tmp_path, [0, 3, 12, 15, 999, 1024, 1056, 1120], [0, 1, 2, 4, 5, 7], every="auto"
    )


@pytest.mark.parametrize("loop", LOOPS)
def test_a_jump_does_not_cost_a_record_its_activations(tmp_path, loop):
    records = train_and_check_records(
        tmp_path, [0, 7, 14, 21, 28, 35], [0, 2, 3, 5], loop, activations=True
    )
    assert all(set(one.histograms) == set(records[0].histograms) for one in records)
    assert len(records[0].histograms) > len(records[0].names())


@pytest.mark.parametrize("loop", ["when_backward", "plain"])
def test_only_the_first_late_move_of_the_step_is_logged_after_clipping(tmp_path, loop):
    """Nothing foretells that move, so its record has the update's gradient and says so."""
    net, now, truths = mlp(), 0, {}
    optimizer, when = sgd(net), "backward" if loop == "when_backward" else "update"
    with GradLogger(tmp_path, every=10, when=when, step=lambda: now).attach(net):
        for value in [0, 1, 2, 10, 11, 20]:
            now = value if value < 10 else now
            optimizer.zero_grad()
            loss_of(net).backward()
            raw = {name: each.grad.clone() for name, each in net.named_parameters()}
            before, now = weights_of(net), value
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            optimizer.step()
            truths[value] = {"backward": raw, "update": implied_gradients(before, weights_of(net))}
    records = logged(tmp_path)
    assert [one.step for one in records] == [0, 10, 20]
    assert [one.notes["when"] for one in records] == [when, "update", when]
    for one in records:
        assert_gradients(one, truths[one.step][one.notes["when"]])


@pytest.mark.parametrize(
    "kind",
    [float, np.int32, np.uint8, np.float32, np.array, torch.tensor, lambda n: torch.tensor([n])],
)
def test_any_whole_number_serves_as_a_step(tmp_path, kind, notices):
    train_and_check_records(tmp_path, [kind(each) for each in (0, 6, 12, 18, 24)], [0, 2, 4])
    assert notices() == []


@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor])
def test_a_fraction_is_rounded_with_one_warning(tmp_path, kind, notices):
    train_and_check_records(tmp_path, [kind(each / 2) for each in range(6)], [0, 2, 4], every=1)
    (warning,) = notices()
    assert "not an integer" in warning


@pytest.mark.parametrize("bad", [None, float("nan"), float("inf"), "soon", torch.ones(2)], ids=str)
def test_a_step_that_is_no_number_costs_that_update_and_warns_once(tmp_path, bad, notices):
    train_and_check_records(tmp_path, [0, 1, bad, bad, 4], [0, 1, 4], every=1)
    assert len(notices()) == 1
