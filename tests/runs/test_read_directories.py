"""Logs over several directories, and links."""

import os

import fsspec
import pytest

from gradlog import read
from gradlog.analysis.reader import Log
from gradlog.storage.roots import LogdirSpec
from tests.support.logs import event, write


def make(top, *names):
    for value, name in enumerate(names, 1):
        write(top / name, {0: {"w": [float(value)]}})


def values(log):
    log.refresh()
    return {name: run.stat("max").item() for name, run in log.runs.items()}


def test_several_directories_are_named_from_the_one_that_holds_them_all(tmp_path, monkeypatch):
    make(tmp_path, "lr=1/seed 0", "lr=3/seed 0", "lr=3/seed 0/eval", "other")
    monkeypatch.chdir(tmp_path / "lr=1")
    log = read(["seed 0/", tmp_path / "lr=3" / "seed 0"])
    assert values(log) == {"lr=1/seed 0": 1, "lr=3/seed 0": 2, "lr=3/seed 0/eval": 3}
    assert [run.name for run in log.runs.values()] == list(log)
    assert list(read(tmp_path.glob("*/seed 0"))) == list(log)
    assert list(read(["seed 0"])) == list(read(["seed 0", "../lr=1/seed 0"])) == ["."]


def test_a_directory_inside_another_is_read_once(tmp_path):
    make(tmp_path, "a", "b")
    log = read([tmp_path, tmp_path / "a"])
    assert (values(log), len(log.files), len(log["a"].notes)) == ({"a": 1, "b": 2}, 2, 1)


def test_directories_can_be_named_and_mixed_with_urls(tmp_path):
    make(tmp_path, "a")
    url = f"memory://{tmp_path.name}/b"
    fsspec.filesystem("memory").pipe_file(f"{url}/x/events.tfevents", event(0, {"w": [7.0]}))
    assert values(read({"old": tmp_path, "new": url})) == {"new/x": 7, "old/a": 1}
    mixed = read([tmp_path / "a", url])
    assert (values(mixed), mixed.is_remote) == ({str(tmp_path / "a"): 1, f"{url}/x": 7}, True)


def test_a_missing_directory_is_named(tmp_path):
    make(tmp_path, "a")
    with pytest.raises(FileNotFoundError, match="typo"):
        read([tmp_path / "a", tmp_path / "typo"])
    with pytest.raises(ValueError, match="at least one"):
        read([])


def test_each_directory_is_followed(tmp_path):
    make(tmp_path, "a")
    log = Log([tmp_path / "a", tmp_path / "b"])
    assert values(log) == {"a": 1}
    make(tmp_path, "b")
    log.files[0].unlink()
    assert values(log) == {"b": 1}


def test_a_logdir_spec_keeps_two_runs_of_one_name_apart(tmp_path):
    make(tmp_path, "a/x", "b/x")
    log = Log(LogdirSpec(f"{tmp_path}/a,{tmp_path}/b"))
    assert values(log) == {"x": 1, f"{tmp_path}/b/x": 2}


def test_a_link_does_not_hide_its_run(tmp_path):
    make(tmp_path, "logs/exps/run_41", "logs/exps/run_42", "elsewhere/x")
    for link, target in {"best": "exps/run_41", "more": "../elsewhere", "self": "self"}.items():
        (tmp_path / "logs" / link).symlink_to(target)
    log = read(tmp_path / "logs")
    assert values(log) == {"exps/run_41": 1, "exps/run_42": 2, "more/x": 3}
    assert (log.links, log.problems) == ({"best": "exps/run_41"}, [])
    assert log["best"] is log["exps/run_41"]

    listed = Log(tmp_path / "logs", links=True)
    assert values(listed) == values(log) | {"best": 1}
    (tmp_path / "logs" / "best").unlink()
    (tmp_path / "logs" / "best").symlink_to("exps/run_42")
    assert values(listed) == values(log) | {"best": 2}


def test_runs_that_all_link_to_each_other_are_listed_in_bounded_time(tmp_path):
    names = [f"run{number}" for number in range(12)]
    make(tmp_path, *names)
    for name in names:
        for other in names:
            os.symlink(f"../{other}", tmp_path / name / f"to_{other}")
    log = read(tmp_path)
    assert (list(log), len(log.links)) == (names, 12 * 11)


def test_a_directory_that_adds_no_run_is_a_problem(tmp_path):
    make(tmp_path, "a")
    (tmp_path / "empty").mkdir()
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "events.out.tfevents.1").touch()
    assert read([tmp_path / name for name in ("a", "empty", "other")]).problems == [
        f"{tmp_path}/empty: has no event files",
        f"{tmp_path}/other: has no gradlog records",
    ]


def test_a_top_run_is_labelled_by_its_directory(tmp_path, monkeypatch):
    make(tmp_path, "a", "b", "b/b")
    monkeypatch.chdir(tmp_path / "a")

    def labels(logdir):
        log = Log(logdir)
        log.refresh()
        return [run.label for run in log.runs.values()]

    assert labels(".") == labels(os.listdir()[0]) == ["a"]
    assert labels("../b") == ["b (top)", "b"]
    assert labels(LogdirSpec("old:../b")) == ["old", "old/b"]
