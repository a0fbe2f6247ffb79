"""What `gilscope top` shows: the newest findings, the threads, the locks, and who made whom wait."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from rich.console import Console
from rich.text import Text

from ..analysis.findings import Finding
from ..analysis.findings.verdict import Verdict
from ..analysis.model import Run, RunProcess, RunThread
from ..analysis.naming import thread_title
from ..analysis.report import from_run
from ..analysis.views.sections import figures, verdict, waits, watched
from ..analysis.views.text.findings import STYLES
from ..analysis.views.text.terminal_writer import TerminalWriter
from ..analysis.words import clip, counted, percent
from ..tracefile.levels import Level
from .top_places import PlaceList

_MAX_FINDINGS = 100
_MAX_VERDICT_LINES = 3
_SORT_COLUMNS: dict[str, Callable[[RunThread], int]] = {
    "GIL wait": lambda thread: thread.gil_wait_ns or 0,
    "GIL hold": lambda thread: thread.gil_hold_ns or 0,
    "lock wait": lambda thread: thread.lock_wait_ns or 0,
    "other wait": lambda thread: thread.other_wait_ns or 0,
    "no CPU": lambda thread: thread.ready_ns or 0,
}
_WIDTH_FOR_IDS = 92  # a narrower screen has no room for each thread's pid and tid
_MAX_PLAIN_ROWS = 20  # of each table, where the output is no terminal
_FULLY_COVERED_SHARE = 0.98  # a figure from less of the time than this is marked with "~"


class _Lines(TerminalWriter):
    """A page whose lines can be counted and cut, to fit the screen."""

    @property
    def lines(self) -> list[Text]:
        return self._lines


@dataclass
class TopScreen:
    """What is on the screen. While it is paused, findings are still collected."""

    run: Run | None = None
    verdict: Verdict | None = None
    lost: int = 0
    sort: int = 0
    paused: bool = False
    places: PlaceList = field(default_factory=PlaceList)
    findings: dict[str, tuple[Run, Finding]] = field(default_factory=dict)  # by id, the newest last

    def update(self, run: Run, lost: int) -> list[Finding]:
        """Takes in the latest period. Returns the findings that are new, or worse than they were."""
        report = from_run(run)
        if not self.paused:
            self.run, self.verdict, self.lost = run, report.verdict, lost
            self.places.update(run)
        new = []
        for finding in report.findings:
            known = self.findings.get(finding.id)
            if finding.severity != "info" and (known is None or finding.rank > known[1].rank):
                self.findings.pop(finding.id, None)
                # All that printing a finding needs: a hundred whole Runs would be large.
                context = Run(run.headers, run.wall_start, run.duration_ns, processes=run.processes)
                self.findings[finding.id] = context, finding
                new.append(finding)
        for old in list(self.findings)[:-_MAX_FINDINGS]:
            del self.findings[old]
        return new

    def press(self, key: str) -> None:
        if key == "s":
            self.sort = (self.sort + 1) % len(_SORT_COLUMNS)
        elif key in ("p", " "):
            self.paused = not self.paused
        else:
            self.places.press(key)

    def render(self, console: Console) -> Text:
        head, threads, rest = _Lines(console), _Lines(console), _Lines(console)
        self._write_status(head)
        head.line(
            (
                "↑↓ Enter open a wait   s sort   p pause   q quit, and print the findings",
                "dim",
            )
        )
        newest = [finding for _, finding in reversed(self.findings.values())]
        for finding in sorted(newest, key=lambda finding: -finding.rank)[:3]:
            is_told = self._stuck() and self.verdict and finding.summary in self.verdict.summary
            summary = "(see above)" if is_told else finding.summary
            head.line((f"{finding.severity} {finding.kind}", STYLES[finding.severity]), " ", summary)
        if len(newest) > 3:
            head.line((f"and {counted(len(newest) - 3, 'more finding')}", "dim"))
        if self.places.is_open:
            self.places.write_open(threads)
        elif self.run:
            free = console.height - len(head.lines) - 1
            self.places.write(rest, max(2, free // 6))
            _write_contention(rest, self.run, max(3, free // 6))
            self._write_threads(threads, self.run, max(3, free - len(rest.lines) - 3))
        text = Text("\n").join([*head.lines, Text(), *threads.lines, Text(), *rest.lines])
        text.no_wrap, text.overflow = True, "ellipsis"
        return text

    def print_plainly(self, console: Console) -> None:
        page = _Lines(console)
        self._write_status(page)
        if self.run:
            self._write_threads(page, self.run, _MAX_PLAIN_ROWS)
            page.gap()
            waits.write_places(page, self.run)
            _write_contention(page, self.run, _MAX_PLAIN_ROWS)
        page.gap()
        page.print()

    def _stuck(self) -> bool:
        return self.verdict is not None and self.verdict.state in verdict.STUCK

    def _write_status(self, page: TerminalWriter) -> None:
        run = self.run
        if run is None:
            page.line(("gilscope top", "bold"), "  measuring")
            return
        paused = ("PAUSED  " * self.paused, "bold yellow")
        page.line(
            ("gilscope top", "bold"), f"  {run.duration_ns / 1e9:.1f} s  ", paused, watched.subject(run)
        )
        if self.verdict and (self._stuck() or self.verdict.state == "limited"):
            opening, rest = verdict.split(self.verdict)
            style = STYLES["error" if self.verdict.state == "hung" else "warning"]
            page.prose(clip(rest, _MAX_VERDICT_LINES * page.width), "bold", indent=0, lead=(opening, style))
        if self.lost:
            page.line((f"{counted(self.lost, 'event was', 'events were')} lost so far.", "yellow"))
        for process in [process for process in run.processes if process.problem][:2]:
            page.line((f"Not probed: {process.label}. {process.problem}", "yellow"))
        measured = [p for p in run.processes if p.python and not p.problem and p.covered_ns[Level.WAITS]]
        for process in sorted(measured, key=lambda process: -(process.gil_contention or 0))[:2]:
            page.line(f"{process.label}: " * (len(measured) > 1), _gil_summary(process))

    def _write_threads(self, page: TerminalWriter, run: Run, limit: int) -> None:
        title, measure = list(_SORT_COLUMNS.items())[self.sort]
        threads = [thread for thread in run.threads if thread.end > run.start]
        threads.sort(key=lambda t: (-measure(t), -sum(each(t) for each in _SORT_COLUMNS.values()), t.id))
        cut = limit if len(threads) <= limit else limit - 1
        head = [
            "thread",
            "pid",
            "tid",
            *(f"[{name}]" if name == title else name for name in _SORT_COLUMNS),
            "idle",
            "takes/s",
        ]
        rows = [head, *(_row(run, thread) for thread in threads[:cut])]
        if page.width < _WIDTH_FOR_IDS:
            rows = [[row[0], *row[3:]] for row in rows]
        page.table(rows[0], rows[1:])
        if threads[cut:]:
            page.line((f"… and {counted(len(threads) - cut, 'more thread')}", "dim"), indent=2)


def _gil_summary(process: RunProcess) -> str:
    held, wanted = process.gil_utilization, process.gil_contention
    rough = "~" * (process.covered_share(Level.GIL) < _FULLY_COVERED_SHARE)
    holds = "holds not watched" if held is None else f"held {rough}{percent(held)} of the time"
    return f"GIL: {holds}" + ("" if wanted is None else f", waited for {percent(wanted)} of the time")


def _row(run: Run, thread: RunThread) -> list[str]:
    """Returns a thread's shares of the time that was watched: "~" if that was a part, "-" if none."""
    process = run.processes[thread.process]
    rough = "~" * (process.covered_share(Level.GIL) < _FULLY_COVERED_SHARE)

    def share(ns: int | None, level: Level = Level.WAITS, mark: str = "") -> str:
        covered = process.covered_ns[level]
        return "-" if ns is None or not covered else mark + percent(min(1, ns / covered))

    takes, seconds = thread.gil_acquisitions, process.covered_ns[Level.GIL] / 1e9
    return [
        *(clip(thread_title(process, thread.name, thread.tid), 40), str(process.pid), str(thread.tid)),
        *(share(thread.gil_wait_ns), share(thread.gil_hold_ns, Level.GIL, rough)),
        *map(share, (thread.lock_wait_ns, thread.other_wait_ns, thread.ready_ns, thread.idle_ns)),
        "-" if takes is None or not seconds else f"{rough}{takes / seconds:,.0f}",
    ]


def _write_contention(page: _Lines, run: Run, limit: int) -> None:
    """Writes the report's tables of locks and of blame, each cut to `limit` lines under its heading."""
    for write, lines in ((figures.write_locks, limit), (figures.write_blame, limit + limit % 2)):
        page.gap()
        top = len(page.lines)
        write(page, run)
        del page.lines[top + 1 + lines :]
