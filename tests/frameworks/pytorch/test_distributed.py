"""Real processes on gloo. The runs are in tests/support/parallel_runs.py."""

import functools

import numpy as np
import pytest
import torch

from tests.support.events import assert_histogram, events
from tests.support.models import assert_gradients
from tests.support.parallel_runs import RUNS
from tests.support.ranks import Outcome, launch

pytestmark = pytest.mark.slow

SIZES = {name: size for size, runs in RUNS.items() for name in runs}
REPLICATED = [name for name in SIZES if name.startswith(("ddp", "zero")) and "clip" not in name]
MERGED = [
    *("fsdp2", "fsdp2_root", "fsdp2_second_forward", "fsdp2_bins", "fsdp2_everything"),
    *("tensor_parallel", "partial", "hybrid_shard", "fsdp2_and_tensor_parallel"),
    "fsdp1_hybrid_shard",
]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    @functools.cache
    def launched(size):
        directory = tmp_path_factory.mktemp(f"ranks{size}")
        launch("tests.support.parallel_runs", size, directory)
        return directory

    return lambda name: Outcome(launched(SIZES[name]), name, SIZES[name])


def norm_cards(run):
    tags = {value.tag for event in events(run.directory) for value in event.summary.value}
    return {tag for tag in tags if tag.startswith("gradlog/") and "norm" in tag}


@pytest.mark.parametrize("name", SIZES)
def test_weights_and_random_state_stay_bit_identical(outcome, name):
    outcome(name).assert_harmless()


@pytest.mark.parametrize("name", REPLICATED + MERGED)
def test_one_set_of_records_holds_the_whole_true_gradients(outcome, name):
    run = outcome(name)
    assert [one.step for one in run.records] == [0, 1, 2]
    for one in run.records:
        assert_gradients(one, run.truth(one.step))
    # The trace has no norm of a Partial gradient, so that run asks for its records' norm.
    card = "global_norm" if name == "partial" else "norm_before_clipping"
    assert norm_cards(run) == {f"gradlog/{card}"}
    assert not any(run.notices)


@pytest.mark.parametrize("name", [*REPLICATED, "fsdp2_shards", "fsdp2_rank0", "partial_alone"])
def test_no_collective_is_added_unless_shards_are_to_be_merged(outcome, name):
    run = outcome(name)
    assert run.ranks[0]["collectives"] and not run.added


@pytest.mark.parametrize(
    ("name", "count"),
    [("fsdp2", 3), ("fsdp2_bins", 4), ("partial", 2), ("fsdp2_and_tensor_parallel", 8)],
)
def test_merging_takes_a_few_all_reduces_and_no_gather(outcome, name, count):
    added = outcome(name).added
    assert {call for call, _ in added} == {"gloo:all_reduce"}
    assert added.total() == count


@pytest.mark.parametrize(
    "name", [n for n in REPLICATED + MERGED if n != "partial"] + ["fsdp2_shards"]
)
def test_the_trace_holds_the_whole_norms_once(outcome, name):
    run = outcome(name)
    trace = run.trace().with_shards_joined()
    truth = [[np.linalg.norm(run.truth(step)[each]) for each in trace.names] for step in range(3)]
    assert trace.steps.tolist() == [0, 1, 2] and len(trace.names) == 6
    np.testing.assert_allclose(trace.norm, truth, rtol=1e-3)


@pytest.mark.parametrize("name", ["ddp_clipped", "fsdp2_clipped"])
def test_the_trace_is_from_before_clipping_and_adds_no_collective(outcome, name):
    run = outcome(name)
    trace, seen = run.trace(), run.ranks[0]["reported"]
    np.testing.assert_allclose(trace.global_norm, [norm for norm, _ in seen], rtol=1e-3)
    np.testing.assert_allclose(trace.loss, [loss for _, loss in seen], rtol=1e-5)
    np.testing.assert_allclose(trace.clip * trace.global_norm, 0.01, rtol=1e-3)
    assert not run.added and not any(run.notices)


def test_a_rank_that_leaves_early_hangs_nobody_and_costs_the_later_rows(outcome):
    run = outcome("fsdp2_leaver")
    assert np.isfinite(run.trace().global_norm).tolist() == [True, True, False]
    (notice,) = run.notices[0]
    assert "rank 1" in notice


def test_a_rank_that_never_attaches_hangs_nobody(outcome):
    run = outcome("fsdp2_absentee")
    assert [one.step for one in run.records] == [0, 1, 2]
    assert not any(one.histograms for one in run.records)
    (notice,) = run.notices[0]
    assert "did not arrive" in notice


def test_a_rank_that_leaves_a_mesh_of_two_dimensions_hangs_nobody(outcome):
    run = outcome("two_dimensions_leaver")
    assert_gradients(run.records[1], run.truth(1))
    assert "2.weight" in run.records[2].skipped
    assert all("rank 3 has detached" in notice for (notice,) in run.notices[:3])


@pytest.mark.parametrize(
    ("name", "ranks"), [("ddp", 2), ("hybrid_shard", 4), ("fsdp1_hybrid_shard", 2)]
)
def test_replicas_of_a_shard_are_compared_with_each_other_alone(outcome, name, ranks):
    compared = outcome(name).run().observations("replicas")[-1].values
    assert compared == {"ranks": ranks, "updates": 3, "differed": 0}


def test_merged_bins_span_the_whole_tensor(outcome):
    run = outcome("fsdp2_bins")
    truth = torch.from_numpy(run.truth(0)["2.weight"])
    assert list(run.records[0].gradient("2.weight").bucket) == truth.histc(9).tolist()


def test_weights_and_update_ratios_are_merged_too(outcome):
    run = outcome("fsdp2_everything")
    before, after = (weights["2.weight"] for weights in run.ranks[0]["history"][:2])
    assert_histogram(run.records[0].histograms["weights/2.weight"], before)
    ratio = ((after - before).norm() / before.norm()).item()
    assert run.records[0].scalars["update_ratio/2.weight"] == pytest.approx(ratio, rel=1e-5)


@pytest.mark.parametrize(("name", "ranks"), [("fsdp2_shards", [0, 1]), ("fsdp2_rank0", [0])])
def test_shards_are_labelled_with_one_warning_that_names_the_option(outcome, name, ranks):
    run = outcome(name)
    for rank in ranks:
        (one,) = [one for one in run.records if (one.step, one.notes["rank"]) == (0, rank)]
        assert all(tag.endswith(f"/shard_rank{rank}") for tag in one.histograms)
        assert norm_cards(run) == {"gradlog/norm_before_clipping/rank0"}
        own = run.truth(0)["0.weight"][4 * rank : 4 * rank + 4]
        assert_histogram(one.gradient(f"0.weight/shard_rank{rank}"), own, rtol=1e-3)
        (notice,) = run.notices[rank]
        assert "all_ranks=True" in notice


def test_an_addend_is_never_logged_as_a_gradient(outcome):
    one = outcome("partial_alone").records[0]
    assert not one.histograms and "addend" in one.skipped["gain/shard_rank0"]


def test_a_gradient_that_one_rank_lacks_is_skipped_with_no_hang(outcome):
    run = outcome("fsdp2_uneven")
    truth = run.truth(2)
    del truth["0.weight"]
    assert_gradients(run.records[2], truth)
    assert "some ranks" in run.records[2].skipped["0.weight"]


def test_a_flush_on_one_rank_keeps_the_ranks_in_step(outcome):
    run = outcome("fsdp2_flush")
    assert run.records[-1].step == 2
    assert_gradients(run.records[-1], run.truth(2))


def test_the_guard_sees_a_nan_on_another_rank(outcome):
    records = outcome("fsdp2_nan").records
    assert [(one.step, one.notes["origin"]) for one in records] == [(0, []), (2, ["2.weight"])]


def test_a_rank_whose_writer_failed_keeps_up_its_collectives(outcome):
    run = outcome("fsdp2_dead_writer")
    (notice,) = run.notices[0]
    assert "closed" in notice and run.added.total() == 3


@pytest.mark.parametrize("name", ["pipeline", "pipeline_all_ranks", "pipeline_same_names"])
def test_each_pipeline_stage_logs_its_layers(outcome, name):
    run = outcome(name)
    assert len(run.records) == 6 and not any(run.notices)
    for one in run.records:
        rank = one.notes["rank"] or 0
        suffix = "/rank1" if rank and name == "pipeline_same_names" else ""
        assert_gradients(one, {k + suffix: v for k, v in run.truth(one.step, rank).items()})
