"""The rule by which takes and releases pair up into holds. The tracer and the analysis both ask here.

A *run* is a thread's events on one lock, up to and including a release. Its first ACQUIRE begins the hold,
and a further one changes nothing, since the thread has the lock already. A run with no ACQUIRE is a hold that
began before these events. A run with no release is a hold that goes on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .arrays import Column, distinct, last_of_each
from .events import Flag, Type


@dataclass(frozen=True, slots=True, kw_only=True)
class HoldRuns:
    """One row for each run. The first four columns are indexes of events."""

    first: Column
    last: Column
    take: Column  # its first ACQUIRE, or else its last event
    second_take: Column  # beyond `last` if there is none
    take_seen: Column
    released: Column


def pair_holds(types: Column, *keys: Column) -> HoldRuns:
    """Cuts events into runs. Those with equal `keys`, such as a lock and a thread, must be together in order.

    A THREAD_EXIT counts as a release, so pass one only for a lock that it does release, which is the GIL.
    """
    count = len(types)
    releases = (types == int(Type.RELEASE)) | (types == int(Type.THREAD_EXIT))
    begins = np.ones(count, bool)
    begins[1:] = releases[:-1]
    for key in keys:
        begins[1:] |= key[1:] != key[:-1]
    first = np.flatnonzero(begins)
    last = np.append(first, count)[1:] - 1
    is_take = types == int(Type.ACQUIRE)
    takes = np.append(np.flatnonzero(is_take), (count, count))
    earlier_takes = np.cumsum(is_take)[first] - is_take[first]
    take = np.minimum(takes[earlier_takes], last)
    return HoldRuns(
        first=first,
        last=last,
        take=take,
        second_take=takes[earlier_takes + 1],
        take_seen=is_take[take],
        released=releases[last],
    )


def open_takes(
    types: Column, threads: Column, locks: Column, flags: Column, processes_of: Callable[[Column], Column]
) -> tuple[Column, Column]:
    """Returns the ACQUIREs of the holds that may go on, and each thread's last take or release of each lock.

    A run goes on if its last event is an ACQUIRE, so this needs only the last events, and spares the recorder
    the sort that `pair_holds` needs. `processes_of` gives each thread's process, or -1 if it is unknown.
    """

    def last(mask: Column) -> Column:
        rows = np.flatnonzero(mask)
        return rows[last_of_each(threads.take(rows), locks.take(rows))]

    is_take, is_release = types == int(Type.ACQUIRE), types == int(Type.RELEASE)
    is_signal = flags & int(Flag.SIGNAL) != 0
    latest = last(is_take | is_release | (types == int(Type.REINIT)))
    pending = is_take[latest] & (flags[latest] & int(Flag.PENDING) != 0)  # perhaps still waiting its turn

    # Another thread ends a hold by releasing the lock for its holder, or by taking it alone.
    rows = distinct(np.append(latest[~pending], last(is_release & is_signal)))
    processes = processes_of(threads[rows])
    rows = rows[np.lexsort((locks[rows], processes))]
    processes.sort()
    first = np.ones(len(rows), bool)
    first[1:] = (processes[1:] != processes[:-1]) | (locks[rows[1:]] != locks[rows[:-1]])
    alone = ~is_release[rows] & (flags[rows] & int(Flag.SHARED) == 0)
    ending = np.where((alone | is_signal[rows]) & (processes >= 0), rows, -1)
    ended = np.maximum.reduceat(ending, np.flatnonzero(first))[first.cumsum() - 1]
    return np.append(rows[(rows >= ended) & is_take[rows]], latest[pending]), latest
