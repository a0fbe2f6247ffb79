"""The part of `gilscope top` that lists where threads wait, and opens a row to show its stacks."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..analysis.findings.waiting import Waits, meanwhile, who
from ..analysis.model import Run
from ..analysis.views.sections import waits
from ..analysis.views.sections.writer import SectionWriter
from ..analysis.wait_model import WaitPlace
from ..analysis.words import duration

_MAX_ROWS = 100
_OPEN_KEYS = ("\n", "\r")


@dataclass
class PlaceList:
    """The rows, and which one is chosen. While one is open, they stay as they are."""

    is_open: bool = False
    _run: Run | None = None
    _rows: list[WaitPlace] = field(default_factory=list)
    _chosen: int = 0

    def update(self, run: Run) -> None:
        """Takes in the latest period. Idle waits come last, and the choice stays with its place."""
        if self.is_open:
            return
        before = self._run and self._rows and waits.title(self._run, self._rows[self._chosen])
        self._run, self._rows = run, sorted(run.waits, key=lambda place: place.for_work)[:_MAX_ROWS]
        same = (number for number, place in enumerate(self._rows) if waits.title(run, place) == before)
        self._chosen = next(same, 0) if self._chosen else 0

    def press(self, key: str) -> None:
        if key in ("j", "k"):
            self._chosen = max(0, min(self._chosen + (1 if key == "j" else -1), len(self._rows) - 1))
        elif key in _OPEN_KEYS:
            self.is_open = bool(self._rows) and not self.is_open

    def write(self, page: SectionWriter, limit: int) -> None:
        """Writes up to `limit` rows, with the chosen one among them."""
        if not self._run or not self._rows:
            return
        page.heading("Where threads wait")
        first = max(0, self._chosen + 1 - limit)
        for number, place in enumerate(self._rows[first : first + limit], first):
            mark = ("›", "bold") if number == self._chosen else " "  # noqa: RUF001
            names, _ = who(self._run, place.threads, place.tasks)
            # The names come last, since they can be long and the line is cut at its end.
            words = f"{waits.title(self._run, place)}{' (idle)' * place.for_work}: {names}"
            page.line(mark, f"{duration(place.total_ns):>9}  ", (words, "dim" if place.for_work else ""))

    def write_open(self, page: SectionWriter) -> None:
        """Writes the chosen row with its stack, and the stack of those that it mostly waited for."""
        assert self._run
        run, place = self._run, self._rows[self._chosen]
        page.line(
            (f"{duration(place.total_ns)} {waits.title(run, place)}", "bold"), ("   Enter closes it", "dim")
        )
        page.prose(waits.details(run, place)[0], "dim")
        page.stack(run.sites[place.site].frames, limit=8)
        for group in Waits([place]).enders(run)[:1]:
            page.gap()
            page.prose(f"Meanwhile {meanwhile(run, group)}:", indent=0)
            page.stack(run.sites[group[0].site].frames, limit=8)
