"""The rare events, snapshots, and what is left open: kept one by one, in the timeline's own numbers."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import Any

import numpy as np

from ...tracefile import records
from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from ..model import NOBODY, Held, RareEvent, RunGilState, RunSnapshot, RunThreadState, Waiting
from ..timeline.holds import HOLD
from ..timeline.rows import Array, Rows, classes, has
from ..timeline.sleepers import ASSUMED, kind_of
from ..timeline.stream import Step, Timeline

MARKS_WITH_LOCKS = 2000  # past this many, new marks that differ only in their lock are one, with no lock
_SNAPSHOTS_KEPT = 3  # of each process, across a reset
# These bear on their process for as long as it lives, even if their thread has ended.
_LASTING = Type.FINALIZE, Type.TEARDOWN, Type.GIL_ENABLED, Type.REINIT


def optional(thread: int) -> int | None:
    return None if thread == NOBODY else thread


def _key(
    type: int, thread: int, site: int, lock: int, arg: int, flags: int, others: tuple[Held, ...]
) -> tuple[object, ...]:
    """Returns what the events that make one Mark have in common."""
    detail = frozenset((held.thread, held.lock, held.site) for held in others) if type == Type.FORK else arg
    return type, thread, site, lock, detail, flags


class Marks:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._cast, self._locks = timeline, timeline.cast, timeline.locks
        self.marks: dict[tuple[object, ...], RareEvent] = {}
        self.snapshots: list[RunSnapshot] = []
        self._abandoned: list[Waiting] = []  # by threads that ended in them

    def reset(self) -> None:
        recent: dict[int, list[RunSnapshot]] = {}
        for snapshot in self.snapshots:
            recent.setdefault(snapshot.process, []).append(snapshot)
        self.snapshots = [snapshot for own in recent.values() for snapshot in own[-_SNAPSHOTS_KEPT:]]

    def add(self, step: Step) -> None:
        rare = step.events[(step.events.type >= int(Type.FORK)) & (step.events.type <= int(max(Type)))]
        if len(rare):
            self._add_marks(rare, step)
        self.snapshots += [self._snapshot(snapshot) for snapshot in step.snapshots]
        abandoned = step.waits[step.waits.blocked]
        self._locks.pinned[abandoned.lock] = True
        self._abandoned += self._waiting(abandoned, step)

    def drop(self, ended: Array, dead: Array, dead_ids: Set[int]) -> None:
        """Forgets the `ended` threads and the `dead` processes. `dead_ids` are those by recorded id."""
        homes, known = self._cast.process, self._cast.processes

        def matters(mark: RareEvent) -> bool:
            if dead[homes[mark.thread]]:
                return False
            if mark.type == Type.FORK:
                mark.children = [child for child in mark.children if child in known and child not in dead_ids]
                return bool(mark.children)
            return mark.type in _LASTING or not ended[mark.thread]

        self.marks = {key: mark for key, mark in self.marks.items() if matters(mark)}
        self.snapshots = [snapshot for snapshot in self.snapshots if not dead[snapshot.process]]
        self._abandoned = [wait for wait in self._abandoned if not ended[wait.thread]]

    def update(self, change: Callable[[Any], Any]) -> None:
        """Replaces each mark, snapshot and wait with what `change` makes of it."""
        marks = map(change, self.marks.values())
        self.marks = {_key(m.type, m.thread, m.site, m.lock or 0, m.arg, m.flags, m.others): m for m in marks}
        self.snapshots, self._abandoned = (
            list(map(change, self.snapshots)),
            list(map(change, self._abandoned)),
        )

    def open_holds(self, step: Step) -> list[Held]:
        return self._held(step.open_holds)

    def open_waits(self, step: Step) -> list[Waiting]:
        return self._abandoned + self._waiting(step.open_waits[step.open_waits.blocked], step)

    def _add_marks(self, rare: Rows, step: Step) -> None:
        still = step.open_holds.only(HOLD)
        still.end = np.full(len(still), step.now + 1)
        holds = step.holds + still
        holds = holds[self._locks.kind[holds.lock] != Kind.GIL]
        room = max(0, MARKS_WITH_LOCKS - len(self.marks))
        number, _ = classes(rare.lock)
        rare.lock = np.where((number <= room) | self._locks.pinned[rare.lock], rare.lock, 0)
        number, first = classes(rare.type, rare.thread, rare.site, rare.lock, rare.arg, rare.flags)
        distinct = rare[first]
        distinct.count, distinct.last = np.bincount(number), distinct.time.copy()
        distinct.last[number] = rare.time
        for type, thread, site, lock, arg, flags, time, last, count in distinct.tuples(
            "type thread site lock arg flags time last count"
        ):
            fork = type == Type.FORK
            others = self._held_at(holds, time, thread, others=True) if fork else ()
            key = _key(type, thread, site, lock, arg, flags, others)
            if key not in self.marks:
                held = self._held_at(holds, time, thread, others=False)
                self._locks.pinned[lock] = True
                self.marks[key] = RareEvent(
                    Type(type),
                    thread,
                    time,
                    last,
                    0,
                    site,
                    lock or None,
                    0 if fork else arg,
                    Flag(flags),
                    held,
                    others,
                )
            mark = self.marks[key]
            mark.count, mark.last = mark.count + count, max(mark.last, last)
            if fork and arg:
                mark.children.append(arg)

    def _held_at(self, holds: Rows, time: int, thread: int, others: bool) -> tuple[Held, ...]:
        holds = holds[(holds.start <= time) & (time < holds.end)]
        process = self._cast.process
        holds = holds[(process[holds.thread] == process[thread]) & ((holds.thread != thread) == others)]
        self._locks.pinned[holds.lock] = True
        return tuple(self._held(holds[np.argsort(holds.start, kind="stable")]))

    @staticmethod
    def _held(holds: Rows) -> list[Held]:
        return [
            Held(thread, lock, site, start if seen else None, bool(flags & Flag.SHARED))
            for thread, lock, site, start, seen, flags in holds.tuples("thread lock site start seen flags")
        ]

    def _waiting(self, waits: Rows, step: Step) -> list[Waiting]:
        if not len(waits):
            return []
        holders = dict(step.open_holds.tuples("lock thread"))
        waits.timed = has(waits.flags, Flag.TRY) & (self._locks.kind[waits.lock] != Kind.GIL)
        return [
            Waiting(
                thread,
                lock,
                site,
                since=None if flags & ASSUMED else since,
                holder=optional(holders.get(lock, told)),
                holder_tid=arg or None,
                timed=timed,
                holds_gil=bool(flags & Flag.HOLDS_GIL),
            )
            for thread, lock, site, since, told, arg, timed, flags in waits.tuples(
                "thread lock site since told arg timed flags"
            )
        ]

    def _snapshot(self, snapshot: records.Snapshot) -> RunSnapshot:
        cast, origin = self._cast, self._cast.recording.header.start
        process, time = cast.processes[snapshot.process], snapshot.time - origin
        slots: dict[tuple[int, Kind], int] = {}

        def lock(key: int, kind: Kind) -> int:
            key = 0 if kind == Kind.IDLE else key
            if (key, kind) not in slots:
                slots[key, kind] = self._timeline.table.pin(process, key, kind, time)
            return slots[key, kind]

        def since(when: int | None) -> int | None:
            return None if when is None else when - origin

        def holder(native_id: int | None) -> int | None:
            return optional(cast.by_native_id(process, native_id))

        states = []
        uses: list[tuple[int, int, int, bool]] = []
        for state in snapshot.threads:
            if (thread := cast.threads.get(state.thread)) is None:
                continue
            site, waiting = cast.site(state.site), None
            holds = tuple(
                Held(thread, lock(hold.lock, hold.kind), cast.site(hold.site), since(hold.since), hold.shared)
                for hold in state.holds
            )
            uses += [(held.lock, thread, held.site, False) for held in holds]
            if wait := state.waits_for:
                waiting = Waiting(
                    thread,
                    lock(wait.lock, kind_of(wait, state, cast)),
                    site,
                    since(wait.since),
                    holder(wait.holder),
                    wait.holder,
                    wait.inferred,
                    wait.timed,
                    idle=state.state == "idle",
                    holds_gil=any(hold.kind == Kind.GIL for hold in state.holds),
                )
                uses.append((waiting.lock, thread, site, True))
                # A snapshot can read a name that no event has, such as that of a module's import lock.
                if (stack := cast.recording.sites.get(state.site)) and stack.variable:
                    self._locks.waited_at[waiting.lock] = site
            states.append(
                RunThreadState(
                    thread, state.state, site, state.syscall, waiting, holds, state.cpu_time, state.switches
                )
            )
        locks, threads, sites, waited = np.array(uses, np.int64).reshape(-1, 4).T
        self._timeline.table.note_users(locks, threads)
        self._timeline.table.note_sites(self._locks.waited_at, locks, sites * waited)
        self._timeline.table.note_sites(self._locks.taken_at, locks, sites * (1 - waited))
        gils = [
            RunGilState(lock(g.lock, Kind.GIL), holder(g.holder), g.holder, g.switch_number)
            for g in snapshot.gils
        ]
        return RunSnapshot(process, time, tuple(states), tuple(gils), snapshot.finalizing)
