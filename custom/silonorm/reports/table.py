"""A table of text, for a page or a terminal."""

import io
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import rich.console
import rich.table

from silonorm.data.spelling import printable


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        """Never wrapped or cut to the terminal's width, which would hide figures."""
        table = rich.table.Table(box=None, pad_edge=False)
        for heading, *cells in zip(self.header, *self.rows, strict=True):
            numeric = not any(character.isalpha() for character in "".join(cells))
            table.add_column(printable(heading), justify="right" if numeric else "left")
        for row in self.rows:
            table.add_row(*map(printable, row))
        console = rich.console.Console(file=io.StringIO(), width=sys.maxsize, markup=False, emoji=False)
        lines = [
            "".join(part.text for part in line).rstrip() for line in console.render_lines(table, pad=False)
        ]
        lines += map(printable, self.notes)
        return "\n".join([printable(self.title), *lines] if self.title else lines)
