"""Counts, totals and distributions for each thread and lock. Totals of waiting come from the blame."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tracefile.events import Type
from ...tracefile.kinds import Kind
from ...tracefile.levels import Level
from ..timeline.arrays import Array, sums
from ..timeline.renumbering import Renumbering
from ..timeline.rows import LockSums, Rows, Tally
from ..timeline.stream import Step, Timeline
from ..timeline.tables import Spans
from .overlap import time_with_any

BINS_PER_DOUBLING = 32  # a bin's middle is within 1.1% of all that it holds


def bin_middle(bins: Array) -> Array:
    """Returns the length in nanoseconds that stands for each bin of the histogram of waits."""
    result: Array = np.rint(np.exp2((bins + 0.5) / BINS_PER_DOUBLING)).astype(np.int64)
    return result


@dataclass(kw_only=True)
class ThreadTotals(Rows):
    """The totals of each thread, by its number."""

    gil_acquisitions: Array
    gil_hold_ns: Array
    gilstate_ensures: Array


@dataclass(kw_only=True)
class IdleTime(LockSums):
    thread: Array


@dataclass(kw_only=True)
class WaitsByLength(LockSums):
    bin: Array


@dataclass(kw_only=True)
class WaitsBySite(LockSums):
    site: Array
    holder_site: Array


class Totals:
    """Counts the period that began at `start`. The totals of a lock are columns of the timeline's table."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._locks = timeline, timeline.locks
        # These two outlast a period, since the verdict on a lock order reads them.
        self.contended_sites = Tally(WaitsBySite)
        self._earlier_watched_ns: dict[int, int] = {}  # at Level.LOCKS, by the recording's id of a process
        self.start = 0
        self.begin_period(0)

    def begin_period(self, start: int) -> None:
        locks, watched = self._locks, self.locks_watched_ns(start).tolist()
        self._earlier_watched_ns = dict(zip(self._timeline.numbering.processes, watched, strict=True))
        locks.earlier_hold_ns += locks.hold_ns
        locks.acquisitions[:] = locks.hold_ns[:] = locks.longest_wait_ns[:] = locks.rough_wait_ns[:] = 0
        self.start = start
        self.threads = ThreadTotals.empty()
        self.idle = Tally(IdleTime)
        self.histogram = Tally(WaitsByLength)
        self.gil_wanted = Tally(LockSums)  # for how long each GIL had at least one waiter

    def locks_watched_ns(self, until: int) -> Array:
        """Returns for how long each process's locks have been watched, in this period and all before it."""
        covered, earlier = self._timeline.stretches.covered, self._earlier_watched_ns
        processes = self._timeline.numbering.processes.items()
        return np.array(
            [earlier.get(id, 0) + covered(n, Level.LOCKS, self.start, until) for id, n in processes], np.int64
        )

    def move(self, new_locks: Array) -> None:
        """Gives the totals of each lock i to new_locks[i]."""
        for tally in self.idle, self.histogram, self.contended_sites:
            tally.move(new_locks)

    def renumber_sites(self, new: Renumbering) -> None:
        """Translates the contended sites of the locks that are still in use, and forgets the others."""
        self.contended_sites.keep(self._locks.used)
        rows = self.contended_sites.rows()
        rows.site, rows.holder_site = new.sites[rows.site], new.sites[rows.holder_site]

    def add(self, step: Step, include_open: bool) -> None:
        self.threads.grow(len(self._timeline.numbering.threads))
        self._add_holds(step, include_open)
        self._add_waits(step, include_open)
        self._add_gil_wanted(step)

    def _add_holds(self, step: Step, include_open: bool) -> None:
        locks, threads, events, count = self._locks, self.threads, step.events, len(self.threads)
        gil, in_period = locks.kind == int(Kind.GIL), events.time >= self.start
        takes = np.flatnonzero(in_period & (events.type == int(Type.ACQUIRE)))
        uncontended = step.uncontended[step.uncontended.start >= self.start]
        for thread, lock in (
            (events.thread.take(takes), events.lock.take(takes)),
            (uncontended.thread, uncontended.lock),
        ):
            np.add.at(locks.acquisitions, lock, 1)
            threads.gil_acquisitions += np.bincount(thread[gil.take(lock)], minlength=count)
        ensures = in_period & (events.type == int(Type.ENSURE))
        threads.gilstate_ensures += np.bincount(events.thread[ensures], minlength=count)
        for holds in step.uncontended, step.holds + step.open_holds if include_open else step.holds:
            length = self._lengths(holds)
            np.add.at(locks.hold_ns, holds.lock, length)
            threads.gil_hold_ns += sums(holds.thread, length * gil.take(holds.lock), count)

    def _add_waits(self, step: Step, include_open: bool) -> None:
        locks, waits = self._locks, step.waits + step.open_waits if include_open else step.waits
        signal, lengths = locks.signal[waits.lock], self._lengths(waits)
        self.idle.add(IdleTime(lock=waits.lock, thread=waits.thread, value=lengths)[signal])
        for_gil = (locks.kind[waits.lock] == int(Kind.GIL)) & (lengths > 0)
        self._timeline.numbering.waited_for_gil[waits.thread[for_gil]] = 1
        whole = np.flatnonzero(~signal & waits.last & (waits.end >= self.start))
        lock, length, one = waits.lock[whole], (waits.end - waits.since)[whole], np.ones(len(whole), np.int64)
        np.maximum.at(locks.longest_wait_ns, lock, length)
        bins = (np.log2(np.maximum(length, 1)) * BINS_PER_DOUBLING).astype(np.int64)
        self.histogram.add(WaitsByLength(lock=lock, bin=bins, value=one))
        site, holder_site = waits.site[whole], waits.holder_site[whole]
        self.contended_sites.add(WaitsBySite(lock=lock, site=site, holder_site=holder_site, value=one))

    def _lengths(self, spans: Spans) -> Array:
        """Returns how much of each span lies in the period."""
        result: Array = np.maximum(spans.end - np.maximum(spans.start, self.start), 0)
        return result

    def _add_gil_wanted(self, step: Step) -> None:
        waits = Spans.joined(step.waits, step.open_waits)
        waits = waits[self._locks.kind[waits.lock] == int(Kind.GIL)]
        self.gil_wanted.add(time_with_any(waits, max(self.start, step.before)))
