"""Copies out of a trace what one process and its descendants did in a span of time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from .arrays import join, last_of_each
from .events import EVENT, Type
from .recording import Recording, Table
from .records import Coverage, End, Gap, LockName, Record, Snapshot, TaskWaits, ThreadState
from .writer import TraceWriter

_WAIT_CHANGES = (Type.WAIT, Type.WOKEN, Type.ACQUIRE, Type.THREAD_EXIT)


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    """Which part of a trace to copy. Times are those of its records."""

    pid: int
    tid: int  # the thread that has asked for it, and that waits for the recorder from `end` on
    start: int
    end: int

    def is_complete_in(self, trace: Recording) -> bool:
        """Whether a trace that is still being written covers the end, and has two snapshots from after it."""
        own = {id for id, process in trace.processes.items() if process.pid == self.pid}
        covered = (each.end for each in trace.coverage.values() if each.process in own)
        later = sum(each.process in own and each.time > self.end for each in trace.snapshots)
        return max(covered, default=0) >= self.end and later >= 2

    def lacks_stacks_in(self, trace: Recording) -> bool:
        """Whether some of its events have sites that the trace has not named, or not yet."""
        batches = self._events(trace, self._threads(trace))
        used = (np.unique(events["site"]).tolist() for events in batches)
        return any(site and site not in trace.sites for sites in used for site in sites)

    def write(self, trace: Recording, file: BinaryIO) -> None:
        header = trace.header
        wall_start = header.wall_start + self.start - header.start
        writer = TraceWriter(file, replace(header, start=self.start, wall_start=wall_start))
        threads = sorted(set(self._threads(trace)) - self._ended_earlier(trace))
        for record in self._names(trace, threads):
            writer.add(record)
        for events in self._events(trace, threads):
            writer.add_events(events)
        orders = trace.orders()
        orders = orders[np.isin(orders["thread"], threads)]
        writer.add_orders(orders[(orders["time"] >= self.start) & (orders["time"] <= self.end)])
        for record in self._what_was_watched(trace):
            writer.add(record)
        writer.close(End(self.end, "block"))

    def _processes(self, trace: Recording) -> set[int]:
        family: set[int] = set()
        for id, process in sorted(trace.processes.items()):  # a parent has a lower id than its children
            if process.pid == self.pid or process.parent in family:
                family.add(id)
        lives = (trace.processes[id] for id in family)
        return {each.id for each in lives if each.start <= self.end and (each.end or self.end) >= self.start}

    def _threads(self, trace: Recording) -> list[int]:
        processes = self._processes(trace)
        return [thread.id for thread in trace.threads.values() if thread.process in processes]

    def _ended_earlier(self, trace: Recording) -> set[int]:
        """Returns the threads that exited before the start, except any that a snapshot still caught."""
        ended: set[int] = set()
        for events in trace.events():
            is_early_exit = (events["type"] == Type.THREAD_EXIT) & (events["time"] < self.start)
            ended.update(events["thread"][is_early_exit].tolist())
        later = (snapshot for snapshot in trace.snapshots if snapshot.time >= self.start)
        return ended - {state.thread for snapshot in later for state in snapshot.threads}

    def _names(self, trace: Recording, threads: list[int]) -> Iterator[Record]:
        processes = self._processes(trace)
        for process in (trace.processes[id] for id in sorted(processes)):
            if (process.end or 0) > self.end:
                process = replace(process, end=None, exit=None, execed=False)
            yield replace(process, parent=process.parent if process.parent in processes else None)
        yield from (trace.threads[id] for id in threads)
        yield from trace.sites.values()
        yield from (LockName(*key, name) for key, name in trace.lock_names.items() if key[0] in processes)

    def _events(self, trace: Recording, threads: list[int]) -> Iterator[Table]:
        """Yields the events of the span, after the earlier ones that still hold at its start."""
        lasting = np.empty(0, EVENT)
        for events in trace.events():
            # Without its start, a thread that began later would seem to have run all along.
            is_wanted = (events["time"] <= self.end) | (events["type"] == Type.THREAD_START)
            events = events[is_wanted & np.isin(events["thread"], threads)]
            events["time"] = np.minimum(events["time"], self.end)
            is_early = events["time"] < self.start
            lasting = _still_true(join([lasting, events[is_early]]))
            if not is_early.all():
                lasting["time"] = self.start
                yield join([lasting, events[~is_early]])
                lasting = lasting[:0]
        lasting["time"] = self.start
        yield lasting

    def _what_was_watched(self, trace: Recording) -> Iterator[Record]:
        processes = self._processes(trace)
        spans: list[Coverage | Gap | TaskWaits] = [*trace.coverage.values(), *trace.gaps, *trace.task_waits]
        for span in spans:
            if span.process in (None, *processes) and span.start <= self.end and span.end >= self.start:
                yield replace(span, start=max(span.start, self.start), end=min(span.end, self.end))
        # The snapshots just after the end may show a hang that formed before it.
        for tasks in trace.task_snapshots:
            if tasks.process in processes and tasks.time >= self.start:
                yield tasks
        for snapshot in trace.snapshots:
            if snapshot.process in processes and snapshot.time >= self.start:
                yield snapshot if snapshot.time <= self.end else self._without_own_wait(trace, snapshot)

    def _without_own_wait(self, trace: Recording, snapshot: Snapshot) -> Snapshot:
        states = (
            ThreadState(state.thread, "running", holds=state.holds)
            if trace.threads[state.thread].tid == self.tid
            else state
            for state in snapshot.threads
        )
        return replace(snapshot, threads=tuple(states))


def _still_true(events: Table) -> Table:
    """Returns each thread's open wait or its exit, and its last label."""
    waits = np.flatnonzero(np.isin(events["type"], _WAIT_CHANGES))
    waits = waits[last_of_each(events["thread"][waits])]
    waits = waits[np.isin(events["type"][waits], (Type.WAIT, Type.THREAD_EXIT))]
    labels = np.flatnonzero(events["type"] == Type.LABEL)
    kept: Table = events[np.sort(np.append(waits, labels[last_of_each(events["thread"][labels])]))]
    return kept
