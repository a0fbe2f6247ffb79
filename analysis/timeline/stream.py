"""The timeline of one recording: takes its events in batches, and gives the holds and waits in each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ...tracefile import records
from ...tracefile.arrays import join
from ...tracefile.events import ADDRESS_MASK, EVENT, ORDER, Flag, Type
from ...tracefile.kinds import Kind
from ...tracefile.recording import Recording, Table
from ..model import NOBODY
from .cast import Cast
from .holds import HOLD, Holds
from .locks import LockTable
from .quiet import quiet_holds
from .rows import Array, Rows, among, has, repeats, search, time_order
from .sleepers import Sleepers
from .waits import Waits
from .windows import Windows

BATCH = 1 << 17  # events: enough to drown the cost of the two thousand numpy calls in a step
_BLOCK = 4096  # rows that stay in the cache while each of their fields is read
_LONGEST = 1 << 53  # 104 days. A damaged time can't overflow a sum.
_PYTHON_LOCKS = Kind.PY_LOCK, Kind.PY_THREAD, Kind.PY_MUTEX


@dataclass(slots=True)
class Step:
    """What became known between `before` and `now`. Holds and waits keep their true starts."""

    before: int
    now: int
    events: Rows  # but for those of `quiet`
    quiet: Rows  # holds that bear on nothing else, and are not in `holds`. `site` is the recording's id.
    holds: Rows  # that ended
    open_holds: Rows
    waits: Rows  # pieces that ended
    open_waits: Rows
    snapshots: list[records.Snapshot]


def rebatched(batches: Iterable[Table]) -> Iterator[Table]:
    """Batches of half to twice BATCH events, bar the last."""
    parts: list[Table] = []
    count = 0
    for batch in batches:
        for part in np.array_split(batch, max(1, len(batch) // BATCH)):
            parts.append(part)
            count += len(part)
            if 2 * count >= BATCH:
                yield join(parts) if len(parts) > 1 else part
                parts, count = [], 0
    if count:
        yield join(parts)


def _columns(batch: Table) -> Rows:
    columns = {name: np.empty(len(batch), EVENT[name]) for name in EVENT.names or ()}
    columns["thread"] = np.empty(len(batch), np.int64)
    for start in range(0, len(batch), _BLOCK):
        block = batch[start : start + _BLOCK]
        for name, column in columns.items():
            column[start : start + _BLOCK] = block[name]
    return Rows(**columns)


class Timeline:
    """Times are from the recording's start, threads and sites are the Cast's numbers, and locks are slots."""

    def __init__(self, recording: Recording) -> None:
        # glibc gives freed arrays back to the kernel, and each batch then faults them in again, until it
        # has seen a block this large freed (M_MMAP_THRESHOLD in mallopt(3)).
        np.empty(31 << 20, np.uint8)
        self.recording = recording
        self.cast = Cast(recording)
        self.table = LockTable()
        self.locks = self.table.columns
        self.windows = Windows(self.cast)
        self.orders = Rows.empty("time lock site held held_site held_since thread row")
        self.recorded_orders: Table = np.empty(0, ORDER)  # which `row` indexes
        self.now = 0
        self.orphans = 0  # events of threads that have no record
        self._holds = Holds(self.cast, self.locks)
        self._waits = Waits(self.cast, self.locks)
        self._sleepers = Sleepers(self.cast, self.table)
        self.snapshots_taken = 0
        self._snapshots: list[records.Snapshot] = []

    def refresh(self, orders: Table) -> None:
        """Takes in the records that have come since the last call, and these further order rows."""
        self.cast.refresh()
        self.windows = Windows(self.cast)
        fresh = self.recording.snapshots[self.snapshots_taken :]
        self.snapshots_taken += len(fresh)
        self._snapshots += [snapshot for snapshot in fresh if snapshot.process in self.cast.processes]
        self._pin_holds(fresh)
        self._sleepers.add(fresh)
        self._take_orders(orders)

    def step(self, batch: Table | None = None, until: int = 0) -> Step:
        events, quiet = self._without_quiet(self._decode(np.empty(0, EVENT) if batch is None else batch))
        events.site, events.flags = self.cast.number_sites(events.site), events.flags.astype(np.int32)
        self._note_uses(events)
        before, now = self.now, max(self.now, until, int(events.time[-1]) if len(events) else 0)
        self.now = now
        holds, open_holds = self._holds.step(events, self.windows, now)
        events_and_sleepers = self._sleepers.woven_in(events, self.windows, before, now)
        self.cast.active[events.thread] = 1
        waits = self._with_holders(events_and_sleepers, holds, open_holds)
        waits, open_waits = self._waits.step(events_and_sleepers, waits, self.windows, now)
        waits = self._sleepers.confirmed(waits, ended=True)
        open_waits = self._sleepers.confirmed(open_waits, ended=False)
        np.add.at(self.locks.waited, waits.lock, waits.end - waits.start)
        due = now + self.recording.header.start
        snapshots = [snapshot for snapshot in self._snapshots if snapshot.time <= due]
        self._snapshots = [snapshot for snapshot in self._snapshots if snapshot.time > due]
        return Step(before, now, events, quiet, holds, open_holds, waits, open_waits, snapshots)

    def fold(self, busy: list[Array]) -> Array:
        """Folds the locks that neither the timeline nor `busy` needs, and returns each slot's heir."""
        processes = self.cast.processes
        named = [(processes[p], address) for p, address in self.recording.lock_names if p in processes]
        return self.table.fold([*busy, self._holds.carried.lock, self._waits.carried.lock], named)

    @property
    def carried(self) -> list[Rows]:
        """The tables that last from one step to the next, and that name threads, sites or locks."""
        return [self.orders, self._holds.carried, *self._waits.tables, self._sleepers.locks]

    def drop(self, ended: Array, dead: Array) -> None:
        """Lets go of threads. The masks say which have ended, and which of them with their process."""
        self.orders = self.orders[~dead[self.orders.thread]]
        self._holds.drop(ended, dead)
        self._waits.drop(ended)
        self._sleepers.drop(ended)

    def renumber(self, processes: Array, threads: Array, sites: Array) -> None:
        """Gives each number the new one at its index, or forgets it for NOBODY. Leaves `carried` alone."""
        self.cast.renumber(processes, threads, sites)
        self.table.renumber(processes, threads, sites)
        self._sleepers.renumber(threads)
        self._snapshots = [
            snapshot for snapshot in self._snapshots if snapshot.process in self.cast.processes
        ]
        self.windows = Windows(self.cast)

    def _pin_holds(self, snapshots: list[records.Snapshot]) -> None:
        """A hold has its lock's tag, and a wait only the address, by which it must find that lock."""
        for snapshot in snapshots:
            process, time = self.cast.processes.get(snapshot.process), snapshot.time
            for hold in (hold for state in snapshot.threads for hold in state.holds):
                if process is not None and hold.lock > ADDRESS_MASK:
                    self.table.pin(process, hold.lock, hold.kind, time - self.recording.header.start)

    def _decode(self, batch: Table) -> Rows:
        events = _columns(batch)
        events.thread = self.cast.number_threads(events.thread)
        events = events[events.thread >= 0]
        self.orphans += len(batch) - len(events)
        time, key, kind = events.time, events.lock, events.kind.copy()
        time -= self.recording.header.start
        if len(time) and (time[0] < self.now or time[-1] > _LONGEST or (time[1:] < time[:-1]).any()):
            np.maximum.accumulate(time.clip(self.now, _LONGEST), out=time)

        waits = np.flatnonzero(events.type == int(Type.WAIT))
        unsure = waits[among(kind[waits], Kind.FUTEX, *_PYTHON_LOCKS)]
        primitive = self.cast.primitives(events.site[unsure])
        joins = unsure[(primitive == Kind.IDLE) & (kind[unsure] != Kind.FUTEX)]
        bare = (kind[unsure] == Kind.FUTEX) & ~among(primitive, Kind.NONE, Kind.GIL)
        kind[unsure[bare]] = primitive[bare]
        kind[kind > int(max(Kind))] = Kind.FUTEX
        idle = kind == int(Kind.IDLE)
        # A WOKEN has no site to say what its futex is, and it needs no lock.
        needed = ((key != 0) & ~((events.type == int(Type.WOKEN)) & (kind == int(Kind.FUTEX)))) | idle
        needed[waits] = True
        key[idle] = 0
        process = self.cast.process.take(events.thread)
        if needed.any():  # the other events borrow a lock, which is faster than leaving them out
            others, lender = np.flatnonzero(~needed), needed.argmax()
            process[others], key[others], kind[others] = process[lender], key[lender], kind[lender]
            events.lock = self.table.number(process, key, kind, np.maximum(time, time[lender]))
            events.lock[others] = 0
        else:
            events.lock = np.zeros(len(events), np.int64)

        locks = self.locks
        flagged = events[has(events.flags, Flag.SIGNAL) & (events.kind != int(Kind.GIL))]
        # To wait for one's own mutex is a deadlock, not a signal.
        locks.signal[flagged.lock[(flagged.type == Type.RELEASE) | among(flagged.kind, *_PYTHON_LOCKS)]] = (
            True
        )
        locks.signal[events.lock[idle]] = locks.signal[events.lock[joins]] = True
        return events

    def _without_quiet(self, events: Rows) -> tuple[Rows, Rows]:
        take = release = np.empty(0, np.int64)
        if len(events) and not self._sleepers.unwoven:
            take, release = quiet_holds(events, self._waits.carried, self.locks, self.windows)
        quiet = events.only("lock thread site time")[take]
        quiet.start, quiet.end = quiet.time, events.time.take(release)
        kept = np.ones(len(events), bool)
        kept[take] = kept[release] = False
        return events[kept], quiet

    def _note_uses(self, events: Rows) -> None:
        for type, sites in (Type.ACQUIRE, self.locks.taken_at), (Type.WAIT, self.locks.waited_at):
            uses = events.only("lock thread site")[events.type == int(type)]
            self.table.note_users(uses.lock, uses.thread)
            self.table.note_sites(sites, uses.lock, uses.site)
        for number, when in events[events.type == int(Type.THREAD_START)].tuples("thread time"):
            self.cast.started(number, when)
        exits = events[events.type == int(Type.THREAD_EXIT)]
        self.cast.exited[exits.thread] = exits.time

    def _with_holders(self, events: Rows, holds: Rows, open_holds: Rows) -> Rows:
        """The WAITs, each with the holder that it names, else the one that the holds show."""
        waits = events.only("time thread lock site kind flags arg")[events.type == int(Type.WAIT)]
        waits.since = waits.time
        waits.told = self.cast.by_native_ids(self.cast.process[waits.thread], waits.arg)
        waits.told[waits.told == waits.thread] = NOBODY
        waits.holder, waits.holder_site = waits.told.copy(), np.zeros(len(waits), np.int64)
        asking = np.flatnonzero((waits.told == NOBODY) | (waits.kind != int(Kind.GIL)))
        asking = asking[~self.locks.signal[waits.lock[asking]]]
        open_holds = open_holds.only(HOLD)[time_order(open_holds.lock, -open_holds.start)]
        open_holds = open_holds[~repeats(open_holds.lock)]
        open_holds.end = open_holds.end + 1
        for spans in open_holds, holds:
            if len(spans) and len(asking):
                lock, time, told = waits.lock[asking], waits.time[asking], waits.told[asking]
                found = spans[search(spans.lock, spans.end, lock, time, "right").clip(max=len(spans) - 1)]
                hit = (found.lock == lock) & (found.start <= time) & (time < found.end)
                hit &= ((told == NOBODY) | (told == found.thread)) & (found.thread != waits.thread[asking])
                waits.holder[asking[hit]], waits.holder_site[asking[hit]] = found.thread[hit], found.site[hit]
        return waits

    def _take_orders(self, orders: Table) -> None:
        row = len(self.recorded_orders) + np.arange(len(orders))
        self.recorded_orders = np.concatenate((self.recorded_orders, orders))
        thread = self.cast.number_threads(orders["thread"])
        orders, row, thread = orders[thread >= 0], row[thread >= 0], thread[thread >= 0]
        origin, process = self.recording.header.start, self.cast.process[thread]
        rows = Rows(
            time=orders["time"] - origin, held_since=orders["held_since"] - origin, thread=thread, row=row
        )
        for lock, kind, site in ("lock", "kind", "site"), ("held", "held_kind", "held_site"):
            kinds = np.where(orders[kind] > max(Kind), int(Kind.FUTEX), orders[kind])
            slots = self.table.number(process, orders[lock], kinds, rows.time)
            self.locks.pinned[slots] = True
            self.table.note_users(slots, thread)
            setattr(rows, lock, slots)
            setattr(rows, site, self.cast.number_sites(orders[site]))
        self.orders += rows
