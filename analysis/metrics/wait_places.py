"""Sums every wait by its thread and its stack, and follows who woke whom to what it was waiting for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tracefile.events import Type
from ...tracefile.levels import Level
from ..model import NOBODY
from ..timeline.arrays import Array, number_distinct, sums
from ..timeline.rows import LockSums, Rows, Tally
from ..timeline.stream import Step, Timeline
from ..timeline.tables import ASSUMED, WaitPieces, ready_spans
from .history import History
from .instants import pick_instants

_MAX_HOPS = 8  # from a waiter to the thread that it waited for in the end


@dataclass(kw_only=True)
class PlaceSums(Rows):
    """The waits of one thread for one lock, at one stack."""

    lock: Array
    thread: Array
    site: Array
    assumed: Array  # they began before the watching did, so a snapshot tells what they were for
    count: Array
    total_ns: Array
    max_ns: Array
    first: Array
    last: Array

    def summed(self) -> PlaceSums:
        """Returns one row for all those with the same lock, thread and stack."""
        number, leaders = number_distinct(self.lock, self.thread, self.site, self.assumed)
        rows = self[leaders]
        rows.count, rows.total_ns = (sums(number, each, len(rows)) for each in (self.count, self.total_ns))
        np.maximum.at(rows.max_ns, number, self.max_ns)
        np.minimum.at(rows.first, number, self.first)
        np.maximum.at(rows.last, number, self.last)
        return rows


@dataclass(kw_only=True)
class EnderSums(LockSums):
    """For how many nanoseconds a process's waits at `site` were for `ender`, which was at `ender_site`."""

    process: Array
    site: Array
    ender: Array
    ender_site: Array
    asleep: Array


@dataclass(kw_only=True)
class WakerSums(LockSums):
    """How many of the waits that were looked at, at `site`, `waker` ended for `thread`."""

    site: Array
    thread: Array
    waker: Array


class WaitPlaces:
    """Counts the period that began last."""

    def __init__(self, timeline: Timeline, history: History) -> None:
        self._timeline, self._history = timeline, history
        self.begin_period(0)

    def begin_period(self, start: int) -> None:
        self._start = start
        self.places = PlaceSums.empty()
        self.enders, self.wakers = Tally(EnderSums), Tally(WakerSums)
        self.ready_ns = np.empty(0, np.int64)  # by thread: without a CPU, and in no wait
        self.stopped_ns = np.empty(0, np.int64)  # by thread: the part of that in which it was stopped
        self.sampled_ns = np.empty(0, np.int64)  # by thread: for how long the timer found it running

    def move(self, new_locks: Array) -> None:
        """Gives the sums of each lock i to new_locks[i]."""
        self.places.lock = new_locks[self.places.lock]
        self.enders.move(new_locks)
        self.wakers.move(new_locks)

    def add(self, step: Step, include_open: bool) -> None:
        waits = step.waits + step.sleeps
        waits = WaitPieces.joined(waits, step.open_waits, step.open_sleeps) if include_open else waits
        waits = waits[waits.end > np.maximum(waits.start, self._start)]
        start = np.maximum(waits.start, self._start)
        fresh = PlaceSums(
            lock=waits.lock,
            thread=waits.thread,
            site=waits.site,
            assumed=waits.flags & ASSUMED,
            count=waits.last.astype(np.int64),
            total_ns=waits.end - start,
            max_ns=waits.end - waits.since,
            first=start,
            last=waits.end,
        )
        self.places = (self.places + fresh).summed()
        if self._timeline.recording.header.scheduler:
            self._add_enders(waits, start)
            self._add_cpu_times(step)

    def _add_enders(self, waits: WaitPieces, start: Array) -> None:
        picked = pick_instants(number_distinct(waits.lock, waits.site)[0], start, waits.end)
        own = self._history.at(waits.thread[picked.row], picked.time)
        picked, own = picked[own.waker != NOBODY], own[own.waker != NOBODY]
        waits, ender, until = waits[picked.row], own.waker, own.woken_at
        first = number_distinct(waits.thread, until)[1]
        lock, site, one = waits.lock[first], waits.site[first], np.ones(len(first), np.int64)
        self.wakers.add(
            WakerSums(lock=lock, site=site, thread=waits.thread[first], waker=ender[first], value=one)
        )
        doing = self._history.at(ender, picked.time)
        for _ in range(_MAX_HOPS):
            # Only a wake-up that came before the one it led to can be its cause.
            goes_on = (doing.waker != NOBODY) & (doing.waker != waits.thread) & (doing.woken_at <= until)
            if not goes_on.any():
                break
            ender, until = np.where(goes_on, doing.waker, ender), np.where(goes_on, doing.woken_at, until)
            doing = self._history.at(ender, picked.time)
        self.enders.add(
            EnderSums(
                lock=waits.lock,
                process=self._timeline.numbering.process_of[waits.thread],
                site=waits.site,
                ender=ender,
                ender_site=doing.site,
                asleep=doing.waiting,
                value=picked.value,
            )
        )

    def _add_cpu_times(self, step: Step) -> None:
        count, events = len(self._timeline.numbering.threads), step.events[step.events.time > self._start]
        self.ready_ns, self.stopped_ns, self.sampled_ns = (
            np.pad(t, (0, count - len(t))) for t in (self.ready_ns, self.stopped_ns, self.sampled_ns)
        )
        samples, ready = events[events.type == int(Type.RUNNING)], ready_spans(events)
        self.sampled_ns += sums(samples.thread, samples.arg.astype(np.int64), count)
        stretches, process = self._timeline.stretches, self._timeline.numbering.process_of[ready.thread]
        stretch = stretches.find(process, Level.WAITS, ready.end)
        watched_from = stretches.start[stretch]  # NEVER_NS if it isn't watched
        end = np.minimum(ready.end, stretches.watched_until[process])
        start = np.minimum(np.maximum(np.maximum(ready.start, self._start), watched_from), end)
        outside_waits = end - start - self._history.waiting_within(ready.thread, start, end)
        self.ready_ns += sums(ready.thread, outside_waits, count)
        self.stopped_ns += sums(ready.thread, outside_waits * (ready.stopped != 0), count)
