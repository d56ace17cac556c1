"""Executes the notebooks of notebooks/ on the running interpreter."""

from dataclasses import dataclass

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from tests.support.processes import ROOT

NOTEBOOKS = ROOT / "notebooks"


@dataclass
class Shown:
    """What one code cell displayed."""

    text: str
    html: str
    stderr: str


def execute(name, directory, then=lambda sources: []):
    """What each code cell displays, when run in `directory`.

    `then` takes the cells' sources, and returns more code to run afterwards in the same kernel.
    """
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells += map(nbformat.v4.new_code_cell, then([cell.source for cell in cells]))
    assert not any(cell.outputs or cell.execution_count for cell in cells), "stored with outputs"
    notebook.cells = cells
    # With no folders to search, the only kernel is this interpreter's own.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, km=kernel, timeout=300)
    client.execute(cwd=str(directory), cleanup_kc=True)
    return [_shown(cell.outputs) for cell in cells]


def _shown(outputs):
    def stream(name):
        return "".join(output.text for output in outputs if output.get("name") == name)

    def displayed(kind):
        return "".join(output.get("data", {}).get(kind, "") for output in outputs)

    return Shown(
        stream("stdout") + displayed("text/plain"), displayed("text/html"), stream("stderr")
    )
