"""Event files that a test puts together byte by byte, and the committed ones."""

import shutil
from pathlib import Path

from gradlog import read
from gradlog.format import wire

FIXTURES = Path(__file__).parents[1] / "fixtures"
FILE = "events.out.tfevents.1.host"


def read_bytes(directory, *parts):
    """Writes the parts as the directory's file `FILE`, and reads the directory."""
    (directory / FILE).write_bytes(b"".join(parts))
    return read(directory)


def append(path, *parts):
    with path.open("ab") as file:
        file.write(b"".join(parts))


def read_fixture_with(name, directory, tag, content, step):
    """Reads a copy of a fixture that ends with one more event, which holds `content`."""
    (path,) = shutil.copytree(FIXTURES / name, directory / "run").iterdir()
    append(path, wire.summary_event(2e9, step, [wire.tensor_value(tag, content)]))
    return read(path.parent)
