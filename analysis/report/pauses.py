"""Free-threaded CPython's stop-the-world pauses, summed by the code that caused them."""

from __future__ import annotations

from dataclasses import dataclass

from ...tracefile.events import Kind
from ..model import Run, State


@dataclass(slots=True)
class Pause:
    thread: int
    site: int
    count: int = 0
    total_ns: int = 0
    longest_ns: int = 0


def pauses(run: Run) -> list[Pause]:
    """The dearest first."""
    if not any(lock.kind == Kind.WORLD for lock in run.locks):
        return []  # reading the intervals would be a second pass over every event
    found: dict[tuple[int, int], Pause] = {}
    for batch in run.intervals():
        stops = batch[batch["state"] == State.WORLD_STOPPED]
        for thread, site, start, end in stops[["thread", "site", "start", "end"]].tolist():
            pause = found.setdefault((thread, site), Pause(thread, site))
            pause.count += 1
            pause.total_ns += end - start
            pause.longest_ns = max(pause.longest_ns, end - start)
    return sorted(found.values(), key=lambda pause: -pause.total_ns)
