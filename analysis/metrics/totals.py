"""Counts, totals and distributions for each thread and lock. Totals of waiting come from the blame."""

from __future__ import annotations

import numpy as np

from ...tracefile.events import Type
from ...tracefile.kinds import Kind
from ..timeline.rows import Array, Rows, Tally, repeats, sums, time_order
from ..timeline.stream import Step, Timeline

BINS_PER_DOUBLING = 32  # a bin's middle is within 1.1% of all that it holds


def bin_middle(bins: Array) -> Array:
    result: Array = np.rint(np.exp2((bins + 0.5) / BINS_PER_DOUBLING)).astype(np.int64)
    return result


class Figures:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._locks = timeline, timeline.locks
        self.reset(0)

    def reset(self, start: int) -> None:
        self.start = start
        self.threads = Rows.empty("gil_acquisitions gil_hold_ns gilstate_ensures")
        self.idle = Tally("lock thread")
        self.histogram = Tally("lock bin")
        self.sites = Tally("lock site holder_site")
        self.wanted = Tally("lock")  # for how long a GIL had at least one waiter
        for name in "acquisitions", "held", "longest", "waited":
            getattr(self._locks, name)[:] = 0

    def move(self, heirs: Array) -> None:
        for tally in self.idle, self.histogram, self.sites:
            tally.move(heirs)

    def add(self, step: Step, everything: bool) -> None:
        locks, threads, events = self._locks, self.threads, step.events.only("time thread lock type")
        count = len(self._timeline.cast.threads)
        for name, column in list(vars(threads).items()):
            setattr(threads, name, np.pad(column, (0, count - len(column))))
        events = events[events.time >= self.start]
        gil = locks.kind == int(Kind.GIL)
        for takes in (
            events.only("thread lock")[events.type == int(Type.ACQUIRE)],
            step.quiet.only("thread lock")[step.quiet.start >= self.start],
        ):
            np.add.at(locks.acquisitions, takes.lock, 1)
            threads.gil_acquisitions += np.bincount(takes.thread[gil.take(takes.lock)], minlength=count)
        threads.gilstate_ensures += np.bincount(
            events.thread[events.type == int(Type.ENSURE)], minlength=count
        )

        for holds in step.quiet, step.holds + step.open_holds if everything else step.holds:
            length = self._lengths(holds)
            np.add.at(locks.held, holds.lock, length)
            threads.gil_hold_ns += sums(holds.thread, length * gil.take(holds.lock), count)

        waits = step.waits + step.open_waits if everything else step.waits
        signal = locks.signal[waits.lock]
        idle = waits[signal]
        self.idle.add(lock=idle.lock, thread=idle.thread, value=self._lengths(idle))
        requests = waits.only("lock site holder_site since end")[
            ~signal & waits.last & (waits.end >= self.start)
        ]
        length, one = requests.end - requests.since, np.ones(len(requests), np.int64)
        np.maximum.at(locks.longest, requests.lock, length)
        bins = (np.log2(np.maximum(length, 1)) * BINS_PER_DOUBLING).astype(np.int64)
        self.histogram.add(lock=requests.lock, bin=bins, value=one)
        self.sites.add(lock=requests.lock, site=requests.site, holder_site=requests.holder_site, value=one)
        self._add_wanted(step)

    def _lengths(self, spans: Rows) -> Array:
        result: Array = np.maximum(spans.end - np.maximum(spans.start, self.start), 0)
        return result

    def _add_wanted(self, step: Step) -> None:
        waits = step.waits.only("lock start end") + step.open_waits
        waits = waits[self._locks.kind[waits.lock] == int(Kind.GIL)]
        if not len(waits):
            return
        # With starts and ends each sorted, the i-th pair covers the same time as the waits do.
        floor = max(self.start, step.before)
        order = time_order(waits.lock, waits.start)
        lock, start = waits.lock[order], np.maximum(waits.start[order], floor)
        end = np.maximum(waits.end[time_order(waits.lock, waits.end)], floor)
        start = np.where(repeats(lock), np.maximum(start, np.roll(end, 1)), start)
        heads = np.flatnonzero(~repeats(lock))
        self.wanted.add(lock=lock[heads], value=np.add.reduceat(end - start, heads))
