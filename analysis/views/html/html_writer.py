"""Writes the sections that the text report also has as HTML."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ....tracefile.records import Frame
from ...findings import Evidence
from ...model import Run
from ...report import Report
from ..sections import figures, waits
from ..sections.ending import write_ending
from ..sections.threads import write_threads
from ..sections.writer import Part
from . import markup, tables
from .markup import Markup, tag

_MAX_PARTS = 500


class HtmlWriter:
    """A SectionWriter that collects HTML elements in `parts`."""

    full_stacks = True
    max_rows = tables.MAX_ROWS
    see_also = ", which this page leaves out"

    def __init__(self) -> None:
        self.parts: list[Markup] = []

    def line(self, *parts: Part, indent: int = 0) -> None:
        pairs = ((part, "") if isinstance(part, str) else part for part in parts)
        self.parts.append(tag("p.line", *(tag(_element(style), words) for words, style in pairs)))

    def gap(self) -> None:
        """Does nothing, since the style sheet does the spacing."""

    def heading(self, title: str) -> None:
        self.parts.append(tag("h2", title))

    def prose(self, text: str, style: str = "", *, indent: int = 2, lead: tuple[str, str] = ("", "")) -> None:
        pieces = (tag(_element(how), words) for words, how in (lead, (text, style)) if words)
        self.parts.append(tag("p.indented" if indent > 2 else "p", *pieces))

    def table(self, head: Sequence[str], rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> None:
        self.parts.append(markup.table(head, rows, left))

    def stack(
        self, frames: Sequence[Frame], marked: Collection[int] = (), *, cut: bool = False, limit: int = 12
    ) -> None:
        self.parts.append(tag("div.side", markup.stack(frames, marked, cut=cut)))


def _element(style: str) -> str:
    return "b" if "bold" in style else "span.faint" if "dim" in style else "span"


def state_sections(report: Report, shown: Sequence[Evidence]) -> list[Markup]:
    """Returns where the threads are, other than in the evidence `shown`, and how the processes ended."""
    states, ending = HtmlWriter(), HtmlWriter()
    write_threads(states, report, shown)
    if len(states.parts) > _MAX_PARTS:
        states.parts[_MAX_PARTS:] = [tag("p.notice", "This page leaves out the other threads.")]
    write_ending(ending, report.run)
    return [tag("section", *states.parts, id="states"), tag("section", *ending.parts, id="ending")]


def figure_sections(run: Run) -> list[Markup]:
    places, rest = HtmlWriter(), HtmlWriter()
    waits.write_places(places, run)
    waits.write_thread_times(places, run)
    for write in (figures.write_gil, figures.write_throws, figures.write_pauses):
        write(rest, run)
    worst = max((lock for lock in run.locks if not lock.signal), key=lambda lock: lock.wait_ns, default=None)
    holders = [tag("p", sentence)] if worst and (sentence := waits.holders_sentence(worst)) else []
    return [
        tag("section", *places.parts, *tables.places(run), id="waits"),
        tag("section", *tables.locks(run), id="locks"),
        tag("section", *tables.blame(run), *holders, id="blame"),
        tag("section", *rest.parts),
    ]
