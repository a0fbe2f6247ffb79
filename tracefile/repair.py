"""Makes what was read from a file consistent, so that the analysis can index it without checks."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from .chunks import TooLarge
from .events import Type
from .kinds import Kind
from .levels import Level
from .recording import Recording, Table
from .records import Process, Thread

MAX_PLACEHOLDERS = 1 << 17


def last_time(trace: Recording) -> int:
    """Returns the latest time that the trace's records mention."""
    return max(
        trace.end.time if trace.end else 0,
        trace.header.start,
        *(coverage.end for coverage in trace.coverage.values()),
        *(snapshot.time for snapshot in trace.snapshots),
        *(process.end or 0 for process in trace.processes.values()),
    )


def add_placeholders(trace: Recording, threads: set[int], processes: set[int]) -> Iterator[str]:
    """Describes each thread and process that is only referred to, and yields warnings."""
    process_of = {
        state.thread: snapshot.process for snapshot in trace.snapshots for state in snapshot.threads
    }
    processes = processes.union(
        (thread.process for thread in trace.threads.values()),
        (process.parent for process in trace.processes.values() if process.parent is not None),
        (process for process, _ in trace.lock_names),
        (coverage.process for coverage in trace.coverage.values()),
        (gap.process for gap in trace.gaps if gap.process is not None),
        (snapshot.process for snapshot in trace.snapshots),
    )
    unknown = sorted(threads.union(process_of).difference(trace.threads))
    if len(unknown) + len(processes.difference(trace.processes)) > MAX_PLACEHOLDERS:
        raise TooLarge("it names too many threads and processes that it doesn't describe")
    # Threads of unknown origin get a process each: in a shared one, equal addresses would pass for one lock.
    free = (n for n in itertools.count(1) if n not in processes and n not in trace.processes)
    for thread in unknown:
        owner = process_of[thread] if thread in process_of else next(free)
        processes.add(owner)
        trace.add(Thread(thread, owner, 0, 0, f"unknown thread {thread}"))
    if unknown:
        yield f"Threads that the trace refers to but doesn't describe: {len(unknown):,}."
    if unknown := sorted(processes.difference(trace.processes)):
        for process in unknown:
            trace.add(Process(process, 0, f"unknown process {process}", trace.header.start))
        yield f"Processes that the trace refers to but doesn't describe: {len(unknown):,}."
    if _break_parent_cycles(trace):
        yield "A process is given as its own ancestor."


def _break_parent_cycles(trace: Recording) -> bool:
    """Takes the parent from a process that is its own ancestor. Returns whether there was one."""
    walks: dict[int, int] = {}
    found = False
    for origin in list(trace.processes):
        process = trace.processes[origin]
        while process.id not in walks:
            walks[process.id] = origin
            if process.parent is None:
                break
            if walks.get(process.parent) == origin:
                trace.add(dataclasses.replace(process, parent=None))
                found = True
            process = trace.processes[process.parent]
    return found


def still_open(trace: Recording, retained: Table, kept_from: int) -> Table:
    """Leaves out holds whose window closed before the cut: their release would not have been seen.

    The writer can't tell a closed window from one whose Coverage is about to be extended.
    """
    last_window: dict[tuple[int, Level], tuple[int, int]] = {}
    for window in sorted(trace.coverage.values(), key=lambda window: window.start):
        if window.start < kept_from:
            last_window[window.process, window.level] = window.start, window.end
    keep = np.ones(len(retained), bool)
    for row, (time, thread, type_, kind) in enumerate(retained[["time", "thread", "type", "kind"]].tolist()):
        if type_ == Type.ACQUIRE:
            process = trace.threads[thread].process
            levels = (Level.GIL, Level.LOCKS) if kind == Kind.GIL else (Level.LOCKS,)
            spans = [last_window[process, level] for level in levels if (process, level) in last_window]
            ends = [end for start, end in spans if start <= time <= end]
            keep[row] = not ends or max(ends) >= kept_from - 1
    return retained[keep]


def clip_coverage(trace: Recording, kept_from: int) -> None:
    """Makes the trace's coverage start no earlier than `kept_from`."""
    windows = list(trace.coverage.values())
    trace.coverage.clear()
    for window in windows:
        if window.end >= kept_from:
            trace.add(dataclasses.replace(window, start=max(window.start, kept_from)))
