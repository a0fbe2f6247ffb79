"""Finds the holds that affect nothing else. Most are such, and they need no blame, only a sum."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tracefile.events import Type
from ...tracefile.kinds import Kind, trait_array
from .arrays import Array, among, following, repeats, stable_order
from .locks import LockColumns
from .rows import Rows
from .stretches import HOLD_LEVEL, Stretches
from .tables import Events, WaitEvents

# Readers overlap, so their holds depend on more than their neighbours.
_EXCLUSIVE = trait_array(lambda traits: traits.holds_seen_at is not None and not traits.has_readers)


@dataclass(kw_only=True)
class _WaitExtents(Rows):
    """Where in a batch of events each wait lies."""

    row: Array  # of its WAIT, or -1 if that was in an earlier batch
    stop: Array  # the row by which it has surely ended, or else the batch's length
    lock: Array


def uncontended_holds(
    events: Events, waiting: WaitEvents, locks: LockColumns, stretches: Stretches
) -> tuple[Array, Array]:
    """Returns the rows of the ACQUIREs and RELEASEs of such holds. `waiting` are the unfinished WAITs.

    The batch is cut into segments at each event that is more than a take, a release or a sample. A hold is
    chosen if it lies in a segment with no waiter, and nothing else happens to its lock until the next hold
    ends. A thread's first and last such hold of a lock in a segment are not: what lies around may ask for
    the latest hold or stack, or the next.
    """
    segment, no_waiter = _segments(events, waiting, locks)
    exclusive = _EXCLUSIVE.take(locks.kind) & ~locks.signal
    rows = np.flatnonzero(no_waiter & (events.type != int(Type.SAMPLE)) & exclusive.take(events.lock))
    rows = rows.take(stable_order(events.lock.take(rows)))
    # One number for segment, lock and thread is gathered and compared once, not three times.
    bits = int(events.thread.max()).bit_length()
    key = segment * len(locks)
    key += events.lock
    key <<= bits
    key |= events.thread
    key, type = key.take(rows), events.type.take(rows)
    paired = (type[:-1] == int(Type.ACQUIRE)) & (type[1:] == int(Type.RELEASE)) & (key[:-1] == key[1:])
    at = np.flatnonzero(paired[:-2] & paired[2:])
    at = _watched(at, rows, events, locks, exclusive, stretches)
    key = key.take(at)
    order = stable_order(key & ((1 << bits) - 1))
    same = repeats(key.take(order))
    at = at.take(order[same & following(same, False)])
    return rows.take(at), rows[1:].take(at)


def _watched(
    at: Array, rows: Array, events: Events, locks: LockColumns, exclusive: Array, stretches: Stretches
) -> Array:
    """Returns those of the holds from rows[at] to rows[at + 1] that lie within a stretch."""
    process, level = locks.process, HOLD_LEVEL.take(locks.kind)
    if not len(at):
        return at
    first, last = (stretches.find(process, level, np.full(len(locks), time)) for time in events.time[[0, -1]])
    if ((first == last) & (first >= 0))[exclusive].all():
        return at
    lock = events.lock.take(rows.take(at))
    process, level = process.take(lock), level.take(lock)
    first, last = (stretches.find(process, level, events.time.take(rows.take(row))) for row in (at, at + 1))
    result: Array = at[(first == last) & (first >= 0)]
    return result


def _segments(events: Events, waiting: WaitEvents, locks: LockColumns) -> tuple[Array, Array]:
    """Returns each event's segment, and whether nobody waits there for its sort of lock: GIL or other."""
    takes, gil = events.type == int(Type.ACQUIRE), events.kind == int(Kind.GIL)
    borders = ~(takes | among(events.type, Type.RELEASE, Type.SAMPLE, Type.ENSURE, Type.ENSURE_RELEASE))
    borders |= takes & gil & (events.site != 0)
    waits = _waits(events, takes, waiting, locks)
    borders[waits.stop[waits.stop < len(events)]] = True
    lengths = np.diff(np.flatnonzero(borders), prepend=0, append=len(events))
    segment = np.repeat(np.arange(len(lengths)), lengths)
    first = np.where(waits.row < 0, 0, segment.take(waits.row))
    stop = np.where(waits.stop < len(events), segment.take(waits.stop, mode="clip"), len(lengths))
    no_waiter = np.zeros(len(events), bool)
    for_gil = locks.kind.take(waits.lock) == int(Kind.GIL)
    for own, theirs in (for_gil, gil), (~for_gil, ~gil):
        begun, ended = (np.bincount(edge[own], minlength=len(lengths) + 1) for edge in (first, stop))
        no_waiter |= theirs & np.repeat(np.cumsum(begun - ended)[:-1] == 0, lengths)
    return segment, no_waiter


def _waits(events: Events, takes: Array, waiting: WaitEvents, locks: LockColumns) -> _WaitExtents:
    asks = events.type == int(Type.WAIT)
    if not asks.any() and locks.signal[waiting.lock].all():
        return _WaitExtents.empty()
    fresh = np.flatnonzero(takes | asks | (events.type == int(Type.THREAD_EXIT)))
    row = np.append(np.full(len(waiting), -1), fresh)
    thread = np.append(waiting.thread.astype(np.int64), events.thread.take(fresh))
    order = stable_order(thread)
    at = np.flatnonzero(np.append(np.ones(len(waiting), bool), asks.take(fresh)).take(order))
    own, after = order.take(at), order.take(at + 1, mode="clip")
    ends = (after != own) & (thread.take(after) == thread.take(own))
    waits = _WaitExtents(
        row=row.take(own),
        stop=np.where(ends, row.take(after), len(events)),
        lock=events.lock.take(row.take(own)),
    )
    waits.lock[waits.row < 0] = waiting.lock.take(own[waits.row < 0])
    return waits[~locks.signal[waits.lock]]
