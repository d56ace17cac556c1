import re

import pytest

from tests.support.events import logged, steps
from tests.support.notebooks import execute
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow


def final_loss(shown):
    return float(re.search(r"final loss: (\S+)", shown.text)[1])


def test_the_quick_start_learns_logs_and_shows_the_dashboard(tmp_path):
    cells = _, training, dashboard, numbers = execute("1_pytorch_quick_start", tmp_path)
    assert final_loss(training) < 0.2
    assert steps(tmp_path / "runs") == [*range(10), *range(10, 100, 10)]
    assert dashboard.html.startswith('<iframe title="gradlog"')
    first_norm = logged(tmp_path / "runs")[0].norm("0.weight")
    assert numbers.text.startswith(f"0.weight   norm {first_norm:.3f} at step 0")
    assert not any(cell.stderr for cell in cells)


def test_the_faults_are_found_where_the_text_says_and_its_cure_clears_the_error(tmp_path):
    text = (ROOT / "notebooks/3_vanishing_gradient_and_nan.ipynb").read_text("utf-8")
    (attempt,) = re.findall(r"`([^`]*attempts[^`]*)`", text.replace('\\"', '"'))

    def cure(sources):
        *_, nan, table = sources
        return nan.replace(".sqrt()", ".add(1e-12).sqrt()"), table, f"{attempt}.findings[0].kind"

    cells = execute("3_vanishing_gradient_and_nan", tmp_path, cure)
    _, sigmoid, normalised, nan, table, cured, cured_table, abandoned = cells
    assert final_loss(sigmoid) == 0.69
    assert "warning: vanishing at 0.weight, step 0" in sigmoid.text
    assert final_loss(normalised) < 0.4
    assert not re.search("warning:|error:", normalised.text)
    assert "error: nonfinite at project.weight, step 17" in nan.text
    assert all(cell.html.startswith("<iframe") for cell in (sigmoid, normalised, nan))
    assert re.match(r"run .*\nnan +error: nonfinite at 17 .*\nsigmoid +warning", table.text)

    assert final_loss(cured) < 0.69
    assert "nonfinite" not in cured.text + cured_table.text and not cured.stderr
    assert abandoned.text.strip() == "'nonfinite'"
