"""The dashboard as one self-contained page, for a file or a notebook. It needs no TensorBoard."""

from __future__ import annotations

import base64
import gzip
import html
import json
import math
import os
from collections.abc import Iterator

from gradlog.dashboard import STATIC, styles
from gradlog.dashboard.catalog import Catalog
from gradlog.dashboard.notebook import cell_output
from gradlog.dashboard.routes import embedded, embedded_beside
from gradlog.dashboard.sweep import sweep
from gradlog.dashboard.views import View, to_json
from gradlog.diagnosis.diagnosed import DiagnosedRun
from gradlog.format.locations import write_file
from gradlog.runs.log import LogData

LogOrRun = LogData[DiagnosedRun] | DiagnosedRun

# Tensors times columns, over all runs. A cell adds about 100 bytes to the page.
FILE_CELLS, INLINE_CELLS = 100_000, 15_000
# A sampled tensor has a row in one heat map, and no layer view.
SAMPLE_COST = 0.1
# Each earlier attempt costs as much as a run, and a job that is often preempted has dozens.
MOST_ATTEMPTS = 3
# Every pair of runs is compared beforehand, if a page has at most this many with their attempts.
MOST_COMPARED = 6

TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline' data:; style-src 'unsafe-inline'">
<title>gradlog: {title}</title>
<style>{styles}</style>
<script type="importmap">{import_map}</script>
<script type="application/octet-stream" id="log">{log}</script>
<script type="module">import "gradlog/standalone.js";</script>
<body><noscript>This page needs JavaScript.</noscript></body>
</html>
"""


def write_page(log: LogOrRun, path: str | os.PathLike[str]) -> None:
    """Writes an HTML file that shows the log with no server and no network."""
    write_file(path, _page(log, FILE_CELLS).encode())


def inline(log: LogOrRun) -> str:
    """The HTML for a notebook's cell."""
    return cell_output(_page(log, INLINE_CELLS), _runs(log))


def _runs(log: LogOrRun) -> list[DiagnosedRun]:
    return [log] if isinstance(log, DiagnosedRun) else list(log.runs.values())


def _page(log: LogOrRun, cells: int) -> str:
    if isinstance(log, DiagnosedRun):
        title, problems = log.label, []
    else:
        title, problems = str(log.logdir), log.problems
        if not log.runs and (globs := log.histogram_globs):
            problems.append(f"Plain histograms were left out. Read them with histograms={globs}.")
    if abandoned := {run.attempt.number for run in _runs(log) if run.attempt.abandoned}:
        title += f" (abandoned attempt {min(abandoned)})"
    catalog = Catalog(MOST_ATTEMPTS)
    catalog.update(_runs(log))
    page = TEMPLATE.format(
        title=html.escape(title),
        styles=styles(),
        import_map=json.dumps({"imports": _modules()}),
        log="\n".join(map(_packed, _parts(catalog, catalog.index(title, problems), cells))),
    )
    return page.encode(errors="replace").decode()  # a path may hold bytes that are not UTF-8


def _parts(catalog: Catalog, index: View, cells: int) -> Iterator[object]:
    """The views of the whole log, and then each run's, which are unpacked when it is opened.

    A run's view comes with its route, and the fields that a query must have to get it.
    """
    yield {"runs": catalog.names, "views": {"index": index, "sweep": sweep(catalog.latest)}}
    runs = [catalog[name] for name in catalog.names]
    tensors = sum(
        math.ceil(len(names) * (SAMPLE_COST if run.is_sampled(kind) else 1))
        for run in runs
        for kind, names in run.names.items()
    )
    for run in runs:
        views = [("overview", {}, run.overview()), *embedded(run, cells // max(tensors, 1))]
        for name, other in zip(catalog.names, runs):
            if other is not run and len(runs) <= MOST_COMPARED:
                views += embedded_beside(run, other, name)
        yield [{"route": route, "fields": fields, "view": view} for route, fields, view in views]
        run.release()


def _packed(part: object) -> str:
    return base64.b64encode(gzip.compress(to_json(part).encode(), 6, mtime=0)).decode()


def _modules() -> dict[str, str]:
    """Each module as a data URL. Those cannot import by relative path, so imports go by name."""
    modules = {}
    for path in sorted(STATIC.glob("*.js")):
        source = path.read_bytes().replace(b' from "./', b' from "gradlog/')
        encoded = base64.b64encode(source).decode()
        modules[f"gradlog/{path.name}"] = f"data:text/javascript;charset=utf-8;base64,{encoded}"
    return modules
