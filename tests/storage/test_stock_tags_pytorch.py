"""Which cards TensorBoard's own tabs get, and which steps are on them."""

import math
from collections import defaultdict

import pytest
import torch

import gradlog
from gradlog import GradLogger
from gradlog.format.rewinds import Rewinds
from tests.support.events import events, logged
from tests.support.loops import fit, loss_of, mlp
from tests.support.one_liner import SPIKE, train_with_one_liner

pytestmark = pytest.mark.filterwarnings("ignore::gradlog.GradlogWarning")

SCHEDULE = [*range(10), *range(10, 300, 10)]
OVERVIEW = {"gradlog/loss", "gradlog/norm_before_clipping"}


def steps_by_tag(logdir, kind):
    found = defaultdict(list)
    for event in events(logdir):
        for value in event.summary.value:
            if value.HasField(kind):
                found[value.tag].append(event.step)
    return found


def scalars(logdir):
    return set(steps_by_tag(logdir, "simple_value"))


def test_two_scalars_by_default_and_the_others_on_request(tmp_path):
    train_with_one_liner(tmp_path / "default", clips=True)
    assert scalars(tmp_path / "default") == {"loss", *OVERVIEW}
    train_with_one_liner(tmp_path / "all", clips=True, tags="all")
    details = {"gradlog/clip", "gradlog/global_norm", "gradlog/nonfinite"}
    norms = {f"grad_norm/{name}" for name in gradlog.read(tmp_path)["all"].names}
    assert scalars(tmp_path / "all") == {"loss", *OVERVIEW, *details, *norms}


@pytest.mark.parametrize(("tags", "shown"), [(None, "ab"), ("gradlog", "abcd")])
def test_models_after_the_second_are_details(tmp_path, tags, shown):
    for name in "abcd":
        net = mlp()
        optimizer = torch.optim.SGD([{"params": [each]} for each in net.parameters()], 0.1)
        with GradLogger(tmp_path, tags=tags).attach(net, name):
            fit(optimizer, lambda net=net: loss_of(net), 3)
    found = scalars(tmp_path)
    assert {tag.rpartition("/")[2] for tag in found} == set(shown)
    assert tags or found == {f"{tag}/{name}" for tag in OVERVIEW for name in shown}


def test_records_draw_the_norm_where_there_is_no_trace(tmp_path):
    train_with_one_liner(tmp_path / "untraced", trace=False)
    assert scalars(tmp_path / "untraced") == {"loss", "gradlog/global_norm"}
    loss_of(net := mlp()).backward()
    with GradLogger(tmp_path / "manual") as logger:
        logger.log(net, 157)
    assert scalars(tmp_path / "manual") == {"gradlog/global_norm"}
    assert steps_by_tag(tmp_path / "manual", "histo")["gradients/0.weight"] == [157]


def test_a_spike_is_in_no_stock_histogram_and_is_read_whole(tmp_path):
    train_with_one_liner(tmp_path, weights=True, activations=True)
    drawn = steps_by_tag(tmp_path, "histo")
    assert {tag.split("/")[0] for tag in drawn} == {"gradients", "weights", "activation_gradients"}
    assert all(steps == SCHEDULE for steps in drawn.values())
    run = gradlog.read(tmp_path)["."]
    at = run.steps.tolist().index(SPIKE)
    assert run.stat("norm")[at] == pytest.approx(run.trace.norm[SPIKE], rel=1e-3)
    assert run.stat("norm")[at].max() > 100 * run.stat("norm")[at - 1].max()


@pytest.mark.parametrize("options", [{}, {"every": 10, "guard": True}], ids=str)
def test_the_finite_values_beside_a_first_nan_are_not_drawn(tmp_path, options):
    net = mlp()

    def spoil(step):
        if step == 17:
            net[0].weight.grad[0, 0] = math.nan

    with GradLogger(tmp_path, **options).attach(net):
        fit(torch.optim.SGD(net.parameters(), 0.1), lambda: loss_of(net), 18, spoil)
    *_, healthy, bad = logged(tmp_path)
    assert (healthy.step, len(healthy.histograms)) == (10, 6)
    assert (bad.step, len(bad.rows), bad.histograms) == (17, 6, {})


def test_histograms_go_back_even_if_a_rollback_begins_with_a_spike():
    rewinds = Rewinds(may_have_points=False)
    records = [(30, True), (17, False), (20, True), (30, True)]
    announced = [rewinds.announced(1.0, step, b"", has_all) for step, has_all in records]
    assert list(map(bool, announced)) == [False, True, True, False]
