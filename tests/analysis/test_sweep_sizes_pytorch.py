"""`gradlog compare --layers`, and the manual's width check."""

import json
import re
import shlex

import pytest
import torch
from torch import nn

import gradlog
from gradlog.cli import main
from tests.support.processes import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:gradlog")


def train(logdir, width=8, steps=3, compiled=False, fill=None, **options):
    """Returns the RMS of layer 0's output and of its weight's update, by step."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer, seen = torch.optim.SGD(net.parameters(), lr=0.1), []
    call = torch.compile(net, backend="eager") if compiled else net
    with gradlog.GradLogger(logdir, **options).attach(net):
        for _ in range(steps):
            x, before = torch.randn(16, 4), net[0].weight.detach().clone()
            x[0, 0] = x[0, 0] if fill is None else fill
            output = x @ before.T + net[0].bias.detach()
            optimizer.zero_grad()
            call(x).square().mean().backward()
            optimizer.step()
            sizes = {"output": output, "update": net[0].weight.detach() - before}
            seen.append({kind: one.square().mean().sqrt().item() for kind, one in sizes.items()})
    return seen


@pytest.fixture
def compare(capsys, tmp_path):
    def compare(*flags, status=0):
        capsys.readouterr()
        assert main(["compare", str(tmp_path), *map(str, flags)]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else printed.out

    return compare


@pytest.mark.parametrize(("size", "name"), [("output", "0"), ("update", "0.weight")])
def test_sizes_are_the_loops_own_at_the_last_shared_step(tmp_path, compare, size, name):
    seen = {
        "w=8": train(tmp_path / "w=8", 8, steps=5),
        "w=16": train(tmp_path / "w=16", 16, updates=True),
    }
    for flags, step in ((), 2), (("--step", 0), 0):
        data = json.loads(compare("--layers", "0", "--size", size, "--json", *flags))
        assert (data["step"], data["runs"], data["lacking"]) == (step, ["w=8", "w=16"], {})
        truth = {run: own[step][size] for run, own in seen.items()}
        assert data["layers"][name] == pytest.approx(truth, rel=1e-4)
        assert {layer[0] for layer in data["layers"]} == {"0"}


def test_a_run_that_lacks_the_figure_says_why(tmp_path, compare):
    train(tmp_path / "a", compiled=True)
    train(tmp_path / "b")
    train(tmp_path / "c")
    train(tmp_path / "d", outputs=False)
    _, heading, *rows, hidden, off = compare("--size", "output").splitlines()
    assert heading.split() == ["layer", "a", "b", "c", "d", "last/first"]
    assert [row.split()[0] for row in rows] == ["0", "1", "2"]
    assert [rows[0].split()[at] for at in (1, 4, 5)] == ["?", "?", "1"]
    assert hidden.startswith("Run a: ") and "compiled" in hidden
    assert off.startswith("Run d: no output size was logged")


def test_nothing_to_compare_is_an_error_that_says_what_there_is(tmp_path, compare):
    train(tmp_path / "a")
    assert "no output matches 'fc*'; there are '0', '1'" in compare("--layers", "fc*", status=2)
    assert "the nearest that has is 2" in compare("--step", 50, status=2)
    train(tmp_path / "b", start_step=100)
    assert "no logged step in common" in compare("--layers", "*", status=2)
    assert "Run b: step 1 has no output size" in compare("--step", 1)


def test_an_output_with_one_nan_does_not_pass_for_a_healthy_one(tmp_path, compare):
    train(tmp_path / "a", steps=1, fill=float("nan"))
    assert compare("--layers", "0").splitlines()[-1].split() == ["0", "NaN"]
    assert json.loads(compare("--layers", "0", "--json"))["layers"] == {"0": {"a": None}}
    compare("--layers", "0", "--fail-on", "error", "--html", tmp_path / "page.html", status=1)
    assert (tmp_path / "page.html").exists()


def test_the_manuals_width_check_prints_what_the_manual_shows(tmp_path, monkeypatch, capsys):
    recipe = (ROOT / "docs/recipes.md").read_text().partition("## A width check")[2]
    code, shown, *_ = re.findall(r"^```\w+\n(.*?)^```", recipe, re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    for example in shown.split("$ gradlog ")[1:]:
        command, _, expected = example.partition("\n")
        capsys.readouterr()
        assert main(shlex.split(command)) == 0
        for word, wanted in zip(capsys.readouterr().out.split(), expected.split(), strict=True):
            assert word == wanted or float(word) == pytest.approx(float(wanted), rel=0.1)
