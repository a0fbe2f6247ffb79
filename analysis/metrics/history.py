"""Remembers what each thread did lately, so that a wait which has ended can be explained."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from ..model import NOBODY
from ..timeline.arrays import NEVER_NS, Array, has, repeats, search, time_order
from ..timeline.rows import Rows
from ..timeline.stream import Step, Timeline
from ..timeline.tables import ASSUMED, ReadySpans, Spans, ThreadTimes, WaitPieces, ready_spans
from .overlap import overlaps, time_in

MAX_KEPT_ROWS = 1 << 15  # of each table, from earlier steps
_MIN_KEPT_NS = 1_000_000  # A shorter wait is forgotten after its own step.
_MAX_SAMPLE_DISTANCE_NS = 100_000_000  # A sample that is further away says nothing of a moment.
_POLL_GAP_NS = 1_000_000
_SILENCE_NS = 25_000_000  # A thread that runs is sampled more than twice in this time.


@dataclass(kw_only=True)
class _Waits(ThreadTimes):
    site: Array
    waker: Array
    woken_at: Array
    lacks_gil: Array  # the probes saw that the thread did not hold the GIL
    lock: Array
    gil_holder: Array  # whom a wait for a GIL named as it began, or NOBODY


@dataclass(kw_only=True)
class _Samples(ThreadTimes):
    site: Array


_Table = TypeVar("_Table", bound=ThreadTimes)


@dataclass(kw_only=True)
class Moments(Rows):
    """What some threads were doing, each at one time."""

    waiting: Array
    waker: Array  # who ended that wait, or NOBODY. A wait that times out and begins again counts as one.
    woken_at: Array
    site: Array  # of the wait, or else of the nearest sample; 0 if there is none
    ready_ns: Array  # the length of the time without a CPU that it was in, or 0
    ready_since: Array
    stopped: Array


@dataclass(kw_only=True)
class Pieces(Rows):
    """Pieces of some spans of time."""

    span: Array  # its index
    start: Array
    end: Array
    lacks_gil: Array


class History:
    """Holds the waits, the times without a CPU and the samples of one period, as far as they fit."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._has_timer = False  # a host may refuse it
        self.begin_period()

    def begin_period(self) -> None:
        self._ended, self._waits = _Waits.empty(), _Waits.empty()
        self._seen_ready, self._ready = ReadySpans.empty(), ReadySpans.empty()
        self._samples = _Samples.empty()
        self._last_event = np.empty(0, np.int64)  # by thread; NEVER_NS if it had none in this period

    def add(self, step: Step, include_open: bool) -> None:
        if not self._timeline.recording.header.tells_purposes:
            return
        ended, ongoing = step.waits + step.sleeps, step.open_waits + step.open_sleeps
        earlier = _latest(self._ended[self._ended.end - self._ended.start >= _MIN_KEPT_NS])
        self._ended = earlier + self._with_wakers(ended)
        self._waits = _polls_joined(_by_thread(self._ended + self._with_wakers(ongoing)))
        self._seen_ready = _latest(self._seen_ready) + ready_spans(step.events)
        self._note_events(step)
        silent = self._silent(step.now, ongoing.thread) if include_open else ReadySpans.empty()
        self._ready = _by_thread(self._seen_ready + silent)
        samples = step.events[(step.events.type == int(Type.RUNNING)) & (step.events.site != 0)]
        sampled = _Samples(thread=samples.thread, start=samples.time, end=samples.time, site=samples.site)
        self._samples = _by_thread(_latest(self._samples) + sampled)

    def _with_wakers(self, waits: WaitPieces) -> _Waits:
        # A GIL's waiter mostly wakes by itself, so there the holder stands in.
        is_gil = self._timeline.locks.kind[waits.lock] == int(Kind.GIL)
        waker = np.where(is_gil & (waits.waker == NOBODY), waits.holder, waits.waker)
        return _Waits(
            thread=waits.thread,
            start=waits.start,
            end=waits.end,
            site=waits.site,
            waker=waker,
            woken_at=waits.end,
            lacks_gil=~has(waits.flags, ASSUMED | int(Flag.HOLDS_GIL)),
            lock=waits.lock,
            gil_holder=np.where(is_gil, waits.named_holder, NOBODY),
        )

    def _note_events(self, step: Step) -> None:
        count = len(self._timeline.numbering.threads) - len(self._last_event)
        self._last_event = np.pad(self._last_event, (0, count), constant_values=NEVER_NS)
        self._last_event[step.events.thread] = step.events.time
        self._has_timer = self._has_timer or bool((step.events.type == int(Type.RUNNING)).any())

    def _silent(self, now: int, waiting: Array) -> ReadySpans:
        """Returns the threads that neither wait nor run. Their READY comes only when they get a CPU."""
        numbering, stretches = self._timeline.numbering, self._timeline.stretches
        end = np.minimum(np.minimum(numbering.exited_at, stretches.watched_until[numbering.process_of]), now)
        is_silent = (self._last_event < end - _SILENCE_NS) & self._has_timer
        is_silent[waiting] = False
        thread = np.flatnonzero(is_silent)
        stopped = np.zeros(len(thread), bool)
        return ReadySpans(thread=thread, start=self._last_event[thread], end=end[thread], stopped=stopped)

    def ready_within(self, thread: Array, start: Array, end: Array) -> Array:
        """Returns for how much of each span its thread had no CPU, or was stopped."""
        return _time_within(self._ready, thread, start, end)

    def waiting_within(self, thread: Array, start: Array, end: Array) -> Array:
        """Returns for how much of each span its thread waited."""
        return _time_within(self._waits, thread, start, end)

    def cut_at_waits_without_gil(self, thread: Array, start: Array, end: Array) -> Pieces:
        """Cuts each span where its thread began or ended a wait in which it was seen not to hold the GIL."""
        waits = self._waits[(self._waits.lacks_gil != 0) & (self._waits.start < self._waits.end)]
        # Threads stand in the place of locks. Each one's time is divided at the edges of those waits.
        threads = np.unique(thread)
        owner = np.concatenate((threads, waits.thread, waits.thread))
        edge = np.concatenate((np.full(len(threads), start.min(initial=0) - 1), waits.start, waits.end))
        change = np.repeat((0, 1, -1), (len(threads), len(waits), len(waits)))
        order = np.lexsort((edge, owner))
        owner, edge, lacks_gil = owner[order], edge[order], np.cumsum(change[order]) > 0
        until = np.where(np.roll(repeats(owner), -1), np.roll(edge, -1), end.max(initial=0) + 1)
        used = edge < until
        times, lacks_gil = Spans(lock=owner, start=edge, end=until)[used], lacks_gil[used]
        found = overlaps(Spans(lock=thread, start=start, end=end), times)
        pieces = [Pieces(span=i, start=since, end=to, lacks_gil=lacks_gil[j]) for i, j, since, to in found]
        return Pieces.joined(Pieces.empty(), *pieces)

    def gil_holder_within(self, lock: Array, start: Array, end: Array) -> Array:
        """Returns the holder that a waiter for each GIL named last within each span, or NOBODY."""
        named = self._waits[self._waits.gil_holder != NOBODY]
        if not len(named):
            return np.full(len(lock), NOBODY)
        named = named[time_order(named.lock, named.start)]
        last = named[search(named.lock, named.start, lock, end, "left") - 1]
        return np.where(
            (last.lock == lock) & (start <= last.start) & (last.start < end), last.gil_holder, NOBODY
        )

    def at(self, thread: Array, time: Array) -> Moments:
        """Returns what each thread was doing at each time."""
        wait, waiting = _around(self._waits, thread, time)
        ready, is_ready = _around(self._ready, thread, time)
        return Moments(
            waiting=waiting,
            waker=np.where(waiting, wait.waker, NOBODY),
            woken_at=wait.woken_at,
            site=np.where(waiting, wait.site, self._nearest_sample(thread, time)),
            ready_ns=is_ready * (ready.end - ready.start),
            ready_since=ready.start,
            stopped=is_ready & (ready.stopped != 0),
        )

    def _nearest_sample(self, thread: Array, time: Array) -> Array:
        samples, site = self._samples, np.zeros(len(thread), np.int64)
        best = np.full(len(thread), _MAX_SAMPLE_DISTANCE_NS)
        after = search(samples.thread, samples.start, thread, time, "left")
        for index in (after - 1, after) if len(samples) else ():
            near = samples[index.clip(0, len(samples) - 1)]
            distance = np.where(near.thread == thread, abs(near.start - time), NEVER_NS)
            site, best = np.where(distance < best, near.site, site), np.minimum(distance, best)
        return site


def _latest(rows: _Table) -> _Table:
    return rows if len(rows) <= MAX_KEPT_ROWS else rows[np.sort(np.argsort(rows.end)[-MAX_KEPT_ROWS:])]


def _by_thread(rows: _Table) -> _Table:
    return rows[time_order(rows.thread, rows.start)]


def _polls_joined(waits: _Waits) -> _Waits:
    """Gives a wait that nobody ended the waker of the next, if that began at once and at the same place."""
    goes_on = np.zeros(len(waits), bool)
    goes_on[:-1] = repeats(waits.thread, waits.site)[1:] & (waits.start[1:] - waits.end[:-1] < _POLL_GAP_NS)
    ends = np.flatnonzero(~goes_on | (waits.waker != NOBODY))
    last = np.repeat(ends, np.diff(ends, prepend=-1))
    waits.waker, waits.woken_at = waits.waker[last], waits.end[last]
    return waits


def _around(rows: _Table, thread: Array, time: Array) -> tuple[_Table, Array]:
    """Returns each thread's last span that had begun by each time, and whether it lasted until then."""
    if not len(rows):
        rows = rows.empty()
        rows.grow(1)
    found = rows[(search(rows.thread, rows.start, thread, time, "right") - 1).clip(0)]
    return found, (found.thread == thread) & (found.start <= time) & (time < found.end)


def _time_within(rows: ThreadTimes, thread: Array, start: Array, end: Array) -> Array:
    result = np.zeros(len(thread), np.int64)
    known = np.flatnonzero(np.isin(thread, rows.thread))
    if len(known):
        spans = Spans(lock=rows.thread, start=rows.start, end=rows.end)  # with threads in the place of locks
        result[known] = time_in(spans, Spans(lock=thread[known], start=start[known], end=end[known]))
    return result.clip(0, np.maximum(end - start, 0))
