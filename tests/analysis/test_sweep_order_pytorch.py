"""Which runs a sweep lists, and in which order."""

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import gradlog
from gradlog.runs.order import by_name
from tests.support.card_runs import RATES, train_by_hand, train_plainly, write_mixed_sweep
from tests.support.loops import fit, logged, loss_of, mlp

GLOB = "grads/*"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("sweep")
    write_mixed_sweep(logdir)
    return logdir


@pytest.mark.parametrize(
    "names",
    [
        "0.01 0.03 0.1 0.3 1 2 10",
        "lr_3e-05 lr_1E-4 lr_0.001 lr_.01 lr_2.5e-2 lr_1e+1",
        "lr-0.01/seed2 lr-0.01/seed10 lr-0.1/seed1",
        "bias=-2 bias=-0.5 bias=0 bias=0.5",
        "v1.2.9 v1.2.10 v1.10.0",
        "2026-01-09 2026-01-10 2026-02-01",
        "adam Base run run2 run10",
    ],
)
def test_numbers_in_names_go_by_their_value(names):
    assert sorted(sorted(names.split(), reverse=True), key=by_name) == names.split()


def test_a_log_lists_its_runs_by_value(sweep):
    assert [name for name in gradlog.read(sweep) if name in RATES] == RATES


def test_the_table_names_what_was_logged_by_hand_and_is_not_read(sweep, command):
    out = " ".join(command("compare", sweep)[1].split())
    assert "Not read: run 'old': only plain histograms" in out
    assert "Not read: the rerun in 'again by add_histogram': only plain histograms" in out
    assert "Restarted: again by log" in out


def test_a_rerun_by_hand_is_the_attempt_that_the_table_shows(sweep):
    log = gradlog.read(sweep, histograms=GLOB)
    assert (log.problems, log.histogram_globs) == ([], [])
    rows = [row for row in log.summary() if row["run"].startswith("again")]
    assert [(row["attempt"], row["last_step"], row["loss"]) for row in rows] == [(2, 11, None)] * 2
    assert [len(log[row["run"]].attempts[0].trace) for row in rows] == [30, 30]


@pytest.mark.parametrize(
    ("steps", "spans"),
    [(range(5, 20, 5), [(0, 29), (5, 15)]), (range(20, 25), [(0, 29)]), (range(2), [(0, 29)])],
    ids=["every fifth step", "a look at the end", "a look at the start"],
)
def test_only_a_loop_from_the_beginning_is_a_rerun(tmp_path, steps, spans):
    train_plainly(tmp_path)
    train_by_hand(tmp_path, "log", steps)
    assert [each.span for each in gradlog.read(tmp_path)["."].attempts] == spans


def test_a_followed_log_agrees_with_a_fresh_one_as_launches_take_turns(tmp_path):
    train_plainly(tmp_path)
    followed = gradlog.read(tmp_path, histograms=GLOB)
    for launch, last in (
        (lambda: train_by_hand(tmp_path, "add_histogram"), 11),
        (
            lambda: train_plainly(tmp_path, steps=20),
            19,
        ),
    ):
        launch()
        followed.refresh()
        fresh = gradlog.read(tmp_path, histograms=GLOB)["."]
        assert [each.span for each in followed["."].attempts] == [e.span for e in fresh.attempts]
        assert fresh.span == (0, last)


def test_histograms_beside_a_logger_are_no_rerun(tmp_path):
    net = mlp()
    with SummaryWriter(tmp_path) as writer:
        with gradlog.GradLogger(tmp_path).attach(net):
            fit(torch.optim.SGD(net.parameters(), 0.05), lambda: loss_of(net), 5)
        writer.add_histogram("grads/0.weight", net[0].weight.grad, 4)
    assert gradlog.read(tmp_path).problems == []
    assert len(gradlog.read(tmp_path, histograms=["gradients/*", GLOB])["."].attempts) == 1


def test_a_note_does_not_put_a_run_that_learns_among_the_worst(tmp_path):
    def train(logger):
        net = mlp()
        logger.attach(net)

        def clip(step):
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.05)

        fit(torch.optim.Adam(net.parameters(), 0.01), lambda: loss_of(net), 40, clip)

    logged(tmp_path / "learns", train)
    train_plainly(tmp_path / "stuck", rate=1e-3)
    rows = gradlog.read(tmp_path).summary()
    assert [(row["run"], row["severity"]) for row in rows] == [("stuck", None), ("learns", "note")]


def test_a_directory_that_is_the_run_goes_by_its_name(sweep):
    summary = gradlog.read(sweep / "nan").summary()
    assert (summary[0]["run"], str(summary).splitlines()[1].split()[0]) == (".", "nan")
