"""Free-threaded CPython's stop-the-world pauses, summed by the code that caused them."""

from __future__ import annotations

import re
from bisect import bisect, insort
from dataclasses import dataclass

from ...tracefile.kinds import Kind
from ...tracefile.records import Site
from .. import stacks
from ..model import Run, State

_STOPPING = re.compile(r"(?i)stop_?the_?world")


@dataclass(slots=True)
class Pause:
    """All the pauses that one thread caused at one stack."""

    thread: int
    site: int
    count: int = 0
    total_ns: int = 0
    longest_ns: int = 0


def pauses(run: Run) -> list[Pause]:
    """Returns the pauses, the costliest first.

    Start-up makes hundreds with no other thread to stop, and those are left out.
    """
    if not any(lock.kind == Kind.WORLD for lock in run.locks):
        return []  # reading the intervals would be a second pass over every event
    lives: dict[int, tuple[list[int], list[int]]] = {process.id: ([], []) for process in run.processes}
    for each in run.threads:
        if each.python:
            insort(lives[each.process][0], each.start)
            insort(lives[each.process][1], each.end)
    found: dict[tuple[int, int], Pause] = {}
    for batch in run.intervals():
        stops = batch[batch["state"] == State.WORLD_STOPPED]
        for thread, site, start, end in stops[["thread", "site", "start", "end"]].tolist():
            own = run.threads[thread]
            starts, ends = lives[own.process]
            if bisect(starts, start) - bisect(ends, start) <= own.python:
                continue
            pause = found.setdefault((thread, site), Pause(thread, site))
            pause.count += 1
            pause.total_ns += end - start
            pause.longest_ns = max(pause.longest_ns, end - start)
    return sorted(found.values(), key=lambda pause: -pause.total_ns)


def cause(site: Site) -> str:
    """Returns the function that asked for a pause, and the Python code that led to it."""
    asker = next((f for f in site.frames if f.function and not _STOPPING.search(f.function)), None)
    caller = stacks.python_caller(site.frames)
    if asker is None or asker.python or caller is None:
        return stacks.label(asker) if asker else "cause unknown"
    return f"{stacks.function(asker)}, from {stacks.label(caller)}"
