"""The tables that the timeline makes. Threads, locks and sites are numbers, and times are nanoseconds.

A table that is kept from one step to the next has a `renumber`, which must name each column of numbers.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tracefile.events import Flag, Type
from .arrays import Array, has
from .renumbering import Renumbering
from .rows import Rows

# These are bits of a wait's `flags`, above the 16 of the trace's own.
CONTINUED = 1 << 16  # an earlier piece is part of the same request
POLLED = 1 << 17  # one of the request's futex calls timed out
FORCED = 1 << 18  # it began with the wait for another thread to take the GIL that this one had to drop
ASSUMED = 1 << 19  # it began before the watching did, so it rests on a snapshot


@dataclass(kw_only=True)
class BareEvents(Rows):
    """Events, with the columns that say who did what to which lock."""

    time: Array
    thread: Array
    lock: Array
    type: Array
    flags: Array

    def renumber(self, new: Renumbering) -> None:
        self.thread, self.lock = new.threads[self.thread], new.locks[self.lock]


@dataclass(kw_only=True)
class EventsWithSites(BareEvents):
    site: Array

    def renumber(self, new: Renumbering) -> None:
        super().renumber(new)
        self.site = new.sites[self.site]


@dataclass(kw_only=True)
class EventsWithArgs(BareEvents):
    arg: Array


@dataclass(kw_only=True)
class Events(EventsWithSites, EventsWithArgs):
    """Events, with all the columns of tracefile's EVENT."""

    kind: Array


@dataclass(kw_only=True)
class WaitEvents(Events):
    """WAIT events, with what is known of the requests that they belong to."""

    named_holder: Array  # the thread that `arg` names, or NOBODY
    since: Array  # when the request began
    holder: Array  # who held the lock then, or NOBODY
    holder_site: Array  # where that thread had taken it

    def renumber(self, new: Renumbering) -> None:
        super().renumber(new)
        self.named_holder, self.holder = new.threads[self.named_holder], new.threads[self.holder]
        self.holder_site = new.sites[self.holder_site]


@dataclass(kw_only=True)
class Spans(Rows):
    """Spans of time, each on one lock."""

    lock: Array
    start: Array
    end: Array


@dataclass(kw_only=True)
class ThreadSpans(Spans):
    """Spans in which a thread held a lock or waited for it."""

    thread: Array

    def renumber(self, new: Renumbering) -> None:
        self.thread, self.lock = new.threads[self.thread], new.locks[self.lock]


@dataclass(kw_only=True)
class SpansWithSites(ThreadSpans):
    site: Array  # where the thread took the lock, or waited

    def renumber(self, new: Renumbering) -> None:
        super().renumber(new)
        self.site = new.sites[self.site]


@dataclass(kw_only=True)
class Holds(SpansWithSites):
    flags: Array  # those of the ACQUIRE
    take_seen: Array  # false if there was no ACQUIRE, so that `start` is only a bound


@dataclass(kw_only=True)
class ThreadTimes(Rows):
    """Spans of threads' time. A thread's spans in one table don't overlap."""

    thread: Array
    start: Array
    end: Array


@dataclass(kw_only=True)
class ReadySpans(ThreadTimes):
    """Spans in which a thread could have run, but had no CPU or was stopped."""

    stopped: Array


def ready_spans(events: Events) -> ReadySpans:
    """Returns the spans that the READY events among these tell of. Such an event comes at its span's end."""
    ready = events[events.type == int(Type.READY)]
    start = ready.time - ready.arg.astype(np.int64) * 1000
    return ReadySpans(
        thread=ready.thread, start=start, end=ready.time, stopped=has(ready.flags, Flag.STOPPED)
    )


@dataclass(kw_only=True)
class WaitPieces(SpansWithSites):
    """Waits, cut into pieces that each name one holder. The columns that WaitEvents has mean the same."""

    flags: Array
    arg: Array
    named_holder: Array
    since: Array
    holder: Array
    holder_site: Array
    last: Array  # whether the piece ends its request
    blocked: Array  # whether its thread never woke from it
    waker: Array  # the thread that woke it last, or NOBODY


@dataclass(kw_only=True)
class OrderRows(Rows):
    """Rows of the lock order: `thread` asked for `lock` while it had `held`."""

    time: Array
    thread: Array
    lock: Array
    site: Array
    held: Array
    held_site: Array
    held_since: Array
    row: Array  # its index in Timeline.recorded_orders, which has the other columns

    def renumber(self, new: Renumbering) -> None:
        self.thread = new.threads[self.thread]
        self.lock, self.held = new.locks[self.lock], new.locks[self.held]
        self.site, self.held_site = new.sites[self.site], new.sites[self.held_site]
