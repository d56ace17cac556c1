import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from gradlog.analysis.report.tensors import sparkline
from gradlog.format import wire
from gradlog.format.record import skip
from tests.support.logs import write

LONG = "base_model.model.transformer.h.11.attn.c_attn.lora_A.default.weight"


@pytest.fixture
def logdir(tmp_path):
    steady = {step: {LONG: [0.3, 0.4], "b": [0.0, 1.0], "f": skip("frozen")} for step in range(20)}
    write(tmp_path / "healthy", steady, overflows=2)
    write(tmp_path / "unused", {0: {"w": [1.0], "spare": skip("no_gradient")}})
    write(tmp_path / "sick", {**steady, 20: {LONG: [np.nan, np.inf], "b": [1.0, 1.0]}})
    return tmp_path


def test_findings_come_first_and_everything_fits_80_columns(logdir, terminal):
    status, out, err = terminal("report", logdir)
    assert (status, err) == (0, "")
    assert out.startswith("error: nonfinite in")
    assert out.index("warning: no_gradient in spare at step 0 of run unused") < out.index("Run ")
    assert max(map(len, out.splitlines())) <= 80
    assert "…" not in out
    assert "the loss scaler skipped 2" in out
    assert "Skipped (frozen: requires_grad is False): f" in out
    assert ["b", "▅" * 12, "7.1e-01", "50%"] in [line.split() for line in out.splitlines()]
    assert out.endswith("Run healthy: no findings\nRun sick: 1 error\nRun unused: 1 warning\n")


def test_long_names_give_their_shared_start_to_the_heading(logdir, terminal):
    write(logdir / "lora", {0: {LONG: [1.0], LONG.replace("11", "12"): [1.0]}})
    out = terminal("report", logdir / "lora")[1]
    assert "gradient base_model.model.transformer.h.* " in out
    assert "\n12.attn.c_attn.lora_A.default.weight " in out


def test_brief_leaves_out_the_tables(logdir, command):
    out = command("report", logdir / "healthy", "--brief")[1]
    assert out.split("\n") == ["No findings.", "", "Run healthy: no findings", ""]


def test_json_is_strict_and_complete(logdir, command):
    parsed = json.loads(command("report", logdir, "--json")[1], parse_constant=pytest.fail)
    first = parsed["findings"][0]
    expected = {"kind": "nonfinite", "severity": "error", "run": "sick", "name": LONG, "step": 20}
    assert {key: first[key] for key in expected} == expected
    assert (first["evidence"]["nans"], first["evidence"]["infs"]) == (1, 1)
    assert parsed["counts"] == {"error": 1, "warning": 1, "note": 0}
    healthy, sick, _ = parsed["runs"]
    assert (healthy["tensors"][0]["norm"], sick["tensors"][0]["norm"]) == (0.5, None)
    assert healthy["skipped"] == {"f": skip("frozen").reason}


@pytest.mark.parametrize(
    ("run", "statuses"), [("healthy", [0, 0, 0]), ("unused", [0, 1, 1]), ("sick", [1, 1, 1])]
)
def test_fail_on_sets_the_exit_status(logdir, command, run, statuses):
    levels = "error", "warning", "note"
    assert [command("report", logdir / run, "--fail-on", level)[0] for level in levels] == statuses


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        ({}, "has no event files"),
        ({"notes.txt": b"text"}, "has no event files"),
        ({"events.out.tfevents.1": wire.version_event(1.0)}, "no gradlog records"),
        ({"events.out.tfevents.1": b"not an event file at all"}, "corrupt"),
    ],
)
def test_a_directory_without_records_gets_one_line(tmp_path, command, content, cause):
    directory = tmp_path / "my [red]runs\n"
    if content is not None:
        directory.mkdir()
        for name, data in content.items():
            (directory / name).write_bytes(data)
    status, out, err = command("report", directory, "--json")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert "my [red]runs" in err


def test_a_cut_log_is_reported_with_what_is_whole(logdir, command):
    (path,) = (logdir / "healthy").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    status, out, _ = command("report", logdir / "healthy")
    assert status == 0
    assert "19 logged steps" in out
    assert "cut short" in " ".join(out.split())


def test_names_are_drawn_as_text(tmp_path, command):
    names = ["[bold]a[/x]", ":smile:", "\x1b[2Jb\n", "权重", "\udc80"]
    write(tmp_path / "[red]\x07", {0: {name: [np.nan] for name in names}})
    out = command("report", tmp_path)[1]
    for shown in ["[bold]a[/x]", ":smile:", r"\x1b[2Jb\n", "权重", r"\udc80", r"[red]\x07"]:
        assert shown in out
    assert not {"\x1b", "\x07"} & set(out)


@pytest.mark.slow
def test_an_ascii_terminal_gets_the_whole_report(tmp_path):
    write(tmp_path, {step: {"权": [1.0 + step]} for step in range(5)})
    command = [sys.executable, "-m", "gradlog", "report", tmp_path]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    out = subprocess.check_output(command, env=environment, timeout=60).decode("ascii")
    assert r"\u6743" in out
    assert r"\u258" not in out


@pytest.mark.slow
def test_a_long_log_shows_progress_on_a_terminal_and_keeps_stdout_clean(tmp_path):
    write(tmp_path, {0: {"w": [1.0]}})
    own_event = wire.summary_event(1.0, 0, [wire.scalar_value("x" * (40 << 20), 1.0)])
    (tmp_path / "events.out.tfevents.own").write_bytes(own_event)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "gradlog", "report", tmp_path, "--json"]
    environment = {**os.environ, "TERM": "xterm"}
    out = subprocess.check_output(command, stderr=terminal, env=environment, timeout=60)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"Reading" in shown.read(1 << 16)
    assert json.loads(out)["findings"] == []


def test_html_writes_the_page_or_says_why_not(logdir, command):
    assert command("report", logdir, "--html", logdir / "page.html")[0] == 0
    assert "<html" in (logdir / "page.html").read_text(encoding="utf-8")
    status, _, err = command("report", logdir, "--html", logdir)
    assert (status, err.count("\n")) == (2, 1)


def test_a_sparkline_keeps_a_spike_and_marks_zero_nan_and_gaps():
    norms = np.ones(1200)
    norms[650] = 1e3
    assert sparkline(norms) == "▁▁▁▁▁▁█▁▁▁▁▁"
    assert sparkline(np.array([1e-4, 1.0, 0.0, np.nan, np.inf])) == "▁█0 !"
    assert set(sparkline(np.array([1.0, 1.1, 0.9]))) <= {"▄", "▅"}
