"""Writes the sections that the text report also has as HTML, and adds the holders' stacks to the blame."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from ....tracefile.records import Frame
from ...findings import Evidence
from ...model import Basis, Run
from ...report import Report
from ...words import duration
from ..sections import figures, waits
from ..sections.ending import write_ending
from ..sections.threads import write_threads
from ..sections.writer import Part
from . import markup
from .markup import Markup, tag

_MAX_PARTS = 500
_MAX_BLAMED_STACKS = 10


class HtmlWriter:
    """A SectionWriter that collects HTML elements in `parts`."""

    full_stacks = False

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
        def row(cell: str, cells: Sequence[str]) -> Markup:
            return tag("tr", *(tag(cell if i in left else f"{cell}.number", c) for i, c in enumerate(cells)))

        self.parts.append(tag("table", row("th", head), *(row("td", cells) for cells in rows)))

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
        states.parts[_MAX_PARTS:] = [tag("p.notice", "More threads are in the text report.")]
    write_ending(ending, report.run)
    return [tag("section", *states.parts, id="states"), tag("section", *ending.parts, id="ending")]


def figure_sections(run: Run) -> list[Markup]:
    places, blame, rest = HtmlWriter(), HtmlWriter(), HtmlWriter()
    waits.write_places(places, run)
    waits.write_thread_times(places, run)
    figures.write_blame(blame, run)
    for write in (figures.write_gil, figures.write_locks, figures.write_throws, figures.write_pauses):
        write(rest, run)
    return [
        tag("section", *places.parts, id="waits"),
        tag("section", *blame.parts, *_blamed_stacks(run), id="blame"),
        tag("section", *rest.parts),
    ]


def _blamed_stacks(run: Run) -> list[Markup]:
    totals: Counter[tuple[int, int, Basis, bool]] = Counter()
    for row in run.blame:
        if run.sites[row.site].frames:
            totals[row.lock, row.site, row.basis, row.estimated] += row.wait_ns
    sides = []
    for (lock, site, basis, estimated), ns in totals.most_common(_MAX_BLAMED_STACKS):
        role = "while its holder was here" if basis is Basis.DURING else "which was taken here"
        role += " (estimated)" * estimated
        heading = tag(
            "h3", duration(ns), " ", tag("span.role", f"of waiting for {run.locks[lock].name}, {role}")
        )
        sides.append(tag("div.side", heading, markup.stack(run.sites[site].frames, cut=run.sites[site].cut)))
    return [tag("details", tag("summary", "The holders' stacks"), tag("div.sides", *sides))] if sides else []
