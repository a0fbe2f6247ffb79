"""Threads that were already waiting when the watching began. They make no WAIT, so one is made up.

It rests on a process's first snapshot, and counts only as far as an event or a snapshot bears it out.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from ...tracefile.levels import Level
from ...tracefile.records import Snapshot, ThreadState, Wait
from .cast import Cast
from .locks import LockTable
from .rows import NEVER, Array, Rows, among, classes, has
from .windows import Windows

ASSUMED = 1 << 19  # a bit of `flags`, after those of waits.py


def kind_of(wait: Wait, state: ThreadState, cast: Cast) -> Kind:
    site = cast.recording.sites.get(state.site)
    known = site and site.primitive not in (Kind.NONE, Kind.GIL)
    return site.primitive if site and known and wait.kind == Kind.FUTEX else wait.kind


@dataclass(slots=True)
class _Sleeper:
    state: ThreadState
    wait: Wait
    first_seen: int
    last_seen: int  # in the same wait
    gone: bool = False  # a later snapshot shows it elsewhere
    lock: int = 0  # once its WAIT is made
    woke: int | None = None  # its first event; NEVER if that ended this very wait


class Sleepers:
    def __init__(self, cast: Cast, table: LockTable) -> None:
        self._cast, self._table = cast, table
        self._seen: set[int] = set()
        self._sleepers: dict[int, _Sleeper] = {}

    def add(self, snapshots: list[Snapshot]) -> None:
        for snapshot in snapshots:
            time = snapshot.time - self._cast.recording.header.start
            for state in snapshot.threads:
                thread, wait = self._cast.threads.get(state.thread), state.waits_for
                if thread is not None and (sleeper := self._sleepers.get(thread)):
                    if not wait or wait.lock != sleeper.wait.lock:
                        sleeper.gone = True
                    elif not sleeper.gone:
                        sleeper.last_seen = time
                elif thread is not None and wait and snapshot.process not in self._seen:
                    self._sleepers[thread] = _Sleeper(state, wait, time, time)
            self._seen.add(snapshot.process)

    @property
    def locks(self) -> Rows:
        """The locks of the waits that were made up."""
        return Rows(lock=np.array([sleeper.lock for sleeper in self._sleepers.values()], np.int64))

    def drop(self, threads: Array) -> None:
        """Forgets the threads in this mask."""
        self._sleepers = {thread: each for thread, each in self._sleepers.items() if not threads[thread]}

    def renumber(self, threads: Array) -> None:
        self._sleepers = {int(threads[thread]): each for thread, each in self._sleepers.items()}
        self._seen &= self._cast.processes.keys()

    @property
    def unwoven(self) -> bool:
        """Whether a WAIT may yet be made up."""
        return any(sleeper.woke is None and not sleeper.lock for sleeper in self._sleepers.values())

    def woven_in(self, events: Rows, windows: Windows, before: int, now: int) -> Rows:
        """`events`, after a WAIT for each sleeper that has made no event until its snapshot."""
        asleep = {thread: sleeper for thread, sleeper in self._sleepers.items() if sleeper.woke is None}
        if not asleep:
            return events
        watched = np.bincount(list(asleep), minlength=len(self._cast.threads)) > 0
        own = events[~among(events.type, Type.SAMPLE, Type.FINALIZE) & watched[events.thread]]
        own = own[classes(own.thread)[1]]
        firsts = {thread: rest for thread, *rest in own.tuples("thread time type lock")}
        made = []
        for thread, sleeper in asleep.items():
            time, type, lock = firsts.get(thread, (NEVER, 0, 0))
            if not sleeper.lock and (row := self._wait(thread, sleeper, windows, before, now, time, type)):
                made.append(row)
            if time != NEVER:
                ends_it = type in (Type.WOKEN, Type.THREAD_EXIT) or (type, lock) == (
                    Type.ACQUIRE,
                    sleeper.lock,
                )
                sleeper.woke = NEVER if ends_it else time
        if not made:
            return events
        names = ["time", "thread", "lock", "site", "type", "kind", "flags", "arg"]
        columns = zip(names, zip(*made, strict=True), strict=True)
        return (
            Rows(**{name: np.array(values, getattr(events, name).dtype) for name, values in columns}) + events
        )

    def _wait(
        self, thread: int, sleeper: _Sleeper, windows: Windows, before: int, now: int, time: int, type: int
    ) -> tuple[int, ...] | None:
        """The made-up WAIT, if it is due. `time` and `type` are those of the thread's first event."""
        process, wait = int(self._cast.process[thread]), sleeper.wait
        stretch = windows.find(np.array([process]), Level.WAITS, np.array([sleeper.first_seen]))
        start = int(windows.start[stretch[0]])
        if self._cast.active[thread] or start == NEVER or (time < sleeper.first_seen and type != Type.WOKEN):
            sleeper.woke = before
            return None
        if start > now:
            return None
        kind = kind_of(wait, sleeper.state, self._cast)
        sleeper.lock = self._table.pin(
            process, wait.lock, Kind.IDLE if sleeper.state.state == "idle" else kind, now
        )
        site = self._cast.site(sleeper.state.site)
        self._table.note_sites(self._table.columns.waited_at, np.array([sleeper.lock]), np.array([site]))
        flags = ASSUMED | wait.timed * int(Flag.TRY)
        flags |= any(hold.kind == Kind.GIL for hold in sleeper.state.holds) * int(Flag.HOLDS_GIL)
        return min(start, time), thread, sleeper.lock, site, Type.WAIT, kind, flags, wait.holder or 0

    def confirmed(self, waits: Rows, ended: bool) -> Rows:
        """`waits`, with the made-up ones cut back to what is known."""
        assumed = np.flatnonzero(has(waits.flags, ASSUMED)).tolist()
        if not assumed:
            return waits
        waits.end, keep = waits.end.copy(), np.ones(len(waits), bool)
        for row in assumed:
            sleeper = self._sleepers[int(waits.thread[row])]
            if sleeper.woke is not None and sleeper.woke < sleeper.first_seen:
                keep[row] = False
            elif sleeper.woke != NEVER and (sleeper.gone or (ended and sleeper.woke is not None)):
                waits.end[row] = max(waits.start[row], min(waits.end[row], sleeper.last_seen))
                waits.blocked[row] = False
        return waits[keep]
