import pytest

from gradlog.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `gradlog` on 80 columns, and returns its status, stdout and stderr."""
    monkeypatch.setenv("COLUMNS", "80")
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
