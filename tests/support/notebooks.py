"""Executes the notebooks of notebooks/ on the running interpreter."""

from dataclasses import dataclass
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@dataclass
class Shown:
    """What one code cell displayed."""

    text: str
    html: str
    stderr: str


def execute(name, directory):
    """What each code cell displays, when run in `directory`."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells), "stored with outputs"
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
