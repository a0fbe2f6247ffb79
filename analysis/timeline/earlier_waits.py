"""Adds a WAIT for each thread that was already waiting when the watching began, since it makes none.

That WAIT rests on a process's first snapshot, and counts only as far as an event or a snapshot confirms it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.idle import kind_of_wait
from ...tracefile.kinds import Kind
from ...tracefile.levels import Level
from ...tracefile.recording import Recording
from ...tracefile.records import Need, Snapshot, ThreadState, Wait
from ...tracefile.resources import Purpose, Resource
from .arrays import NEVER_NS, Array, among, has, number_distinct
from .locks import LockTable
from .numbering import Numbering
from .renumbering import Renumbering
from .rows import tuples
from .stretches import Stretches
from .tables import ASSUMED, Events, WaitPieces

_SLEEP = Wait(0, Kind.IDLE)


def kind_in_snapshot(wait: Wait, state: ThreadState, recording: Recording) -> Kind:
    """Returns the kind of lock that a thread in a snapshot waits for."""
    site = recording.sites.get(state.site)
    return kind_of_wait(wait.kind, site.primitive if site else Kind.NONE)


@dataclass(slots=True)
class _EarlierWait:
    state: ThreadState
    wait: Wait
    first_seen: int
    last_seen: int  # in the same wait
    gone: bool = False  # a later snapshot shows it elsewhere
    is_made: bool = False  # its WAIT has been added
    lock: int = 0  # that WAIT's
    woke: int | None = None  # its first event; NEVER_NS if that ended this very wait


class EarlierWaits:
    def __init__(self, numbering: Numbering, table: LockTable) -> None:
        self._numbering, self._table = numbering, table
        self._seen_processes: set[int] = set()
        self._waits: dict[int, _EarlierWait] = {}

    def add(self, snapshots: list[Snapshot]) -> None:
        for snapshot in snapshots:
            time = snapshot.time - self._numbering.recording.header.start
            for state in snapshot.threads:
                thread, wait = self._numbering.threads.get(state.thread), self._wait_in(state)
                if thread is not None and (earlier := self._waits.get(thread)):
                    if not wait or wait.lock != earlier.wait.lock:
                        earlier.gone = True
                    elif not earlier.gone:
                        earlier.last_seen = time
                        if not earlier.state.site and earlier.state.switches == state.switches:
                            earlier.state = state  # which may have a stack
                elif thread is not None and wait and snapshot.process not in self._seen_processes:
                    self._waits[thread] = _EarlierWait(state, wait, time, time)
            self._seen_processes.add(snapshot.process)

    def _wait_in(self, state: ThreadState) -> Wait | None:
        """Returns a thread's wait. One that is for no lock counts only if the trace has all such waits."""
        sleeps = state.state in ("idle", "syscall") and self._numbering.recording.header.scheduler
        return state.waits_for or (_SLEEP if sleeps else None)

    def need(self, thread: int) -> Need | None:
        """Returns the most telling need of a thread's assumed wait."""
        needs = self._waits[thread].state.needs
        return max(
            needs, key=lambda need: (need.resource is Resource.CLIENT, bool(need.resource)), default=None
        )

    def is_working(self, thread: int) -> bool:
        """Returns whether a thread's assumed wait is in the middle of its work."""
        return self._waits[thread].state.purpose is Purpose.WORKING

    def drop(self, threads: Array) -> None:
        """Forgets the threads in this mask."""
        self._waits = {thread: each for thread, each in self._waits.items() if not threads[thread]}

    def renumber(self, new: Renumbering) -> None:
        self._waits = {new.thread(thread): each for thread, each in self._waits.items()}
        for each in self._waits.values():
            each.lock = new.lock(each.lock)
        self._seen_processes &= self._numbering.processes.keys()

    @property
    def may_add_waits(self) -> bool:
        """Whether a WAIT may yet be added."""
        return any(earlier.woke is None and not earlier.is_made for earlier in self._waits.values())

    def put_before(self, events: Events, stretches: Stretches, before: int, now: int) -> Events:
        """Returns `events`, after a WAIT for each waiting thread that made no event until its snapshot."""
        asleep = {thread: earlier for thread, earlier in self._waits.items() if earlier.woke is None}
        if not asleep:
            return events
        watched = np.bincount(list(asleep), minlength=len(self._numbering.threads)) > 0
        own = events[~among(events.type, Type.SAMPLE, Type.FINALIZE) & watched[events.thread]]
        own = own[number_distinct(own.thread)[1]]
        firsts = {thread: rest for thread, *rest in tuples(own.thread, own.time, own.type, own.lock)}
        first_seen = np.array([earlier.first_seen for earlier in asleep.values()])
        watching = stretches.find(self._numbering.process_of[list(asleep)], Level.WAITS, first_seen)
        made = []
        for (thread, earlier), start in zip(asleep.items(), stretches.start[watching].tolist(), strict=True):
            time, type, lock = firsts.get(thread, (NEVER_NS, 0, 0))
            if not earlier.is_made and (row := self._wait(thread, earlier, start, before, now, time, type)):
                made.append((*row, Type.WAIT))
            if time != NEVER_NS:
                ends_it = type in (Type.WOKEN, Type.THREAD_EXIT) or (type, lock) == (
                    Type.ACQUIRE,
                    earlier.lock,
                )
                # The timer finds a thread soon after it has woken, so its first event is a close bound.
                if (
                    earlier.is_made
                    and not ends_it
                    and (type in (Type.RUNNING, Type.READY) or earlier.wait is _SLEEP)
                ):
                    made.append((time, thread, earlier.lock, 0, Kind.IDLE, 0, 0, Type.WOKEN))
                    ends_it = True
                earlier.woke = NEVER_NS if ends_it else time
        if not made:
            return events
        times, threads, locks, sites, kinds, flags, holders, types = zip(*made, strict=True)
        waits = Events(
            time=np.array(times, events.time.dtype),
            thread=np.array(threads, events.thread.dtype),
            lock=np.array(locks, events.lock.dtype),
            site=np.array(sites, events.site.dtype),
            type=np.array(types, events.type.dtype),
            kind=np.array(kinds, events.kind.dtype),
            flags=np.array(flags, events.flags.dtype),
            arg=np.array(holders, events.arg.dtype),
        )
        return waits + events

    def _wait(
        self,
        thread: int,
        earlier: _EarlierWait,
        start: int,
        before: int,
        now: int,
        time: int,
        type: int,
    ) -> tuple[int, ...] | None:
        """Returns the WAIT to add, if it is due. The watching began at `start`.

        `time` and `type` are those of the thread's first event.
        """
        process, wait = int(self._numbering.process_of[thread]), earlier.wait
        if (
            self._numbering.has_events[thread]
            or start == NEVER_NS
            or (time < earlier.first_seen and type != Type.WOKEN)
        ):
            earlier.woke = before
            return None
        if start > now:
            return None
        kind = kind_in_snapshot(wait, earlier.state, self._numbering.recording)
        earlier.is_made = True
        earlier.lock = 0 if wait is _SLEEP else self._table.pin(process, wait.lock, kind, now)
        site = self._numbering.site(earlier.state.site)
        self._table.note_sites(self._table.columns.waited_at, np.array([earlier.lock]), np.array([site]))
        flags = ASSUMED | wait.timed * int(Flag.TRY) | (wait is _SLEEP) * int(Flag.NO_FUTEX)
        flags |= any(hold.kind == Kind.GIL for hold in earlier.state.holds) * int(Flag.HOLDS_GIL)
        return min(start, time), thread, earlier.lock, site, kind, flags, wait.holder or 0

    def confirmed(self, waits: WaitPieces, ended: bool) -> WaitPieces:
        """Returns `waits`, with the assumed ones cut back to what is known."""
        assumed = np.flatnonzero(has(waits.flags, ASSUMED)).tolist()
        if not assumed:
            return waits
        waits.end, keep = waits.end.copy(), np.ones(len(waits), bool)
        for row in assumed:
            earlier = self._waits[int(waits.thread[row])]
            if earlier.woke is not None and earlier.woke < earlier.first_seen:
                keep[row] = False
            elif earlier.woke != NEVER_NS and (earlier.gone or (ended and earlier.woke is not None)):
                waits.end[row] = max(waits.start[row], min(waits.end[row], earlier.last_seen))
                waits.blocked[row] = False
        return waits[keep]
