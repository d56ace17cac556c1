import mxboard  # noqa: F401 (the event files are read with its classes, as in the other tests)
import pytest

from tests.support.events import events, logged
from tests.support.notebooks import execute

pytestmark = pytest.mark.slow


def test_gluon_logs_beside_the_loss_and_explains_what_it_skips(tmp_path):
    cells = _, _, names, dashboard = execute("2_gluon_with_mxboard", tmp_path)
    assert "logged: 0.weight, 0.bias, 1.gamma, 1.beta, 3.weight, 3.bias" in names.text
    assert "skipped 1.running_mean: frozen" in names.text
    assert dashboard.html.startswith('<iframe title="gradlog"')
    assert "".join(cell.stderr for cell in cells) == ""

    tags = [value.tag for event in events(tmp_path / "runs") for value in event.summary.value]
    assert (tags.count("loss"), tags.count("gradients/0.weight")) == (50, 14)
    first = logged(tmp_path / "runs")[0]
    assert first.norm("0.bias") < 1e-3 * first.norm("0.weight")


def test_the_probed_checkpoint_looks_at_the_top_left_corner(tmp_path):
    _, table, saliency, _ = execute("4_probe_a_checkpoint", tmp_path)
    assert table.text.startswith("Gradients of the sum of output[:, 1]")
    rows = saliency.text.splitlines()
    assert "#" in "".join(row[:6] for row in rows[:3])
    assert "#" not in "".join([row[6:] for row in rows[:3]] + rows[3:])
    [one] = logged(tmp_path / "runs")
    assert one.names("activation_gradients") == ["data", "conv0_fwd", "pool0_fwd"]
