"""The commands on logs that `add_histogram` wrote."""

import json
import shlex

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from tests.support.logs import write


@pytest.fixture
def logdir(tmp_path):
    rng = np.random.default_rng(0)
    with SummaryWriter(tmp_path / "old runs" / "Ann's") as writer:
        for step in range(10):
            values = rng.normal(0, 0.1, 100)
            writer.add_histogram("weights/fc", values * 10, step)
            writer.add_histogram("grads/fc", values, step)
            writer.add_histogram("head.grad", np.append(values, np.nan if step == 9 else 0), step)
    return tmp_path / "old runs"


def suggestion(err):
    program, *arguments = shlex.split(err.partition("as gradients: ")[2])
    assert program == "gradlog" and err.count("\n") == 1
    return arguments


@pytest.mark.parametrize("wrong", [[], ["--histograms", "gradients/*"]])
def test_the_suggested_command_reads_them_and_shows_what_they_lack_as_unknown(
    logdir, command, wrong
):
    status, out, err = command("report", logdir / "Ann's", *wrong)
    assert (status, out, "'gradients/*'" in err) == (2, "", bool(wrong))
    status, out, later = command(*suggestion(err))
    assert (status, later) == (0, "")
    assert out.startswith("error: nonfinite in head at step 9")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line.strip()}
    assert (rows["fc"][-1], rows["head"][-3:]) == ("?", ["NaN/inf", "?", "nonfinite"])
    assert rows["head"][0].endswith("!") and "unknown: the steps between" in " ".join(out.split())

    (run,) = json.loads(command(*suggestion(err), "--json")[1])["runs"]
    tensors = [(one["name"], one["nans"], one["zero_share"]) for one in run["tensors"]]
    assert tensors == [("fc", 0, None), ("head", None, None)]


def test_compare_says_that_it_left_them_out_and_then_has_no_zero_for_unknown(logdir, command):
    write(logdir / "new", {0: {"w": [1.0]}})
    status, out, err = command("compare", logdir, "--json")
    assert (status, len(json.loads(out)["runs"])) == (0, 1)
    out = command(*suggestion(err))[1]
    assert out.splitlines()[1].split()[-5:] == ["9", "?", "?", "NaN", "?"]
