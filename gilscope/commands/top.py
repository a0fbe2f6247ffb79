"""`gilscope top`: the last second of a running process, from the same analysis and detectors as a report."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from rich.console import Console
from rich.control import Control
from rich.text import Text

from ..analysis.findings import Finding, find_all
from ..analysis.model import Run, RunProcess, RunThread
from ..analysis.run import Live
from ..analysis.views.text import figures, print_finding, watched
from ..analysis.views.text.findings import STYLES
from ..analysis.views.text.page import Page
from ..analysis.words import clip, counted, percent
from ..signals import ENDING, catching
from ..terminal import single_keys, terminal_size
from ..tracefile.levels import Level
from ..tracefile.records import End, Header
from ..tracer.options import Options
from ..tracer.recording.recorder import Recorder
from . import _flags

PERIOD = 1.0  # seconds
MAX_FINDINGS = 100
SORTS: dict[str, Callable[[RunThread], int]] = {
    "GIL wait": lambda thread: thread.gil_wait_ns or 0,
    "GIL hold": lambda thread: thread.gil_hold_ns or 0,
    "lock wait": lambda thread: thread.lock_wait_ns or 0,
}
_PLAIN_THREADS = 20


class _Lines(Page):
    @property
    def lines(self) -> list[Text]:
        return self._lines


@dataclass
class View:
    """What is on the screen. While it is paused, findings are still collected."""

    run: Run | None = None
    lost: int = 0
    sort: int = 0
    paused: bool = False
    findings: dict[str, tuple[Run, Finding]] = field(default_factory=dict)  # by id, the newest last

    def update(self, run: Run, lost: int) -> list[Finding]:
        """Returns the findings that are new, or worse than they were."""
        if not self.paused:
            self.run, self.lost = run, lost
        new = []
        for finding in find_all(run):
            known = self.findings.get(finding.id)
            if finding.severity != "info" and (known is None or finding.rank > known[1].rank):
                self.findings.pop(finding.id, None)
                # All that printing a finding needs: a hundred whole Runs would be large.
                context = Run(run.headers, run.wall_start, run.duration_ns, processes=run.processes)
                self.findings[finding.id] = context, finding
                new.append(finding)
        for old in list(self.findings)[:-MAX_FINDINGS]:
            del self.findings[old]
        return new

    def press(self, key: str) -> None:
        if key == "s":
            self.sort = (self.sort + 1) % len(SORTS)
        elif key in ("p", " "):
            self.paused = not self.paused

    def screen(self, console: Console) -> Text:
        head, threads, rest = _Lines(console), _Lines(console), _Lines(console)
        self._write_status(head)
        head.line(("s sort   p pause   q quit, and print the findings in full", "dim"))
        newest = [finding for _, finding in reversed(self.findings.values())]
        for finding in sorted(newest, key=lambda finding: -finding.rank)[:3]:
            head.line((f"{finding.severity} {finding.kind}", STYLES[finding.severity]), " ", finding.summary)
        if len(newest) > 3:
            head.line((f"and {counted(len(newest) - 3, 'more finding')}", "dim"))
        if self.run:
            free = console.height - len(head.lines) - 1
            _write_contention(rest, self.run, max(3, free // 4))
            self._write_threads(threads, self.run, max(3, free - len(rest.lines) - 3))
        text = Text("\n").join([*head.lines, Text(), *threads.lines, Text(), *rest.lines])
        text.no_wrap, text.overflow = True, "ellipsis"
        return text

    def print_plainly(self, console: Console) -> None:
        page = _Lines(console)
        self._write_status(page)
        if self.run:
            self._write_threads(page, self.run, _PLAIN_THREADS)
            _write_contention(page, self.run, _PLAIN_THREADS)
        page.gap()
        page.print()

    def _write_status(self, page: Page) -> None:
        run = self.run
        if run is None:
            page.line(("gilscope top", "bold"), "  measuring")
            return
        paused = ("PAUSED  " * self.paused, "bold yellow")
        page.line(
            ("gilscope top", "bold"), f"  {run.duration_ns / 1e9:.1f} s  ", paused, watched.subject(run)
        )
        if self.lost:
            page.line((f"{counted(self.lost, 'event was', 'events were')} lost so far.", "yellow"))
        for process in [process for process in run.processes if process.problem][:2]:
            page.line((f"Not probed: {process.label}. {process.problem}", "yellow"))
        measured = [p for p in run.processes if p.python and not p.problem and p.covered_ns[Level.WAITS]]
        for process in sorted(measured, key=lambda process: -(process.gil_contention or 0))[:2]:
            page.line(f"{process.label}: " * (len(measured) > 1), _gil_summary(process))

    def _write_threads(self, page: Page, run: Run, limit: int) -> None:
        title, measure = list(SORTS.items())[self.sort]
        threads = [thread for thread in run.threads if thread.end > run.start]
        threads.sort(key=lambda t: (-measure(t), -sum(each(t) for each in SORTS.values()), t.id))
        cut = limit if len(threads) <= limit else limit - 1
        head = [
            "thread",
            "pid",
            "tid",
            *(f"[{name}]" if name == title else name for name in SORTS),
            "idle",
            "takes/s",
        ]
        page.table(head, [_row(run, thread) for thread in threads[:cut]])
        if threads[cut:]:
            page.line((f"… and {counted(len(threads) - cut, 'more thread')}", "dim"), indent=2)


def _gil_summary(process: RunProcess) -> str:
    held, wanted = process.gil_utilization, process.gil_contention
    rough = "~" * (process.covered_share(Level.GIL) < 0.98)
    holds = "holds not watched" if held is None else f"held {rough}{percent(held)} of the time"
    return f"GIL: {holds}" + ("" if wanted is None else f", waited for {percent(wanted)} of the time")


def _row(run: Run, thread: RunThread) -> list[str]:
    """Shares of the time in which each could be seen: "~" if that was a part of the period, "-" if none."""
    process = run.processes[thread.process]
    rough = "~" * (process.covered_share(Level.GIL) < 0.98)

    def share(ns: int | None, level: Level = Level.WAITS, mark: str = "") -> str:
        covered = process.covered_ns[level]
        return "-" if ns is None or not covered else mark + percent(min(1, ns / covered))

    takes, seconds = thread.gil_acquisitions, process.covered_ns[Level.GIL] / 1e9
    return [
        *(clip(thread.name, 40), str(process.pid), str(thread.tid)),
        *(share(thread.gil_wait_ns), share(thread.gil_hold_ns, Level.GIL, rough)),
        *(share(thread.lock_wait_ns), share(thread.idle_ns)),
        "-" if takes is None or not seconds else f"{rough}{takes / seconds:,.0f}",
    ]


def _write_contention(page: _Lines, run: Run, limit: int) -> None:
    """The report's tables of locks and of blame, each cut to `limit` lines under its heading."""
    for write, lines in ((figures.write_locks, limit), (figures.write_blame, limit + limit % 2)):
        page.gap()
        top = len(page.lines)
        write(page, run)
        del page.lines[top + 1 + lines :]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_pids(parser, required=True)
    _flags.add_probing(parser)


def run(arguments: argparse.Namespace) -> int:
    """Until `q`, a signal, `options.duration`, or the end of the processes. Returns the exit status."""
    options = Options(**_flags.probing_options(arguments))
    console, view, sinks = Console(), View(), list[Live]()
    interactive = console.is_terminal and not console.is_dumb_terminal

    def make_sink(header: Header) -> Live:
        sinks.append(Live(header))
        return sinks[0]

    def refresh(lost: int) -> None:
        current = sinks[0].read()
        new = view.update(current, lost)
        if not interactive:
            view.print_plainly(console)
            for finding in new:
                print_finding(current, finding, console)
                console.line()

    with ExitStack() as stack:
        signals = stack.enter_context(catching(ENDING))
        recorder = stack.enter_context(Recorder(options, make_sink))
        typed = stack.enter_context(single_keys()) if interactive else lambda: ""
        screen = stack.enter_context(console.screen()) if interactive else None
        began, size = time.monotonic(), None
        due = began + PERIOD
        while not signals and "q" not in (keys := typed()) and recorder.step():
            now = time.monotonic()
            if options.duration is not None and now - began >= options.duration:
                break
            for key in keys:
                view.press(key)
            stale = now >= due
            if stale:
                refresh(recorder.lost)
                due = time.monotonic() + PERIOD
            if screen and (stale or keys or size != terminal_size()):
                size = console.size = terminal_size()
                console.control(Control.home())
                screen.update(view.screen(console))
        sinks[0].add(End(recorder.finish(), "top ended"))
    refresh(recorder.lost)  # a crash or a teardown bug shows only in the last events
    if interactive:
        for seen_in, finding in view.findings.values():
            print_finding(seen_in, finding, console)
            console.line()
    return 0
