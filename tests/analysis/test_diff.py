"""`gradlog.diff` on made-up and released logs: what it refuses, and what it costs."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import gradlog
from gradlog.analysis.difference import comparison
from gradlog.cli import main
from tests.support import logs
from tests.support.made_up_traces import MadeUp

FIXTURES = Path(__file__).parents[1] / "fixtures"


def written(directory, *batches):
    logs.write_trace(directory, *batches)
    return str(directory)


def test_runs_with_nothing_in_common_are_never_the_same(tmp_path, capsys):
    ones = np.ones((3, 2))
    early = written(tmp_path / "early", logs.batch(ones))
    late = written(tmp_path / "late", logs.batch(ones, start=10))
    gan = written(
        tmp_path / "gan", *(logs.batch(ones, names=[f"{m}/w", f"{m}/b"], model=m) for m in "gd")
    )
    (tmp_path / "empty").mkdir()
    for other, why in [
        (late, "share no step: early has steps 0 to 2 and late has steps 10 to 12"),
        (gan, "share no model"),
        (str(tmp_path / "empty"), "has no event files"),
        (str(tmp_path), "holds 3 runs; choose one of 'early', 'gan', 'late'"),
    ]:
        with pytest.raises(ValueError, match=why):
            gradlog.diff(early, other)
        assert main(["diff", early, other]) == 2
        out, err = capsys.readouterr()
        assert why in err and not out
    assert main(["diff", early, str(tmp_path / "missing")]) == 2


def test_wrong_arguments_raise_before_anything_is_read(tmp_path):
    for rtol in -1, 1, float("nan"), "1e-3", None:
        with pytest.raises((TypeError, ValueError), match="rtol must be"):
            gradlog.diff(tmp_path / "a", tmp_path / "b", rtol)
    with pytest.raises(TypeError, match="a directory, a URL, a Log or a Run; got int"):
        gradlog.diff(3, tmp_path)


@pytest.mark.parametrize("name", ["version_1", "trace_version_1", "start_version_1"])
def test_a_released_log_equals_itself_and_says_what_it_lacks(name):
    found = comparison(FIXTURES / name, FIXTURES / name)
    assert found.difference is None and found.compared["gradient"] > 0
    assert "batches: not traced in either run" in found.left_out


def test_names_stay_plain_text_and_json_stays_strict(tmp_path, capsys):
    names, norms = ["[red]\x1b[2J.weight"], np.ones((3, 1))
    a = written(tmp_path / "a\x1b[1m", logs.batch(norms, names=names))
    norms[1] = np.nan
    b = written(tmp_path / "b", logs.batch(norms, names=names))
    assert main(["diff", a, b]) == 1
    out = capsys.readouterr().out
    assert "\x1b" not in out and r"[red]\x1b[2J.weight" in out
    assert main(["diff", a, b, "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["difference"]
    assert [found[key] for key in ("step", "name", "a", "b")] == [1, names[0], 1, None]


def test_updates_that_share_a_step_are_matched_by_their_order(tmp_path):
    run, shared = MadeUp(12), {"steps": np.arange(12) // 4, "parts": np.arange(12) % 4}
    a = written(tmp_path / "a", run.batch(**shared))
    run.norms[6, 3] *= 1.1
    found = gradlog.diff(a, written(tmp_path / "b", run.batch(**shared)))
    assert (found.step, found.name, found.b) == (1, "1.bias", pytest.approx(run.norms[6, 3], 1e-3))


def test_a_gap_that_grows_from_rounding_is_no_difference_and_hides_no_cause(tmp_path):
    run = MadeUp(100)
    a = written(tmp_path / "a", run.batch())
    run.loss *= 1 + 1e-7 * 1.2 ** run.at.clip(0, 55)
    run.norms[20, 2] *= 1.0008  # as when a ReLU tips over
    with pytest.warns(gradlog.GradlogWarning, match="by step 51 training had amplified"):
        assert gradlog.diff(a, written(tmp_path / "b", run.batch())) is None
    run.lr[90:] /= 2
    found = gradlog.diff(a, written(tmp_path / "c", run.batch()))
    assert (found.step, found.what) == (90, "lr")
    run.loss[80] *= 1.2
    found = gradlog.diff(a, written(tmp_path / "d", run.batch()))
    assert (found.step, found.what) == (80, "loss")


def test_a_long_trace_is_never_held_whole(tmp_path):
    norms = np.ones((8_000, 1_000))
    a = written(tmp_path / "a", *logs.split(logs.batch(norms), 500))
    norms[7_990, 700] = 2
    b = written(tmp_path / "b", *logs.split(logs.batch(norms), 500))
    runs = gradlog.read(a), gradlog.read(b)
    tracemalloc.start()
    try:
        found, peak = gradlog.diff(*runs), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found.step, found.name) == (7_990, "700.weight")
    assert peak < norms.nbytes / 2
