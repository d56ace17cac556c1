"""The `gradlog` command as a shell uses it: arguments in any order, pipes, and wrong paths."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import gradlog
from gradlog.format.record import skip
from tests.support.logs import batch, write, write_trace

STEM = "base_model.model.encoder.layers.11." + "self_attention." * 5
NAMES = [f"{STEM}{end}" for end in ("query.weight", "key.weight", "frozen.weight")]
RUN = "a sweep over " + "the learning rate and the width, " * 3 + "seed 0"


@pytest.fixture
def logdir(tmp_path):
    for run, odd in ((RUN, np.nan), ("healthy", 1.0)):
        tensors = dict(zip(NAMES, ([odd], [1.0], skip("frozen"))))
        write(tmp_path / run, {0: dict(zip(NAMES, ([1.0], [1.0], skip("frozen")))), 1: tensors})
        write_trace(tmp_path / run, batch([[1, 1], [odd, 1]], names=NAMES[:2]))
    return tmp_path


@pytest.mark.parametrize("colours", ["", "1"])
@pytest.mark.parametrize("words", ["report", "report --brief", "report --all", "compare"])
def test_a_pipe_gets_every_name_whole(logdir, command, monkeypatch, words, colours):
    monkeypatch.setenv("FORCE_COLOR", colours)
    monkeypatch.setenv("TERM", "xterm")
    out = re.sub(r"\x1b\[[\d;]*m", "", command(*words.split(), logdir)[1])
    assert RUN in out and out.count("a sweep") == out.count(RUN)
    assert out.count("base_model") == sum(map(out.count, NAMES)) >= (words != "compare")
    assert not re.search(r" $", out, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("report", "--brief"),
        ("report", "--fail-on error"),
        ("compare", "--json"),
        ("diff", "--rtol 0"),
    ],
)
def test_an_option_may_stand_between_paths(logdir, command, name, option):
    first, second, option = logdir / RUN, logdir / "healthy", option.split()
    expected = command(name, first, second, *option)
    assert expected[1] and command(name, first, *option, second) == expected


def test_a_wrong_option_gets_the_usage_of_its_command(logdir, command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("report", logdir, "--bref", logdir)
    assert "gradlog report: error: unrecognized arguments: --bref" in capsys.readouterr().err


@pytest.mark.parametrize("words", ["report --float16", "compare", "report .."])
def test_a_run_in_the_named_directory_has_that_directorys_name(logdir, command, monkeypatch, words):
    write(logdir / "healthy/inner", {0: {"w": [1.0]}})
    write(logdir / "healthy", {2: {"w": [np.nan]}})
    monkeypatch.chdir(logdir / ("healthy/inner" if ".." in words else "healthy"))
    out = command(*words.split(), *(() if ".." in words else "."))[1]
    assert "healthy" in out
    assert not re.search(r"([Rr]un |of |^)\.[: \n]", out, re.MULTILINE)


def test_the_version_and_the_help_with_no_command(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out == f"gradlog {gradlog.__version__}\n"
    with pytest.raises(SystemExit, match="2"):
        command()
    assert "say where two runs first differ" in capsys.readouterr().err


def test_wrong_paths_get_one_plain_sentence(logdir, command, monkeypatch):
    monkeypatch.chdir(logdir)
    (logdir / "empty").mkdir()
    (logdir / "train.py").write_text("import torch  # and some more\n")
    for words, sentence in {
        "report train.py": "'train.py' is not an event file",
        "diff healthy empty": "'empty' has no event files",
        "report healthy --html no/page.html": "cannot write 'no/page.html': No such file",
    }.items():
        status, _, err = command(*words.split())
        assert (status, err.count("\n")) == (2, 1) and err.startswith(f"gradlog: {sentence}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report", "diff"])
def test_a_closed_pipe_is_neither_an_error_message_nor_a_finding(logdir, name):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "gradlog", name, logdir / "healthy", logdir / RUN]
    with open(writer, "wb") as pipe:
        done = subprocess.run(words, stdout=pipe, stderr=subprocess.PIPE, timeout=120)
    assert (done.returncode, done.stderr) == (141, b"")
