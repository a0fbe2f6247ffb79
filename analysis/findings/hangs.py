"""Decides which threads are hung, from snapshots. The detectors then say why, and the views only show it.

A snapshot reads threads one after another while they run on, so it can show a cycle that never existed.
A hang counts only when a second snapshot shows it, and none of its threads has moved in between.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ...tracefile.kinds import Kind
from ...tracefile.progress import progress, unmoved_threads
from ..model import Run, RunSnapshot, RunThreadState, Waiting

STANDSTILL_NS = 1_000_000_000


class Shape(Enum):
    """Why a wait can never end."""

    CYCLE = auto()  # threads wait for each other, or one waits for itself
    GONE = auto()  # the holder has ended
    PARKED = auto()  # the interpreter has parked the holder for good
    ALONE = auto()  # the holder is unknown, but there is no other thread that it could be


@dataclass(frozen=True, slots=True)
class Hang:
    """Waits that can never end: one, or those of a cycle."""

    shape: Shape
    waits: tuple[Waiting, ...]  # in a cycle, each waits for the next one's thread
    snapshot: RunSnapshot  # of those that show it, the one with the most stacks
    time: int  # when it formed, or else when it was first seen

    def state(self, thread: int) -> RunThreadState:
        return self.snapshot.states[thread]


def find_hangs(run: Run) -> list[Hang]:
    """Returns the waits that two snapshots show can never end."""
    first_seen: dict[Hashable, int] = {}
    richest: dict[Hashable, tuple[int, RunSnapshot]] = {}
    hangs: dict[Hashable, Hang] = {}
    for snapshot in run.snapshots:
        for shape, waits in _shapes(run, snapshot):
            who = frozenset((wait.thread, wait.lock) for wait in waits)
            moved = tuple(progress(snapshot.states[wait.thread], snapshot) for wait in waits)
            seen = first_seen.setdefault((who, moved), snapshot.time)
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


def stuck_exit(run: Run, snapshots: Sequence[RunSnapshot], after: int) -> RunThreadState | None:
    """Returns the main thread, if it slept through a process's last two snapshots, both after that time."""
    late = [snapshot for snapshot in snapshots[-2:] if snapshot.time > after]
    if len(late) < 2 or (process := run.processes[late[0].process]).own_exit == 0:
        return None
    return next(
        (state for state in _asleep(run, *late) if run.threads[state.thread].tid == process.pid), None
    )


def stands_still(run: Run, snapshots: Sequence[RunSnapshot]) -> bool:
    """Returns whether a thread waited for a lock, or all slept, through a process's last STANDSTILL_NS.

    Unlike a hang, a standstill may yet end.
    """
    last = snapshots[-1]
    earlier = [snapshot for snapshot in snapshots if last.time - snapshot.time >= STANDSTILL_NS]
    asleep = _asleep(run, earlier[-1], last) if earlier else []
    return any(state.state == "waiting" for state in asleep) or 0 < len(asleep) == len(last.threads)


def snapshots_by_process(run: Run) -> defaultdict[int, list[RunSnapshot]]:
    """Returns each process's snapshots, in order of time."""
    snapshots = defaultdict(list)
    for snapshot in run.snapshots:
        snapshots[snapshot.process].append(snapshot)
    return snapshots


def _asleep(run: Run, before: RunSnapshot, after: RunSnapshot) -> list[RunThreadState]:
    """Returns the threads that have not moved, except the GIL's waiters: its holder may well be busy."""

    def waits_for_gil(state: RunThreadState) -> bool:
        wait = state.waits_for
        return state.state == "waiting" and wait is not None and run.locks[wait.lock].kind == Kind.GIL

    unmoved = unmoved_threads(before, after)
    return [state for state in after.threads if state.thread in unmoved and not waits_for_gil(state)]


def _was_signal(run: Run, hang: Hang, last: dict[int, Waiting]) -> bool:
    """Returns whether another thread released the lock, as any may a plain one, and the program went on.

    `last` are the waits in the process's last snapshot.
    """
    if not any(run.locks[wait.lock].signal for wait in hang.waits):
        return False
    process = run.processes[hang.snapshot.process]
    if process.own_exit is not None:
        return process.own_exit == 0  # else Ctrl-C or a timeout may have ended the wait
    return any(wait.thread not in last or last[wait.thread].lock != wait.lock for wait in hang.waits)


def blocked(run: Run, snapshot: RunSnapshot) -> dict[int, Waiting]:
    """Returns, by thread, the joins and the waits that only a lock's holder can end.

    It goes by the snapshot's state and not by Waiting.idle, since a thread that waits for itself makes its
    lock look like a signal.
    """
    return {
        state.thread: wait
        for state in snapshot.threads
        if (wait := state.waits_for)
        and not wait.timed
        and (is_join(run, wait) or (state.state != "idle" and run.locks[wait.lock].kind.traits.has_holder))
    }


def is_join(run: Run, wait: Waiting) -> bool:
    """Returns whether the wait is for a thread's end. That is an idle wait with a holder."""
    return run.locks[wait.lock].kind == Kind.IDLE and wait.holder is not None


def _shapes(run: Run, snapshot: RunSnapshot) -> Iterator[tuple[Shape, tuple[Waiting, ...]]]:
    """Yields what would be a hang in this snapshot, if it lasted."""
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
