"""The manual's examples run, its links lead somewhere, and its thresholds are the code's."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest

import gradlog
from tests.support.processes import ROOT
from tests.support.warm import run_warm

pytestmark = pytest.mark.slow

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def scripts():
    """A page's PyTorch examples build on each other. Each MXNet example stands alone."""
    for page in PAGES:
        mxnet = [code for code in examples(page) if "import mxnet" in code]
        for number, code in enumerate(mxnet):
            yield pytest.param(
                ROOT / ".venv/mxnet/bin/python", code, id=f"{page.stem}-mxnet{number}"
            )
        if rest := [code for code in examples(page) if code not in mxnet]:
            yield pytest.param(sys.executable, "\n".join(rest), id=page.stem)


@pytest.mark.parametrize(("python", "code"), list(scripts()))
def test_examples_run_with_no_step_lost(tmp_path, python, code):
    if python == sys.executable:
        result = run_warm(code, check=False, cwd=tmp_path)
    else:
        result = subprocess.run([python, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "was not logged" not in result.stderr and "nothing was logged" not in result.stderr


class Link(NamedTuple):
    text: str
    path: Path
    anchor: str

    @property
    def is_constant(self):
        return self.path.suffix == ".py" and bool(self.anchor)


def links(page):
    """Those that stay in the repository."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return [
        Link(text, (page.parent / target).resolve() if target else page, anchor)
        for text, target, anchor in re.findall(r"\[([^][]*)\]\((?!http)([^)#]*)#?([^)]*)\)", prose)
    ]


def test_the_patterns_find_examples_of_both_frameworks_and_links_to_headings():
    assert len({script.values[0] for script in scripts()}) == 2
    assert any(link.anchor for page in PAGES for link in links(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for _, path, anchor in links(page):
        assert path.exists(), path
        if anchor and path.suffix == ".md":
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_threshold_is_the_constant_that_it_links_to():
    thresholds = [link for page in PAGES for link in links(page) if link.is_constant]
    assert thresholds
    for text, path, name in thresholds:
        module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        stated = float(text.replace(",", "").replace("%", "e-2"))
        assert stated == getattr(module, name), (path, name)


def test_the_changelog_begins_with_the_packages_version():
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert newest[1] == gradlog.__version__
