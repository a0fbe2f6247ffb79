"""Counts the short waits for the GIL that the probes only summed, and estimates their details.

Their number and their time are exact for each thread. Where they were made and who held the GIL is taken to
be as in that thread's short waits that were recorded, which are called the *sample* here.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tracefile.events import SHORT_WAIT_NS, SUMMED_TIME_BITS, Type
from ...tracefile.kinds import Kind
from ..model import NOBODY
from ..timeline.arrays import Array, has, number_distinct, sums
from ..timeline.rows import LockSums, Tally
from ..timeline.stream import Step, Timeline
from .blame_tables import ESTIMATED, SHORT, BlameSums
from .overlap import time_with_any
from .wait_places import PlaceSums


@dataclass(kw_only=True)
class ThreadSums(LockSums):
    thread: Array


@dataclass(kw_only=True)
class SiteSums(ThreadSums):
    site: Array


class ShortWaits:
    """Counts the period that began last."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.begin_period(0)

    def begin_period(self, start: int) -> None:
        self._start = start
        # These two have the same rows, in the same order.
        self.summed_ns, self.summed_count = Tally(ThreadSums), Tally(ThreadSums)
        self._sample_ns = Tally(SiteSums)
        self._wanted_by_long = Tally(LockSums)  # for how long each GIL had a waiter whose wait was not short

    def move(self, new_locks: Array) -> None:
        """Gives the sums of each lock i to new_locks[i]."""
        for tally in self.summed_ns, self.summed_count, self._sample_ns, self._wanted_by_long:
            tally.move(new_locks)

    def add(self, step: Step, include_open: bool) -> None:
        if not self._timeline.recording.header.max_overhead:
            return
        events = step.events[(step.events.type == int(Type.SUMMED)) & (step.events.time >= self._start)]
        count, micros = np.divmod(events.arg.astype(np.int64), 1 << SUMMED_TIME_BITS)
        self.summed_ns.add(ThreadSums(lock=events.lock, thread=events.thread, value=micros * 1000))
        self.summed_count.add(ThreadSums(lock=events.lock, thread=events.thread, value=count))
        waits = step.waits + step.open_waits
        has_ended = np.arange(len(waits)) < len(step.waits)
        for_gil = self._timeline.locks.kind[waits.lock] == int(Kind.GIL)
        is_short = has_ended & waits.last & (waits.end - waits.since < SHORT_WAIT_NS)
        short = waits[for_gil & is_short & (waits.start >= self._start)]
        self._sample_ns.add(
            SiteSums(lock=short.lock, thread=short.thread, site=short.site, value=short.end - short.start)
        )
        self._wanted_by_long.add(time_with_any(waits[for_gil & ~is_short], max(self._start, step.before)))

    def with_blame(self, blame: BlameSums) -> BlameSums:
        """Adds rows for the summed waits, on the holders whose short holds kept the same thread waiting."""
        summed = self.summed_ns.rows()
        if not len(summed):
            return blame
        none = np.zeros(len(summed), np.int64)
        unknown = BlameSums(
            lock=summed.lock, waiter=summed.thread, holder=none + NOBODY, site=none, basis=none, value=none
        )
        rows = blame[has(blame.basis, SHORT)] + unknown
        rows.value = _shares(summed, summed.value, rows.lock, rows.waiter, rows.value)
        rows.basis = rows.basis | (rows.holder != NOBODY) * ESTIMATED
        return blame + rows[rows.value > 0]

    def places(self, end: int) -> PlaceSums:
        """Returns the summed waits by the stacks at which they probably were. `end` is the period's."""
        summed, counts = self.summed_ns.rows(), self.summed_count.rows()
        none = np.zeros(len(summed), np.int64)
        rows = self._sample_ns.rows() + SiteSums(
            lock=summed.lock, thread=summed.thread, site=none, value=none
        )
        total_ns, count = (
            _shares(summed, each.value, rows.lock, rows.thread, rows.value) for each in (summed, counts)
        )
        none = np.zeros(len(rows), np.int64)
        places = PlaceSums(
            lock=rows.lock,
            thread=rows.thread,
            site=rows.site,
            assumed=none,
            count=count,
            total_ns=total_ns,
            max_ns=none,
            first=none + end,  # so that the recorded waits at each place decide both
            last=none + self._start,
        )
        return places[(total_ns > 0) | (count > 0)]

    def wanted_ns(self, recorded: LockSums) -> Array:
        """Estimates for how long each lock had any waiter, given that figure for the recorded waits alone."""
        size = len(self._timeline.locks)
        wanted, by_long, sample, summed = (
            sums(rows.lock, rows.value, size)
            for rows in (recorded, self._wanted_by_long.rows(), self._sample_ns.rows(), self.summed_ns.rows())
        )
        estimate: Array = wanted + ((wanted - by_long) * (summed / np.maximum(sample, 1))).astype(np.int64)
        return estimate


def _shares(owners: ThreadSums, totals: Array, lock: Array, thread: Array, weight: Array) -> Array:
    """Divides each owner's total among the rows of its lock and thread, by weight. The shares add up exactly.

    The last rows must be one for each owner, with no weight. An owner that has no other gets its total there.
    """
    group, first = number_distinct(np.append(owners.lock, lock), np.append(owners.thread, thread))
    group, total = group[len(owners) :], np.pad(totals, (0, len(first) - len(owners)))
    whole = sums(group, weight, len(first))
    shares: Array = (total[group] * (weight / np.maximum(whole[group], 1))).astype(np.int64)
    order = np.argsort(weight, kind="stable")
    heaviest = np.zeros(len(first), np.int64)
    heaviest[group[order]] = order  # of equal indexes, the last is stored
    shares[heaviest] += total - sums(group, shares, len(first))
    return shares
