"""What a flight recorder retains from before a cut, since later events and findings depend on it.

That is the live processes and threads, the holds and waits that are still open, the lock order, and the
stacks (see retained_sites.py). Everything here is bounded. Where a bound drops something that might be
needed, a Gap says so.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import numpy as np

from . import arrays, columns, fields, orders
from .arrays import Column, digest, last_of_each
from .chunks import Payload
from .events import ADDRESS_MASK, EVENT, ORDER, Flag, Type
from .holds import open_takes
from .kinds import Kind
from .levels import Level
from .orders import MAX_ORDERS
from .recording import Table
from .records import (
    Coverage,
    Gap,
    LockName,
    Process,
    Record,
    Snapshot,
    TaskSnapshot,
    TaskWaits,
    Thread,
    sites_of_tasks,
)
from .retained_sites import RetainedSites

MAX_OPEN_EVENTS = 1 << 16
# The processes that ended last keep their lock order, with or without a cycle.
_ENDED_PROCESSES_KEPT_WHOLE = 16

# Events that happen once, and that hold true from then on.
_MILESTONES = (Type.THREAD_EXIT, Type.FINALIZE, Type.GIL_ENABLED)


class RetainedState:
    """Is given all that is written, and at each cut yields the chunks that the next file starts with."""

    def __init__(self) -> None:
        self.now = 0  # the latest time that was seen
        self.sites = RetainedSites()
        self._processes: dict[int, Process] = {}
        self._threads: dict[int, Thread] = {}
        self._names: dict[tuple[int, int], LockName] = {}
        self._windows: dict[tuple[int, Level], Coverage] = {}  # the latest of each level
        self._gaps: list[Gap] = []
        self._dropped: dict[str, Gap] = {}
        # A deadlock is a cycle that two snapshots agree on.
        self._snapshots: dict[int, deque[Snapshot]] = defaultdict(lambda: deque(maxlen=2))
        self._task_snapshots: dict[int, TaskSnapshot] = {}  # the latest, by process
        self._last_dropped = -1  # the highest id of a thread that was dropped
        self._open: Table = np.empty(0, EVENT)
        self._orders: Table = np.empty(0, ORDER)
        self._signals: Table = np.empty(0, EVENT)  # the latest uses of locks as signals
        self._last_cut = 0

    def has_forgotten(self, record: Record) -> bool:
        """Returns whether this is a late record of a thread that was dropped, which must not come back."""
        # Ids are given in order.
        return (
            isinstance(record, Thread) and record.id <= self._last_dropped and record.id not in self._threads
        )

    def add_records(self, records: Iterable[Record]) -> None:
        for record in records:
            match record:
                case Process():
                    self._processes[record.id] = record
                case Thread():
                    self._threads[record.id] = record
                case LockName():
                    self._names[record.process, record.address] = record
                case Coverage():
                    known = self._windows.get((record.process, record.level))
                    if not known or record.start >= known.start:
                        self._windows[record.process, record.level] = record
                    self.now = max(self.now, record.end)
                case Gap():
                    self._gaps.append(record)
                case Snapshot():
                    self._snapshots[record.process].append(record)
                    self.sites.note_use(record.process, _sites_of(record))
                    self.now = max(self.now, record.time)
                case TaskSnapshot():
                    self._task_snapshots[record.process] = record
                    self.sites.note_use(record.process, sites_of_tasks(record))
                case TaskWaits():
                    self.sites.note_use(record.process, sites_of_tasks(record))

    def add_events(self, events: Table) -> None:
        self.now = max(self.now, int(events["time"][-1]))
        self._note_users(events["thread"], events["site"])
        signals = events[events["flags"] & int(Flag.SIGNAL) != 0]
        if len(signals):
            signals = arrays.join([self._signals, signals])
            self._signals = signals[last_of_each(signals["thread"], signals["lock"])[-MAX_OPEN_EVENTS:]]
        self._open = self._still_open(arrays.join([self._open, events]))
        if len(self._open) > MAX_OPEN_EVENTS:
            self._note_gap("open holds", int(self._open["time"][-MAX_OPEN_EVENTS - 1]))
            self._open = self._open[-MAX_OPEN_EVENTS:]

    def add_orders(self, rows: Table) -> None:
        self._note_users(rows["thread"], rows["site"])
        self._note_users(rows["thread"], rows["held_site"])
        self._orders = np.concatenate([self._orders, rows])
        if len(self._orders) > 2 * MAX_ORDERS:
            self._trim_orders()

    def cut(self, time: int) -> Iterator[Payload]:
        """Forgets what is no longer needed, and yields the rest: the start of a file kept from `time`."""
        # Records trail events, so a thing that has ended is remembered for one more round.
        previous_cut, self._last_cut = self._last_cut, time
        live = {p.id for p in self._processes.values() if p.end is None or p.end >= previous_cut}
        self._forget_signals(previous_cut)
        self._trim_orders()
        self._trim_open(live)
        self._gaps = [gap for gap in self._gaps if gap.end >= time and gap.process in (None, *live)]
        self._windows = {key: window for key, window in self._windows.items() if window.process in live}
        for process in self._snapshots.keys() - live:
            del self._snapshots[process]
        self._task_snapshots = {id: each for id, each in self._task_snapshots.items() if id in live}
        snapshots = [snapshot for pair in self._snapshots.values() for snapshot in pair]
        self._trim_sites(live)
        self._trim_threads(live, snapshots, previous_cut)
        self._trim_processes(live)

        yield from self.sites.payloads()
        named: list[Record] = [*self._processes.values(), *self._threads.values(), *self._names.values()]
        yield from fields.pack_records([*named, *self._gaps, *self._dropped.values()])
        yield from columns.pack_events(self._open, retained=True)
        yield from columns.pack_orders(self._orders)
        yield from fields.pack_records([*self._windows.values(), *snapshots, *self._task_snapshots.values()])

    def _note_gap(self, what: str, until: int) -> None:
        until = max(until, self._dropped[what].end if what in self._dropped else 0)
        self._dropped[what] = Gap(
            None, f"the flight recorder had too many {what}, and dropped some", until, until
        )

    def _note_users(self, threads: Column, sites: Column) -> None:
        rows = last_of_each(threads, sites)
        threads, sites = threads[rows], sites[rows]
        processes = self._processes_of(threads)
        for process in arrays.distinct(processes[processes >= 0]).tolist():
            self.sites.note_use(process, arrays.distinct(sites[processes == process]).tolist())
        for thread, site in zip(threads[processes < 0].tolist(), sites[processes < 0].tolist(), strict=True):
            self.sites.note_use_by_unknown_thread(thread, site)

    def _processes_of(self, threads: Column) -> Column:
        """Returns each thread's process, or -1 if its record has not come."""
        ids = arrays.distinct(threads)
        processes = [self._threads[t].process if t in self._threads else -1 for t in ids.tolist()]
        return np.array(processes, np.int64)[np.searchsorted(ids, threads)]

    def _still_open(self, events: Table) -> Table:
        """Returns the ACQUIREs, WAITs and LABELs that nothing has ended, and the milestones."""
        types, threads, locks, flags = (events[name].copy() for name in ("type", "thread", "lock", "flags"))

        def last(rows: Column, *keys: Column) -> Column:
            return rows[last_of_each(*(key.take(rows) for key in keys))]

        def of(*wanted: Type) -> Column:
            table = np.zeros(256, bool)
            table[list(wanted)] = True
            return np.flatnonzero(table.take(types))

        takes, changes = open_takes(types, threads, locks, flags, self._processes_of)
        waits = last(of(Type.WAIT, Type.WOKEN, Type.THREAD_EXIT), threads)
        waits = last(np.sort(np.append(waits[types[waits] == Type.WAIT], changes)), threads, locks)
        waits = waits[types[waits] == Type.WAIT]

        milestones = last(of(*_MILESTONES), threads, types)
        labels = last(of(Type.LABEL, Type.THREAD_EXIT), threads)
        labels = labels[(types[labels] == Type.LABEL) & (events["site"][labels] != 0)]
        kept: Table = events[np.sort(np.concatenate([waits, takes, milestones, labels]))]
        return kept

    def _forget_signals(self, previous_cut: int) -> None:
        """Drops the order rows of locks used as signals, which would pass for mutexes after the cut."""
        owners, locks = self._processes_of(self._signals["thread"]), self._signals["lock"]
        signals = digest([owners, locks])
        processes = self._processes_of(self._orders["thread"])
        wanted, held = (
            np.isin(digest([processes, self._orders[name]]), signals) for name in ("lock", "held")
        )
        self._orders = self._orders[~(wanted | held)]
        # No order row can come any more for a lock whose address has gone to another.
        latest = np.zeros(len(locks), bool)
        latest[last_of_each(owners, locks & np.uint64(ADDRESS_MASK))] = True
        self._signals = self._signals[(latest & (owners >= 0)) | (self._signals["time"] >= previous_cut)]

    def _trim_open(self, live: set[int]) -> None:
        events = self._open
        processes = self._processes_of(events["thread"])
        stateful = ~np.isin(events["type"], _MILESTONES)
        holds = events["type"] == Type.ACQUIRE
        # An exit stays as long as its thread's record does.
        keep = np.isin(processes, [-1, *live]) | (events["type"] == Type.THREAD_EXIT)
        losses: dict[int | None, int] = {}
        for gap in self._gaps:
            if gap.lost:
                losses[gap.process] = max(gap.end, losses.get(gap.process, 0))
        for process, end in losses.items():  # the release may have been among the lost
            keep &= ~(
                stateful & (events["time"] <= end) & (True if process is None else processes == process)
            )
        gil = events["kind"] == Kind.GIL
        # The release may also have come between two windows.
        for process in arrays.distinct(processes[holds]).tolist():
            windows = [self._windows.get((process, level)) for level in (Level.GIL, Level.LOCKS)]
            if starts := [window.start for window in windows if window]:
                keep &= ~(
                    holds & (processes == process) & (events["time"] < np.where(gil, min(starts), starts[-1]))
                )
        self._open = events[keep]

    def _trim_orders(self) -> None:
        """Keeps what a cycle may need. Past the bound, ended processes' rows go, then the oldest."""
        rows = self._orders[np.lexsort((self._orders["thread"], self._orders["time"]))]
        rows = rows[orders.without_repeats(rows, self._processes_of(rows["thread"]))]
        processes = self._processes_of(rows["thread"])
        ends = sorted((p.end, p.id) for p in self._processes.values() if p.end is not None)
        ended = [process for _, process in ends]
        # An ended process gets no more edges, so only the cycles that it has can matter.
        keep = ~np.isin(processes, ended[:-_ENDED_PROCESSES_KEPT_WHOLE])
        keep[~keep] = orders.near_cycles(rows[~keep], processes[~keep])
        rows, processes = rows[keep], processes[keep]
        fits = orders.within_limit(rows, MAX_ORDERS, np.isin(processes, ended))
        if not fits.all():
            self._note_gap("lock orders", int(rows["time"][~fits].max()))
        self._orders = rows[fits]

    def _trim_threads(self, live: set[int], snapshots: list[Snapshot], previous_cut: int) -> None:
        exits = self._open["type"] == Type.THREAD_EXIT
        gone = set(self._open["thread"][exits & (self._open["time"] < previous_cut)].tolist())
        needed = {*self._open["thread"][~exits].tolist(), *self._orders["thread"].tolist()}
        needed.update(state.thread for snapshot in snapshots for state in snapshot.threads)
        for thread in list(self._threads.values()):
            process = self._processes.get(thread.process)
            if process is None or thread.id in needed:
                continue
            # A main thread that has exited stays in /proc as a zombie, so a snapshot may yet name it.
            if process.id not in live or (thread.id in gone and thread.tid != process.pid):
                del self._threads[thread.id]
                self._last_dropped = max(self._last_dropped, thread.id)
        self._open = self._open[~exits | np.isin(self._open["thread"], list(self._threads))]

    def _trim_processes(self, live: set[int]) -> None:
        needed = live | {thread.process for thread in self._threads.values()}
        ended = self._processes.keys() - needed
        self._names = {key: name for key, name in self._names.items() if name.process not in ended}
        kept = needed | {self._processes[process].parent for process in live}
        self._processes = {
            process.id: process if process.parent in kept else dataclasses.replace(process, parent=None)
            for process in self._processes.values()
            if process.id in kept
        }

    def _trim_sites(self, live: set[int]) -> None:
        in_orders = {*self._orders["site"].tolist(), *self._orders["held_site"].tolist()}
        in_open_events = set(self._open["site"].tolist())
        self.sites.end_processes(self._processes.keys() - live, self._threads)
        if not self.sites.trim(needed=in_orders, preferred=in_open_events):
            self._note_gap("stacks", self.now)


def _sites_of(snapshot: Snapshot) -> Iterator[int]:
    for state in snapshot.threads:
        yield state.site
        yield from (hold.site for hold in state.holds)
