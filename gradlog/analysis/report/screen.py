"""Where a report is printed: a terminal of some width, or a pipe or file with none."""

from __future__ import annotations

from typing import IO

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments

_NO_LIMIT = 1_000_000


class Screen(Console):
    """Only a terminal has its lines broken, so that `grep` finds each name whole."""

    def __init__(self, file: IO[str]) -> None:
        self.has_edge = file.isatty()
        width = None if self.has_edge else _NO_LIMIT
        super().__init__(file=file, width=width, markup=False, emoji=False, highlight=False)

    def show(self, *parts: RenderableType) -> None:
        """Prints them without the spaces that fill up the lines of a table."""
        for part in parts:
            for line in self.render_lines(part, pad=False):
                while line and not line[-1].text.strip():
                    line.pop()
                if line:
                    line[-1] = line[-1]._replace(text=line[-1].text.rstrip())
                self.print(Segments([*line, Segment.line()]), end="")

    def on_broken_pipe(self) -> None:
        """Rich would exit with status 1, which here means that there is a finding."""
        self.quiet = True
        raise BrokenPipeError
