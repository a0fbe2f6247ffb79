"""Finds three ways in which the GIL stalls threads: long holds, sleeping with it held, and convoys."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind, trait_array
from ..model import LONG_HOLD_INTERVALS, NOBODY, BlockedWithGil, Convoy, LongHold
from ..timeline.arrays import NEVER_NS, Array, has, number_distinct, repeats, search, stable_order, sums
from ..timeline.renumbering import Renumbering
from ..timeline.rows import tuples
from ..timeline.stream import Step, Timeline
from ..timeline.tables import FORCED, POLLED, ThreadSpans, WaitPieces
from .blame_tables import BlamedParts
from .history import History
from .rare_events import optional
from .switch_interval import SwitchIntervals

_OPEN_EPISODES = 256  # for each holder. Older ones are summed: no wait that is still to come overlaps them.
_TIMER_SLACK_NS = 500_000  # a waiter's timeout may come so much later than the switch interval
_THREADING_OBJECT = trait_array(lambda traits: traits.threading_object)


@dataclass(slots=True)
class _Episode:
    """One long hold, as far as its waiters have been settled."""

    since: int
    until: int
    cost: Counter[int] = field(default_factory=Counter)  # by the holder's site
    waited: Counter[int] = field(default_factory=Counter)  # by waiter
    time: int = NEVER_NS  # when the first waiter began to be kept by it
    asleep_ns: int = 0  # of its cost, the part in which the holder slept

    def renumbered(self, new: Renumbering) -> _Episode:
        cost = Counter({new.site(site): value for site, value in self.cost.items()})
        waited = Counter({new.thread(waiter): value for waiter, value in self.waited.items()})
        return replace(self, cost=cost, waited=waited)


class Stalls:
    """Sums the stalls of a period in the model's dataclasses, with the timeline's numbers and times."""

    def __init__(self, timeline: Timeline, history: History) -> None:
        self._timeline, self._locks, self._history = timeline, timeline.locks, history
        self._intervals = SwitchIntervals([], 0)
        self._last_hold = ThreadSpans.empty()  # of the GIL, for each thread that has held it
        self._last_poll = ThreadSpans.empty()  # its last GIL wait that timed out
        self._episodes: dict[tuple[int, int], list[_Episode]] = {}  # by lock and holder
        self.blocked: dict[tuple[int, int, int], BlockedWithGil] = {}  # by lock, thread and site
        self.begin_period(0)

    def begin_period(self, start: int) -> None:
        self._start = start
        # A hold that goes on is judged by its whole length, however many periods it lasts.
        self._episodes = {
            key: ongoing
            for key, episodes in self._episodes.items()
            if (ongoing := [each for each in episodes if each.until >= start])
        }
        # So a sleep that has ended within it must still explain it. One that goes on is counted again.
        since = {thread: episodes[0].since for (_, thread), episodes in self._episodes.items()}
        self.blocked = {
            key: row
            for key, row in self.blocked.items()
            if since.get(row.thread, NEVER_NS) < row.time + row.longest_ns < start
        }
        self._long_holds: dict[tuple[int, int, int], LongHold] = {}
        self._merged_sites: Array | None = None  # known once the period has ended
        self.convoys: dict[tuple[int, int, int], Convoy] = {}

    def add(self, step: Step, include_open: bool) -> Array:
        """Returns for each take of the GIL that has a site when its thread had dropped it, or else -1."""
        recording, events = self._timeline.recording, step.events
        processes = [recording.processes[id] for id in self._timeline.numbering.processes]
        self._intervals = SwitchIntervals(processes, recording.header.start)
        waits = step.waits + step.open_waits if include_open else step.waits
        gil = self._locks.kind[waits.lock] == int(Kind.GIL)
        long = waits.last & (5 * (waits.end - waits.since) >= 4 * self._interval(waits.lock, waits.end))
        self._add_blocked(waits[long & ~gil & has(waits.flags, Flag.HOLDS_GIL)], step)

        holds = ThreadSpans.of(step.holds)[self._locks.kind[step.holds.lock] == int(Kind.GIL)]
        holds = _by_thread(self._last_hold + holds)
        slow = step.waits[(long & gil)[: len(step.waits)]]
        polls = _by_thread(self._last_poll + slow[has(slow.flags, POLLED)])
        self._add_convoys(slow, holds, polls)
        self._last_hold, self._last_poll = _latest(holds), _latest(polls)

        away_since = np.full(len(events), -1)
        back = np.flatnonzero(
            (events.type == int(Type.ACQUIRE)) & (events.kind == int(Kind.GIL)) & (events.site != 0)
        )
        away_since[back] = _before(holds, events.thread[back], events.time[back])[1]
        return away_since

    def drop(self, threads: Array) -> None:
        """Forgets the threads in this mask."""
        self._last_hold = self._last_hold[~threads[self._last_hold.thread]]
        self._last_poll = self._last_poll[~threads[self._last_poll.thread]]
        self._episodes = {key: episodes for key, episodes in self._episodes.items() if not threads[key[1]]}
        self.blocked = {key: row for key, row in self.blocked.items() if not threads[row.thread]}

    def renumber(self, new: Renumbering) -> None:
        self._last_hold.renumber(new)
        self._last_poll.renumber(new)
        blocked = map(new.blocked_with_gil, self.blocked.values())
        self.blocked = {(row.lock, row.thread, row.site): row for row in blocked}
        self._episodes = {
            (new.lock(lock), new.thread(thread)): [episode.renumbered(new) for episode in episodes]
            for (lock, thread), episodes in self._episodes.items()
        }

    def is_short(self, lock: Array, start: Array, end: Array) -> Array:
        """Returns whether each hold is of a GIL, and shorter than a switch interval."""
        result: Array = (self._locks.kind[lock] == int(Kind.GIL)) & (end - start < self._interval(lock, end))
        return result

    def is_long(self, lock: Array, start: Array, end: Array) -> Array:
        """Returns whether each hold is of a GIL, and long enough that it may be a LongHold."""
        least = LONG_HOLD_INTERVALS * self._interval(lock, end)
        result: Array = (self._locks.kind[lock] == int(Kind.GIL)) & (end - start >= least)
        return result

    def add_long_holds(self, blamed: BlamedParts) -> None:
        """Takes the parts of waits that are blamed on long holds. NOBODY stands for unlisted waiters.

        Time in which the holder had no CPU is not its fault, and is left out.
        """
        number, first = number_distinct(
            blamed.lock, blamed.thread, blamed.since, blamed.until, blamed.waiter, blamed.site
        )
        without_cpu = self._history.ready_within(blamed.thread, blamed.start, blamed.end)
        own = (blamed.end - blamed.start - without_cpu - self._asked_late(blamed)).clip(0)
        waiting = self._history.waiting_within(blamed.thread, blamed.start, blamed.end)
        values, asleep = (sums(number, each, len(first)) for each in (own, np.minimum(waiting, own)))
        order = np.argsort(blamed.since[first], kind="stable")
        rows = blamed[first[order]]
        columns = rows.lock, rows.thread, rows.since, rows.until, rows.waiter, rows.site, rows.start
        for lock, thread, since, until, waiter, site, start, value, asleep_ns in tuples(
            *columns, values[order], asleep[order]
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
            episode.asleep_ns += asleep_ns

    def _asked_late(self, blamed: BlamedParts) -> Array:
        """Returns how much of each part passed before its waiter had a CPU to ask the holder to let go."""
        number, first = number_distinct(blamed.thread, blamed.since, blamed.waiter)
        due = blamed.start[first][number] + self._interval(blamed.lock, blamed.until) + _TIMER_SLACK_NS
        waiter = self._history.at(blamed.waiter, due)
        asked = np.where(waiter.ready_ns > 0, waiter.ready_since + waiter.ready_ns, due)
        result: Array = (np.minimum(asked, blamed.end) - np.maximum(due, blamed.start)).clip(0)
        return result

    def long_holds(self, step: Step, merged_sites: Array) -> list[LongHold]:
        """Returns the long holds of a period that has ended. Call it only once for each."""
        self._merged_sites, earlier, self._long_holds = merged_sites, self._long_holds, {}
        for holds in earlier.values():
            self._count(holds)
        blocked = step.open_waits[step.open_waits.blocked]
        ends = set(tuples(blocked.lock, blocked.end))
        for (lock, thread), episodes in self._episodes.items():
            for episode in episodes:
                killed = bool(self._timeline.numbering.exited_at[thread] == episode.until)
                self._sum_up(lock, thread, episode, killed or (lock, episode.until) in ends)
        return list(self._long_holds.values())

    def _sum_up(self, lock: int, thread: int, episode: _Episode, ongoing: bool) -> None:
        waited = dict(episode.waited)
        unlisted = waited.pop(NOBODY, 0) > 0
        longest = max(waited.values(), default=0)
        interval = int(self._interval(np.array([lock]), np.array([episode.until]))[0])
        if longest < LONG_HOLD_INTERVALS * interval:
            return
        cost: Counter[int] = Counter()
        for site, value in episode.cost.items():
            cost[self._merged(site)] += value
        site = max(cost, key=lambda site: (site != 0, cost[site]))
        holds = LongHold(
            lock=lock,
            thread=thread,
            site=site,
            count=1,
            longest_ns=longest,
            switch_interval=interval,
            time=episode.time,
            cost_ns=cost.total(),
            waiters=set(waited),
            ongoing=ongoing,
            asleep_ns=episode.asleep_ns,
            more_waiters=unlisted,
        )
        self._count(holds)

    def _merged(self, site: int) -> int:
        return site if self._merged_sites is None else int(self._merged_sites[site])

    def _count(self, holds: LongHold) -> None:
        holds.site = self._merged(holds.site)
        row = self._long_holds.setdefault((holds.lock, holds.thread, holds.site), holds)
        if row is not holds:
            row.count += holds.count
            row.cost_ns += holds.cost_ns
            row.asleep_ns += holds.asleep_ns
            row.waiters |= holds.waiters
            row.ongoing |= holds.ongoing
            row.more_waiters |= holds.more_waiters
            if holds.longest_ns > row.longest_ns:
                row.longest_ns, row.time = holds.longest_ns, holds.time
                row.switch_interval = holds.switch_interval

    def _interval(self, lock: Array, end: Array) -> Array:
        """Returns the switch interval that judges each wait or hold. It is known once a thread has waited."""
        return self._intervals.before(self._locks.process[lock], end)

    def _add_blocked(self, sleeps: WaitPieces, step: Step) -> None:
        # threading's locks drop the GIL before they block.
        sleeps = sleeps[~_THREADING_OBJECT.take(self._locks.kind[sleeps.lock])]
        sleeps = sleeps[
            (sleeps.end - sleeps.since > self._interval(sleeps.lock, sleeps.end)) & (sleeps.end > self._start)
        ]
        if not len(sleeps):
            return
        others = step.waits + step.open_waits
        others = others[self._locks.kind[others.lock] == Kind.GIL]
        process = self._locks.process[others.lock]
        without_cpu = self._history.ready_within(sleeps.thread, sleeps.since, sleeps.end)
        without_cpu += self._history.ready_within(sleeps.holder, sleeps.since, sleeps.end)
        for lock, thread, site, since, end, holder, holder_site, ready_ns in tuples(
            sleeps.lock,
            sleeps.thread,
            sleeps.site,
            sleeps.since,
            sleeps.end,
            sleeps.holder,
            sleeps.holder_site,
            without_cpu,
        ):
            gil, start = self._timeline.numbering.last_gil[thread], max(since, self._start)
            theirs = others.lock == gil if gil > 0 else process == self._locks.process[lock]
            overlap = np.minimum(others.end[theirs], end) - np.maximum(others.start[theirs], start)
            row = self.blocked.setdefault((lock, thread, site), BlockedWithGil(lock, thread, site))
            self._locks.pinned[lock] = True
            row.count += 1
            row.wait_ns += end - start
            row.earlier_ns += start - since
            row.cost_ns += (cost_ns := int(overlap.clip(0).sum()))
            row.starved_ns += cost_ns * min(ready_ns, end - since) // (end - since)
            if end - since > row.longest_ns:
                row.longest_ns, row.time = end - since, since
                row.holder, row.holder_site = optional(holder), holder_site

    def _add_convoys(self, waits: WaitPieces, holds: ThreadSpans, polls: ThreadSpans) -> None:
        interval = self._interval(waits.lock, waits.end)
        hold_start, hold_end = _before(holds, waits.thread, waits.since)
        _, poll_end = _before(polls, waits.thread, waits.since)
        seen = hold_end >= poll_end
        dropped = np.where(seen, hold_end, poll_end)
        away = waits.since - dropped
        # A holder is asked to drop the GIL only after a waiter's whole interval.
        forced = has(waits.flags, FORCED) | (seen & (10 * (hold_end - hold_start) >= 9 * interval))
        in_convoy = (dropped >= 0) & (5 * away < interval) & ~forced & (waits.end > self._start)
        waits, away = waits[in_convoy], away[in_convoy]
        number, first = number_distinct(waits.lock, waits.thread, waits.holder)
        rows = waits[first]
        np.maximum.at(rows.end, number, waits.end)
        totals = (
            np.bincount(number),
            sums(number, waits.end - waits.since, len(first)),
            sums(number, away, len(first)),
        )
        for lock, thread, holder, site, since, end, count, wait_ns, away_ns in tuples(
            rows.lock, rows.thread, rows.holder, rows.site, rows.since, rows.end, *totals
        ):
            fresh = Convoy(lock=lock, waiter=thread, holder=optional(holder), site=site, time=since, last=end)
            row = self.convoys.setdefault((lock, thread, holder), fresh)
            row.count += count
            row.wait_ns += wait_ns
            row.away_ns += away_ns
            row.site, row.last = row.site or site, end


def _by_thread(spans: ThreadSpans) -> ThreadSpans:
    return spans[stable_order(spans.thread)]


def _latest(spans: ThreadSpans) -> ThreadSpans:
    return spans[np.flatnonzero(~np.roll(repeats(spans.thread), -1))]


def _before(spans: ThreadSpans, thread: Array, time: Array) -> tuple[Array, Array]:
    """Returns the start and end of each thread's last span that had ended by then. The end is -1 for none."""
    if not len(spans):
        return np.full(len(time), -1), np.full(len(time), -1)
    at = search(spans.thread, spans.end, thread, time, "right") - 1
    return spans.start[at], np.where((at >= 0) & (spans.thread[at] == thread), spans.end[at], -1)
