"""`log.summary()`, `gradlog compare`, and the report on many runs or tensors."""

import json
import math
import shutil

import fsspec
import numpy as np
import pytest

import gradlog
from gradlog.format.trace import HAS_LOSS, SKIPPED
from tests.support.logs import batch, write, write_trace
from tests.support.sweeps import SPIKE_STEP, WORST_FIRST, write_run, write_sweep


@pytest.fixture
def sweep(tmp_path):
    write_sweep(tmp_path / "my runs")
    return tmp_path / "my runs"


def test_rows_come_worst_first_and_tell_unknown_from_nan_and_zero(sweep):
    rows = nan, spike, _, healthy, untraced = gradlog.read(sweep).summary()
    assert [row["run"] for row in rows] == WORST_FIRST
    assert (nan["severity"], nan["finding"], nan["finding_step"]) == ("error", "nonfinite", 397)
    assert math.isnan(nan["loss"]) and math.isnan(nan["norm"])
    assert (spike["layer"], spike["finding_step"]) == ("3.weight", SPIKE_STEP)
    assert (spike["clip_rate"], healthy["clip_rate"]) == (0.25, 0)
    assert (healthy["finding"], healthy["findings"], healthy["last_step"]) == (None, 0, 399)
    assert [untraced[key] for key in ("loss", "lr", "norm", "clip_rate")] == [None, None, 5, None]


@pytest.mark.both_environments
def test_the_summary_prints_as_a_table_and_converts_to_a_frame(sweep):
    write(sweep / "<b>&\x1b", {0: {"w": [1.0]}})
    summary = gradlog.read(sweep).summary()
    lines = [line.split() for line in str(summary).splitlines()]
    assert lines[1] == [
        "nan",
        "error:",
        "nonfinite",
        "at",
        "397",
        "399",
        "NaN",
        "0.001",
        "NaN",
        "0%",
    ]
    assert " ".join(lines[-2]) == r"<b>&\x1b too short to judge 0 ? ? 1 ?"
    assert r"<td>&lt;b&gt;&amp;\x1b</td>" in summary._repr_html_()
    frame = summary.to_pandas().set_index("run")
    assert frame["loss"].idxmin() == "spike"
    assert frame["finding_step"].dropna().tolist() == [397, SPIKE_STEP]


def test_a_scalers_last_overflow_is_not_the_last_norm(tmp_path):
    flags = [HAS_LOSS, HAS_LOSS, HAS_LOSS | SKIPPED]
    write_trace(tmp_path, batch([[1.0], [2.0], [np.inf]], loss=1.0, flags=flags, loss_scale=512))
    assert gradlog.read(tmp_path).summary()[0]["norm"] == pytest.approx(2, rel=1e-3)


def test_each_model_gives_its_own_last_norm(tmp_path):
    critic = batch(np.full((50, 1), 3.0), names=["critic/w"], model="critic")
    generator = batch(np.full((10, 1), 4.0), names=["generator/w"], model="generator", loss=0.7)
    write_trace(tmp_path, critic, generator)
    (row,) = gradlog.read(tmp_path).summary()
    assert (row["norm"], row["loss"]) == pytest.approx((5, 0.7), rel=1e-3)


def test_compare_keeps_a_run_to_a_line_in_a_pipe(sweep, command):
    long = "a very long name " * 6 + "that ends here"
    write_run(sweep / long, loss=0.1)
    status, out, err = command("compare", sweep)
    assert (status, err) == (0, "")
    lines = out.splitlines()
    assert [line.split("  ")[0] for line in lines[1:7]] == [*WORST_FIRST[:4], long, "untraced"]
    assert lines[-1] == (
        "6 runs: 1 with an error, 1 with a warning, 4 with no findings; 1 with no trace"
    )


def test_compare_folds_long_names_to_fit_a_terminal(tmp_path, terminal):
    write_run(tmp_path / ("x" * 90))
    out = terminal("compare", tmp_path)[1]
    assert out.count("x") == 90
    assert max(map(len, out.splitlines())) <= 80


def test_compare_gives_strict_json_and_the_reports_exit_statuses(sweep, command):
    status, out, _ = command("compare", sweep, "--json", "--fail-on", "error")
    parsed = json.loads(out, parse_constant=pytest.fail)
    assert (status, parsed["problems"]) == (1, [])
    assert parsed["counts"] == {"error": 1, "warning": 1, "note": 0}
    assert parsed["runs"][1:] == gradlog.read(sweep).summary()[1:]
    assert parsed["runs"][0]["loss"] is None
    assert command("compare", sweep / "spike", "--fail-on", "error")[0] == 0
    status, out, err = command("compare", sweep, sweep / "gone")
    assert (status, out) == (2, "")
    assert "gone' does not exist" in err


@pytest.mark.parametrize("name", ["report", "compare"])
def test_directories_of_one_name_and_a_url_are_told_apart(sweep, command, name):
    url, store = f"memory://{sweep.parent.name}/{name}/seed 0", fsspec.filesystem("memory")
    store.put(str(sweep / "spike"), url, recursive=True)
    local = sweep / "lr=1e-4/seed 0", sweep / "lr=3e-4/seed 0"

    def names(*logdirs):
        runs = json.loads(command(name, *logdirs, "--json")[1])["runs"]
        return sorted(run.get("run", run.get("name")) for run in runs)

    assert names(*local) == ["lr=1e-4/seed 0", "lr=3e-4/seed 0"]
    assert names(*local, url) == [*map(str, local), url]
    store.rm(url, recursive=True)


@pytest.mark.parametrize("name", ["report", "compare"])
def test_a_directory_with_no_run_is_named_beside_the_others(sweep, command, name):
    (sweep / "checkpoints").mkdir()
    status, out, _ = command(name, sweep / "spike", sweep / "checkpoints")
    assert status == 0
    assert "checkpoints" in "".join(out.split()).partition("Notread:")[2]


def test_a_report_on_many_runs_tells_each_kind_once_and_lists_every_run_in_trouble(sweep, command):
    for copy in range(22):
        shutil.copytree(sweep / "spike", sweep / f"spike {copy:02}")
    status, out, _ = command("report", sweep, "--fail-on", "error")
    assert status == 1
    assert (out.count("error: nonfinite in"), out.count("warning: exploding in")) == (1, 1)
    assert "22 more of this kind, in spike 00, spike 01" in out
    assert out.count(f"warning: exploding at {SPIKE_STEP}") == 23
    assert "and 3 more runs, with no error or warning" in out
    assert "--all" in out and "norm by step" not in out
    assert "worst finding" not in command("report", sweep, "--brief")[1]

    whole = command("report", sweep, "--all")[1]
    assert (whole.count("warning: exploding in"), whole.count("norm by step")) == (23, 27)
    assert len(json.loads(command("report", sweep, "--json")[1])["runs"]) == 27


def test_a_report_on_many_tensors_shows_the_flagged_the_largest_and_the_smallest(tmp_path, command):
    sizes = np.random.default_rng(0).permutation(200) + 100.0
    tensors = {f"t{number}.w": [size] for number, size in enumerate(sizes)}
    write(tmp_path, {0: tensors, 1: tensors | {"t77.w": [np.nan]}})

    def listed(*options):
        lines = command("report", tmp_path, *options)[1].splitlines()
        return [line.split()[0] for line in lines if line.startswith("t")]

    by_size = sorted(tensors.keys() - {"t77.w"}, key=tensors.get)
    telling = {"t77.w", *by_size[:9], *by_size[-10:]}
    assert listed() == [name for name in tensors if name in telling]
    assert "20 of 200 shown" in command("report", tmp_path)[1]
    assert listed("--all") == list(tensors)
