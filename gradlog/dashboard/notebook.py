"""What a notebook cell shows: the page in a frame, or else the findings as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape

from gradlog.diagnosis.diagnosed import DiagnosedRun
from gradlog.diagnosis.findings import in_order
from gradlog.diagnosis.scope import scope
from gradlog.wording import counted

MOST_LINES = 20

# The frame cannot see the notebook's theme, so for as long as it exists it is sent the colour of
# the notebook's text.
_FOLLOW_THEME = """
const send = () => {
  if (!this.isConnected) return;
  this.contentWindow.postMessage(getComputedStyle(this).color, '*');
  setTimeout(send, 1000);
};
send();
"""
# A notebook that is not trusted drops the frame, and the text after it then shows.
_TEMPLATE = """<iframe title="gradlog" sandbox="allow-scripts" onload="{follow_theme}"
style="width:100%;height:800px;border:1px solid #8884;border-radius:6px"
srcdoc="{page}"></iframe><div class="gradlog-text">{text}</div>
<style>iframe + .gradlog-text {{ display: none }}</style>"""


def cell_output(page: str, runs: Sequence[DiagnosedRun]) -> str:
    """The frame keeps the page's styles and scripts apart from the notebook's."""
    text = "".join(_paragraphs(runs)).encode(errors="replace").decode()
    return _TEMPLATE.format(follow_theme=_FOLLOW_THEME, page=escape(page), text=text)


def _paragraphs(runs: Sequence[DiagnosedRun]) -> Iterator[str]:
    labels = {run.name: run.label for run in runs}
    findings = in_order(finding for run in runs for finding in run.findings)
    for finding in findings[:MOST_LINES]:
        place = f" in {finding.name}" if finding.name else ""
        title = f"{finding.severity}: {finding.kind}{place} at step {finding.step:,}"
        lines = f" of run {labels[finding.run]}", finding.message, f"Try: {finding.advice}"
        yield f"<p><b>{escape(title)}</b>{'<br>'.join(map(escape, lines))}</p>"
    yield from _rest(findings, "finding")
    for run in runs[:MOST_LINES]:
        found = counted(len(run.findings), "finding") if run.findings else "no findings"
        earlier = run.attempt.number - 1
        restarted = f"; {counted(earlier, 'earlier attempt')}" if earlier else ""
        if run.attempt.abandoned:
            restarted = f"; this is {run.attempt}"
        yield f"<p>{escape(f'Run {run.label}: {found}; {scope(run)}{restarted}.')}</p>"
    yield from _rest(runs, "run")
    if not runs:
        yield "<p>No gradients logged yet.</p>"
    yield "<p><i>Trust this notebook, or run the cell again, to see the dashboard.</i></p>"


def _rest(items: Sequence[object], noun: str) -> Iterator[str]:
    if len(items) > MOST_LINES:
        yield f"<p>And {counted(len(items) - MOST_LINES, f'more {noun}')}.</p>"
