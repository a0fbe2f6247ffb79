"""What a flight recorder must carry over a cut, since later events and findings depend on it.

Everything here is bounded. Where a bound drops something that might be needed, a Gap says so.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import numpy as np

from . import columns, fields
from .chunks import Parts, Payload
from .events import EVENT, ORDER, Flag, Kind, Type
from .recording import Table
from .records import Coverage, Gap, Level, LockName, Process, Record, Snapshot, Thread

MAX_OPEN = 1 << 16
MAX_ORDERS = 1 << 16
MAX_SITE_BYTES = 32 << 20  # compressed
_REPACKS = 4  # chunks of sites at each cut, to keep it short

_MARKS = (Type.THREAD_EXIT, Type.FINALIZE, Type.GIL_ENABLED)
_EDGE = ("lock", "site", "held", "held_site", "birth", "held_birth", "thread", "flags", "held_flags")


class Carry:
    def __init__(self) -> None:
        self.now = 0
        self._processes: dict[int, Process] = {}
        self._threads: dict[int, Thread] = {}
        self._names: dict[tuple[int, int], LockName] = {}
        self._windows: dict[tuple[int, Level], Coverage] = {}  # the latest of each level
        self._gaps: list[Gap] = []
        self._dropped: dict[str, Gap] = {}
        # A deadlock is a cycle that two snapshots agree on.
        self._snapshots: dict[int, deque[Snapshot]] = defaultdict(lambda: deque(maxlen=2))
        self._sites: list[tuple[list[int], Payload]] = []
        self._users: dict[int, set[int]] = defaultdict(set)  # the sites that a thread has used
        self._process_sites: dict[int, set[int]] = defaultdict(set)
        self._orphans: set[int] = set()  # sites whose users have ended
        self._open: Table = np.empty(0, EVENT)
        self._orders: Table = np.empty(0, ORDER)
        self._last_cut = 0

    def add_sites(self, ids: list[int], payload: Payload) -> None:
        self._sites.append((ids, payload))
        self._orphans.difference_update(ids)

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
                    self._process_sites[record.process].update(_sites_of(record))
                    self.now = max(self.now, record.time)

    def add_events(self, events: Table) -> None:
        self.now = max(self.now, int(events["time"][-1]))
        self._note_users(events["thread"], events["site"])
        self._open = self._still_open(columns.join([self._open, events]))
        if len(self._open) > MAX_OPEN:
            self._drop("open holds", int(self._open["time"][-MAX_OPEN - 1]))
            self._open = self._open[-MAX_OPEN:]

    def add_orders(self, orders: Table) -> None:
        self._note_users(orders["thread"], orders["site"])
        self._note_users(orders["thread"], orders["held_site"])
        self._orders = np.concatenate([self._orders, orders])
        if len(self._orders) > 2 * MAX_ORDERS:
            self._trim_orders()

    def cut(self, time: int) -> Iterator[Payload]:
        """Forgets what is no longer needed, and yields the rest, to begin a file that is whole from `time`."""
        # Records trail events, so a thing that has ended is remembered for one more round.
        settled, self._last_cut = self._last_cut, time
        live = {p.id for p in self._processes.values() if p.end is None or p.end >= settled}
        self._trim_orders()
        self._trim_open(live)
        self._gaps = [gap for gap in self._gaps if gap.end >= time and gap.process in (None, *live)]
        self._windows = {key: window for key, window in self._windows.items() if window.process in live}
        for process in self._snapshots.keys() - live:
            del self._snapshots[process]
        snapshots = [snapshot for pair in self._snapshots.values() for snapshot in pair]
        self._trim_sites(live)
        self._trim_threads(live, snapshots, settled)
        self._trim_processes(live)

        yield from (payload for _, payload in self._sites)
        named = (*self._processes.values(), *self._threads.values(), *self._names.values())
        yield from fields.pack_records([*named, *self._gaps, *self._dropped.values()])
        yield from columns.pack_events(self._open, carried=True)
        yield from columns.pack_orders(self._orders)
        yield from fields.pack_records([*self._windows.values(), *snapshots])

    def _drop(self, what: str, until: int) -> None:
        until = max(until, self._dropped[what].end if what in self._dropped else 0)
        self._dropped[what] = Gap(
            None, f"the flight recorder had too many {what}, and dropped some", until, until
        )

    def _note_users(self, threads: columns.Column, sites: columns.Column) -> None:
        rows = np.flatnonzero(sites)
        rows = rows[_last_of_each(threads[rows], sites[rows])]
        for thread, site in zip(threads[rows].tolist(), sites[rows].tolist(), strict=True):
            known = self._threads.get(thread)
            (self._process_sites[known.process] if known else self._users[thread]).add(site)

    def _homes(self, threads: columns.Column) -> columns.Column:
        """Each thread's process, or -1 if its record has not come."""
        homes = [self._threads[t].process if t in self._threads else -1 for t in threads.tolist()]
        return np.array(homes, np.int64)

    def _still_open(self, events: Table) -> Table:
        """The ACQUIREs and WAITs that nothing has ended, and the marks."""
        types, threads, locks, flags = (
            events["type"].copy(),
            events["thread"],
            events["lock"],
            events["flags"],
        )

        def last(wanted: columns.Column, *keys: columns.Column) -> columns.Column:
            rows = np.flatnonzero(wanted)
            return rows[_last_of_each(*(key[rows] for key in keys))]

        def keyed(rows: columns.Column, owners: columns.Column) -> dict[tuple[int, int], int]:
            return dict(
                zip(zip(owners.tolist(), locks[rows].tolist(), strict=True), rows.tolist(), strict=True)
            )

        acquires, releases = types == Type.ACQUIRE, types == Type.RELEASE
        changes = last(acquires | releases, threads, locks)
        holds = changes[acquires[changes]]
        waits = last((types == Type.WAIT) | (types == Type.WOKEN) | (types == Type.THREAD_EXIT), threads)
        waits = waits[types[waits] == Type.WAIT]
        rows = changes[np.isin(locks[changes], locks[waits])]
        granted = keyed(rows, threads[rows])
        keep = [row for key, row in keyed(waits, threads[waits]).items() if granted.get(key, -1) < row]

        # Another thread ends a hold by releasing the lock for its holder, or by having it for certain.
        takes = acquires & (flags & int(Flag.PENDING | Flag.SHARED) == 0)
        frees = (releases & (flags & int(Flag.SIGNAL) != 0)) | (types == Type.REINIT)
        rows = last((takes | frees) & np.isin(locks, locks[holds]), threads, locks)
        ended = keyed(rows, self._homes(threads[rows]))
        for row, home in zip(holds.tolist(), self._homes(threads[holds]).tolist(), strict=True):
            if flags[row] & int(Flag.PENDING) or ended.get((home, int(locks[row])), -1) <= row:
                keep.append(row)
        keep += last(np.isin(types, _MARKS), threads, types).tolist()
        return events[sorted(keep)]

    def _trim_open(self, live: set[int]) -> None:
        events = self._open
        homes = self._homes(events["thread"])
        stateful = ~np.isin(events["type"], _MARKS)
        holds = events["type"] == Type.ACQUIRE
        # An exit stays as long as its thread's record does.
        keep = np.isin(homes, [-1, *live]) | (events["type"] == Type.THREAD_EXIT)
        losses: dict[int | None, int] = {}
        for gap in self._gaps:
            if gap.lost:
                losses[gap.process] = max(gap.end, losses.get(gap.process, 0))
        for process, end in losses.items():  # the release may have been among the lost
            keep &= ~(stateful & (events["time"] <= end) & (True if process is None else homes == process))
        starts: dict[int, int] = {}
        for (process, level), window in self._windows.items():
            if level > Level.WAITS:
                starts[process] = min(window.start, starts.get(process, window.start))
        for row in np.flatnonzero(holds).tolist():  # or have come between two windows
            locks = self._windows.get((homes[row], Level.LOCKS))
            gil = events["kind"][row] == Kind.GIL
            start = locks.start if locks and not gil else starts.get(homes[row], 0)
            keep[row] &= events["time"][row] >= start
        self._open = events[keep]

    def _trim_orders(self) -> None:
        """Keeps the latest of equal requests. Beyond the bound, ended processes' go first, then the oldest."""
        orders = self._orders[np.lexsort((self._orders["thread"], self._orders["time"]))]
        if not len(orders):
            return
        first = np.ones(len(orders), bool)
        first[1:] = (orders["time"][1:] != orders["time"][:-1]) | (
            orders["thread"][1:] != orders["thread"][:-1]
        )
        starts, request = np.flatnonzero(first), first.cumsum() - 1
        digests = np.zeros(len(orders), np.uint64)
        for name in _EDGE:
            digests = (digests ^ orders[name]) * np.uint64(0x9E3779B97F4A7C15)
            digests ^= digests >> np.uint64(29)
        keep = _last_of_each(np.add.reduceat(digests, starts))
        sizes = np.bincount(request)[keep]
        if sizes.sum() > MAX_ORDERS:
            ended = [process.id for process in self._processes.values() if process.end is not None]
            live = ~np.isin(self._homes(orders["thread"][starts[keep]]), ended)
            best = np.lexsort((keep, live))[::-1]
            fits = sizes[best].cumsum() <= MAX_ORDERS
            self._drop("lock orders", int(orders["time"][starts[keep[best[~fits]]]].max()))
            keep = keep[best[fits]]
        self._orders = orders[np.isin(request, keep)]

    def _trim_threads(self, live: set[int], snapshots: list[Snapshot], settled: int) -> None:
        exits = self._open["type"] == Type.THREAD_EXIT
        gone = set(self._open["thread"][exits & (self._open["time"] < settled)].tolist())
        needed = {*self._open["thread"][~exits].tolist(), *self._orders["thread"].tolist()}
        needed.update(state.thread for snapshot in snapshots for state in snapshot.threads)
        for thread in list(self._threads.values()):
            process = self._processes.get(thread.process)
            if process is None or thread.id in needed:
                continue
            # A main thread that has exited stays in /proc as a zombie, so a snapshot may yet name it.
            if process.id not in live or (thread.id in gone and thread.tid != process.pid):
                del self._threads[thread.id]
        self._open = self._open[~exits | np.isin(self._open["thread"], list(self._threads))]

    def _trim_processes(self, live: set[int]) -> None:
        needed = live | {thread.process for thread in self._threads.values()}
        self._names = {key: name for key, name in self._names.items() if name.process in needed}
        kept = needed | {self._processes[process].parent for process in live}
        self._processes = {
            process.id: process if process.parent in kept else dataclasses.replace(process, parent=None)
            for process in self._processes.values()
            if process.id in kept
        }

    def _trim_sites(self, live: set[int]) -> None:
        """The kernel sends a Site once, so it goes only when each process that used it has ended."""
        for thread in self._users.keys() & self._threads.keys():
            self._process_sites[self._threads[thread].process] |= self._users.pop(thread)
        for process in (self._process_sites.keys() & self._processes.keys()) - live:
            self._orphans |= self._process_sites.pop(process)
        self._orphans.difference_update(*self._process_sites.values(), *self._users.values())
        ordered = {*self._orders["site"].tolist(), *self._orders["held_site"].tolist()}
        unwanted = self._orphans - ordered
        kept: list[tuple[list[int], Payload]] = []
        repacks = _REPACKS
        for ids, payload in reversed(self._sites):
            wanted = set(ids) - unwanted
            unwanted.update(ids)  # an older Site with the same id is replaced
            if wanted and 2 * len(wanted) <= len(ids) and repacks:
                repacks -= 1
                sites = {site.id: site for site in fields.read_sites(Parts(payload.data).summary(), {})}
                kept += fields.pack_sites([site for site in sites.values() if site.id in wanted])
            elif wanted:
                kept.append((ids, payload))
        kept.reverse()
        excess = sum(len(payload.data) for _, payload in kept) - MAX_SITE_BYTES
        if excess > 0:
            self._drop("stacks", self.now)
            used = ordered.union(self._open["site"].tolist())
            victims = set()
            for index in sorted(range(len(kept)), key=lambda index: not used.isdisjoint(kept[index][0])):
                if excess > 0:
                    excess -= len(kept[index][1].data)
                    victims.add(index)
            kept = [entry for index, entry in enumerate(kept) if index not in victims]
        self._sites = kept
        stored = {site for ids, _ in kept for site in ids}
        self._orphans &= stored
        for sites_used in (*self._process_sites.values(), *self._users.values()):
            sites_used &= stored


def _sites_of(snapshot: Snapshot) -> Iterator[int]:
    for state in snapshot.threads:
        yield state.site
        yield from (hold.site for hold in state.holds)


def _last_of_each(*keys: columns.Column) -> columns.Column:
    """The index of the last row with each combination of the keys, in order."""
    group = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        values, indexes = columns.factorize(key.astype(np.uint64))
        group = group * len(values) + indexes
    values, indexes = columns.factorize(group.astype(np.uint64))
    last = np.zeros(len(values), np.intp)
    last[indexes] = np.arange(len(indexes))  # of repeated indexes, numpy assigns the last
    return np.sort(last)
