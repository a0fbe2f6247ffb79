"""Waits that will never end, read from snapshots. deadlock, fork and teardown each explain some of them.

A snapshot reads threads one after another while they run on, so it can show a cycle that never existed.
One counts only when a second snapshot shows it with none of its threads having woken in between.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from ...tracefile.kinds import Kind
from ..model import Run, RunSnapshot, RunThreadState, Waiting

# A futex of unknown make may be shared with another process, and the others have no holder to wait for.
_NOT_LOCKS = (Kind.NONE, Kind.FUTEX, Kind.IDLE, Kind.WORLD)


class Shape(Enum):
    CYCLE = auto()  # of one thread too
    GONE = auto()  # the holder has ended
    PARKED = auto()  # the interpreter has parked the holder for good
    ALONE = auto()  # the holder is unknown, but there is no other thread that it could be


@dataclass(frozen=True, slots=True)
class Hang:
    shape: Shape
    waits: tuple[Waiting, ...]  # in a cycle, each waits for the next one's thread
    snapshot: RunSnapshot  # of those that show it, the one with the most stacks
    time: int  # when it formed, or else when it was first seen

    def state(self, thread: int) -> RunThreadState:
        return self.snapshot.states[thread]


def find_hangs(run: Run) -> list[Hang]:
    first_seen: dict[Hashable, int] = {}
    richest: dict[Hashable, tuple[int, RunSnapshot]] = {}
    hangs: dict[Hashable, Hang] = {}
    for snapshot in run.snapshots:
        progress = {state.thread: state.switches for state in snapshot.threads}
        # A GIL's waiter wakes at every switch interval, so there it is the holder that must not change.
        changes = {gil.lock: gil.switch_number for gil in snapshot.gils}
        for shape, waits in _shapes(run, snapshot):
            who = frozenset((wait.thread, wait.lock) for wait in waits)
            gil = [run.locks[wait.lock].kind == Kind.GIL for wait in waits]
            moved = [
                changes.get(w.lock) if g else progress[w.thread] for w, g in zip(waits, gil, strict=True)
            ]
            seen = first_seen.setdefault((who, tuple(moved)), snapshot.time)
            # A recorder takes stacks in some snapshots only.
            stacks = sum(bool(snapshot.states[wait.thread].site) for wait in waits)
            if who not in richest or stacks > richest[who][0]:
                richest[who] = stacks, snapshot
            if seen < snapshot.time:
                since = [wait.since for wait in waits if wait.since is not None]
                formed = max(since) if len(since) == len(waits) else seen
                hangs[who] = Hang(shape, waits, richest[who][1], formed)
    latest = {snapshot.process: snapshot for snapshot in run.snapshots}
    last = {
        process: blocked(run, latest[process]) for process in {h.snapshot.process for h in hangs.values()}
    }
    return [hang for hang in hangs.values() if not _was_signal(run, hang, last[hang.snapshot.process])]


def _was_signal(run: Run, hang: Hang, last: dict[int, Waiting]) -> bool:
    """Any thread may release a plain lock. If one did and the program went on, this was no hang.

    `last` are the waits in the process's last snapshot.
    """
    if not any(run.locks[wait.lock].signal for wait in hang.waits):
        return False
    process = run.processes[hang.snapshot.process]
    if process.own_exit is not None:
        return process.own_exit == 0  # else Ctrl-C or a timeout may have ended the wait
    return any(wait.thread not in last or last[wait.thread].lock != wait.lock for wait in hang.waits)


def blocked(run: Run, snapshot: RunSnapshot) -> dict[int, Waiting]:
    """By thread, the waits that only a lock's holder can end, and the joins.

    The snapshot's own word counts, not Waiting.idle: a thread that waits for itself makes its lock look
    like a signal.
    """
    return {
        state.thread: wait
        for state in snapshot.threads
        if (wait := state.waits_for)
        and not wait.timed
        and (is_join(run, wait) or (state.state != "idle" and run.locks[wait.lock].kind not in _NOT_LOCKS))
    }


def is_join(run: Run, wait: Waiting) -> bool:
    """An idle wait with a holder is for that thread's end."""
    return run.locks[wait.lock].kind == Kind.IDLE and wait.holder is not None


def _shapes(run: Run, snapshot: RunSnapshot) -> Iterator[tuple[Shape, tuple[Waiting, ...]]]:
    waits = blocked(run, snapshot)
    alive = {state.thread: state.state for state in snapshot.threads}
    visited: set[int] = set()
    for start, wait in sorted(waits.items()):
        if is_join(run, wait):
            pass  # harmless, unless it is on a cycle
        elif wait.holder in alive:
            if wait.holder is not None and alive[wait.holder] == "parked":
                yield Shape.PARKED, (wait,)
        elif wait.holder is not None or wait.holder_tid is not None:
            yield Shape.GONE, (wait,)
        elif len(alive) == 1 and run.locks[wait.lock].kind != Kind.GIL:
            yield Shape.ALONE, (wait,)
        path: list[int] = []
        thread: int | None = start
        while thread is not None and thread in waits and thread not in visited:
            visited.add(thread)
            path.append(thread)
            thread = waits[thread].holder
        if thread is not None and thread in path:
            cycle = path[path.index(thread) :]
            first = cycle.index(min(cycle))
            # A GIL's waiter that is also its holder was read just as it got the GIL.
            if len(cycle) > 1 or run.locks[waits[thread].lock].kind != Kind.GIL:
                yield Shape.CYCLE, tuple(waits[member] for member in cycle[first:] + cycle[:first])
