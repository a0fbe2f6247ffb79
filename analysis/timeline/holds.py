"""Pairs ACQUIRE and RELEASE events into holds, and works out when each hold began and ended.

tracefile/holds.py has the rule for which events belong together. The events of a hold that has not ended are
put in front of the next batch, so the result doesn't depend on where batches end.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.holds import pair_holds
from ...tracefile.kinds import Kind
from .arrays import NEVER_NS, Array, among, has, repeats, search, stable_order, time_order
from .locks import LockColumns
from .numbering import Numbering
from .stretches import HOLD_LEVEL, Stretches
from .tables import Events, EventsWithSites, Holds

# Locks that are freed while held look held for ever. Past this many, a thread's oldest are forgotten.
MAX_OPEN_HOLDS = 1 << 20
MAX_LEFT_HOLDS = 1024  # that ended threads have left open, in a live analysis


@dataclass(kw_only=True)
class _Runs(Holds):
    """The hold that each run of events may be. The next four columns are indexes of those events."""

    take: Array
    second_take: Array
    began: Array  # the event that says when the hold began
    last: Array
    released: Array


@dataclass(kw_only=True)
class _OpenRuns(_Runs):
    limit: Array  # the end of its stretch
    asked_at: Array  # its start, before that is moved past the lock's last release


class HoldPairer:
    def __init__(self, numbering: Numbering, locks: LockColumns) -> None:
        self._numbering, self._locks = numbering, locks
        self.unfinished = EventsWithSites.empty()

    def step(self, events: Events, stretches: Stretches, now: int) -> tuple[Holds, Holds]:
        """Returns the holds that have ended, by lock and then by end, and those that go on, cut at `now`."""
        locks = self._locks
        rows = self.unfinished + self._relevant(events)
        rows = rows[~locks.signal[rows.lock]]
        level = HOLD_LEVEL.take(locks.kind)[rows.lock]
        stretch = stretches.find(locks.process[rows.lock], level, rows.time)
        if not (watched := stretch >= 0).all():
            rows, stretch = rows[watched], stretch[watched]
        place = stable_order(rows.lock, rows.thread)
        rows, stretch = rows[place], stretch.take(place)
        runs = self._runs(rows, stretch, stretches)

        # An exit ends a hold of the GIL only if its take was seen: the thread may not have had it.
        over = np.flatnonzero(runs.released & (runs.take_seen | (rows.type[runs.last] == int(Type.RELEASE))))
        by_time = np.full(len(rows), -1)
        by_time[place[runs.last[over]]] = over
        over = by_time[by_time >= 0]
        ended = Holds.of(runs)[over[stable_order(runs.lock[over])]]
        self._start_after_releases(ended)

        runs = runs[~runs.released]
        unended = _OpenRuns(**vars(runs), limit=stretches.end[stretch[runs.last]], asked_at=runs.start)
        unended = self._without_stale(unended, ended)
        self._keep_unfinished(rows, unended[unended.limit >= now])
        self._note_releases(ended)

        held = self._holders(unended[unended.take_seen & (rows.type[unended.began] != Type.WAIT)])
        held.end = np.minimum(np.minimum(held.limit, stretches.watched_until[locks.process[held.lock]]), now)
        held.start = np.minimum(held.start, held.end)
        if len(cut := held[held.limit < now]):
            ended += cut
            ended = ended[time_order(ended.lock, ended.end)]
        return ended, Holds.of(held)[held.limit >= now]

    def drop(self, ended: Array, dead: Array) -> None:
        """Forgets the holds of the `dead` threads, and all but the latest that the `ended` ones left open."""
        rows = self.unfinished[~dead[self.unfinished.thread]]
        left = np.sort(rows.time[ended[rows.thread]])
        oldest = left[-MAX_LEFT_HOLDS] if len(left) > MAX_LEFT_HOLDS else -NEVER_NS
        self.unfinished = rows[~ended[rows.thread] | (rows.time >= oldest)]

    def _relevant(self, events: Events) -> EventsWithSites:
        """Returns the events that affect holds. A thread's exit gets its GIL as its lock, to release it."""
        wanted = among(events.type, Type.ACQUIRE, Type.RELEASE)
        if len(takes := np.flatnonzero((events.type == int(Type.ACQUIRE)) & (events.kind == int(Kind.GIL)))):
            self._numbering.last_gil[events.thread[takes]] = events.lock[takes]
        wanted |= among(events.type, Type.WAIT, Type.WOKEN) & (events.kind != int(Kind.GIL))
        wanted &= HOLD_LEVEL.take(events.kind) > 0
        exits = np.flatnonzero(events.type == int(Type.THREAD_EXIT))
        rows = EventsWithSites.of(events)
        if len(exits := exits[self._numbering.last_gil[rows.thread[exits]] > 0]):
            rows.lock = rows.lock.copy()
            rows.lock[exits] = self._numbering.last_gil[rows.thread[exits]]
            wanted[exits] = True
        return rows[wanted]

    @staticmethod
    def _runs(rows: EventsWithSites, stretch: Array, stretches: Stretches) -> _Runs:
        """Returns a row for each run of a thread's events on a lock, with the times that these show."""
        runs = pair_holds(rows.type, rows.lock, rows.thread, stretch)
        first, take, seen = runs.first, runs.take, runs.take_seen
        flags = rows.flags[take]
        # A Python lock's ACQUIRE comes only once the thread has the GIL back, but it had the lock on waking.
        prior = np.maximum(take - (seen | runs.released), first)
        woke = (rows.type[prior] == int(Type.WOKEN)) & ~has(rows.flags[prior], Flag.TIMED_OUT)
        began = np.where(woke, prior, take)
        last_before_release = np.minimum(runs.second_take - 1, runs.last - runs.released)
        began = np.where(seen & has(flags, Flag.PENDING), last_before_release, began)
        return _Runs(
            lock=rows.lock[first],
            thread=rows.thread[first],
            start=np.where(seen | woke, rows.time[began], stretches.start[stretch[first]]),
            end=rows.time[runs.last],
            site=rows.site[take] * seen,
            flags=flags,
            take_seen=seen,
            take=take,
            second_take=runs.second_take,
            began=began,
            last=runs.last,
            released=runs.released,
        )

    def _start_after_releases(self, ended: Holds) -> None:
        """Moves the start of each hold past the last release that was in its way."""
        same = repeats(ended.lock)
        bound = np.where(same, np.roll(ended.end, 1), self._locks.last_release[ended.lock])
        shared = has(ended.flags, Flag.SHARED)
        if shared.any():
            writer = np.maximum.accumulate(np.where(shared, -1, np.arange(len(ended))))
            here = (writer >= 0) & (ended.lock[writer] == ended.lock)
            written = np.where(here, ended.end[writer], self._locks.last_exclusive_release[ended.lock])
            bound = np.where(shared & ended.take_seen, written, bound)
        ended.start = np.maximum(ended.start, bound)

    def _note_releases(self, ended: Holds) -> None:
        self._locks.last_release[ended.lock] = ended.end
        alone = ~has(ended.flags, Flag.SHARED)
        self._locks.last_exclusive_release[ended.lock[alone]] = ended.end[alone]

    def _without_stale(self, runs: _OpenRuns, ended: Holds) -> _OpenRuns:
        """Starts holds after the last release. One that was granted before it has lost its own RELEASE."""
        bound = _last_end(ended, runs, self._locks.last_release)
        shared = has(runs.flags, Flag.SHARED)
        if shared.any():
            written = _last_end(
                ended[~has(ended.flags, Flag.SHARED)], runs, self._locks.last_exclusive_release
            )
            bound = np.where(shared, written, bound)
        runs.start = np.maximum(runs.start, bound)
        return runs[has(runs.flags, Flag.PENDING) | (runs.end >= bound)]

    @staticmethod
    def _holders(runs: _OpenRuns) -> _OpenRuns:
        """Returns the true claims to each lock: the last that was granted, or else the first that asked."""
        rank = np.where(has(runs.flags, Flag.PENDING), runs.asked_at, -runs.asked_at - 1)
        shared = has(runs.flags, Flag.SHARED)
        order = np.lexsort((rank, shared, runs.limit, runs.lock))
        runs, shared = runs[order], shared[order]
        return runs[shared | ~repeats(runs.lock, runs.limit)]

    def _keep_unfinished(self, rows: EventsWithSites, runs: _OpenRuns) -> None:
        """Keeps the few events from which the next step can make these runs again."""
        if len(runs) > MAX_OPEN_HOLDS:
            runs = runs[time_order(runs.thread, -runs.start)]
            runs = runs[np.arange(len(runs)) - np.searchsorted(runs.thread, runs.thread) < MAX_OPEN_HOLDS]
        held = runs[runs.take_seen]
        woken = runs.last[~runs.take_seen & (rows.type[runs.last] == Type.WOKEN)]
        keep = np.concatenate((held.take, held.began, held.second_take[held.second_take <= held.last], woken))
        self.unfinished = rows[np.bincount(keep, minlength=len(rows)) > 0]


def _last_end(ended: Holds, runs: _OpenRuns, earlier: Array) -> Array:
    """Returns when each run's lock was last released within its stretch."""
    if not len(ended):
        result: Array = earlier[runs.lock]
        return result
    limit = np.minimum(runs.limit, ended.end.max(initial=-NEVER_NS))
    at = search(ended.lock, ended.end, runs.lock, limit, "right") - 1
    return np.where((at >= 0) & (ended.lock[at] == runs.lock), ended.end[at], earlier[runs.lock])
