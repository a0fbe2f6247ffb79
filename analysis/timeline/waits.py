"""Joins WAIT and WOKEN events into requests, and cuts each request into pieces with one named holder.

The events of a piece that may go on are put in front of the next batch.
"""

from __future__ import annotations

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.kinds import Kind
from ...tracefile.levels import Level
from .cast import Cast
from .rows import NEVER, Array, Rows, among, following, has, repeats, stable_order
from .windows import HOLD_LEVEL, Windows

# A thread that blocks again on the same lock within this time is still making the same request.
RETRY_NS = 1_000_000

# Bits of `flags` beyond the file's 16.
GOES_ON = 1 << 16  # an earlier piece is part of the request
POLLED = 1 << 17  # one of the request's futex calls timed out
FORCED = 1 << 18  # it began with the wait for another thread to take the GIL that this one had to drop

# `told` is the thread that the piece's `arg` names. The request began at `since`, when the lock's `holder`
# had taken it at `holder_site`.
_WAIT = "time thread lock site kind flags arg told holder holder_site since"
PIECE = "lock thread start end site flags arg told holder holder_site since last"


class Waits:
    def __init__(self, cast: Cast, locks: Rows) -> None:
        self._cast, self._locks = cast, locks
        self.carried = Rows.empty(_WAIT)
        self._woken = Rows.empty("time thread lock type flags")

    def step(self, events: Rows, waits: Rows, windows: Windows, now: int) -> tuple[Rows, Rows]:
        """The pieces that have ended, and those that may go on, cut at `now`.

        `waits` are the WAITs among `events`, with their holders. A piece is `last` if it ends its request,
        and `blocked` if its thread never woke from it.
        """
        calls = self._calls(events, waits, windows, now)
        joined = np.zeros(len(calls), bool)
        joined[1:] = calls.joins[:-1]
        index = np.arange(len(calls))
        request = np.maximum.accumulate(np.where(joined, 0, index))
        polls = np.cumsum(calls.timed_out)
        polled = polls - polls[request] + calls.timed_out[request] > 0
        forced = calls.joins & calls.woken & ~calls.timed_out & ~has(calls.flags, GOES_ON | POLLED | Flag.TRY)
        opening = calls.flags[request] & (GOES_ON | POLLED | FORCED | int(Flag.HOLDS_GIL))

        first = np.flatnonzero(~(joined & repeats(calls.told)))
        final = following(first, len(calls)) - 1
        pieces = calls.only(_WAIT)[first]
        pieces.flags = pieces.flags | opening[first] | joined[first] * GOES_ON
        pieces.flags |= polled[final] * POLLED | forced[request][first] * FORCED
        for name in "since", "holder", "holder_site":
            setattr(pieces, name, getattr(calls, name)[request[first]])
        pieces.site = np.where(pieces.site, pieces.site, calls.site[request[first]])
        pieces.start, pieces.end = pieces.time, calls.end[final]
        pieces.last, pieces.blocked = ~calls.joins[final], calls.blocked[final]

        undecided = calls.undecided[final]
        going = pieces[undecided]
        self.carried = going.only(_WAIT)
        woken = calls[np.flatnonzero(calls.undecided & ~calls.blocked)]
        self._woken = Rows(
            time=woken.end,
            thread=woken.thread,
            lock=woken.lock,
            type=np.full(len(woken), Type.WOKEN, np.uint8),
            flags=woken.timed_out * int(Flag.TIMED_OUT),
        )
        return pieces.only(PIECE + " blocked")[~undecided], going

    @property
    def tables(self) -> list[Rows]:
        return [self.carried, self._woken]

    def drop(self, threads: Array) -> None:
        """Forgets the waits of the threads in this mask."""
        self.carried, self._woken = (rows[~threads[rows.thread]] for rows in self.tables)

    def _calls(self, events: Rows, waits: Rows, windows: Windows, now: int) -> Rows:
        """One row for each WAIT, by thread and then time, with how it ended."""
        calls = self.carried + waits
        asking = np.zeros(len(self._cast.threads), bool)
        asking[calls.thread] = True
        wanted = among(events.type, Type.WAIT, Type.WOKEN, Type.ACQUIRE, Type.THREAD_START, Type.THREAD_EXIT)
        rows = self.carried.only("time thread lock flags")
        rows.type = np.full(len(rows), Type.WAIT, np.uint8)
        rows += self._woken
        rows += events.only("time thread lock type flags")[wanted & asking[events.thread]]
        order = stable_order(rows.thread)
        at = np.flatnonzero(rows.type[order] == int(Type.WAIT))
        calls = calls[stable_order(calls.thread)]

        def later(steps: int) -> Rows:
            """The thread's next event but `steps` - 1, with type 0 and time NEVER if it has none yet."""
            found = rows[order.take(at + steps, mode="clip")]
            absent = (at + steps >= len(rows)) | (found.thread != calls.thread)
            found.type[absent], found.time[absent] = 0, NEVER
            return found

        ending, after = later(1), later(2)
        process = self._cast.process[calls.thread]
        limit = windows.end[windows.find(process, Level.WAITS, calls.time)]
        # While takes are seen, a GIL wait gets no WOKEN, so nothing would end it once they no longer are.
        # If it goes on, the kernel sends a new WAIT.
        gil = calls.kind == int(Kind.GIL)
        window = windows.end[windows.find(process, Level.GIL, calls.time)]
        limit = np.where(gil & (window >= 0), np.minimum(window, limit), limit)
        calls.woken = woken = (ending.type == int(Type.WOKEN)) & (ending.time <= limit)
        calls.timed_out = woken & has(ending.flags, Flag.TIMED_OUT)
        calls.blocked = among(ending.type, 0, Type.THREAD_EXIT) & (np.minimum(ending.time, now) <= limit)
        calls.end = np.minimum(np.minimum(ending.time, limit), now)

        # Where takes are seen, a request lasts until its ACQUIRE. Elsewhere only a GIL waiter's timeout
        # shows that it has not got the lock.
        watched = windows.end[windows.find(process, HOLD_LEVEL.take(calls.kind), calls.end)]
        retries = np.where(gil, calls.timed_out, ~calls.timed_out & (watched >= 0))
        patience = np.where(retries, calls.end + RETRY_NS, -1)
        patience = np.minimum(
            np.where(gil, np.maximum(patience, watched), np.minimum(patience, watched)), limit
        )
        same = woken & (after.lock == calls.lock) & (after.time <= patience)
        calls.joins = same & (after.type == int(Type.WAIT))
        calls.end = np.where(
            calls.joins | (same & gil & (after.type == int(Type.ACQUIRE))), after.time, calls.end
        )
        calls.joins |= (ending.type == int(Type.WAIT)) & (ending.lock == calls.lock) & (ending.time <= limit)
        calls.undecided = (calls.blocked & (ending.type == 0)) | (
            woken & (after.type == 0) & (now <= patience)
        )
        # Events go on coming while the probes are taken off, after the watching has ended.
        last = windows.last[process]
        calls.end = np.minimum(np.maximum(calls.end, calls.time), last)
        calls.time, calls.since = np.minimum(calls.time, last), np.minimum(calls.since, last)
        return calls[limit >= 0]
