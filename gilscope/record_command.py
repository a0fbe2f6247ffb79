"""`gilscope record`: the status line, findings as they form, and the report at the end."""

from __future__ import annotations

import argparse
import itertools
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .session import Observer, record_to_file
from .tracefile.events import Kind
from .tracefile.recording import Recording, Sink, Table
from .tracefile.records import Header, Level, Record, Site, Snapshot
from .tracer.options import Options
from .tracer.recorder import Recorder

if TYPE_CHECKING:
    from .analysis.findings.gate import Gate
    from .analysis.findings.suppress import Suppressions
    from .analysis.model import Run

_STATUS_EVERY = 0.2
_CHECK_EVERY = 0.5
_KEPT_SITES = 30_000
_ENDED_BY_US = 124


class _Snapshots(Recording):
    """Enough to find a hang: the names, and each process's last two snapshots."""

    def add(self, record: Record) -> None:
        if isinstance(record, Snapshot):
            own = [each for each in self.snapshots if each.process == record.process]
            living = [s for s in self.snapshots if self.processes[s.process].end is None]
            self.snapshots = [each for each in living if each.process != record.process] + own[-1:]
        elif isinstance(record, Site):
            self.sites.pop(record.id, None)
            if len(self.sites) >= _KEPT_SITES:
                del self.sites[next(iter(self.sites))]
        super().add(record)

    def may_hang(self) -> bool:
        """Whether a wait lasted from one snapshot to the next. Loading the analysis is dear."""
        if len(self.snapshots) < 2:
            return False
        before, last = self.snapshots[-2:]
        switches = {state.thread: state.switches for state in before.threads}
        gil_stood = any(gil in before.gils for gil in last.gils)
        lasting = [
            state.state
            for state in last.threads
            if (wait := state.waits_for)
            and (gil_stood if wait.kind == Kind.GIL else state.switches == switches.get(state.thread))
        ]
        return "waiting" in lasting or len(lasting) > 1  # the others are joins

    def add_events(self, events: Table) -> None:
        pass

    def add_orders(self, orders: Table) -> None:
        pass


class _Terminal(Observer):
    def __init__(self, path: Path, stop_on: Gate | None, suppressions: Suppressions | None) -> None:
        self.interrupted: str | None = None
        self._path, self._stop_on, self._suppressions = path, stop_on, suppressions
        self._live = sys.stderr.isatty()
        self._started: float | None = None
        self._shown = self._checked = 0.0
        self._snapshots = 0
        self._printed: set[str] = set()

    def sink(self, header: Header) -> Sink:
        # Any other kind shows only in the events, which are dear to analyze as they come.
        if self._stop_on and self._stop_on != type(self._stop_on)(frozenset(["deadlock"])):
            from .analysis.run import Live

            self._recording: Recording = Live(header)
        else:
            self._recording = _Snapshots(header)
        return self._recording

    def step(self, recorder: Recorder) -> str | None:
        now = time.monotonic()
        if self._started is None and recorder.ready:
            self._started = now
            level = recorder.options.level.name.lower()
            print(f"gilscope: recording to {self._path} (level {level}); Ctrl-C ends it", file=sys.stderr)
        if self._started is not None and now - self._shown > _STATUS_EVERY:
            self._shown = now
            self._status(f"{now - self._started:.1f} s  {recorder.events:,} events  {recorder.lost:,} lost")
        return self.interrupted or self._check(recorder, now)

    def naming(self, stacks: int) -> None:
        self._status(f"naming {stacks:,} stacks")

    def _status(self, text: str = "") -> None:
        # The cursor goes back to the line's start, so that the target's own output covers it.
        if self._live:
            print(f"\x1b[K{text and f'gilscope: {text}'}", end="\r", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._status()

    def _check(self, recorder: Recorder, now: float) -> str | None:
        run = self._read(recorder, now)
        if run is None:
            return None
        from .analysis.report import from_run, print_finding

        for finding in from_run(run, self._suppressions).findings:
            stops = self._stop_on is not None and self._stop_on.matches(finding)
            if (stops or finding.kind == "deadlock") and finding.id not in self._printed:
                self._printed.add(finding.id)
                self._status()
                print_finding(run, finding, sys.stderr)
            if stops:
                return finding.kind
        return None

    def _read(self, recorder: Recorder, now: float) -> Run | None:
        recording = self._recording
        fresh, self._snapshots = recorder.snapshots > self._snapshots, recorder.snapshots
        if isinstance(recording, _Snapshots):
            if not fresh or not recording.may_hang():
                return None
        elif not fresh and now - self._checked < _CHECK_EVERY:
            return None
        from .analysis.run import Live, analyze

        self._checked = now
        return recording.read() if isinstance(recording, Live) else analyze([recording])


def options_from(arguments: argparse.Namespace, ignored_signals: Sequence[int] = ()) -> Options:
    return Options(
        command=arguments.command,
        pids=arguments.pids,
        level=Level[arguments.level.upper()],
        max_overhead=arguments.max_overhead,
        duration=arguments.duration,
        keep_last=arguments.keep_last,
        throws=arguments.throws,
        engine=arguments.engine,
        ignored_signals=ignored_signals,
    )


def run(arguments: argparse.Namespace) -> int:
    from . import reporting

    gate, suppressions = reporting.rules(arguments)
    stop_on = reporting.parse_gate(arguments.stop_on, "--stop-on")
    path = Path(arguments.output or _free_name())
    terminal = _Terminal(path, stop_on, suppressions)

    def interrupt(number: int, _frame: object) -> None:
        terminal.interrupted = signal.Signals(number).name

    # A signal that we were started to ignore (by nohup, or `&` in a script) stays ignored in the command.
    # SIGINT and SIGTERM end the recording all the same.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    ignored = [number for number, handler in handlers.items() if handler == signal.SIG_IGN]
    for number in handlers:
        if number != signal.SIGHUP or number not in ignored:
            signal.signal(number, interrupt)
    try:
        options = options_from(arguments, ignored)
        outcome = record_to_file(options, path, terminal, overwrite=arguments.force)
    finally:
        terminal.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)

    failed = False
    if path.is_file():
        report = reporting.load([path], suppressions)
        print(file=sys.stderr)
        failed = reporting.show(report, gate, sys.stderr)
        print(f"\nThe trace is in {path}. Try: gilscope plot {path} -o timeline.png", file=sys.stderr)
    elif gate:
        print(f"gilscope: --fail-on can't read the trace back from {path}", file=sys.stderr)
        failed = True
    if failed:
        return 1
    if outcome.ended_command and not terminal.interrupted:
        return _ENDED_BY_US
    code = outcome.exit_code or 0
    return code if code >= 0 else 128 - code


def _free_name() -> str:
    names = (f"run{f'-{n}' if n > 1 else ''}.gilscope" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
