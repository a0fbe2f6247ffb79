"""The tables that blame works with, and the special values in their columns."""

from __future__ import annotations

from dataclasses import dataclass

from ..timeline.arrays import Array
from ..timeline.renumbering import Renumbering
from ..timeline.rows import LockSums, Rows
from ..timeline.tables import SpansWithSites, ThreadSpans

# A `holder` is a thread, or NOBODY if it is unknown, or one of these.
HANDOFF = -2  # nobody held the lock
SEVERAL = -3  # the row sums the holds of more than one thread

# These are the bits of `basis`.
DURING = 1  # `site` was seen in the hold, not at its start
SHORT = 2  # it is a GIL hold of less than a switch interval
ESTIMATED = 4
MIXED = 8  # the row sums several stacks, and shows the frames that they share, or none


def is_held(holder: Array) -> Array:
    """Returns whether each row blames one or more threads, and not a hand-off or an unknown holder."""
    result: Array = (holder >= 0) | (holder == SEVERAL)
    return result


@dataclass(kw_only=True)
class BlameSums(LockSums):
    """For how many nanoseconds `waiter` was kept from `lock` by `holder`, whose stack was `site`."""

    waiter: Array
    holder: Array
    site: Array
    basis: Array


@dataclass(kw_only=True)
class UnsettledWaits(ThreadSpans):
    named_holder: Array

    def renumber(self, new: Renumbering) -> None:
        super().renumber(new)
        self.named_holder = new.threads[self.named_holder]


@dataclass(kw_only=True)
class HoldParts(SpansWithSites):
    """Parts of holds, each with one stack of its holder."""

    basis: Array
    since: Array  # the start of the whole hold
    until: Array  # and its end


@dataclass(kw_only=True)
class BlamedParts(HoldParts):
    """Parts of holds, each cut down to the time in which one thread waited for it."""

    waiter: Array


@dataclass(kw_only=True)
class Sightings(Rows):
    """Threads' stacks, each at one time."""

    thread: Array
    time: Array
    site: Array
    lock: Array
    sampled: Array  # true for the stack as it was just then, and false for the site of an event

    def renumber(self, new: Renumbering) -> None:
        self.thread, self.lock = new.threads[self.thread], new.locks[self.lock]
        self.site = new.sites[self.site]
