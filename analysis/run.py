"""From recordings to a Run: `analyze` for traces and dumps, `Live` for a recording in progress."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ..tracefile.recent import RecentRecording
from ..tracefile.recording import Recording, Table
from ..tracefile.records import Header, Site
from .metrics.analysis import Analysis
from .metrics.summary import Summary
from .model import Run
from .naming import label_processes
from .timeline.forgetting import forget
from .timeline.intervals import replay
from .timeline.needed import needed_orders
from .timeline.stream import BATCH, rebatched


def analyze(recordings: Sequence[Recording], progress: Callable[[int, int], None] | None = None) -> Run:
    """Lines the recordings up by wall clock. `progress` is told how many events are done, and of how many."""
    wall_start = min((recording.header.wall_start for recording in recordings), default=0)
    run = Run([], wall_start, 0, sites=[Site(0, ())])
    done, total = 0, sum(recording.event_count for recording in recordings)
    replays, starts = [], []
    for recording in recordings:
        analysis = Analysis(recording)
        orders, left_out = needed_orders(recording)
        analysis.timeline.refresh(orders)
        for batch in rebatched(recording.events()):
            analysis.feed(batch)
            done += len(batch)
            if progress:
                progress(done, max(done, total))
        shift, last = recording.header.wall_start - wall_start, analysis.settle(_length(recording))
        summary = Summary(run, analysis, last, shift)
        if left_out:
            run.complete = False
            run.warnings.append(
                f"So many locks were taken in conflicting orders that {left_out:,} rows of the lock order "
                "were left out, so an inversion may be missing. Record for a shorter time."
            )
        replays.append(
            partial(replay, analysis.timeline, summary.ids, summary.merged, analysis.figures.start)
        )
        starts.append(shift + min(analysis.figures.start, last.now))
        run.duration_ns = max(run.duration_ns, shift + last.now)

    def intervals(start: int, end: int) -> Iterator[Table]:
        for one in replays:
            yield from one(start, end)

    run.start, run.replay = min(starts, default=0), intervals
    return _sorted(run)


class Live(RecentRecording):
    """A Sink that analyzes events as they come and forgets what has ended, so that its memory stays flat."""

    LAG_NS = 100_000_000  # events reach a Sink later than records, since they are first put in order

    def __init__(self, header: Header) -> None:
        super().__init__(header)
        self._analysis = Analysis(self)
        self._waiting = 0

    def add_events(self, events: Table) -> None:
        super().add_events(events)
        self._events.append(events)
        self.event_count += len(events)
        self._waiting += len(events)
        if self._waiting >= BATCH:
            self._catch_up()

    def add_orders(self, orders: Table) -> None:
        super().add_orders(orders)
        self._orders.append(orders)

    def read(self) -> Run:
        """The figures since the last reading, from Run.start to Run.duration_ns, which start afresh.

        Marks, order rows and each process's last few snapshots stay for as long as a finding may need them.
        There are no intervals.
        """
        last = self._analysis.settle(self._catch_up())
        run = Run([], self.header.wall_start, last.now, self._analysis.figures.start, sites=[Site(0, ())])
        Summary(run, self._analysis, last, 0)
        self._analysis.reset(last.now)
        if self.forgetting_is_due:
            forget(self._analysis, self)
        return _sorted(run)

    def _catch_up(self) -> int:
        """Analyzes up to the time for which it is known what was watched, and returns that time."""
        timeline, until = self._analysis.timeline, _length(self) - (0 if self.end else self.LAG_NS)
        timeline.refresh(self.orders())
        self._orders, self.snapshots, timeline.snapshots_taken = [], [], 0
        batches, self._events, self._waiting = self._events, [], 0
        for batch in rebatched(batches):
            known = (
                len(batch) if self.end else np.searchsorted(batch["time"], self.header.start + until, "right")
            )
            if known:
                self._analysis.feed(batch[:known])
            if known < len(batch):
                self._events.append(batch[known:])
        return until


def _length(recording: Recording) -> int:
    """Up to the last time that any record names."""
    times = [recording.end.time if recording.end else recording.header.start]
    times += [window.end for window in recording.coverage.values()]
    times += [snapshot.time for snapshot in recording.snapshots]
    return max(times) - recording.header.start


def _sorted(run: Run) -> Run:
    label_processes(run.processes)
    run.blame.sort(key=lambda row: -row.wait_ns)
    run.rare_events.sort(key=lambda mark: mark.time)
    run.snapshots.sort(key=lambda snapshot: snapshot.time)
    run.long_holds.sort(key=lambda row: -row.cost_ns)
    run.blocked_with_gil.sort(key=lambda row: -row.cost_ns)
    run.convoys.sort(key=lambda row: -row.wait_ns)
    return run
