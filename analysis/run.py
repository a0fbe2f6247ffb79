"""Makes a Run from recordings: `analyze` for traces and dumps, and `Live` for a recording in progress."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ..tracefile.recent import RecentRecording
from ..tracefile.recording import Recording, Table
from ..tracefile.records import Header, Site
from .metrics.analysis import Analysis
from .metrics.forgetting import forget
from .metrics.summary import add_to_run
from .model import PastHangs, Run
from .naming import label_processes
from .timeline.intervals import replay
from .timeline.order_selection import select_orders
from .timeline.samples import read_samples
from .timeline.stream import BATCH_EVENTS, rebatched


def analyze(recordings: Sequence[Recording], progress: Callable[[int, int], None] | None = None) -> Run:
    """Lines the recordings up by wall clock. `progress` is told how many events are done, and of how many."""
    wall_start = min((recording.header.wall_start for recording in recordings), default=0)
    run = Run([], wall_start, 0, sites=[Site(0, ())])
    done, total = 0, sum(recording.event_count for recording in recordings)
    replays, samplers, starts = [], [], []
    for recording in recordings:
        analysis = Analysis(recording)
        orders, left_out = select_orders(recording)
        analysis.timeline.refresh(orders)
        for batch in rebatched(recording.events()):
            analysis.feed(batch)
            done += len(batch)
            if progress:
                progress(done, max(done, total))
        shift, last = recording.header.wall_start - wall_start, analysis.end_period(_length(recording))
        period = add_to_run(run, analysis, last, shift)
        run.orders_left_out += left_out
        replays.append(
            partial(replay, analysis.timeline, period.ids, period.merged_sites, analysis.totals.start)
        )
        samplers.append(partial(read_samples, analysis.timeline.numbering, period.ids))
        starts.append(shift + period.start)
        run.duration_ns = max(run.duration_ns, shift + last.now)

    def intervals(start: int, end: int) -> Iterator[Table]:
        for one in replays:
            yield from one(start, end)

    run.start, run.replay = min(starts, default=0), intervals
    run.samples = lambda: (batch for one in samplers for batch in one())
    return _sorted(run)


class Live(RecentRecording):
    """A Sink that analyzes events as they come and forgets what has ended, so that its memory stays flat."""

    LAG_NS = 100_000_000  # events reach a Sink later than records, since they are first put in order

    def __init__(self, header: Header) -> None:
        super().__init__(header)
        self._analysis = Analysis(self)
        self._unread_events = 0
        self._past_hangs = PastHangs()

    def add_events(self, events: Table) -> None:
        super().add_events(events)
        self._events.append(events)
        self.event_count += len(events)
        self._unread_events += len(events)
        if self._unread_events >= BATCH_EVENTS:
            self._catch_up()

    def add_orders(self, orders: Table) -> None:
        super().add_orders(orders)
        self._orders.append(orders)

    def read(self) -> Run:
        """Returns the figures of the period since the last reading, and begins a new period.

        Whatever a verdict needs stays for as long as a finding may need it, so the findings are those of a
        trace that ends here. docs/timelines.md lists the exceptions. The Run has no intervals.
        """
        last = self._analysis.end_period(self._catch_up())
        run = Run([], self.header.wall_start, last.now, self._analysis.totals.start, sites=[Site(0, ())])
        run.past_hangs = self._past_hangs
        add_to_run(run, self._analysis, last, 0)
        self._analysis.begin_period(last.now)
        self.task_waits = []
        if self.forgetting_is_due:
            forget(self._analysis, self)
        return _sorted(run)

    def _catch_up(self) -> int:
        """Analyzes up to the time for which it is known what was watched, and returns that time."""
        timeline, until = self._analysis.timeline, _length(self) - (0 if self.end else self.LAG_NS)
        # An order row waits for the events around it, since they may soften the verdict on it.
        orders = self.orders()
        due = (orders["time"] <= self.header.start + until) | (self.end is not None)
        timeline.refresh(orders[due])
        self._orders, self.snapshots, timeline.snapshots_taken = [orders[~due]], [], 0
        batches, self._events, self._unread_events = self._events, [], 0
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
    """Returns the time from the recording's start to the last moment that any record names."""
    times = [recording.end.time if recording.end else recording.header.start]
    times += [window.end for window in recording.coverage.values()]
    times += [snapshot.time for snapshot in recording.snapshots]
    return max(times) - recording.header.start


def _sorted(run: Run) -> Run:
    label_processes(run.processes)
    run.blame.sort(key=lambda row: -row.wait_ns)
    run.waits.sort(key=lambda row: -row.total_ns)
    run.starved_holders.sort(key=lambda row: -row.cost_ns)
    run.loop_blocks.sort(key=lambda row: -row.total_ns)
    run.rare_events.sort(key=lambda event: event.time)
    run.snapshots.sort(key=lambda snapshot: snapshot.time)
    run.long_holds.sort(key=lambda row: -row.cost_ns)
    run.blocked_with_gil.sort(key=lambda row: -row.cost_ns)
    run.convoys.sort(key=lambda row: -row.wait_ns)
    return run
