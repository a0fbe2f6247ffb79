"""Gives every nanosecond of each wait to the holder of that moment and its stack, to hand-off, or to nobody.

A wait is settled once its lock's history up to its end can't change: at the lock's next release.
"""

from __future__ import annotations

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from ..model import NOBODY
from ..naming import merge_stacks
from ..timeline.arrays import (
    NEVER_NS,
    Array,
    expand,
    following,
    has,
    number_distinct,
    repeats,
    replacements,
    search,
    sums,
    time_order,
)
from ..timeline.renumbering import Renumbering
from ..timeline.rows import Tally
from ..timeline.stream import Step, Timeline
from ..timeline.stretches import HOLD_LEVEL
from ..timeline.tables import Events, Spans, SpansWithSites, ThreadSpans, WaitPieces
from . import large_blame
from .blame_tables import (
    DURING,
    ESTIMATED,
    HANDOFF,
    SHORT,
    BlamedParts,
    BlameSums,
    HoldParts,
    Sightings,
    UnsettledWaits,
)
from .history import History
from .holder_states import HolderStates
from .overlap import (
    FEW_SPANS,
    GroupedSpans,
    overlap_by_group,
    overlap_by_holder,
    overlaps,
    reach,
    time_in,
    waiting_in,
)
from .readers import shared_out
from .stalls import Stalls

MAX_UNSETTLED_ROWS = 1 << 18  # Past this many, all is settled as if the trace ended here.
SAMPLE_PERIOD_NS = 1_000_000  # A waiter takes no sample if another has done so within this time.
_MANY_WAITERS = 256  # for each holder. Past this many, it is faster to sum holder by holder.


class Blamer:
    """Sums the blame in `tally`, and keeps the waits, holds and sightings that are not settled yet."""

    def __init__(self, timeline: Timeline, stalls: Stalls, history: History) -> None:
        self.holder_states = HolderStates(history)
        self._timeline, self._locks, self._stalls, self._history = timeline, timeline.locks, stalls, history
        self._waits = UnsettledWaits.empty()
        self._holds = SpansWithSites.empty()
        self._sightings = Sightings.empty()
        self._settled = np.empty(0, np.int64)  # for each thread, how far its present wait is blamed
        self._cut_at = NEVER_NS  # the end of the period, while holds that will go on after it are settled
        self.begin_period(0)

    def begin_period(self, start: int) -> None:
        self.tally = Tally(BlameSums)
        self.holder_states.begin_period()
        self._too_large = False  # the blame is known to be too large to be kept pair by pair
        self._checked_rows = 0
        self._start = start

    @property
    def busy_locks(self) -> list[Array]:
        """The locks of what is not settled yet, which must keep their numbers."""
        return [self._waits.lock, self._holds.lock, self._sightings.lock]

    def drop(self, threads: Array) -> None:
        """Forgets what the threads in this mask have left unsettled."""
        self._waits = self._waits[~threads[self._waits.thread]]
        self._holds = self._holds[~threads[self._holds.thread]]
        self._sightings = self._sightings[~threads[self._sightings.thread]]

    def renumber(self, new: Renumbering) -> None:
        for rows in self._waits, self._holds, self._sightings:
            rows.renumber(new)

    def keep_threads(self, kept: Array) -> None:
        """Follows a renumbering that has kept only the threads in this mask."""
        self._settled = self._settled[kept]

    def add(self, step: Step, away_since: Array, include_open: bool) -> None:
        """Settles all that can be. `away_since` is what `Stalls.add` has returned for this step."""
        locks = self._locks
        self._settled = np.pad(self._settled, (0, len(self._timeline.numbering.threads) - len(self._settled)))
        waits = self._waits + self._unsettled(step.waits)
        ongoing = self._unsettled(step.open_waits)
        ongoing = ongoing[
            (ongoing.start < ongoing.end) | (ongoing.end >= step.now)
        ]  # the rest will need no hold
        earliest = _earliest(len(locks), (waits.lock, waits.start), (ongoing.lock, ongoing.start))
        holds = self._still_needed(self._holds + step.holds, earliest)
        self._sightings += self._sighted(step, away_since, holds, waits + ongoing)

        known_until = self._known_until(step)
        self._cut_at = step.now if include_open and not self._timeline.recording.end else NEVER_NS
        if include_open or len(self._waits) + len(self._holds) + len(self._sightings) > MAX_UNSETTLED_ROWS:
            self._settle(waits + ongoing, holds + step.open_holds, step.now)
            self._settled[ongoing.thread] = ongoing.start = ongoing.end
            self._waits = UnsettledWaits.empty()
            self._sightings = self._sightings[self._sightings.time >= step.now - SAMPLE_PERIOD_NS]
        else:
            ready = waits.end <= known_until[waits.lock]
            self._settle(waits[ready], holds, step.now)
            self._waits = waits[~ready]

        waits = self._waits + ongoing
        earliest = _earliest(len(locks), (waits.lock, waits.start))
        self._holds = self._still_needed(holds, earliest)
        holds, named, seen = self._holds + step.open_holds, waits[waits.named_holder >= 0], self._sightings
        by_thread = _earliest(
            len(self._settled), (holds.thread, holds.start), (named.named_holder, named.start)
        )
        by_lock = np.minimum(earliest, known_until)
        keep_from = np.minimum(by_thread[seen.thread], np.where(seen.sampled, by_lock[seen.lock], NEVER_NS))
        self._sightings = seen[seen.time >= keep_from - SAMPLE_PERIOD_NS]

    def _unsettled(self, pieces: WaitPieces) -> UnsettledWaits:
        """Returns the part of each wait that is still to be blamed. An idle wait has none."""
        # Whoever ends a wait for a lock has held it, at least last.
        process = self._timeline.numbering.process_of
        waker = np.where(process[pieces.waker] == process[pieces.thread], pieces.waker, NOBODY)
        waits = UnsettledWaits(
            lock=pieces.lock,
            thread=pieces.thread,
            start=pieces.start,
            end=pieces.end,
            named_holder=np.where(pieces.named_holder == NOBODY, waker, pieces.named_holder),
        )
        waits = waits[~self._locks.signal[pieces.lock]]
        waits.start = np.maximum(np.maximum(waits.start, self._start), self._settled[waits.thread])
        waits.end = np.maximum(waits.end, waits.start)
        return waits

    def _still_needed(self, holds: SpansWithSites, earliest: Array) -> SpansWithSites:
        """Returns the holds that end after their lock's `earliest` wait began, and finishes with the rest."""
        needed = holds.end > earliest[holds.lock]
        np.maximum.at(self._locks.last_blamed_release, holds.lock[~needed], holds.end[~needed])
        return holds[needed]

    def _known_until(self, step: Step) -> Array:
        """Returns for each lock the time up to which its holds are known."""
        locks, stretches = self._locks, self._timeline.stretches
        if not len(stretches.watched_until):
            return np.full(len(locks), step.now)
        stretch = stretches.find(locks.process, HOLD_LEVEL.take(locks.kind), np.full(len(locks), step.now))
        known_until: Array = np.minimum(np.maximum(locks.last_release, stretches.start[stretch]), step.now)
        readers = step.open_holds[has(step.open_holds.flags, Flag.SHARED)]
        np.minimum.at(known_until, readers.lock, readers.start)
        known_until[locks.signal] = step.now
        return known_until

    def _sighted(self, step: Step, away_since: Array, holds: ThreadSpans, waits: UnsettledWaits) -> Sightings:
        """Returns the stacks in this step that may show what a holder was doing."""
        numbering, events = self._timeline.numbering, step.events
        samples = events[(events.type == int(Type.SAMPLE)) & (events.site != 0)]
        samples.thread = numbering.by_native_ids(numbering.process_of[samples.thread], samples.arg)
        origin = numbering.recording.header.start
        stacks = [
            (numbering.threads[state.thread], snapshot.time - origin, numbering.site(state.site), 0)
            for snapshot in step.snapshots
            for state in snapshot.threads
            if state.site and state.thread in numbering.threads
        ]
        thread, time, site, lock = np.array(stacks, np.int64).reshape(-1, 4).T
        seen = Sightings(thread=thread, time=time, site=site, lock=lock, sampled=np.ones(len(time), bool))
        samples = samples[samples.thread >= 0]
        seen += _sightings(samples, samples.time, sampled=True)

        holding = np.zeros(len(self._settled), bool)
        for rows, thread in (
            (holds, holds.thread),
            (step.open_holds, step.open_holds.thread),
            (waits, waits.named_holder),
        ):
            holding[thread[(self._locks.kind[rows.lock] != int(Kind.GIL)) & (thread >= 0)]] = True
        if holding.any():
            # The site of a wait, or of taking the GIL back, holds for a stretch: it is put at both ends.
            sited = holding[events.thread] & (events.site != 0) & (events.type != int(Type.SAMPLE))
            returns = sited & (away_since >= 0)
            woken = step.waits + step.sleeps
            woken = woken[holding[woken.thread] & (woken.site != 0)]
            seen = Sightings.joined(
                seen,
                _sightings(events[sited], events.time[sited], sampled=False),
                _sightings(events[returns], away_since[returns], sampled=False),
                _sightings(woken, woken.end, sampled=False),
            )
        return seen

    def _settle(self, waits: UnsettledWaits, holds: SpansWithSites, now: int) -> None:
        """Blames all of these waits: on these holds, on hand-off, or else on the holders that they name."""
        waits = waits[waits.end > waits.start]
        if not len(waits):
            return
        wanted = np.zeros(len(self._locks), bool)
        wanted[waits.lock] = True
        holds = holds[wanted[holds.lock]]
        holds = holds[time_order(holds.lock, holds.start)]
        parts, _ = self._by_stack(holds[holds.end > holds.start], 0)
        if (repeats(parts.lock)[1:] & (parts.start[1:] < parts.end[:-1])).any():
            parts = shared_out(parts, waits)
        self._blame_holders(waits, parts)

        free, unseen = self._between(holds, np.flatnonzero(wanted), now)
        if self._timeline.recording.header.scheduler:
            self.holder_states.add(waits, parts, free)
        none, handoff = np.zeros(len(waits), np.int64), np.full(len(waits), HANDOFF)
        value = time_in(free, waits)
        self.tally.add(
            BlameSums(
                lock=waits.lock, waiter=waits.thread, holder=handoff, site=none, basis=none, value=value
            )
        )
        for i, _, start, end in overlaps(waits, unseen):
            self._blame_named(waits[i], start, end)

    def _blame_holders(self, waits: ThreadSpans, parts: HoldParts) -> None:
        self._too_large = self._too_large or not self._blame_pairs(waits, parts)
        if self._too_large:
            self._blame_in_sum(waits, parts)
        self._check_size()
        # A hold that the period's end has cut may yet turn out to be long.
        is_cut = (parts.until >= self._cut_at) & (self._locks.kind[parts.lock] == int(Kind.GIL))
        long = parts[is_cut | self._stalls.is_long(parts.lock, parts.since, parts.until)]
        if self._too_large and len(long):
            waits, unlisted = large_blame.with_fewer_waiters(waits, long)
            rest = BlamedParts(**vars(long), waiter=np.full(len(long), NOBODY))
            rest.end = rest.start + unlisted
            self._stalls.add_long_holds(rest[unlisted > 0])
        for i, j, start, end in overlaps(waits, long):
            blamed = BlamedParts(**vars(long[j]), waiter=waits.thread[i])
            blamed.start, blamed.end = start, end
            self._stalls.add_long_holds(blamed)

    def _blame_pairs(self, waits: ThreadSpans, parts: HoldParts) -> bool:
        """Blames each holder for each waiter. Gives up and returns False once that makes too many rows."""
        wait_group, waiters = number_distinct(waits.lock, waits.thread)
        part_group, holders = number_distinct(parts.thread, parts.site, parts.basis)
        if len(waiters) > _MANY_WAITERS * len(holders):
            shares = overlap_by_holder(waits, parts)
        else:
            grouped_waits = GroupedSpans(**vars(Spans.of(waits)), group=wait_group)
            grouped_parts = GroupedSpans(**vars(Spans.of(parts)), group=part_group)
            by_group = overlap_by_group(grouped_waits, len(waiters), grouped_parts, len(holders))
            shares = ((waiters[waiter], holders[holder], value) for waiter, holder, value in by_group)
        if len(waiters) * len(holders) <= large_blame.MAX_ROWS:
            for wait, part, value in shares:
                _add_shares(self.tally, waits, wait, parts, part, value)
            return True
        fresh, checked = Tally(BlameSums), large_blame.MAX_ROWS
        for wait, part, value in shares:
            _add_shares(fresh, waits, wait, parts, part, value)
            if fresh.size > checked:
                if large_blame.is_too_large(fresh.rows()):
                    return False
                checked = fresh.size
        self.tally.add(fresh.rows())
        return True

    def _blame_in_sum(self, waits: ThreadSpans, parts: HoldParts) -> None:
        """Blames the waits that lasted through many holds on a few holders and stacks, and on the rest."""
        first, stop = reach(waits, parts)
        narrow, wide = waits[stop - first <= FEW_SPANS], waits[stop - first > FEW_SPANS]
        for wait, part, start, end in overlaps(narrow, parts):
            _add_shares(self.tally, narrow, wait, parts, part, end - start)
        if len(wide):
            cost = waiting_in(parts, wide)
            merged = HoldParts.of(parts)
            merged.site = self._merged_sites(parts.site, parts.basis, cost)
            fewer = large_blame.with_fewer_holders(merged, cost)
            for wait, part, value in overlap_by_holder(wide, fewer):
                _add_shares(self.tally, wide, wait, fewer, part, value)

    def _merged_sites(self, site: Array, basis: Array, cost: Array) -> Array:
        """Returns one site for each piece of work, so that it is ranked by its whole cost."""
        numbering, sampled = self._timeline.numbering, has(basis, DURING)
        weights, ids = sums(site[sampled], cost[sampled], len(numbering.sites)), list(numbering.sites)
        costly = {number: int(weights[number]) for number in np.flatnonzero(weights).tolist()}
        known = numbering.recording.sites
        merged = merge_stacks({n: known[ids[n]] for n in costly if ids[n] in known}, costly)
        return np.where(sampled, replacements(merged, len(ids))[site], site)

    def _check_size(self) -> None:
        """Notes when the blame so far has grown too large, and then keeps it from growing with time."""
        if self.tally.size <= max(2 * self._checked_rows, large_blame.MAX_ROWS):
            return
        rows = self.tally.rows()
        self._too_large = self._too_large or large_blame.is_too_large(rows)
        if len(rows) > 2 * large_blame.MAX_UNMERGED_ROWS:
            rows.site = self._merged_sites(rows.site, rows.basis, rows.value)
            self.tally = Tally(BlameSums)
            self.tally.add(large_blame.summed(rows))
        self._checked_rows = self.tally.size

    def _blame_named(self, waits: UnsettledWaits, start: Array, end: Array) -> None:
        """Blames times in which no hold was seen on the holder that the WAIT named, or else a sample did."""
        holder = waits.named_holder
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
        named = UnsettledWaits(
            lock=waits.lock, thread=waits.thread, start=start, end=end, named_holder=holder
        )
        # A waiter sleeps on when a GIL changes hands. Another waiter may have seen who had it next.
        named, outlasted = self._while_named_may_hold(named[end > start])
        successor = self._history.gil_holder_within(outlasted.lock, outlasted.start, outlasted.end)
        outlasted.named_holder = np.where(successor == outlasted.thread, NOBODY, successor)
        renamed, unknown = self._while_named_may_hold(outlasted)
        unknown.named_holder = np.full(len(unknown), NOBODY)
        waits = UnsettledWaits.joined(named, renamed, unknown)
        site = np.zeros(len(waits), np.int64)
        holds = SpansWithSites(
            lock=waits.lock, thread=waits.named_holder, start=waits.start, end=waits.end, site=site
        )
        pieces, hold = self._by_stack(holds, SAMPLE_PERIOD_NS)
        parts = BlamedParts(**vars(pieces), waiter=waits.thread[hold])
        self.tally.add(
            BlameSums(
                lock=parts.lock,
                waiter=parts.waiter,
                holder=parts.thread,
                site=parts.site,
                basis=parts.basis | (parts.thread >= 0) * ESTIMATED,
                value=parts.end - parts.start,
            )
        )
        long = self._stalls.is_long(parts.lock, parts.since, parts.until) & (parts.thread >= 0)
        self._stalls.add_long_holds(parts[long])

    def _while_named_may_hold(self, waits: UnsettledWaits) -> tuple[UnsettledWaits, UnsettledWaits]:
        """Splits off the parts of waits for a GIL in which the named holder was seen to wait without it."""
        is_checked = (self._locks.kind[waits.lock] == int(Kind.GIL)) & (waits.named_holder >= 0)
        checked = waits[is_checked]
        if not len(checked):
            return waits, checked
        pieces = self._history.cut_at_waits_without_gil(checked.named_holder, checked.start, checked.end)
        checked = checked[pieces.span]
        checked.start, checked.end = pieces.start, pieces.end
        return waits[~is_checked] + checked[pieces.lacks_gil == 0], checked[pieces.lacks_gil != 0]

    def _by_stack(self, spans: SpansWithSites, lead_ns: int) -> tuple[HoldParts, Array]:
        """Cuts holds midway between the sightings of their holders, from `lead_ns` before they start.

        Returns the parts, and the index of the hold that each is from.
        """
        basis = self._stalls.is_short(spans.lock, spans.start, spans.end) * SHORT
        holds = HoldParts(**vars(spans), basis=basis, since=spans.start, until=spans.end)
        gil = self._locks.kind[holds.lock] == int(Kind.GIL)
        found, hold = Sightings.empty(), np.empty(0, np.int64)
        for seen, which in (self._sightings[self._sightings.sampled != 0], gil), (self._sightings, ~gil):
            if not len(seen) or not len(index := np.flatnonzero(which & (holds.thread >= 0))):
                continue
            seen = seen[time_order(seen.thread, seen.time)]
            thread = holds.thread[index]
            i, j = expand(
                search(seen.thread, seen.time, thread, holds.start[index] - lead_ns, "left"),
                search(seen.thread, seen.time, thread, holds.end[index], "right"),
            )
            seen, i = seen[j], index[i]
            inside = (holds.start[i] < seen.time) & (seen.time < holds.end[i]) & (seen.lock != holds.lock[i])
            fits = inside | (seen.sampled != 0)
            found, hold = found + seen[fits], np.append(hold, i[fits])
        if not len(found):
            return holds, np.arange(len(holds))
        order = np.argsort(hold, kind="stable")
        found, hold = found[order], hold[order]
        counts = np.bincount(hold, minlength=len(holds))
        index = np.repeat(np.arange(len(holds)), np.maximum(counts, 1))
        parts = holds[index]
        at = np.flatnonzero(counts[index])
        parts.site[at] = found.site
        parts.basis[at] |= DURING
        later = np.flatnonzero(repeats(hold))
        middle = np.maximum((found.time[later - 1] + found.time[later]) // 2, parts.start[at[later]])
        parts.start[at[later]] = parts.end[at[later] - 1] = middle
        return parts[parts.end > parts.start], index[parts.end > parts.start]

    def _between(self, holds: Spans, locks: Array, now: int) -> tuple[Spans, Spans]:
        """Returns the times when `locks` were seen to be free, and those when nothing is known of them."""
        freed = self._locks.last_blamed_release[locks]
        taken = Spans(lock=locks, start=freed, end=freed) + holds
        taken = taken[time_order(taken.lock, taken.start)]
        heads = np.flatnonzero(~repeats(taken.lock))
        if (repeats(taken.lock)[1:] & (taken.end[1:] < taken.end[:-1])).any():
            for head, stop in zip(heads.tolist(), following(heads, len(taken)).tolist(), strict=True):
                np.maximum.accumulate(taken.end[head:stop], out=taken.end[head:stop])
        until = following(taken.start, now)
        until[heads[1:] - 1] = now
        stretches = self._timeline.stretches
        level = HOLD_LEVEL.take(self._locks.kind)[taken.lock]
        limit = stretches.end[stretches.find(self._locks.process[taken.lock], level, taken.end)]
        limit = np.maximum(np.minimum(limit, until), taken.end)
        free = Spans(lock=taken.lock, start=taken.end, end=limit)
        unseen = Spans(lock=locks, start=np.full(len(locks), -1), end=taken.start[heads])
        unseen += Spans(lock=taken.lock, start=limit, end=until)[limit < until]
        unseen = unseen[unseen.end > unseen.start]
        return free, unseen[time_order(unseen.lock, unseen.start)]


def _add_shares(
    tally: Tally[BlameSums], waits: ThreadSpans, wait: Array, parts: HoldParts, part: Array, value: Array
) -> None:
    shares = BlameSums(
        lock=waits.lock[wait],
        waiter=waits.thread[wait],
        holder=parts.thread[part],
        site=parts.site[part],
        basis=parts.basis[part],
        value=value,
    )
    tally.add(shares)


def _sightings(rows: Events | WaitPieces, time: Array, *, sampled: bool) -> Sightings:
    return Sightings(
        thread=rows.thread, time=time, site=rows.site, lock=rows.lock, sampled=np.full(len(rows), sampled)
    )


def _earliest(size: int, *pairs: tuple[Array, Array]) -> Array:
    """Returns the earliest time at each index, of all these pairs of indexes and times."""
    result = np.full(size, NEVER_NS)
    for index, time in pairs:
        np.minimum.at(result, index, time)
    return result
