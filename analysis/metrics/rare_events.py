"""Keeps the rare events, the snapshots, and what is left open, one by one and in the timeline's numbers."""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from ...tracefile import records
from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from ..model import NOBODY, Held, RareEvent, RunGilState, RunSnapshot, RunThreadState, Waiting
from ..timeline.arrays import Array, has, number_distinct
from ..timeline.earlier_waits import kind_in_snapshot
from ..timeline.renumbering import Renumbering
from ..timeline.rows import tuples
from ..timeline.stream import Step, Timeline
from ..timeline.tables import ASSUMED, Events, Holds, WaitPieces

MAX_EVENTS_WITH_LOCKS = 2000  # Past this many, new ones that differ only in their lock are one, with no lock.
_SNAPSHOTS_KEPT = 3  # of each process, from one period to the next
# These bear on their process for as long as it lives, even if their thread has ended.
_LASTING = Type.FINALIZE, Type.TEARDOWN, Type.GIL_ENABLED, Type.REINIT


def optional(thread: int) -> int | None:
    """Returns a thread's number as the model's dataclasses have it, with None for NOBODY."""
    return None if thread == NOBODY else thread


def _key(
    type: int, thread: int, site: int, lock: int, arg: int, flags: int, others: tuple[Held, ...]
) -> tuple[object, ...]:
    """Returns what the events that make one RareEvent have in common."""
    detail = frozenset((held.thread, held.lock, held.site) for held in others) if type == Type.FORK else arg
    return type, thread, site, lock, detail, flags


class RareEvents:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._numbering, self._locks = timeline, timeline.numbering, timeline.locks
        self.events: dict[tuple[object, ...], RareEvent] = {}
        self.snapshots: list[RunSnapshot] = []
        self._abandoned: list[Waiting] = []  # by threads that ended in them

    def begin_period(self) -> None:
        recent: dict[int, list[RunSnapshot]] = {}
        for snapshot in self.snapshots:
            recent.setdefault(snapshot.process, []).append(snapshot)
        self.snapshots = [snapshot for own in recent.values() for snapshot in own[-_SNAPSHOTS_KEPT:]]

    def add(self, step: Step) -> None:
        rare = step.events[(step.events.type >= int(Type.FORK)) & (step.events.type <= int(Type.REINIT))]
        if len(rare):
            self._add_events(rare, step)
        self._add_waits_at_exit(step)
        self.snapshots += [self._snapshot(snapshot) for snapshot in step.snapshots]
        abandoned = step.waits[step.waits.blocked]
        self._locks.pinned[abandoned.lock] = True
        self._abandoned += self._waiting(abandoned, step)

    def drop(self, ended: Array, dead: Array, dead_ids: Set[int]) -> None:
        """Forgets the `ended` threads and the `dead` processes. `dead_ids` are those by recorded id."""
        process_of, known = self._numbering.process_of, self._numbering.processes

        def matters(event: RareEvent) -> bool:
            if dead[process_of[event.thread]]:
                return False
            if event.type == Type.FORK:
                event.children = [
                    child for child in event.children if child in known and child not in dead_ids
                ]
                return bool(event.children)
            return event.type in _LASTING or not ended[event.thread]

        self.events = {key: event for key, event in self.events.items() if matters(event)}
        self.snapshots = [snapshot for snapshot in self.snapshots if not dead[snapshot.process]]
        self._abandoned = [wait for wait in self._abandoned if not ended[wait.thread]]

    def renumber(self, new: Renumbering) -> None:
        events = map(new.rare_event, self.events.values())
        self.events = {
            _key(e.type, e.thread, e.site, e.lock or 0, e.arg, e.flags, e.others): e for e in events
        }
        self.snapshots = list(map(new.snapshot, self.snapshots))
        self._abandoned = list(map(new.waiting, self._abandoned))

    def open_holds(self, step: Step) -> list[Held]:
        return self._held(step.open_holds)

    def open_waits(self, step: Step) -> list[Waiting]:
        return self._abandoned + self._waiting(step.open_waits[step.open_waits.blocked], step)

    def _add_events(self, rare: Events, step: Step) -> None:
        still = Holds.of(step.open_holds)
        still.end = np.full(len(still), step.now + 1)
        holds = step.holds + still
        holds = holds[self._locks.kind[holds.lock] != Kind.GIL]
        free_rows = max(0, MAX_EVENTS_WITH_LOCKS - len(self.events))
        number, _ = number_distinct(rare.lock)
        rare.lock = np.where((number <= free_rows) | self._locks.pinned[rare.lock], rare.lock, 0)
        number, first = number_distinct(rare.type, rare.thread, rare.site, rare.lock, rare.arg, rare.flags)
        rows, lasts = rare[first], rare.time[first]
        lasts[number] = rare.time
        columns = rows.type, rows.thread, rows.site, rows.lock, rows.arg, rows.flags, rows.time
        for type, thread, site, lock, arg, flags, time, last, count in tuples(
            *columns, lasts, np.bincount(number)
        ):
            fork = type == Type.FORK
            others = self._held_at(holds, time, thread, others=True) if fork else ()
            key = _key(type, thread, site, lock, arg, flags, others)
            if key not in self.events:
                held = self._held_at(holds, time, thread, others=False)
                self._locks.pinned[lock] = True
                self.events[key] = RareEvent(
                    type=Type(type),
                    thread=thread,
                    time=time,
                    last=last,
                    count=0,
                    site=site,
                    lock=lock or None,
                    arg=0 if fork else arg,
                    flags=Flag(flags),
                    held=held,
                    others=others,
                )
            event = self.events[key]
            event.count, event.last = event.count + count, max(event.last, last)
            if fork and arg:
                event.children.append(arg)

    def _add_waits_at_exit(self, step: Step) -> None:
        """Keeps the timed waits for locks during finalization. CPython aborts if such a one runs out."""
        process_of, events = self._numbering.process_of, step.events
        exits = [event for event in self.events.values() if event.type == Type.FINALIZE]
        if not exits:
            return
        waits = events[(events.type == int(Type.WAIT)) & has(events.flags, Flag.TRY)]
        waits = waits[~np.isin(self._locks.kind[waits.lock], (Kind.GIL, Kind.IDLE))]
        began = np.full(process_of.max() + 1, step.now + 1)
        np.minimum.at(began, process_of[[e.thread for e in exits]], [e.time for e in exits])
        if len(waits := waits[waits.time >= began[process_of[waits.thread]]]):
            self._add_events(waits, step)

    def _held_at(self, holds: Holds, time: int, thread: int, others: bool) -> tuple[Held, ...]:
        """Returns what a thread held at a time, or with `others` what the rest of its process did."""
        holds = holds[(holds.start <= time) & (time < holds.end)]
        process = self._numbering.process_of
        holds = holds[(process[holds.thread] == process[thread]) & ((holds.thread != thread) == others)]
        self._locks.pinned[holds.lock] = True
        return tuple(self._held(holds[np.argsort(holds.start, kind="stable")]))

    @staticmethod
    def _held(holds: Holds) -> list[Held]:
        return [
            Held(thread, lock, site, start if seen else None, bool(flags & Flag.SHARED))
            for thread, lock, site, start, seen, flags in tuples(
                holds.thread, holds.lock, holds.site, holds.start, holds.take_seen, holds.flags
            )
        ]

    def _waiting(self, waits: WaitPieces, step: Step) -> list[Waiting]:
        if not len(waits):
            return []
        holders = dict(tuples(step.open_holds.lock, step.open_holds.thread))
        has_timeout = has(waits.flags, Flag.TRY) & (self._locks.kind[waits.lock] != Kind.GIL)
        return [
            Waiting(
                thread,
                lock,
                site,
                since=None if flags & ASSUMED else since,
                holder=optional(holders.get(lock, named_holder)),
                holder_tid=arg or None,
                timed=timed,
                holds_gil=bool(flags & Flag.HOLDS_GIL),
            )
            for thread, lock, site, since, named_holder, arg, timed, flags in tuples(
                waits.thread,
                waits.lock,
                waits.site,
                waits.since,
                waits.named_holder,
                waits.arg,
                has_timeout,
                waits.flags,
            )
        ]

    def _snapshot(self, snapshot: records.Snapshot) -> RunSnapshot:
        numbering, origin = self._numbering, self._numbering.recording.header.start
        process, time = numbering.processes[snapshot.process], snapshot.time - origin
        numbers: dict[tuple[int, Kind], int] = {}

        def lock(key: int, kind: Kind) -> int:
            key = 0 if kind == Kind.IDLE else key
            if (key, kind) not in numbers:
                numbers[key, kind] = self._timeline.lock_table.pin(process, key, kind, time)
            return numbers[key, kind]

        def since(when: int | None) -> int | None:
            return None if when is None else when - origin

        def holder(native_id: int | None) -> int | None:
            return optional(numbering.by_native_id(process, native_id))

        states = []
        uses: list[tuple[int, int, int, bool]] = []
        for state in snapshot.threads:
            if (thread := numbering.threads.get(state.thread)) is None:
                continue
            site, waiting = numbering.site(state.site), None
            holds = tuple(
                Held(
                    thread,
                    lock(hold.lock, hold.kind),
                    numbering.site(hold.site),
                    since(hold.since),
                    hold.shared,
                )
                for hold in state.holds
            )
            uses += [(held.lock, thread, held.site, False) for held in holds]
            if wait := state.waits_for:
                waiting = Waiting(
                    thread,
                    lock(wait.lock, kind_in_snapshot(wait, state, numbering.recording)),
                    site,
                    since=since(wait.since),
                    holder=holder(wait.holder),
                    holder_tid=wait.holder,
                    inferred=wait.inferred,
                    timed=wait.timed,
                    holder_releases=wait.holder_releases,
                    waiter_releases=wait.waiter_releases,
                    holds_gil=any(hold.kind == Kind.GIL for hold in state.holds),
                )
                uses.append((waiting.lock, thread, site, True))
                # A snapshot can read a name that no event has, such as that of a module's import lock.
                if (stack := numbering.recording.sites.get(state.site)) and stack.variable:
                    self._locks.waited_at[waiting.lock] = site
            states.append(
                RunThreadState(
                    thread=thread,
                    state=state.state,
                    site=site,
                    syscall=state.syscall,
                    waits_for=waiting,
                    holds=holds,
                    cpu_time=state.cpu_time,
                    switches=state.switches,
                    needs=state.needs,
                    timed=state.timed,
                    purpose=state.purpose,
                    asleep_ns=state.asleep_ns,
                    still_ns=state.still_ns,
                    daemon=state.daemon,
                )
            )
        locks, threads, sites, waited = np.array(uses, np.int64).reshape(-1, 4).T
        self._timeline.lock_table.note_users(locks, threads)
        self._timeline.lock_table.note_sites(self._locks.waited_at, locks, sites * waited)
        self._timeline.lock_table.note_sites(self._locks.taken_at, locks, sites * (1 - waited))
        gils = [
            RunGilState(lock(g.lock, Kind.GIL), holder(g.holder), g.holder, g.switch_number)
            for g in snapshot.gils
        ]
        return RunSnapshot(
            process=process,
            time=time,
            threads=tuple(states),
            gils=tuple(gils),
            finalizing=snapshot.finalizing,
            forked=snapshot.forked,
            caught_signals=snapshot.caught_signals,
            frozen=snapshot.frozen,
            hides_calls=snapshot.hides_calls,
        )
