"""Joins WAIT and WOKEN events into requests, and cuts each request into pieces with one named holder.

The events of a piece that may go on are put in front of the next batch.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from ...tracefile.levels import Level
from ..model import NOBODY
from .arrays import NEVER_NS, Array, among, following, has, repeats, stable_order
from .numbering import Numbering
from .renumbering import Renumbering
from .rows import Rows
from .stretches import HOLD_LEVEL, Stretches
from .tables import CONTINUED, FORCED, POLLED, Events, EventsWithArgs, WaitEvents, WaitPieces

# A thread that blocks again on the same lock within this time is still making the same request.
RETRY_NS = 1_000_000


@dataclass(kw_only=True)
class _Endings(Rows):
    """How the sleep that each WAIT began has ended."""

    time: Array
    woken: Array
    waker: Array  # the recording's id of the thread that woke it, or 0
    timed_out: Array
    blocked: Array  # the thread never woke
    joins: Array  # the thread's next sleep is part of the same request
    undecided: Array  # a later event may yet change this row


class WaitJoiner:
    def __init__(self, numbering: Numbering) -> None:
        self._numbering = numbering
        self.unfinished = WaitEvents.empty()
        self._woken = EventsWithArgs.empty()  # the WOKENs of the unfinished WAITs

    def step(
        self, events: Events, waits: WaitEvents, stretches: Stretches, now: int
    ) -> tuple[WaitPieces, WaitPieces]:
        """Returns the pieces that have ended, and those that may go on, cut at `now`.

        `waits` are the WAITs among `events`, with their holders.
        """
        calls, endings = self._calls(events, waits, stretches, now)
        # A WAIT that the probes sent late has no site, but the next poll of its request does.
        calls.site = np.where((calls.site == 0) & endings.joins, following(calls.site, 0), calls.site)
        joined = np.zeros(len(calls), bool)
        joined[1:] = endings.joins[:-1]
        index = np.arange(len(calls))
        request = np.maximum.accumulate(np.where(joined, 0, index))
        polls = np.cumsum(endings.timed_out)
        polled = polls - polls[request] + endings.timed_out[request] > 0
        forced = (
            endings.joins
            & endings.woken
            & ~endings.timed_out
            & ~has(calls.flags, CONTINUED | POLLED | Flag.TRY)
        )
        opening = calls.flags[request] & (CONTINUED | POLLED | FORCED | int(Flag.HOLDS_GIL))

        first = np.flatnonzero(~(joined & repeats(calls.named_holder)))
        final = following(first, len(calls)) - 1
        heads, opener = calls[first], request[first]
        heads.flags = heads.flags | opening[first] | joined[first] * CONTINUED
        heads.flags |= polled[final] * POLLED | forced[opener] * FORCED
        heads.since, heads.holder = calls.since[opener], calls.holder[opener]
        heads.holder_site = calls.holder_site[opener]
        heads.site = np.where(heads.site, heads.site, calls.site[opener])
        pieces = WaitPieces(
            lock=heads.lock,
            thread=heads.thread,
            start=heads.time,
            end=endings.time[final],
            site=heads.site,
            flags=heads.flags,
            arg=heads.arg,
            named_holder=heads.named_holder,
            since=heads.since,
            holder=heads.holder,
            holder_site=heads.holder_site,
            last=~endings.joins[final],
            blocked=endings.blocked[final],
            waker=np.where(
                endings.waker[final], self._numbering.number_threads(endings.waker[final]), NOBODY
            ),
        )

        undecided = endings.undecided[final]
        self.unfinished = heads[undecided]
        woken = np.flatnonzero(endings.undecided & ~endings.blocked)
        self._woken = EventsWithArgs(
            time=endings.time[woken],
            thread=calls.thread[woken],
            lock=calls.lock[woken],
            type=np.full(len(woken), Type.WOKEN, np.uint8),
            flags=endings.timed_out[woken] * int(Flag.TIMED_OUT),
            arg=endings.waker[woken],
        )
        return pieces[~undecided], pieces[undecided]

    def drop(self, threads: Array) -> None:
        """Forgets the waits of the threads in this mask."""
        self.unfinished = self.unfinished[~threads[self.unfinished.thread]]
        self._woken = self._woken[~threads[self._woken.thread]]

    def renumber(self, new: Renumbering) -> None:
        self.unfinished.renumber(new)
        self._woken.renumber(new)

    def _calls(
        self, events: Events, waits: WaitEvents, stretches: Stretches, now: int
    ) -> tuple[WaitEvents, _Endings]:
        """Returns the WAITs by thread and then time, and how each one ended."""
        calls = self.unfinished + waits
        asking = np.zeros(len(self._numbering.threads), bool)
        asking[calls.thread] = True
        wanted = among(events.type, Type.WAIT, Type.WOKEN, Type.ACQUIRE, Type.THREAD_START, Type.THREAD_EXIT)
        rows = EventsWithArgs.joined(
            self.unfinished, self._woken, EventsWithArgs.of(events)[wanted & asking[events.thread]]
        )
        order = stable_order(rows.thread)
        at = np.flatnonzero(rows.type[order] == int(Type.WAIT))
        calls = calls[stable_order(calls.thread)]

        def later(steps: int) -> EventsWithArgs:
            """Returns the thread's event so many steps on. If it has none yet, the type is 0."""
            found = rows[order.take(at + steps, mode="clip")]
            absent = (at + steps >= len(rows)) | (found.thread != calls.thread)
            found.type[absent], found.time[absent] = 0, NEVER_NS
            return found

        ending, after = later(1), later(2)
        process = self._numbering.process_of[calls.thread]
        limit = stretches.end[stretches.find(process, Level.WAITS, calls.time)]
        # While takes are seen, a GIL wait gets no WOKEN, so nothing would end it once they no longer are.
        # If it goes on, the kernel sends a new WAIT.
        gil = calls.kind == int(Kind.GIL)
        window = stretches.end[stretches.find(process, Level.GIL, calls.time)]
        limit = np.where(gil & (window >= 0), np.minimum(window, limit), limit)
        woken = (ending.type == int(Type.WOKEN)) & (ending.time <= limit)
        timed_out = woken & has(ending.flags, Flag.TIMED_OUT)
        blocked = among(ending.type, 0, Type.THREAD_EXIT) & (np.minimum(ending.time, now) <= limit)
        end = np.minimum(np.minimum(ending.time, limit), now)

        # Where takes are seen, a request lasts until its ACQUIRE. Elsewhere only a GIL waiter's timeout
        # shows that it has not got the lock.
        watched = stretches.end[stretches.find(process, HOLD_LEVEL.take(calls.kind), end)]
        retries = np.where(gil, timed_out, ~timed_out & (watched >= 0))
        retry_by = np.where(retries, end + RETRY_NS, -1)
        retry_by = np.minimum(
            np.where(gil, np.maximum(retry_by, watched), np.minimum(retry_by, watched)), limit
        )
        same = woken & (after.lock == calls.lock) & (after.time <= retry_by)
        joins = same & (after.type == int(Type.WAIT))
        end = np.where(joins | (same & gil & (after.type == int(Type.ACQUIRE))), after.time, end)
        joins |= (ending.type == int(Type.WAIT)) & (ending.lock == calls.lock) & (ending.time <= limit)
        undecided = (blocked & (ending.type == 0)) | (woken & (after.type == 0) & (now <= retry_by))
        # Events go on coming while the probes are taken off, after the watching has ended.
        last = stretches.watched_until[process]
        end = np.minimum(np.maximum(end, calls.time), last)
        calls.time, calls.since = np.minimum(calls.time, last), np.minimum(calls.since, last)
        endings = _Endings(
            time=end,
            woken=woken,
            waker=ending.arg * woken,
            timed_out=timed_out,
            blocked=blocked,
            joins=joins,
            undecided=undecided,
        )
        return calls[limit >= 0], endings[limit >= 0]
