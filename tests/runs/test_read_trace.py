"""The trace, written by the encoder and read back from files."""

import json
import struct
import time
import tracemalloc
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradlog import read
from gradlog.cli import main
from gradlog.diagnosis.history import histories
from gradlog.format import nonfinite, wire
from gradlog.format.trace import HAS_LOSS, MISSING, SKIPPED, TRACE_TAG, UNNUMBERED, TraceEncoder
from gradlog.runs import batches, trace
from tests.support.event_files import append, read_bytes
from tests.support.logs import batch, event, split, write, write_trace

# The types of the columns depend on the versions of NumPy and pandas.
pytestmark = pytest.mark.both_environments

NAN, INF = np.nan, np.inf
OVERFLOWED = SKIPPED | UNNUMBERED


@pytest.fixture(params=["in memory", "on disk"], autouse=True)
def norms_kept(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(batches, "KEPT_BYTES", 0)
        monkeypatch.setattr(trace, "BLOCK_CELLS", 20)
    return request.param


def trace_of(directory, *written):
    write_trace(directory, *written)
    log = read(directory)
    assert log.problems == []
    return log["."].trace


def assert_close(found, wanted):
    assert_allclose(found, wanted, rtol=2e-4)


def events_of(rows, size):
    encoder = TraceEncoder()
    whole = batch(np.arange(1.0, rows + 1)[:, None] * [1, 2])
    return [encoder.encode(one, scalars=False) for one in split(whole, size)]


def framed(packed, tag=TRACE_TAG, step=500):
    return wire.summary_event(time.time(), step, [wire.tensor_value(tag, packed)])


def content_of(framed_event):
    return bytes(wire.packed_record(framed_event[12:-4], [TRACE_TAG.encode()]).content)


@pytest.mark.parametrize("size", [1, 7, 100])
def test_every_column_comes_back(tmp_path, size):
    rng = np.random.default_rng(0)
    norms, lr = 10 ** rng.uniform(-300, 300, (100, 5)), rng.random((100, 2))
    columns = {
        "loss": rng.standard_normal(100),
        "loss_scale": 2.0 ** rng.integers(-5, 200, 100),
        "overflows": np.arange(100) // 9,
        "wall_times": 1.7e9 + rng.random(100).cumsum(),
    }
    whole = batch(norms, -3, lr=lr, clip=rng.random(100), **columns)
    found = trace_of(tmp_path, *split(whole, size))
    assert (found.steps.tolist(), found.names) == (list(range(-3, 97)), list(whole.names))
    assert_close(found.norm, norms)
    assert_close(found.global_norm, np.hypot.reduce(norms, axis=1))
    assert_close(found.clip, whole.clip)
    for name, values in (columns | {"lr": lr}).items():
        np.testing.assert_array_equal(getattr(found, name), values)


@pytest.mark.filterwarnings("error")
def test_missing_and_nonfinite_norms_are_told_apart(tmp_path):
    odd_nan = np.array(-1, np.int64).view(np.float64)
    norms = [[3, MISSING], [odd_nan, 0], [INF, 1], [MISSING, MISSING], [1.797e308, 0]]
    found = trace_of(
        tmp_path, batch(norms, flags=[HAS_LOSS, HAS_LOSS, 0, 0, 0], loss=[1, *[NAN] * 4])
    )
    assert_close(found.norm[:4], [[3, NAN], [NAN, 0], [INF, 1], [NAN, NAN]])
    assert_close(found.global_norm[:4], [3, NAN, INF, NAN])
    assert np.argwhere(found.nonfinite).tolist() == [[1, 0], [2, 0]]
    assert found.any_nonfinite.tolist() == [False, True, True, False, False]
    assert found.has_loss.tolist() == [True, True, False, False, False]


def test_an_old_log_has_an_empty_trace(tmp_path):
    write(tmp_path, {0: {"w": [1.0]}})
    found = read(tmp_path)["."].trace
    assert (len(found), found.names, found.skipped_updates) == (0, [], 0)
    assert found.norm.shape == found.lr.shape == found.nonfinite.shape == (0, 0)
    assert found.global_norm.shape == found.clip.shape == found.loss.shape == (0,)


def test_the_data_frame_has_a_row_for_each_update(tmp_path):
    frame = trace_of(tmp_path, batch([[3, 4]] * 2, names=["loss", "b"], loss=[5, 6])).to_pandas()
    wanted = {"step": 1, "loss": 6, "global_norm": 5, "lr/0": 0.1, "norm/loss": 3, "norm/b": 4}
    assert len(frame) == 2
    assert {key: frame[key][1] for key in wanted} == wanted


def test_skipped_updates_are_apart_and_trailing_ones_are_counted(tmp_path, capsys):
    flags, steps = [0, OVERFLOWED, 0, OVERFLOWED, OVERFLOWED], [0, 1, 1, 2, 2]
    norms = [[1], [INF], [2], [INF], [NAN]]
    written = batch(norms, steps=steps, flags=flags, parts=[0, 0, 0, 0, 1], loss_scale=8.0)
    found = trace_of(tmp_path, written)
    assert (found.steps.tolist(), found.skipped.tolist()) == ([0, 1], [False, False])
    assert found.attempts_skipped.steps.tolist() == [1, 2, 2]
    assert found.attempts_skipped.nonfinite.all()
    assert found.skipped_updates == 3
    main(["report", str(tmp_path)])
    assert "the loss scaler skipped 3" in capsys.readouterr().out


def test_a_run_whose_every_update_was_skipped_is_reported(tmp_path, capsys):
    write_trace(tmp_path, batch([[INF]] * 9, steps=0, parts=np.arange(9), flags=OVERFLOWED))
    assert main(["report", str(tmp_path), "--json", "--html", str(tmp_path / "page.html")]) == 0
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert (run["overflows"], run["logged_steps"], run["tensors"]) == (9, 0, [])


def test_updates_that_share_a_step_are_all_kept(tmp_path):
    found = trace_of(tmp_path, batch([[1], [2], [3]], steps=[5, 5, 6], parts=[0, 1, 0]))
    assert (found.steps.tolist(), found.norm[:, 0].tolist()) == ([5, 5, 6], [1, 2, 3])


def test_a_resumed_run_abandons_its_later_rows_and_the_skips_between_them(tmp_path):
    first = batch([[1]] * 5, steps=[0, 1, 2, 2, 3], flags=[0, 0, OVERFLOWED, 0, 0], wall_times=1.0)
    again = batch([[2, 2]] * 2, 1, names=["new", "0.weight"], lr=[[1, 2]] * 2, wall_times=2.0)
    found = trace_of(tmp_path, again, first)
    assert_close(found.norm, [[NAN, 1], [2, 2], [2, 2]])
    assert_close(found.lr, [[0.1, NAN], [1, 2], [1, 2]])
    assert (found.names, found.skipped_updates) == (["new", "0.weight"], 0)


def test_models_are_merged_by_step_and_can_be_had_apart(tmp_path):
    first = batch([[3]] * 2, names=["g/w"], model="g", loss=1.0, clip=0.5)
    found = trace_of(tmp_path, first, batch([[4]] * 2, 1, names=["d/w"], model="d", loss=2.0))
    assert (found.models, found.names) == (["g", "d"], ["g/w", "d/w"])
    assert_close(found.global_norm, [3, 5, 4])
    assert_close(found.clip, [0.5, np.hypot(1.5, 4) / 5, 1])
    assert found.loss.tolist() == [1, 1, 2]
    own = found.of_model("d")
    assert (own.steps.tolist(), own.names, own.loss.tolist()) == ([1, 2], ["d/w"], [2, 2])


def test_ranks_are_merged_and_the_rules_see_whole_tensors(tmp_path):
    for rank, norms in ((1, [4, MISSING]), (0, [3, 1])):
        names = [f"{name}/shard_rank{rank}" for name in "ab"]
        write_trace(tmp_path, batch([norms] * 3, names=names, rank=rank, loss=1.0 + rank))
    run = read(tmp_path)["."]
    assert (run.trace.names[0], run.trace.loss.tolist()) == ("a/shard_rank0", [1.5] * 3)
    (history,) = histories(run)
    assert (history.trace.names, history.trace.norm.tolist()) == (["a", "b"], [[5, 1]] * 3)


def test_refresh_follows_a_growing_trace_and_leaves_the_old_one_as_it_was(tmp_path):
    events = events_of(12, 2)
    log = read_bytes(tmp_path, *events[:3])
    earlier = log["."].trace
    append(log.files[0], *events[3:])
    assert (log.refresh(), log.refresh()) == (True, False)
    assert log["."].trace.norm[:, 0].tolist() == list(range(1, 13))
    assert earlier.norm[:, 0].tolist() == list(range(1, 7))
    assert log["."].at_steps(np.array([2, 7])).trace.norm[:, 0].tolist() == [3, 8]


def test_a_deleted_file_is_forgotten_and_never_gives_wrong_norms(tmp_path, norms_kept):
    log = read_bytes(tmp_path, *events_of(4, 2))
    earlier = log["."].trace
    log.files[0].unlink()
    if norms_kept == "in memory":
        assert earlier.norm.shape == (4, 2)
    else:
        with pytest.raises(OSError, match="deleted or replaced"):
            _ = earlier.norm
    assert (log.refresh(), log.runs) == (True, {})


def test_a_damaged_batch_costs_only_that_batch(tmp_path):
    events = events_of(12, 2)
    for lost, sound in enumerate(events):
        flipped = (sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in (0, 30, -9))
        for damaged in (*flipped, sound[:40]):
            log = read_bytes(tmp_path, *events[:lost], damaged, *events[lost + 1 :])
            kept = [step for step in range(12) if step // 2 != lost]
            assert log["."].trace.steps.tolist() == kept
            assert (log["."].trace.norm[:, 0] - 1).tolist() == kept
            assert len(log.problems) == 1


def test_rows_wait_for_a_later_copy_of_their_names(tmp_path):
    events = events_of(60, 1)
    log = read_bytes(tmp_path, *events[2:10])
    assert log.runs == {}
    unnamed = "no batch names the tensors of 8 rows of the trace"
    assert log.problems == [f"run {tmp_path.name}: {unnamed}"]
    append(log.files[0], *events[10:])
    assert log.refresh()
    assert (log["."].trace.steps.tolist(), log.problems) == (list(range(2, 60)), [])


@pytest.mark.filterwarnings("error")
def test_a_damaged_batch_in_a_sound_frame_never_raises(tmp_path):
    rng, events = np.random.default_rng(0), events_of(4, 2)
    packed = content_of(events[1])
    for at in range(len(packed)):
        for damaged in (packed[:at], packed[:at] + rng.bytes(1) + packed[at + 1 :]):
            log = read_bytes(tmp_path, events[0], framed(damaged))
            assert (len(log["."].trace) == 2) == bool(log.problems)
            assert isinstance(log["."].findings, list)


def test_a_newer_version_and_a_huge_section_are_refused(tmp_path):
    squeeze = zlib.compressobj(1, wbits=-15)
    huge = b"".join(squeeze.compress(bytes(1 << 20)) for _ in range(70)) + squeeze.flush()
    refused = framed(b"\3 anything"), framed(struct.pack("<B4s", 1, b"key") + huge)
    log = read_bytes(tmp_path, *refused, *events_of(2, 2))
    assert len(log["."].trace) == 2
    assert "newer trace version 3" in log.problems[0]
    assert "limit of 64 MiB" in log.problems[1]


def test_the_facts_of_a_nan_are_kept_in_order_and_given_to_their_model(tmp_path):
    packed = [nonfinite.pack(nonfinite.NonFiniteEvidence(0, model=model)) for model in "ab"]
    events = [framed(one, nonfinite.FACTS_TAG, step) for step, one in enumerate([*packed, b"?"])]
    log = read_bytes(tmp_path, event(0, {"a/w": [1.0]}, model="a"), *events)
    assert [(one.model, one.step) for one in log["."].nonfinite_facts] == [("a", 0), ("b", 1)]
    assert [[one.model for one in h.nonfinite_facts] for h in histories(log["."])] == [["a"], ["b"]]
    assert len(log.problems) == 1


def test_the_rules_hold_no_array_of_steps_by_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "KEPT_BYTES", 0)
    for module in (batches, trace):
        monkeypatch.setattr(module, "BLOCK_CELLS", 20_000)
    write_trace(tmp_path, *split(batch(np.ones((6000, 1000))), 20))
    tracemalloc.start()
    assert read(tmp_path)["."].findings == []
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000 * 1000 * 2
