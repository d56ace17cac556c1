"""Steps merged into columns, from records and from the trace, against plain NumPy."""

import numpy as np
import pytest

import gradlog
from gradlog.analysis.reader import Log
from gradlog.dashboard import model, traced
from gradlog.dashboard.columns import ALL_STEPS, Cells, narrow
from gradlog.dashboard.views import RunViews
from gradlog.format.trace import MISSING, SKIPPED
from gradlog.runs import trace as trace_module
from tests.support import logs

# The types of the columns depend on the version of NumPy.
pytestmark = pytest.mark.both_environments


def check_columns(view, steps, values, window, most):
    """`values` is steps by series, with inf for a non-finite step and NaN for a missing one."""
    groups = [(steps >= a) & (steps <= b) for a, b in zip(view["firsts"], view["lasts"])]
    assert len(groups) <= most
    inside = (steps >= window[0]) & (steps <= window[1])
    np.testing.assert_array_equal(np.sum(groups, axis=0), inside)
    for column, group in enumerate(groups):
        for series, own in enumerate(values[group].T):
            found = {key: view[key][series, column] for key in ("high", "low", "peaks", "troughs")}
            finite = own[np.isfinite(own)]
            high = np.nan if np.isnan(own).all() else np.nanmax(own)
            low = finite.min() if len(finite) else np.nan
            np.testing.assert_allclose([found["high"], found["low"]], [high, low], rtol=1e-3)
            for key, extreme in (("peaks", high), ("troughs", low)):
                at = steps[group] == view["firsts"][column] + found[key]
                assert np.isnan(extreme) or own[at] == pytest.approx([extreme], rel=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_columns_cover_the_window_and_keep_its_extremes(seed):
    rng = np.random.default_rng(seed)
    steps = np.cumsum(rng.integers(1, 50, 200))
    values = 10 ** rng.uniform(-20, 20, (200, 3))
    nonfinite = rng.random(values.shape) < 0.02
    values[nonfinite | (rng.random(values.shape) < 0.3)] = np.nan
    window, most = np.sort(rng.choice(steps, 2)), int(rng.integers(1, 60))
    view = Cells.of(steps, values, nonfinite).reduced(window, most, steps[::40].tolist()).view()
    check_columns(view, steps, np.where(nonfinite, np.inf, values), window, most)


def test_of_equal_extremes_the_first_is_given():
    values = np.array([[1, 0, 0, np.inf, np.inf, 1]]).T
    cells = Cells.of(np.arange(6), values).reduced(ALL_STEPS, 1)
    assert (cells.troughs.item(), cells.peaks.item()) == (1, 3)


def test_a_marked_step_has_a_column_of_its_own():
    cells = Cells.of(np.arange(1000), np.ones((1000, 1))).reduced(ALL_STEPS, 10, [996, 999])
    assert list(zip(cells.firsts, cells.lasts))[-3:] == [(996, 996), (997, 998), (999, 999)]


def test_steps_that_count_tokens_keep_their_peak():
    steps = np.arange(100) * 2**33 + 1
    view = Cells.of(steps, (steps == steps[37])[:, None] * 1.0).reduced(ALL_STEPS, 1).view()
    assert view["firsts"] + view["peaks"] == steps[37]


def test_values_beyond_float32_pass_for_neither_zero_nor_inf():
    tiny, huge, zero = narrow(np.array([1e-60, 1e60, 0.0]))
    assert zero == 0 < tiny < huge < np.inf


def changes(norms):
    expected = np.where(norms == np.inf, np.inf, np.nan)
    for (row, column), norm in np.ndenumerate(norms):
        past = [one for one in norms[max(row - 32, 0) : row, column] if 0 < one < np.inf]
        if norm == 0 or past:
            expected[row, column] = norm and norm / np.exp(np.mean(np.log(past)))
    return expected


@pytest.mark.parametrize("window", [ALL_STEPS, (333, 2500), (1490, 1560), (1501, 1501), (9e3, 1e4)])
def test_the_heat_map_is_the_same_from_the_summary_and_the_rows(tmp_path, monkeypatch, window):
    monkeypatch.setattr(traced, "SUMMARY_COLUMNS", 200)
    monkeypatch.setattr(trace_module, "BLOCK_CELLS", 100)
    rng = np.random.default_rng(0)
    norms = np.exp(rng.normal(0, 1, (3000, 3)))
    norms[1501, 0], norms[1520, 1], norms[700:900, 2], norms[1530:1600, 2] = 1e6, np.inf, MISSING, 0
    logs.write_trace(tmp_path, *logs.split(logs.batch(norms), 64))
    logs.write(tmp_path, {0: {"0.weight": np.ones(4), "1.weight": np.ones(9)}})
    views = RunViews(gradlog.read(tmp_path)["."])
    norms[norms == MISSING] = np.nan
    expected = {"norm": norms, "rms": norms / [2, 3, np.nan], "change": changes(norms)}
    for metric, values in expected.items():
        check_columns(views.flow(metric, window, 50, ""), np.arange(3000), values, window, 50)


@pytest.mark.parametrize("long", [0, model.LONG_TRACE])
def test_a_growing_trace_is_not_read_again_unless_it_was_rolled_back(tmp_path, monkeypatch, long):
    monkeypatch.setattr(model, "LONG_TRACE", long)
    monkeypatch.setattr(traced, "SUMMARY_COLUMNS", 60)
    rows_read, change = [], traced.change
    monkeypatch.setattr(traced, "change", lambda rows: rows_read.append(len(rows)) or change(rows))
    norms = np.exp(np.random.default_rng(0).normal(0, 1, (9000, 2)))
    log, views = Log(tmp_path), None
    for start, end, factor in [(0, 3000, 1), (3000, 6000, 1), (6000, 9000, 1), (500, 9000, 7)]:
        norms[start:] *= factor
        logs.write_trace(tmp_path, logs.batch(norms[start:end], start))
        log.refresh()
        rows_read.clear()
        views = RunViews(log["."], views)
        views.flow("norm", ALL_STEPS, 20, "")
        assert (sum(rows_read) < 4200) == (factor == 1)
        for metric, values in {"norm": norms, "change": change(norms)}.items():
            view = views.flow(metric, ALL_STEPS, 20, "")
            check_columns(view, np.arange(end), values[:end], ALL_STEPS, 20)


def test_records_fill_in_where_the_trace_has_no_row_and_overflows_are_not_drawn(tmp_path):
    logs.write(tmp_path, {step: {"0.weight": [3.0]} for step in (0, 5, 11)})
    rows = logs.batch([[7.0], [8.0], [np.inf], [9.0]], start=10, flags=np.array([0, 0, SKIPPED, 0]))
    logs.write_trace(tmp_path, rows)
    views = RunViews(gradlog.read(tmp_path)["."])
    (line,) = views.story("", ALL_STEPS, 50)["norm"]
    for view in (views.flow("norm", ALL_STEPS, 50, ""), line):
        assert view["firsts"].tolist() == [0, 5, 10, 11, 13]
        assert view["high"].tolist() == [[3, 3, 7, 8, 9]]
    assert not len(line["nonfinite"])


def test_many_rates_are_drawn_as_their_range_and_equal_ones_once(tmp_path):
    for run, rates in {"few": [1, 1, 2], "many": [3, 1, 4, 2, 9, 6]}.items():
        logs.write_trace(tmp_path / run, logs.batch([[1.0]], lr=[rates]))
    drawn = {
        name: [
            (one["label"], one["high"].item())
            for one in RunViews(run).story("", ALL_STEPS, 9)["lr"]
        ]
        for name, run in gradlog.read(tmp_path).runs.items()
    }
    assert drawn == {
        "few": [("group 0", 1), ("group 2", 2)],
        "many": [("highest", 9), ("lowest", 1)],
    }
