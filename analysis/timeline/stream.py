"""The timeline of one recording: takes its events in batches, and gives the holds and waits in each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ...tracefile import records
from ...tracefile.arrays import join
from ...tracefile.events import ADDRESS_MASK, EVENT, ORDER, Flag, Type
from ...tracefile.idle import is_idle, kind_of_wait
from ...tracefile.kinds import Kind
from ...tracefile.recording import Recording, Table
from ..model import NOBODY
from .arrays import Array, has, repeats, search, time_order
from .earlier_holds import earlier_holds, note_gil_events
from .earlier_waits import EarlierWaits
from .holds import HoldPairer
from .locks import LockTable
from .numbering import Numbering
from .renumbering import Renumbering
from .rows import tuples
from .stretches import Stretches
from .tables import Events, Holds, OrderRows, SpansWithSites, WaitEvents, WaitPieces
from .uncontended import uncontended_holds
from .waits import WaitJoiner

BATCH_EVENTS = 1 << 17  # This many outweigh the cost of the two thousand numpy calls in a step.
_BLOCK_EVENTS = 4096  # This many stay in the cache while each of their fields is read.
_MAX_TIME_NS = 1 << 53  # This is 104 days. With it, a damaged time can't overflow a sum.

# These are the rules of tracefile/idle.py as tables, by the reported kind and the kind in the stack.
_KIND_OF_WAIT = np.array(
    [[kind_of_wait(reported, in_stack) for in_stack in Kind] for reported in Kind], np.uint8
)
_IS_IDLE = np.array([[is_idle(reported, in_stack) for in_stack in Kind] for reported in Kind])
_STACK_MATTERS = _IS_IDLE[:, Kind.IDLE] != _IS_IDLE[:, Kind.NONE]  # by the reported kind


@dataclass(slots=True, kw_only=True)
class Step:
    """What became known between `before` and `now`. Holds and waits keep their true starts."""

    before: int
    now: int
    events: Events  # without those of `uncontended`
    uncontended: SpansWithSites  # holds that are not in `holds`. Their `site` is the recording's id.
    holds: Holds  # those that ended
    open_holds: Holds
    waits: WaitPieces  # those on a futex that ended
    open_waits: WaitPieces
    sleeps: WaitPieces  # those in any other call that ended
    open_sleeps: WaitPieces
    snapshots: list[records.Snapshot]


def rebatched(batches: Iterable[Table]) -> Iterator[Table]:
    """Yields the same events in batches of half to twice BATCH_EVENTS. The last may be smaller."""
    parts: list[Table] = []
    count = 0
    for batch in batches:
        for part in np.array_split(batch, max(1, len(batch) // BATCH_EVENTS)):
            parts.append(part)
            count += len(part)
            if 2 * count >= BATCH_EVENTS:
                yield join(parts) if len(parts) > 1 else part
                parts, count = [], 0
    if count:
        yield join(parts)


def _columns(batch: Table) -> Events:
    columns = {name: np.empty(len(batch), EVENT[name]) for name in EVENT.names or ()}
    columns["thread"] = np.empty(len(batch), np.int64)
    for start in range(0, len(batch), _BLOCK_EVENTS):
        block = batch[start : start + _BLOCK_EVENTS]
        for name, column in columns.items():
            column[start : start + _BLOCK_EVENTS] = block[name]
    return Events(**columns)


def _futexes_apart(waits: WaitPieces) -> tuple[WaitPieces, WaitPieces]:
    """Returns the waits on futexes, and the others."""
    is_other = has(waits.flags, Flag.NO_FUTEX)
    return waits[~is_other], waits[is_other]


class Timeline:
    """Call `refresh` when the recording has new records, and `step` for each batch of its events."""

    def __init__(self, recording: Recording) -> None:
        # glibc gives freed arrays back to the kernel, and each batch then faults them in again, until it
        # has seen a block this large freed (M_MMAP_THRESHOLD in mallopt(3)).
        np.empty(31 << 20, np.uint8)
        self.recording = recording
        self.numbering = Numbering(recording)
        self.lock_table = LockTable()
        self.locks = self.lock_table.columns
        self.stretches = Stretches(self.numbering)
        self.orders = OrderRows.empty()
        self.recorded_orders: Table = np.empty(0, ORDER)  # which `row` indexes
        self.now = 0
        self.events_without_thread = 0
        self._holds = HoldPairer(self.numbering, self.locks)
        self._waits = WaitJoiner(self.numbering)
        self._earlier_waits = EarlierWaits(self.numbering, self.lock_table)
        self.snapshots_taken = 0
        self._snapshots: list[records.Snapshot] = []

    def refresh(self, orders: Table) -> None:
        """Takes in the records that have come since the last call, and these further order rows."""
        self.numbering.refresh()
        self.stretches = Stretches(self.numbering)
        fresh = self.recording.snapshots[self.snapshots_taken :]
        self.snapshots_taken += len(fresh)
        self._snapshots += [snapshot for snapshot in fresh if snapshot.process in self.numbering.processes]
        self._pin_holds(fresh)
        self._earlier_waits.add(fresh)
        self._take_orders(orders)

    def step(self, batch: Table | None = None, until: int = 0) -> Step:
        """Takes the next batch of events, or else only moves the time on to `until`."""
        events = self._decode(np.empty(0, EVENT) if batch is None else batch)
        note_gil_events(events, self.lock_table)
        events, uncontended = self._split_off_uncontended(events)
        events.site, events.flags = self.numbering.number_sites(events.site), events.flags.astype(np.int32)
        self._note_uses(events)
        before, now = self.now, max(self.now, until, int(events.time[-1]) if len(events) else 0)
        self.now = now
        due = now + self.recording.header.start
        snapshots = [snapshot for snapshot in self._snapshots if snapshot.time <= due]
        self._snapshots = [snapshot for snapshot in self._snapshots if snapshot.time > due]
        earlier = earlier_holds(snapshots, self.numbering, self.lock_table, self.stretches)
        holds, open_holds = self._holds.step(
            events if earlier is None else earlier + events, self.stretches, now
        )
        all_events = self._earlier_waits.put_before(events, self.stretches, before, now)
        self.numbering.has_events[events.thread] = 1
        calls = self._with_holders(all_events, holds, open_holds)
        waits, open_waits = self._waits.step(all_events, calls, self.stretches, now)
        waits = self._earlier_waits.confirmed(waits, ended=True)
        open_waits = self._earlier_waits.confirmed(open_waits, ended=False)
        (waits, sleeps), (open_waits, open_sleeps) = _futexes_apart(waits), _futexes_apart(open_waits)
        np.add.at(self.locks.rough_wait_ns, waits.lock, waits.end - waits.start)
        return Step(
            before=before,
            now=now,
            events=events,
            uncontended=uncontended,
            holds=holds,
            open_holds=open_holds,
            waits=waits,
            open_waits=open_waits,
            sleeps=sleeps,
            open_sleeps=open_sleeps,
            snapshots=snapshots,
        )

    def waits_for_work(self, lock: Array, thread: Array, site: Array, assumed: Array) -> Array:
        """Returns whether each wait is idle. A wait for a lock never is, and any other is if nothing says."""
        result: Array = self.locks.signal[lock]
        if self.recording.header.tells_purposes:
            is_working = self.numbering.are_working(site)
            rows = np.flatnonzero(assumed)
            is_working[rows] = [self._earlier_waits.is_working(each) for each in thread[rows].tolist()]
            result &= ~is_working
        return result

    def assumed_need(self, thread: int) -> records.Need | None:
        """Returns what a thread was waiting for when the watching began, if that is no lock."""
        return self._earlier_waits.need(thread)

    def group_locks(self, busy: list[Array]) -> Array:
        """Groups the locks that neither the timeline nor `busy` needs, and returns each lock's new number."""
        processes = self.numbering.processes
        named = [(processes[p], address) for p, address in self.recording.lock_names if p in processes]
        return self.lock_table.group([*busy, self._holds.unfinished.lock, self._waits.unfinished.lock], named)

    def drop(self, ended: Array, dead: Array) -> None:
        """Lets go of threads. The masks say which have ended, and which of them with their process."""
        self.orders = self.orders[~dead[self.orders.thread]]
        self._holds.drop(ended, dead)
        self._waits.drop(ended)
        self._earlier_waits.drop(ended)

    def renumber(self, new: Renumbering) -> None:
        """Translates the order rows and all that is unfinished. What these name must not be forgotten."""
        self.orders.renumber(new)
        self._holds.unfinished.renumber(new)
        self._waits.renumber(new)
        self._earlier_waits.renumber(new)

    def forget(self, new: Renumbering) -> None:
        """Gives each process, thread and site its new number, or forgets it if that is NOBODY."""
        self.numbering.renumber(new)
        self.lock_table.renumber(new)
        self._snapshots = [
            snapshot for snapshot in self._snapshots if snapshot.process in self.numbering.processes
        ]
        self.stretches = Stretches(self.numbering)

    def _pin_holds(self, snapshots: list[records.Snapshot]) -> None:
        """Pins the held locks of snapshots, so that a wait, which has no tag, finds them by address."""
        for snapshot in snapshots:
            process, time = self.numbering.processes.get(snapshot.process), snapshot.time
            for hold in (hold for state in snapshot.threads for hold in state.holds):
                if process is not None and hold.lock > ADDRESS_MASK:
                    self.lock_table.pin(process, hold.lock, hold.kind, time - self.recording.header.start)

    def _decode(self, batch: Table) -> Events:
        """Returns a batch with numbers for its threads and locks, and notes which locks are signals."""
        events = _columns(batch)
        events.thread = self.numbering.number_threads(events.thread)
        events = events[events.thread >= 0]
        self.events_without_thread += len(batch) - len(events)
        time, key, kind = events.time, events.lock, events.kind.copy()
        time -= self.recording.header.start
        if len(time) and (time[0] < self.now or time[-1] > _MAX_TIME_NS or (time[1:] < time[:-1]).any()):
            np.maximum.accumulate(time.clip(self.now, _MAX_TIME_NS), out=time)

        kind[kind > int(max(Kind))] = Kind.FUTEX
        waits = np.flatnonzero(events.type == int(Type.WAIT))
        unsure = waits[_STACK_MATTERS.take(kind[waits])]
        evidence = kind[unsure], self.numbering.primitives(events.site[unsure])
        idle_waits, kind[unsure] = unsure[_IS_IDLE[evidence]], _KIND_OF_WAIT[evidence]
        on_futex = ~has(events.flags, Flag.NO_FUTEX)
        idle = (kind == int(Kind.IDLE)) & on_futex
        # A WOKEN has no site to say what its futex is, and it needs no lock.
        needed = ((key != 0) & ~((events.type == int(Type.WOKEN)) & (kind == int(Kind.FUTEX)))) | idle
        needed[waits] = on_futex[waits]
        key[idle] = 0
        process = self.numbering.process_of.take(events.thread)
        if needed.any():  # the other events borrow a lock, which is faster than leaving them out
            others, lender = np.flatnonzero(~needed), needed.argmax()
            process[others], key[others], kind[others] = process[lender], key[lender], kind[lender]
            events.lock = self.lock_table.number(process, key, kind, np.maximum(time, time[lender]))
            events.lock[others] = 0
        else:
            events.lock = np.zeros(len(events), np.int64)

        flagged = events[has(events.flags, Flag.SIGNAL) & (events.kind != int(Kind.GIL))]
        for signals in flagged.lock[flagged.type == Type.RELEASE], events.lock[idle], events.lock[idle_waits]:
            self.locks.signal[signals] = True
        return events

    def _split_off_uncontended(self, events: Events) -> tuple[Events, SpansWithSites]:
        take = release = np.empty(0, np.int64)
        if len(events) and not self._earlier_waits.may_add_waits:
            take, release = uncontended_holds(events, self._waits.unfinished, self.locks, self.stretches)
        holds = SpansWithSites(
            lock=events.lock.take(take),
            thread=events.thread.take(take),
            start=events.time.take(take),
            end=events.time.take(release),
            site=events.site.take(take),
        )
        kept = np.ones(len(events), bool)
        kept[take] = kept[release] = False
        return events[kept], holds

    def _note_uses(self, events: Events) -> None:
        """Notes who used each lock and where, and when threads started and ended."""
        for type, sites in (Type.ACQUIRE, self.locks.taken_at), (Type.WAIT, self.locks.waited_at):
            uses = np.flatnonzero(events.type == int(type))
            lock = events.lock.take(uses)
            self.lock_table.note_users(lock, events.thread.take(uses))
            self.lock_table.note_sites(sites, lock, events.site.take(uses))
        starts = events[events.type == int(Type.THREAD_START)]
        for number, when in tuples(starts.thread, starts.time):
            self.numbering.note_start(number, when)
        exits = events[events.type == int(Type.THREAD_EXIT)]
        self.numbering.exited_at[exits.thread] = exits.time

    def _with_holders(self, events: Events, holds: Holds, open_holds: Holds) -> WaitEvents:
        """Returns the WAITs, each with the holder that it names, or else the one that the holds show."""
        calls = events[events.type == int(Type.WAIT)]
        named = self.numbering.by_native_ids(self.numbering.process_of[calls.thread], calls.arg)
        named[named == calls.thread] = NOBODY
        no_site = np.zeros(len(calls), np.int64)
        waits = WaitEvents(
            **vars(calls), named_holder=named, since=calls.time, holder=named.copy(), holder_site=no_site
        )
        asking = np.flatnonzero((waits.named_holder == NOBODY) | (waits.kind != int(Kind.GIL)))
        asking = asking[~self.locks.signal[waits.lock[asking]]]
        open_holds = open_holds[time_order(open_holds.lock, -open_holds.start)]
        open_holds = open_holds[~repeats(open_holds.lock)]
        open_holds.end = open_holds.end + 1
        for spans in open_holds, holds:
            if len(spans) and len(asking):
                lock, time, named = waits.lock[asking], waits.time[asking], waits.named_holder[asking]
                found = spans[search(spans.lock, spans.end, lock, time, "right").clip(max=len(spans) - 1)]
                hit = (found.lock == lock) & (found.start <= time) & (time < found.end)
                hit &= ((named == NOBODY) | (named == found.thread)) & (found.thread != waits.thread[asking])
                waits.holder[asking[hit]], waits.holder_site[asking[hit]] = found.thread[hit], found.site[hit]
        return waits

    def _take_orders(self, orders: Table) -> None:
        row = len(self.recorded_orders) + np.arange(len(orders))
        self.recorded_orders = np.concatenate((self.recorded_orders, orders))
        thread = self.numbering.number_threads(orders["thread"])
        orders, row, thread = orders[thread >= 0], row[thread >= 0], thread[thread >= 0]
        origin, process = self.recording.header.start, self.numbering.process_of[thread]
        time = orders["time"] - origin

        def pin(keys: Array, kinds: Array) -> Array:
            kinds = np.where(kinds > max(Kind), int(Kind.FUTEX), kinds)
            locks = self.lock_table.number(process, keys, kinds, time)
            self.locks.pinned[locks] = True
            self.lock_table.note_users(locks, thread)
            return locks

        self.orders += OrderRows(
            time=time,
            thread=thread,
            lock=pin(orders["lock"], orders["kind"]),
            site=self.numbering.number_sites(orders["site"]),
            held=pin(orders["held"], orders["held_kind"]),
            held_site=self.numbering.number_sites(orders["held_site"]),
            held_since=orders["held_since"] - origin,
            row=row,
        )
