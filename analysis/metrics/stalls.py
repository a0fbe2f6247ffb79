"""Three ways in which the GIL stalls threads: long holds, sleeping with it held, and convoys."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from ..model import LONG_HOLD_INTERVALS, NOBODY, BlockedWithGil, Convoy, LongHold
from ..timeline.rows import NEVER, Array, Rows, among, classes, has, repeats, search, stable_order, sums
from ..timeline.stream import Step, Timeline
from ..timeline.waits import FORCED, POLLED
from .rare_events import optional

_OPEN_EPISODES = 256  # for each holder. Older ones are summed: no wait that is still to come overlaps them.


@dataclass(slots=True)
class _Episode:
    """One long hold, as far as its waiters have been settled."""

    since: int
    until: int
    cost: Counter[int] = field(default_factory=Counter)  # by the holder's site
    waited: Counter[int] = field(default_factory=Counter)  # by waiter
    time: int = NEVER


class Stalls:
    """Its dataclasses hold the timeline's own numbers and times."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._locks = timeline, timeline.locks
        self._interval = np.empty(0, np.int64)  # the switch interval, by process
        self._last_hold = Rows.empty("thread start end")  # of the GIL, for each thread that has held it
        self._last_poll = Rows.empty("thread start end")  # its last GIL wait that timed out
        self.reset(0)

    def reset(self, start: int) -> None:
        self._start = start
        self._episodes: dict[tuple[int, int], list[_Episode]] = {}
        self._long_holds: dict[tuple[int, int, int], LongHold] = {}
        self._merged: dict[int, int] = {}
        self.blocked: dict[tuple[int, int, int], BlockedWithGil] = {}
        self.convoys: dict[tuple[int, int, int], Convoy] = {}

    def add(self, step: Step, everything: bool) -> Array:
        """Returns, for each sited take of the GIL, when its thread had dropped it; -1 for other events."""
        recording, events = self._timeline.recording, step.events
        intervals = [
            recording.processes[process].switch_interval for process in self._timeline.cast.processes
        ]
        self._interval = np.array(intervals, np.int64).clip(1, NEVER // 16)
        waits = step.waits + step.open_waits if everything else step.waits
        gil = self._locks.kind[waits.lock] == int(Kind.GIL)
        long = waits.last & (5 * (waits.end - waits.since) >= 4 * self._by_lock[waits.lock])
        self._add_blocked(waits[long & ~gil & has(waits.flags, Flag.HOLDS_GIL)], step)

        holds = step.holds.only("thread start end")[self._locks.kind[step.holds.lock] == int(Kind.GIL)]
        holds = _by_thread(self._last_hold + holds)
        slow = step.waits[(long & gil)[: len(step.waits)]]
        polls = _by_thread(self._last_poll + slow[has(slow.flags, POLLED)])
        self._add_convoys(slow, holds, polls)
        self._last_hold, self._last_poll = _latest(holds), _latest(polls)

        away_since = np.full(len(events), -1)
        back = np.flatnonzero(
            (events.type == int(Type.ACQUIRE)) & (events.kind == int(Kind.GIL)) & (events.site != 0)
        )
        away_since[back] = _before(holds, events.thread[back], events.time[back]).end
        return away_since

    @property
    def carried(self) -> list[Rows]:
        """The tables that last across a reset."""
        return [self._last_hold, self._last_poll]

    def drop(self, threads: Array) -> None:
        """Forgets the threads in this mask."""
        self._last_hold, self._last_poll = (rows[~threads[rows.thread]] for rows in self.carried)

    def is_short(self, lock: Array, length: Array) -> Array:
        result: Array = length < np.where(self._locks.kind == int(Kind.GIL), self._by_lock, 0)[lock]
        return result

    def is_long(self, lock: Array, length: Array) -> Array:
        least = np.where(self._locks.kind == int(Kind.GIL), LONG_HOLD_INTERVALS * self._by_lock, NEVER)
        result: Array = length >= least[lock]
        return result

    def add_long_holds(self, blamed: Rows) -> None:
        """Takes the parts of waits that are blamed on long holds. NOBODY stands for unlisted waiters."""
        number, first = classes(
            blamed.lock, blamed.thread, blamed.since, blamed.until, blamed.waiter, blamed.site
        )
        rows = blamed[first]
        rows.value = sums(number, blamed.end - blamed.start, len(first))
        rows = rows[np.argsort(rows.since, kind="stable")]
        for lock, thread, since, until, waiter, site, start, value in rows.tuples(
            "lock thread since until waiter site start value"
        ):
            episodes = self._episodes.setdefault((lock, thread), [])
            episode = next((e for e in reversed(episodes) if e.since < until and since < e.until), None)
            if episode is None:
                episodes.append(episode := _Episode(since, until))
                if len(episodes) > _OPEN_EPISODES:
                    self._sum_up(lock, thread, episodes.pop(0), False)
            episode.since, episode.until = min(episode.since, since), max(episode.until, until)
            episode.time = min(episode.time, start)
            episode.cost[site] += value
            episode.waited[waiter] += value

    def long_holds(self, step: Step, merged: dict[int, int]) -> list[LongHold]:
        """Call it once before each reset. `merged` maps sites to those that stand for them."""
        self._merged, earlier, self._long_holds = merged, self._long_holds, {}
        for holds in earlier.values():
            self._count(holds)
        blocked = step.open_waits[step.open_waits.blocked]
        ends = set(blocked.tuples("lock end"))
        for (lock, thread), episodes in self._episodes.items():
            for episode in episodes:
                killed = bool(self._timeline.cast.exited[thread] == episode.until)
                self._sum_up(lock, thread, episode, killed or (lock, episode.until) in ends)
        return list(self._long_holds.values())

    def _sum_up(self, lock: int, thread: int, episode: _Episode, ongoing: bool) -> None:
        unlisted = episode.waited.pop(NOBODY, 0) > 0
        longest = max(episode.waited.values(), default=0)
        if longest < LONG_HOLD_INTERVALS * self._interval[self._locks.process[lock]]:
            return
        cost: Counter[int] = Counter()
        for site, value in episode.cost.items():
            cost[self._merged.get(site, site)] += value
        site = max(cost, key=lambda site: (site != 0, cost[site]))
        holds = LongHold(lock, thread, site, 1, longest, episode.time, cost.total(), set(episode.waited))
        holds.ongoing, holds.more_waiters = ongoing, unlisted
        self._count(holds)

    def _count(self, holds: LongHold) -> None:
        holds.site = self._merged.get(holds.site, holds.site)
        row = self._long_holds.setdefault((holds.lock, holds.thread, holds.site), holds)
        if row is not holds:
            row.count += holds.count
            row.cost_ns += holds.cost_ns
            row.waiters |= holds.waiters
            row.ongoing |= holds.ongoing
            row.more_waiters |= holds.more_waiters
            if holds.longest_ns > row.longest_ns:
                row.longest_ns, row.time = holds.longest_ns, holds.time

    @property
    def _by_lock(self) -> Array:
        """The switch interval."""
        result: Array = (
            self._interval.take(self._locks.process) if len(self._interval) else self._locks.process
        )
        return result

    def _add_blocked(self, sleeps: Rows, step: Step) -> None:
        # threading's locks drop the GIL before they block.
        sleeps = sleeps[~among(self._locks.kind[sleeps.lock], Kind.PY_LOCK, Kind.PY_RLOCK)]
        sleeps = sleeps[(sleeps.end - sleeps.since > self._by_lock[sleeps.lock]) & (sleeps.end > self._start)]
        if not len(sleeps):
            return
        others = step.waits + step.open_waits
        others = others[self._locks.kind[others.lock] == Kind.GIL]
        process = self._locks.process[others.lock]
        for lock, thread, site, since, end, holder, holder_site in sleeps.tuples(
            "lock thread site since end holder holder_site"
        ):
            gil, start = self._timeline.cast.gil[thread], max(since, self._start)
            theirs = others.lock == gil if gil > 0 else process == self._locks.process[lock]
            overlap = np.minimum(others.end[theirs], end) - np.maximum(others.start[theirs], start)
            row = self.blocked.setdefault(
                (lock, thread, site), BlockedWithGil(lock, thread, site, 0, 0, 0, 0, 0)
            )
            self._locks.pinned[lock] = True
            row.count += 1
            row.wait_ns += end - start
            row.cost_ns += int(overlap.clip(0).sum())
            if end - since > row.longest_ns:
                row.longest_ns, row.time = end - since, since
                row.holder, row.holder_site = optional(holder), holder_site

    def _add_convoys(self, waits: Rows, holds: Rows, polls: Rows) -> None:
        interval = self._by_lock[waits.lock]
        hold, poll = _before(holds, waits.thread, waits.since), _before(polls, waits.thread, waits.since)
        seen = hold.end >= poll.end
        dropped = np.where(seen, hold.end, poll.end)
        waits.away = waits.since - dropped
        # A holder is asked to drop the GIL only after a waiter's whole interval.
        forced = has(waits.flags, FORCED) | (seen & (10 * (hold.end - hold.start) >= 9 * interval))
        waits = waits[(dropped >= 0) & (5 * waits.away < interval) & ~forced & (waits.end > self._start)]
        number, first = classes(waits.lock, waits.thread, waits.holder)
        rows = waits[first]
        rows.count, rows.away = np.bincount(number), sums(number, waits.away, len(first))
        rows.wait = sums(number, waits.end - waits.since, len(first))
        np.maximum.at(rows.end, number, waits.end)
        for lock, thread, holder, site, count, wait, away, since, end in rows.tuples(
            "lock thread holder site count wait away since end"
        ):
            fresh = Convoy(lock, thread, optional(holder), site, 0, 0, 0, since, end)
            row = self.convoys.setdefault((lock, thread, holder), fresh)
            row.count += count
            row.wait_ns += wait
            row.away_ns += away
            row.site, row.last = row.site or site, end


def _by_thread(spans: Rows) -> Rows:
    return spans[stable_order(spans.thread)]


def _latest(spans: Rows) -> Rows:
    return spans[np.flatnonzero(~np.roll(repeats(spans.thread), -1))]


def _before(spans: Rows, thread: Array, time: Array) -> Rows:
    """Each thread's last span that had ended by then, or one that ends at -1."""
    if not len(spans):
        return Rows(start=np.full(len(time), -1), end=np.full(len(time), -1))
    at = search(spans.thread, spans.end, thread, time, "right") - 1
    found = spans[at]
    found.end[(at < 0) | (found.thread != thread)] = -1
    return found
