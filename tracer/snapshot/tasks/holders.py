"""Finds the tasks that hold a lock or a slot. asyncio records no owner, so their frames must tell.

An `async with` block keeps its manager on the frame's value stack, which proves the hold. The source may
show an `acquire` above a task's line and a `release` below it, or a manager may have the lock as an
attribute. From those two, the hold is inferred. A task that acquires by hand and never releases relies on
another to do so, whoever seems to hold the lock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

from ....tracefile.resources import Resource
from ...cpython.tasks import TaskReader
from ...process.memory import Unreadable
from .blocks import Blocks
from .waits import Waiter, WaitFinder, callers, is_entering_block


def find_holders(finder: WaitFinder, reader: TaskReader, blocks: Blocks) -> Iterator[None]:
    """Gives each task that waits for a lock or a slot its releasers. It yields after each piece of work."""
    references, everyone = reader.references, finder.waiters.values()
    queues: dict[int, list[Waiter]] = defaultdict(list)
    for waiter in everyone:
        if waiter.wants_hold:
            queues[waiter.primitive].append(waiter)
    entered: dict[int, list[Waiter]] = defaultdict(list)
    known: dict[int, list[Waiter]] = defaultdict(list)
    for waiter in everyone if queues else ():
        found = blocks.of(waiter.task)
        for primitive in found.entered:
            entered[primitive].append(waiter)
        for primitive in (*found.entered, *found.acquired):
            known[primitive].append(waiter)
        yield
    wrapped: dict[int, list[Waiter]] = defaultdict(list)
    for waiter in (
        everyone if blocks.is_thorough and lack_holders(reader, queues.keys() - known.keys()) else ()
    ):
        for primitive in {
            each for manager in blocks.of(waiter.task).managers for each in blocks.fields(manager)
        }:
            wrapped[primitive].append(waiter)
        yield
    for primitive, waiters in queues.items():
        holders, count = list(dict.fromkeys(known[primitive] or wrapped[primitive])), len(known[primitive])
        if waiters[0].resource is Resource.TASK_LOCK:
            capacity, is_closed = 1, _is_taken(reader, primitive)
        else:  # only a BoundedSemaphore knows how many slots it has, and anyone may add to a queue
            capacity = _number(reader, primitive, "_bound_value")
            is_closed = references.is_a(primitive, "Semaphore") and not _number(reader, primitive, "_value")
            is_closed = is_closed and count >= max(capacity, 1) and not reader.left_out
        is_closed = is_closed and primitive not in finder.moving
        is_proven = len(entered[primitive]) == count == capacity and not reader.left_out
        for waiter in waiters:
            waiter.releasers, waiter.any_releaser = holders, True
            is_signal = finder.keeps_for_good(waiter) and not is_entering_block(waiter)
            waiter.open, waiter.inferred = is_signal or not (is_closed and holders), not is_proven
            waiter.for_work = _takes_turns(waiter) if holders else finder.may_be_signal(waiter)
        yield


def lack_holders(reader: TaskReader, primitives: Collection[int]) -> bool:
    """Returns whether any of these locks and semaphores, for which no holder was found, should have one."""
    return any(_is_taken(reader, each) for each in primitives)


def _is_taken(reader: TaskReader, primitive: int) -> bool:
    """Returns False for a Lock that has been released, and that the next waiter has yet to take."""
    locked = reader.references.attribute(primitive, "_locked")
    return not locked or locked == reader.references.runtime.interpreter.true_address


def _number(reader: TaskReader, primitive: int, name: str) -> int:
    with suppress(Unreadable):
        return reader.references.runtime.objects.unsigned(reader.references.attribute(primitive, name))
    return 0


def _takes_turns(waiter: Waiter) -> bool:
    """Returns whether a task queues for a lock whose holder waits for work in the same function."""
    holder = waiter.releasers[0]
    ours, theirs = next(callers(waiter.frames), None), next(callers(holder.frames), None)
    takes_work = holder.for_work and holder.resource in (Resource.QUEUE_ITEM, Resource.CLIENT)
    return bool(takes_work and ours and theirs and ours.code == theirs.code)
