"""A clipped run with a spike and a lasting NaN: what its figures mean, and where they are."""

import json
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import clipped_runs, logs
from tests.support.browser import cell_colours, open_tab, settled
from tests.support.charts import CLEAR, cells, figure, hover, page_of, strip, visit
from tests.support.clipped_runs import END, FINITE, FIRST, NAN, SOURCE, SPIKE
from tests.support.made_up_traces import MadeUp
from tests.support.processes import ROOT
from tests.support.sick_runs import MXNET_PYTHON

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::gradlog.GradlogWarning")]


def output_of(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module", autouse=True)
def seen(logdir):
    script = clipped_runs.__file__
    return {
        "torch": clipped_runs.pytorch(logdir / "torch"),
        "early": clipped_runs.pytorch(logdir / "early", when="backward"),
        "untraced": clipped_runs.pytorch(logdir / "untraced", trace=False),
        "gluon": output_of(MXNET_PYTHON, "-m", clipped_runs.__name__, "gluon", logdir / "gluon"),
        "card": output_of(
            sys.executable,
            "-m",
            "tests.support.card",
            "--lag",
            "2",
            script,
            "cuda",
            logdir / "card",
        ),
    }


@pytest.fixture
def show(page, url):
    if url.startswith("file"):
        return lambda fragment: visit(page, url, fragment)
    return lambda fragment: settled(open_tab(page, url, f"&{fragment}"))


def value(locator):
    return float(locator.inner_text())


def near(truth):
    return pytest.approx(truth, rel=6e-3)


@pytest.mark.parametrize("run", ["torch", "gluon", "card"])
def test_the_norm_is_from_before_clipping_in_table_and_tooltip(show, seen, run):
    app = show(f"run={run}&metric=norm&layer={FINITE}&step={SPIKE}&from={SPIKE - 2}&to={SPIKE + 2}")
    before, after = seen[run][SPIKE - FIRST]
    assert before > 1000 * after
    assert value(figure(app, "Norm")) == near(before)
    assert value(figure(app, "RMS")) == near(before / 8)
    assert value(figure(app, "Norm after clipping")) == near(after)
    assert value(hover(app, cells(app, FINITE), 0.5).locator("dd")) == near(before)

    app.get_by_title(FINITE, exact=True).press("ArrowRight")
    expect(figure(app, "Step")).to_have_text(f"{SPIKE + 1:,}")
    assert value(figure(app, "Norm")) == near(seen[run][SPIKE + 1 - FIRST][0])
    expect(figure(app, "Norm after clipping")).to_have_count(0)
    change = figure(app, "Change").inner_text()
    expect(app.locator(".readout")).to_contain_text(f"Change {change}: the norm is {change[1:]} t")


@pytest.mark.parametrize(("run", "labels"), [("gluon", 1), ("torch", 0)])
def test_a_loss_for_each_sample_is_called_a_sum(show, run, labels):
    expect(show(f"run={run}").get_by_text("batch's sum")).to_have_count(labels)


def test_runs_that_log_at_other_moments_put_each_norm_under_its_own_label(show, seen):
    app = show(f"run=early&versus=untraced&layer={FINITE}&step=1100")
    before, after = seen["early"][100]
    early, untraced = figure(app, "Norm").all_inner_texts()
    assert (float(early), untraced) == (near(before), "–")  # noqa: RUF001
    early, untraced = figure(app, "Norm after clipping").all_inner_texts()
    assert (early, float(untraced)) == ("–", near(after))  # noqa: RUF001


def test_a_nan_that_clipping_spread_is_not_counted(show, seen):
    app = show(f"run=torch&layer={FINITE}&step={NAN}")
    assert value(figure(app, "Norm")) == near(seen["torch"][NAN - FIRST][0])
    expect(figure(app, "NaN")).to_have_text("0")
    expect(figure(app, "Norm after clipping")).to_have_text("NaN, spread by clipping")

    app.get_by_title(SOURCE, exact=True).click()
    expect(figure(app, "NaN or inf")).to_have_text("some")
    expect(figure(app, "NaN")).to_have_count(0)
    app.get_by_label("Run", exact=True).select_option("early")
    expect(figure(app, "NaN")).to_have_text("1")


def unpainted(app, first, count):
    """The steps in whose middle the row has no colour."""
    colours = cell_colours(app, FINITE)
    return [
        first + at
        for at in range(count)
        if colours[int((at + 0.5) / count * len(colours))] == CLEAR
    ]


def test_an_unscheduled_record_is_one_step_wide_and_a_zoom_keeps_the_one_before(show):
    app = show(f"run=torch&metric=absmax&layer={FINITE}&from=1120&to=1299")
    assert unpainted(app, 1120, 180) == list(range(SPIKE + 1, 1200))
    expect(hover(app, cells(app, FINITE), 0.02)).to_contain_text("step 1,100")
    expect(hover(app, cells(app, FINITE), 0.3)).to_contain_text("not logged")
    is_inked = """(canvas, share) => canvas.getContext("2d")
        .getImageData(canvas.width * share, 0, 1, canvas.height).data.some(Boolean)"""
    magnitudes = app.locator(".distribution canvas")
    assert [magnitudes.evaluate(is_inked, share) for share in (0.02, 0.3)] == [True, False]


def test_a_range_between_two_records_shows_the_earlier(show):
    assert unpainted(show("run=torch&metric=absmax&from=1020&to=1040"), 1020, 21) == []


def marked(app):
    """For each pixel across the strip of the norm, whether it is marked as not finite."""
    return strip(app, "Global norm").evaluate(
        """(strip) => {
          const [plot, marks] = [".plot", ".nonfinite"].map((part) => strip.querySelector(part));
          return Array.from({ length: plot.clientWidth - 1 }, (_, x) =>
            marks.isPointInFill(new DOMPoint(x + 0.5, 5)));
        }"""
    )


def test_a_lasting_nan_has_no_gaps(show):
    app = show(f"run=torch&metric=absmax&from={NAN + 10}&to={END - 1}")
    assert all(marked(app)) and CLEAR not in cell_colours(app, FINITE)


def test_a_zoomed_page_that_has_merged_steps_draws_a_lasting_nan_whole(page, tmp_path):
    run = MadeUp(30_000)
    run.norms[20_000:] = np.nan
    logs.write_trace(tmp_path, *logs.split(run.batch(), 1000))
    visit(page, page_of(tmp_path), "from=25001&to=25060&step=25033&layer=0.weight")
    assert all(marked(page))
    expect(figure(page, "Norm")).to_have_text("NaN or inf")
