"""Gives every nanosecond of each wait to the holder of that moment and its stack, to hand-off, or to nobody.

A wait is settled once its lock's history up to its end can't change: at the lock's next release.
"""

from __future__ import annotations

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from ..model import NOBODY
from ..naming import merge_stacks
from ..timeline import crowds
from ..timeline.holds import HOLD
from ..timeline.rows import (
    NEVER,
    Array,
    Rows,
    Tally,
    classes,
    expand,
    following,
    has,
    repeats,
    search,
    sums,
    time_order,
)
from ..timeline.stream import Step, Timeline
from ..timeline.windows import HOLD_LEVEL
from .overlap import (
    FEW_SPANS,
    longest_at,
    overlap_by_group,
    overlap_by_holder,
    overlaps,
    reach,
    time_in,
    waiting_in,
)
from .stalls import Stalls

HANDOFF = -2  # as a `holder`, where NOBODY means unknown
BACKLOG = 1 << 18  # with more rows unsettled, all is settled as if the trace ended here
SAMPLE_PERIOD_NS = 1_000_000  # a waiter takes no sample if another has just done so

MAX_READER_SLICES = 1 << 19  # past this many at once, a crowd of readers is blamed as one
_MANY_WAITERS = 256

# Bits of `basis`, with crowds.MIXED.
DURING = 1  # `site` was seen in the hold, not at its start
SHORT = 2  # a GIL hold of less than a switch interval
ESTIMATED = 4

# `since` and `until` bound the whole hold.
_PART = "lock thread start end site basis since until"
_BLAME = "lock waiter holder site basis"
_WAIT = "lock thread start end told"
# A thread's stack at one time. One that is `sampled` is the present stack; any other is an event's site.
_SIGHTING = "thread time site lock sampled"


class Blamer:
    def __init__(self, timeline: Timeline, stalls: Stalls) -> None:
        self._timeline, self._locks, self._stalls = timeline, timeline.locks, stalls
        self._waits = Rows.empty(_WAIT)
        self._holds = Rows.empty(HOLD)
        self._sightings = Rows.empty(_SIGHTING)
        self._settled = np.empty(0, np.int64)  # for each thread, how far its present wait is blamed
        self.reset(0)

    def reset(self, start: int) -> None:
        self.tally = Tally(_BLAME)
        self._crowded = False  # the blame is known to be too large to be kept pair by pair
        self._checked_rows = 0
        self._start = start

    @property
    def busy(self) -> list[Array]:
        return [rows.lock for rows in self.carried]

    @property
    def carried(self) -> list[Rows]:
        """The tables of what is not settled yet."""
        return [self._waits, self._holds, self._sightings]

    def drop(self, threads: Array) -> None:
        """Forgets what the threads in this mask have left unsettled."""
        self._waits, self._holds, self._sightings = (rows[~threads[rows.thread]] for rows in self.carried)

    def renumber(self, kept_threads: Array) -> None:
        """Follows a renumbering that kept the threads in this mask. Leaves `carried` alone."""
        self._settled = self._settled[kept_threads]

    def add(self, step: Step, away_since: Array, everything: bool) -> None:
        """`away_since` is for each event, if it takes the GIL and has a site, when its thread dropped it."""
        locks = self._locks
        self._settled = np.pad(self._settled, (0, len(self._timeline.cast.threads) - len(self._settled)))
        waits = self._waits + self._unsettled(step.waits)
        going = self._unsettled(step.open_waits)
        going = going[(going.start < going.end) | (going.end >= step.now)]  # the rest will need no hold
        earliest = _earliest(len(locks), (waits.lock, waits.start), (going.lock, going.start))
        holds = self._needed(self._holds + step.holds, earliest)
        self._sightings += self._sighted(step, away_since, holds, waits + going)

        frontier = self._frontier(step)
        if everything or len(self._waits) + len(self._holds) + len(self._sightings) > BACKLOG:
            self._settle(waits + going, holds + step.open_holds, step.now)
            self._settled[going.thread] = going.start = going.end
            self._waits = Rows.empty(_WAIT)
            self._sightings = self._sightings[self._sightings.time >= step.now - SAMPLE_PERIOD_NS]
        else:
            ready = waits.end <= frontier[waits.lock]
            self._settle(waits[ready], holds, step.now)
            self._waits = waits[~ready]

        waits = self._waits + going
        earliest = _earliest(len(locks), (waits.lock, waits.start))
        self._holds = self._needed(holds, earliest)
        holds, named, seen = self._holds + step.open_holds, waits[waits.told >= 0], self._sightings
        by_thread = _earliest(len(self._settled), (holds.thread, holds.start), (named.told, named.start))
        by_lock = np.minimum(earliest, frontier)
        keep_from = np.minimum(by_thread[seen.thread], np.where(seen.sampled, by_lock[seen.lock], NEVER))
        self._sightings = seen[seen.time >= keep_from - SAMPLE_PERIOD_NS]

    def _unsettled(self, pieces: Rows) -> Rows:
        waits = pieces.only(_WAIT)[~self._locks.signal[pieces.lock]]
        waits.start = np.maximum(np.maximum(waits.start, self._start), self._settled[waits.thread])
        waits.end = np.maximum(waits.end, waits.start)
        return waits

    def _needed(self, holds: Rows, earliest: Array) -> Rows:
        needed = holds.end > earliest[holds.lock]
        np.maximum.at(self._locks.freed, holds.lock[~needed], holds.end[~needed])
        return holds[needed]

    def _frontier(self, step: Step) -> Array:
        """For each lock, the time up to which its holds are known."""
        locks, windows = self._locks, self._timeline.windows
        if not len(windows.last):
            return np.full(len(locks), step.now)
        stretch = windows.find(locks.process, HOLD_LEVEL.take(locks.kind), np.full(len(locks), step.now))
        frontier: Array = np.minimum(np.maximum(locks.released, windows.start[stretch]), step.now)
        readers = step.open_holds[has(step.open_holds.flags, Flag.SHARED)]
        np.minimum.at(frontier, readers.lock, readers.start)
        frontier[locks.signal] = step.now
        return frontier

    def _sighted(self, step: Step, away_since: Array, holds: Rows, waits: Rows) -> Rows:
        cast, events = self._timeline.cast, step.events
        samples = events[(events.type == int(Type.SAMPLE)) & (events.site != 0)]
        samples.thread = cast.by_native_ids(cast.process[samples.thread], samples.arg)
        origin = cast.recording.header.start
        stacks = [
            (cast.threads[state.thread], snapshot.time - origin, cast.site(state.site), 0)
            for snapshot in step.snapshots
            for state in snapshot.threads
            if state.site and state.thread in cast.threads
        ]
        table = np.array(stacks, np.int64).reshape(-1, 4)
        seen = Rows(thread=table[:, 0], time=table[:, 1], site=table[:, 2], lock=table[:, 3])
        seen += samples[samples.thread >= 0]
        sampled = len(seen)

        holding = np.zeros(len(self._settled), bool)
        for rows, thread in (
            (holds, holds.thread),
            (step.open_holds, step.open_holds.thread),
            (waits, waits.told),
        ):
            holding[thread[(self._locks.kind[rows.lock] != int(Kind.GIL)) & (thread >= 0)]] = True
        if holding.any():
            # The site of a wait, or of taking the GIL back, holds for a stretch: it is put at both ends.
            sited = holding[events.thread] & (events.site != 0) & (events.type != int(Type.SAMPLE))
            seen += events[sited]
            returns = sited & (away_since >= 0)
            dropped, woken = events[returns], step.waits[holding[step.waits.thread] & (step.waits.site != 0)]
            dropped.time, woken.time = away_since[returns], woken.end
            seen = seen + dropped + woken
        seen.sampled = np.arange(len(seen)) < sampled
        return seen

    def _settle(self, waits: Rows, holds: Rows, now: int) -> None:
        waits = waits[waits.end > waits.start]
        if not len(waits):
            return
        wanted = np.zeros(len(self._locks), bool)
        wanted[waits.lock] = True
        holds = holds.only("lock thread start end site")[wanted[holds.lock]]
        holds = holds[time_order(holds.lock, holds.start)]
        holds.since, holds.until = holds.start, holds.end
        parts = self._by_stack(holds[holds.end > holds.start], 0).only(_PART)
        if (repeats(parts.lock)[1:] & (parts.start[1:] < parts.end[:-1])).any():
            parts = _shared_out(parts, waits)
        self._blame_holders(waits, parts)

        free, unseen = self._between(holds, np.flatnonzero(wanted), now)
        nobody = np.zeros(len(waits), np.int64)
        handoff = time_in(free, waits)
        self.tally.add(
            lock=waits.lock,
            waiter=waits.thread,
            holder=nobody + HANDOFF,
            site=nobody,
            basis=nobody,
            value=handoff,
        )
        for i, _, start, end in overlaps(waits, unseen):
            self._blame_named(waits[i], start, end)

    def _blame_holders(self, waits: Rows, parts: Rows) -> None:
        self._crowded = self._crowded or not self._blame_pairs(waits, parts)
        if self._crowded:
            self._blame_crowd(waits, parts)
        self._check_size()
        long = parts[self._stalls.is_long(parts.lock, parts.until - parts.since)]
        if self._crowded and len(long):
            waits, unlisted = crowds.with_fewer_waiters(waits, long)
            rest = long[unlisted > 0]
            rest.waiter, rest.end = np.full(len(rest), NOBODY), rest.start + unlisted[unlisted > 0]
            self._stalls.add_long_holds(rest)
        for i, j, start, end in overlaps(waits, long):
            kept = long[j]
            kept.waiter, kept.start, kept.end = waits.thread[i], start, end
            self._stalls.add_long_holds(kept)

    def _blame_pairs(self, waits: Rows, parts: Rows) -> bool:
        """Blames each holder for each waiter. Gives up and returns False once that makes too many rows."""
        waits.group, waiters = classes(waits.lock, waits.thread)
        parts.group, holders = classes(parts.thread, parts.site, parts.basis)
        if len(waiters) > _MANY_WAITERS * len(holders):
            shares = overlap_by_holder(waits, parts)
        else:
            by_group = overlap_by_group(waits, len(waiters), parts, len(holders))
            shares = ((waiters[waiter], holders[holder], value) for waiter, holder, value in by_group)
        if len(waiters) * len(holders) <= crowds.MAX_ROWS:
            for wait, part, value in shares:
                _add_shares(self.tally, waits, wait, parts, part, value)
            return True
        fresh, checked = Tally(_BLAME), crowds.MAX_ROWS
        for wait, part, value in shares:
            _add_shares(fresh, waits, wait, parts, part, value)
            if fresh.size > checked:
                if crowds.is_too_large(fresh.rows()):
                    return False
                checked = fresh.size
        self.tally.add(**vars(fresh.rows()))
        return True

    def _blame_crowd(self, waits: Rows, parts: Rows) -> None:
        """Blames the waits that lasted through many holds on a few holders and stacks, and on the rest."""
        first, stop = reach(waits, parts)
        narrow, wide = waits[stop - first <= FEW_SPANS], waits[stop - first > FEW_SPANS]
        for wait, part, start, end in overlaps(narrow, parts):
            _add_shares(self.tally, narrow, wait, parts, part, end - start)
        if len(wide):
            cost = waiting_in(parts, wide)
            fewer = crowds.with_fewer_holders(self._with_like_stacks_merged(parts, cost), cost)
            for wait, part, value in overlap_by_holder(wide, fewer):
                _add_shares(self.tally, wide, wait, fewer, part, value)

    def _with_like_stacks_merged(self, parts: Rows, cost: Array) -> Rows:
        """Returns the parts with one site for each piece of work, so that it is ranked by its whole cost."""
        cast, sampled = self._timeline.cast, has(parts.basis, DURING)
        weights, ids = sums(parts.site[sampled], cost[sampled], len(cast.sites)), list(cast.sites)
        costly = {number: int(weights[number]) for number in np.flatnonzero(weights).tolist()}
        known = cast.recording.sites
        merged = merge_stacks({n: known[ids[n]] for n in costly if ids[n] in known}, costly)
        stands_for = np.arange(len(ids))
        stands_for[list(merged)] = list(merged.values())
        parts = Rows(**vars(parts))
        parts.site = np.where(sampled, stands_for[parts.site], parts.site)
        return parts

    def _check_size(self) -> None:
        """Notes when the blame so far has grown too large, and keeps a crowd's from growing with time."""
        if self.tally.size <= max(2 * self._checked_rows, crowds.MAX_ROWS):
            return
        rows = self.tally.rows()
        self._crowded = self._crowded or crowds.is_too_large(rows)
        if len(rows) > 2 * crowds.MAX_UNMERGED_ROWS:
            rows = self._with_like_stacks_merged(rows, rows.value)
            self.tally = Tally(_BLAME)
            self.tally.add(**vars(crowds.summed(rows)))
        self._checked_rows = self.tally.size

    def _blame_named(self, waits: Rows, start: Array, end: Array) -> None:
        """Where no hold was seen, the holder is the one that the WAIT named, or else a sample."""
        holder = waits.told
        samples = self._sightings[(self._sightings.sampled != 0) & (self._sightings.lock > 0)]
        if len(samples):
            samples = samples[time_order(samples.lock, samples.time)]
            near = samples[
                search(samples.lock, samples.time, waits.lock, start, "left").clip(max=len(samples) - 1)
            ]
            hit = (
                (near.lock == waits.lock)
                & (start <= near.time)
                & (near.time < end)
                & (near.thread != waits.thread)
            )
            holder = np.where(hit & (holder == NOBODY), near.thread, holder)
        holds = Rows(lock=waits.lock, thread=holder, start=start, end=end, since=start, until=end)
        holds.waiter, holds.site = waits.thread, np.zeros(len(waits), np.int64)
        parts = self._by_stack(holds[end > start], SAMPLE_PERIOD_NS)
        self.tally.add(
            lock=parts.lock,
            waiter=parts.waiter,
            holder=parts.thread,
            site=parts.site,
            basis=parts.basis | (parts.thread >= 0) * ESTIMATED,
            value=parts.end - parts.start,
        )
        long = self._stalls.is_long(parts.lock, parts.until - parts.since) & (parts.thread >= 0)
        self._stalls.add_long_holds(parts[long])

    def _by_stack(self, holds: Rows, lead: int) -> Rows:
        """Cuts holds midway between the sightings of their holders, from `lead` before they start."""
        holds.basis = self._stalls.is_short(holds.lock, holds.until - holds.since) * SHORT
        gil = self._locks.kind[holds.lock] == int(Kind.GIL)
        found = Rows.empty("hold time site")
        for seen, which in (self._sightings[self._sightings.sampled != 0], gil), (self._sightings, ~gil):
            if not len(seen) or not len(index := np.flatnonzero(which & (holds.thread >= 0))):
                continue
            seen = seen[time_order(seen.thread, seen.time)]
            thread = holds.thread[index]
            i, j = expand(
                search(seen.thread, seen.time, thread, holds.start[index] - lead, "left"),
                search(seen.thread, seen.time, thread, holds.end[index], "right"),
            )
            seen = seen[j]
            seen.hold = i = index[i]
            inside = (holds.start[i] < seen.time) & (seen.time < holds.end[i]) & (seen.lock != holds.lock[i])
            found += seen[inside | (seen.sampled != 0)]
        if not len(found):
            return holds
        found = found[np.argsort(found.hold, kind="stable")]
        counts = np.bincount(found.hold, minlength=len(holds))
        index = np.repeat(np.arange(len(holds)), np.maximum(counts, 1))
        parts = holds[index]
        at = np.flatnonzero(counts[index])
        parts.site[at] = found.site
        parts.basis[at] |= DURING
        later = np.flatnonzero(repeats(found.hold))
        middle = np.maximum((found.time[later - 1] + found.time[later]) // 2, parts.start[at[later]])
        parts.start[at[later]] = parts.end[at[later] - 1] = middle
        return parts[parts.end > parts.start]

    def _between(self, holds: Rows, locks: Array, now: int) -> tuple[Rows, Rows]:
        """The times when `locks` were seen to be free, and those when nothing is known of them."""
        freed = self._locks.freed[locks]
        marks = Rows(lock=locks, start=freed, end=freed) + holds
        marks = marks[time_order(marks.lock, marks.start)]
        heads = np.flatnonzero(~repeats(marks.lock))
        if (repeats(marks.lock)[1:] & (marks.end[1:] < marks.end[:-1])).any():
            for head, stop in zip(heads.tolist(), following(heads, len(marks)).tolist(), strict=True):
                np.maximum.accumulate(marks.end[head:stop], out=marks.end[head:stop])
        until = following(marks.start, now)
        until[heads[1:] - 1] = now
        windows = self._timeline.windows
        level = HOLD_LEVEL.take(self._locks.kind)[marks.lock]
        limit = windows.end[windows.find(self._locks.process[marks.lock], level, marks.end)]
        limit = np.maximum(np.minimum(limit, until), marks.end)
        free = Rows(lock=marks.lock, start=marks.end, end=limit)
        unseen = Rows(lock=locks, start=np.full(len(locks), -1), end=marks.start[heads])
        unseen += Rows(lock=marks.lock, start=limit, end=until)[limit < until]
        unseen = unseen[unseen.end > unseen.start]
        return free, unseen[time_order(unseen.lock, unseen.start)]


def _add_shares(tally: Tally, waits: Rows, wait: Array, parts: Rows, part: Array, value: Array) -> None:
    tally.add(
        lock=waits.lock[wait],
        waiter=waits.thread[wait],
        holder=parts.thread[part],
        site=parts.site[part],
        basis=parts.basis[part],
        value=value,
    )


def _earliest(size: int, *pairs: tuple[Array, Array]) -> Array:
    result = np.full(size, NEVER)
    for index, time in pairs:
        np.minimum.at(result, index, time)
    return result


def _shared_out(parts: Rows, waits: Rows) -> Rows:
    """Makes readers' holds disjoint: between any two events, each gets an equal slice."""
    edges = Rows.empty("lock time")
    for rows in parts, waits:
        edges = edges + Rows(lock=rows.lock, time=rows.start) + Rows(lock=rows.lock, time=rows.end)
    edges = edges[time_order(edges.lock, edges.time)]
    edges = edges[~repeats(edges.lock, edges.time)]
    first, stop = (search(edges.lock, edges.time, parts.lock, t, "left") for t in (parts.start, parts.end))
    crowded = np.zeros(len(edges), bool)
    if (stop - first).sum() > MAX_READER_SLICES:
        begun, ended = (np.bincount(index, minlength=len(edges)) for index in (first, stop))
        crowded = np.cumsum(begun - ended) > FEW_SPANS
    calm = np.flatnonzero(~crowded)
    part, edge = expand(np.searchsorted(calm, first), np.searchsorted(calm, stop))
    edge = calm[edge]
    order = np.argsort(edge, kind="stable")
    slices, edge = parts[part[order]], edge[order]
    rank, readers = np.arange(len(edge)) - np.searchsorted(edge, edge), np.bincount(edge)[edge]
    start, length = edges.time[edge], edges.time[edge + 1] - edges.time[edge]
    slices.start, slices.end = start + length * rank // readers, start + length * (rank + 1) // readers
    if len(edge := np.flatnonzero(crowded)):
        # The stack of the reader that stays the longest stands for the whole crowd.
        parts = parts[time_order(parts.lock, parts.start)]
        crowd = parts[longest_at(parts, edges.lock[edge], edges.time[edge])]
        crowd.start, crowd.end = edges.time[edge], edges.time[edge + 1]
        crowd.thread, crowd.basis = np.full(len(edge), crowds.SEVERAL), crowd.basis | ESTIMATED
        slices += crowd
        slices = slices[time_order(slices.lock, slices.start)]
    return slices[slices.end > slices.start]
