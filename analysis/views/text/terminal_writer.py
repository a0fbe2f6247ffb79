"""Lines of styled text. Every string passes through `safe` here, and none is ever parsed as markup."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Sequence
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ....tracefile.records import Frame
from ... import stacks
from ...words import clip, safe
from ..sections.writer import Part

WIDTH_COLUMNS = 110  # of prose, and of everything when not on a terminal


class TerminalWriter:
    """A SectionWriter that collects lines for a terminal or a log, until `print` is called."""

    max_rows = 12
    see_also = ": see --json"

    def __init__(self, out: IO[str] | Console, *, full_stacks: bool = False) -> None:
        self._console = out if isinstance(out, Console) else Console(file=out)
        self._lines: list[Text] = []
        self.width = (
            max(min(self._console.width, WIDTH_COLUMNS), 60) if self._console.is_terminal else WIDTH_COLUMNS
        )
        self.full_stacks = full_stacks

    def line(self, *parts: Part, indent: int = 0) -> None:
        line = Text(" " * indent)
        encoding = self._console.encoding
        for part in parts:
            text, style = (part, "") if isinstance(part, str) else part
            line.append(safe(text).encode(encoding, "backslashreplace").decode(encoding), style)
        line.rstrip()
        self._lines.append(line)

    def gap(self) -> None:
        if self._lines and self._lines[-1]:
            self.line()

    def heading(self, title: str) -> None:
        self.gap()
        self.line((title, "bold underline"))

    def prose(self, text: str, style: str = "", *, indent: int = 2, lead: tuple[str, str] = ("", "")) -> None:
        width = self.width - indent
        lines = textwrap.wrap(safe(lead[0] + text), width, break_long_words=False, break_on_hyphens=False)
        for number, line in enumerate(lines):
            start = 0 if number else len(safe(lead[0]))
            self.line((line[:start], lead[1]), (line[start:], style), indent=indent)

    def table(self, head: Sequence[str], rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> None:
        """Writes a table. On a narrow screen, the widest of the columns in `left` is clipped."""
        cells = [[safe(cell) for cell in row] for row in (head, *rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        for _ in range(sum(widths) + 2 * len(widths) - self.width):
            widest = max(left, key=widths.__getitem__)
            if widths[widest] <= 16:
                break
            widths[widest] -= 1
        for number, row in enumerate(cells):
            padded = []
            for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
                text = clip(cell, width)
                fill = " " * (width - cell_len(text))
                padded.append(text + fill if column in left else fill + text)
            self.line(("  ".join(padded), "" if number else "dim"), indent=2)

    def stack(
        self, frames: Sequence[Frame], marked: Collection[int] = (), *, cut: bool = False, limit: int = 12
    ) -> None:
        """Writes a stack in call order, like a Python traceback."""
        if not frames:
            self.line(("(its stack was not seen)", "dim"), indent=6)
            return
        if cut:
            self.line(("… outer frames are missing", "dim"), indent=6)
        full = self.full_stacks
        lines = list(frames) if full else stacks.fold(frames, limit, marked)
        names = [stacks.function(line, full=full) if isinstance(line, Frame) else "" for line in lines]
        column = min(max(map(len, names)), 56)
        for line, name in zip(reversed(lines), reversed(names), strict=True):
            if isinstance(line, stacks.Folded):
                self.line((f"… {line}", "dim"), indent=6)
                continue
            key = any(line is frames[index] for index in marked)
            style = ("bold " if key else "") + ("cyan" if line.python else "")
            where = stacks.location(line, full=full)
            self.line(
                "> " if key else "  ", (name.ljust(column), style.strip()), "  ", (where, "dim"), indent=4
            )

    def print(self) -> None:
        if self._lines:
            self._console.print(Text("\n").join(self._lines), soft_wrap=True, highlight=False)
