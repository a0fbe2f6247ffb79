"""Pairs ACQUIRE and RELEASE events into holds.

The events of a hold that has not ended are put in front of the next batch, so batches leave no seams.
"""

from __future__ import annotations

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from .cast import Cast
from .rows import NEVER, Array, Rows, among, following, has, repeats, search, stable_order, time_order
from .windows import HOLD_LEVEL, Windows

# `flags` are the ACQUIRE's. `seen` is false if there was none, so that `start` is only a bound.
HOLD = "lock thread start end site flags seen"
_EVENT = "time thread lock site type flags"
# Locks that are freed while held look held for ever. Past this many, a thread's oldest are forgotten.
MOST_OPEN = 1024


class Holds:
    def __init__(self, cast: Cast, locks: Rows) -> None:
        self._cast, self._locks = cast, locks
        self.carried = Rows.empty(_EVENT)

    def step(self, events: Rows, windows: Windows, now: int) -> tuple[Rows, Rows]:
        """The holds that have ended, by lock and then by end, and those that go on, cut at `now`."""
        locks = self._locks
        rows = self.carried + self._relevant(events)
        rows = rows[~locks.signal[rows.lock]]
        level = HOLD_LEVEL.take(locks.kind)[rows.lock]
        rows.stretch = windows.find(locks.process[rows.lock], level, rows.time)
        rows = rows[rows.stretch >= 0]
        place = stable_order(rows.lock, rows.thread)
        rows = rows[place]
        runs = self._runs(rows, windows)

        ending = rows.type[runs.last]
        by_time = np.full(len(rows), -1)
        over = np.flatnonzero((ending == int(Type.RELEASE)) | ((ending == int(Type.THREAD_EXIT)) & runs.seen))
        by_time[place[runs.last[over]]] = over
        over = by_time[by_time >= 0]
        ended = runs.only(HOLD)[over[stable_order(runs.lock[over])]]
        self._start_after_releases(ended)

        unended = runs[~among(ending, Type.RELEASE, Type.THREAD_EXIT)]
        unended.limit = windows.end[rows.stretch[unended.last]]
        unended = self._without_stale(unended, ended)
        self._carry(rows, unended[unended.limit >= now])
        self._note_releases(ended)

        held = self._holders(unended[unended.seen & (rows.type[unended.asked] != Type.WAIT)])
        held.end = np.minimum(np.minimum(held.limit, windows.last[locks.process[held.lock]]), now)
        held.start = np.minimum(held.start, held.end)
        if len(cut := held[held.limit < now]):
            ended += cut
            ended = ended[time_order(ended.lock, ended.end)]
        return ended, held[held.limit >= now]

    def drop(self, ended: Array, dead: Array) -> None:
        """Forgets the holds of the `dead` threads, and all but the latest that the `ended` ones left open."""
        rows = self.carried[~dead[self.carried.thread]]
        left = np.sort(rows.time[ended[rows.thread]])
        oldest = left[-MOST_OPEN] if len(left) > MOST_OPEN else -NEVER
        self.carried = rows[~ended[rows.thread] | (rows.time >= oldest)]

    def _relevant(self, events: Rows) -> Rows:
        """A thread's exit is given the lock of its GIL, which it releases."""
        wanted = among(events.type, Type.ACQUIRE, Type.RELEASE)
        if len(takes := np.flatnonzero((events.type == int(Type.ACQUIRE)) & (events.kind == int(Kind.GIL)))):
            self._cast.gil[events.thread[takes]] = events.lock[takes]
        wanted |= among(events.type, Type.WAIT, Type.WOKEN) & (events.kind != int(Kind.GIL))
        wanted &= HOLD_LEVEL.take(events.kind) > 0
        exits = np.flatnonzero(events.type == int(Type.THREAD_EXIT))
        events = events.only(_EVENT)
        if len(exits := exits[self._cast.gil[events.thread[exits]] > 0]):
            events.lock = events.lock.copy()
            events.lock[exits] = self._cast.gil[events.thread[exits]]
            wanted[exits] = True
        return events[wanted]

    @staticmethod
    def _runs(rows: Rows, windows: Windows) -> Rows:
        """One row for each run of a thread's events on a lock, up to a release.

        `acquire` is its first ACQUIRE and `again` its second, which changes nothing: the thread holds the
        lock already. `asked` is the event that says when the hold began.
        """
        closes = among(rows.type, Type.RELEASE, Type.THREAD_EXIT)
        goes_on = repeats(rows.lock, rows.thread, rows.stretch)
        goes_on[1:] &= ~closes[:-1]
        first = np.flatnonzero(~goes_on)
        last = following(first, len(rows)) - 1
        acquires = rows.type == int(Type.ACQUIRE)
        where = np.append(np.flatnonzero(acquires), (len(rows), len(rows)))
        before = np.cumsum(acquires)[first] - acquires[first]
        acquire, again = np.minimum(where[before], last), where[before + 1]
        seen = acquires[acquire]
        flags = rows.flags[acquire]
        # A Python lock's ACQUIRE comes only once the thread has the GIL back, but it had the lock on waking.
        prior = np.maximum(acquire - closes[acquire] - seen, first)
        woke = (rows.type[prior] == int(Type.WOKEN)) & ~has(rows.flags[prior], Flag.TIMED_OUT)
        asked = np.where(woke, prior, acquire)
        asked = np.where(seen & has(flags, Flag.PENDING), np.minimum(again - 1, last - closes[last]), asked)
        return Rows(
            lock=rows.lock[first],
            thread=rows.thread[first],
            start=np.where(seen | woke, rows.time[asked], windows.start[rows.stretch[first]]),
            end=rows.time[last],
            site=rows.site[acquire] * seen,
            flags=flags,
            seen=seen,
            acquire=acquire,
            again=again,
            asked=asked,
            last=last,
        )

    def _start_after_releases(self, ended: Rows) -> None:
        same = repeats(ended.lock)
        bound = np.where(same, np.roll(ended.end, 1), self._locks.released[ended.lock])
        shared = has(ended.flags, Flag.SHARED)
        if shared.any():
            writer = np.maximum.accumulate(np.where(shared, -1, np.arange(len(ended))))
            here = (writer >= 0) & (ended.lock[writer] == ended.lock)
            written = np.where(here, ended.end[writer], self._locks.written[ended.lock])
            bound = np.where(shared & ended.seen, written, bound)
        ended.start = np.maximum(ended.start, bound)

    def _note_releases(self, ended: Rows) -> None:
        self._locks.released[ended.lock] = ended.end
        alone = ~has(ended.flags, Flag.SHARED)
        self._locks.written[ended.lock[alone]] = ended.end[alone]

    def _without_stale(self, runs: Rows, ended: Rows) -> Rows:
        """Starts holds after the last release. One that was granted before it has lost its own RELEASE."""
        bound = _last_end(ended, runs, self._locks.released)
        shared = has(runs.flags, Flag.SHARED)
        if shared.any():
            written = _last_end(ended[~has(ended.flags, Flag.SHARED)], runs, self._locks.written)
            bound = np.where(shared, written, bound)
        runs.asked_at, runs.start = runs.start, np.maximum(runs.start, bound)
        return runs[has(runs.flags, Flag.PENDING) | (runs.end >= bound)]

    @staticmethod
    def _holders(runs: Rows) -> Rows:
        """Of several claims to one lock, the last that was granted is true, or else the first that asked."""
        rank = np.where(has(runs.flags, Flag.PENDING), runs.asked_at, -runs.asked_at - 1)
        shared = has(runs.flags, Flag.SHARED)
        order = np.lexsort((rank, shared, runs.limit, runs.lock))
        runs, shared = runs[order], shared[order]
        return runs[shared | ~repeats(runs.lock, runs.limit)]

    def _carry(self, rows: Rows, runs: Rows) -> None:
        if len(runs) > MOST_OPEN:
            runs = runs[time_order(runs.thread, -runs.start)]
            runs = runs[np.arange(len(runs)) - np.searchsorted(runs.thread, runs.thread) < MOST_OPEN]
        held = runs[runs.seen]
        woken = runs.last[~runs.seen & (rows.type[runs.last] == Type.WOKEN)]
        keep = np.concatenate((held.acquire, held.asked, held.again[held.again <= held.last], woken))
        self.carried = rows.only(_EVENT)[np.bincount(keep, minlength=len(rows)) > 0]


def _last_end(ended: Rows, runs: Rows, earlier: Array) -> Array:
    """When each run's lock was last released within its stretch."""
    if not len(ended):
        result: Array = earlier[runs.lock]
        return result
    limit = np.minimum(runs.limit, ended.end.max(initial=-NEVER))
    at = search(ended.lock, ended.end, runs.lock, limit, "right") - 1
    return np.where((at >= 0) & (ended.lock[at] == runs.lock), ended.end[at], earlier[runs.lock])
