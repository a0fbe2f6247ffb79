"""What a section is written to. The terminal and the HTML page each have a class with these methods."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol

from ....tracefile.records import Frame

Part = str | tuple[str, str]  # text, or text and its style in Rich's words, such as "bold" or "dim"


class SectionWriter(Protocol):
    """Lays out a section. Any string may hold a name from the target, so the writer makes each one safe."""

    full_stacks: bool  # nothing is to be left out to save room
    max_rows: int  # of threads or of processes, in a table
    see_also: str  # follows the count of what is left out, and says where that is

    def heading(self, title: str) -> None:
        """Starts a section."""

    def line(self, *parts: Part, indent: int = 0) -> None:
        """Writes one line, which is not wrapped."""

    def gap(self) -> None:
        """Leaves room between two paragraphs."""

    def prose(self, text: str, style: str = "", *, indent: int = 2, lead: tuple[str, str] = ("", "")) -> None:
        """Writes a paragraph. `lead` is its first words, with a style of their own."""

    def table(self, head: Sequence[str], rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> None:
        """Writes a table. The columns in `left` are aligned left, and the others right."""

    def stack(
        self, frames: Sequence[Frame], marked: Collection[int] = (), *, cut: bool = False, limit: int = 12
    ) -> None:
        """Writes about `limit` frames of a stack in call order, with those in `marked` highlighted."""
