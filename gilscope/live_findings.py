"""Looks for findings while a recording goes on: deadlocks always, and other kinds for --stop-on."""

from __future__ import annotations

import math
import time
from importlib import import_module
from typing import TYPE_CHECKING

from .tracefile.progress import unmoved_threads
from .tracefile.recent import RecentRecording
from .tracefile.recording import Recording
from .tracefile.records import Header, Record, Site, Snapshot, TaskWaits, ThreadState
from .tracefile.resources import Purpose, Resource
from .tracefile.task_graph import find_cycles

if TYPE_CHECKING:
    from .analysis.findings.selection import Selection
    from .analysis.findings.suppress import Suppressions
    from .analysis.report import Report

_CHECK_EVERY_S = 0.5
_LOAD_ANALYSIS_AFTER_S = 3.0  # so that importing it delays neither the start nor the report at the end
_MAX_SITES = 30_000


class _LatestSnapshots(RecentRecording):
    """A Sink that keeps just enough to find a hang: the names, and each process's last two snapshots."""

    def add(self, record: Record) -> None:
        if isinstance(record, Snapshot):
            own = [each for each in self.snapshots if each.process == record.process]
            living = [s for s in self.snapshots if self.processes[s.process].end is None]
            self.snapshots = [each for each in living if each.process != record.process] + own[-1:]
        elif isinstance(record, Site) and len(self.sites) >= _MAX_SITES:
            del self.sites[next(iter(self.sites))]
        super().add(record)
        if isinstance(record, TaskWaits):
            self.task_waits.clear()
        if self.forgetting_is_due:
            self.forget(*self.ended())

    def may_hang(self) -> bool:
        """Returns whether a wait lasted from one snapshot to the next. This spares running the analysis."""
        of_tasks = {snapshot.process: snapshot for snapshot in self.task_snapshots}
        if any(find_cycles(snapshot.tasks) for snapshot in of_tasks.values()):
            return True
        latest: dict[int, Snapshot] = {}
        lasting = []
        for snapshot in self.snapshots:
            if before := latest.get(snapshot.process):
                unmoved = unmoved_threads(before, snapshot)
                lasting += [state for state in snapshot.threads if state.thread in unmoved or state.still_ns]
            latest[snapshot.process] = snapshot
        if any(state.state == "waiting" or _is_owed(state) for state in lasting):
            return True
        # Any other cycle takes two threads at work, or two processes.
        return sum(
            state.purpose == Purpose.WORKING and bool(state.waits_for or state.needs) for state in lasting
        ) > (len(latest) < 2)


def _is_owed(state: ThreadState) -> bool:
    native = (Resource.NATIVE, Resource.SPIN)
    working = state.purpose == Purpose.WORKING
    return any(need.resource.traits.owed or (working and need.resource in native) for need in state.needs)


class LiveFindings:
    """Looks for findings as they form. Give `sink` all that is recorded, and call `check` often."""

    def __init__(
        self, header: Header, suppressions: Suppressions | None, stall_s: float, read_every_s: float | None
    ) -> None:
        """Without `read_every_s`, it finds only hangs, since events are expensive to analyze as they come."""
        self._suppressions, self._stall_s, self._read_every_s = suppressions, stall_s, read_every_s or 0.0
        self._checked = 0.0
        self._load_analysis_at = time.monotonic() + _LOAD_ANALYSIS_AFTER_S
        self._snapshots = 0
        if read_every_s:
            from .analysis.run import Live

            self.sink: Recording = Live(header)
        else:
            self.sink = _LatestSnapshots(header)

    def check(self, snapshots: int) -> Report | None:
        """Returns a report if there may be news. `snapshots` is how many have been taken so far."""
        recording, now = self.sink, time.monotonic()
        if now > self._load_analysis_at:
            self._load_analysis_at = math.inf
            import_module(".analysis.views.text.report", __package__)
        fresh, self._snapshots = snapshots > self._snapshots, snapshots
        if isinstance(recording, _LatestSnapshots):
            if not fresh or not recording.may_hang():
                return None
        elif not fresh and now - self._checked < self._read_every_s:
            return None
        return self.read()

    def read(self) -> Report:
        from .analysis.report import from_run
        from .analysis.run import Live, analyze

        recording, self._checked = self.sink, time.monotonic()
        run = recording.read() if isinstance(recording, Live) else analyze([recording])
        return from_run(run, self._suppressions, stall_s=self._stall_s)


def check_period(stop_on: Selection | None) -> float | None:
    """Returns how often --stop-on needs the events analyzed, or None if the snapshots are enough."""
    return _CHECK_EVERY_S if stop_on and stop_on != type(stop_on)(frozenset(["deadlock"])) else None


def with_deadlocked_gil(report: Report) -> set[int]:
    """Returns the pids of the processes whose main GIL is in a deadlock, suppressed or not."""
    run = report.run
    return {
        run.processes[process].pid
        for finding in (*report.findings, *report.suppressed)
        if finding.kind == "deadlock" and "GIL" in finding.locks
        for process in finding.processes
    }
