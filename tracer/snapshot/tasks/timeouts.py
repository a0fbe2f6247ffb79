"""Finds the timers that would break a cycle of tasks. That is expensive, so it is only done for a cycle.

A timeout is known by its shape, whichever library made it: the manager of a `with` block that has a timer.
It cancels its task, and with it the tasks that this awaits or has in a group.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ....tracefile.task_graph import find_stuck
from ...cpython.bulk import MANY, Column, column, distinct
from ...cpython.references import References
from ...cpython.tasks import C_TASK, MAX_TASKS, TaskReader
from .blocks import Blocks
from .waits import Waiter

_MAX_TIMERS = 2 * MAX_TASKS  # of a loop
_BATCH_TIMERS = 4096


class Timers(NamedTuple):
    """What the timers of some loops will do."""

    targets: Column  # what they will be called on or with, as in `call_later(5, task.cancel)`.
    calls: list[tuple[int, int]]  # some of the Python functions that they call, each with its `self` or 0


def stuck_among(waiters: Iterable[Waiter]) -> list[Waiter]:
    """Returns the tasks that are in a cycle or behind one, as far as this one reading shows."""
    blocked: dict[Hashable, tuple[Collection[Hashable], bool]] = {}
    for waiter in waiters:
        if waiter.open or waiter.timed:
            continue
        if (
            waiter.primitive
        ):  # it is a node too, or the graph would have a link from each waiter to each holder
            blocked[waiter], blocked[waiter.primitive] = ((waiter.primitive,), True), (waiter.releasers, True)
        else:
            blocked[waiter] = waiter.releasers, waiter.any_releaser
    stuck = find_stuck(blocked)
    return [each for each in blocked if each in stuck and isinstance(each, Waiter)]


def find_timeouts(
    waiters: dict[int, Waiter],
    stuck: list[Waiter],
    reader: TaskReader,
    blocks: Blocks,
    timers: Timers,
    standing_for: Callable[[Sequence[int]], Sequence[int]],
) -> Iterator[None]:
    """Sets `timed` of the stuck tasks that a timer will cancel or wake. It yields after each task."""
    references = reader.references
    targets = set(standing_for(timers.targets.tolist()))
    cancelled: list[Waiter] = []
    for waiter in waiters.values():
        if _has_timer(waiter, references, blocks) or waiter.task.address in targets:
            cancelled.append(waiter)
        elif waiter.timed:  # it is in `wait` or `wait_for`, and only what it awaits is under that timeout
            cancelled += waiter.releasers
        yield
    seen = set(cancelled)
    for waiter in cancelled:
        groups = references.only(_managers_fields(waiter, blocks), "set")
        members = (standing_for(references.members(group, MAX_TASKS)) for group in groups)
        in_groups = map(waiters.get, chain.from_iterable(members))
        for child in chain(() if waiter.primitive else waiter.releasers, in_groups):
            if child and child not in seen:
                seen.add(child)
                cancelled.append(child)
        yield
    for waiter in stuck:
        futures = [waiter.task.future, *(() if waiter.others is None else waiter.others[1].tolist())]
        waiter.timed = waiter in seen or waiter.primitive in targets or not targets.isdisjoint(futures)


def has_timed_group(waiter: Waiter, references: References, blocks: Blocks) -> bool:
    """Returns whether a task is in a block with a timer, and in one with a group of other tasks."""
    if not _has_timer(waiter, references, blocks):
        return False
    sets = references.only(_managers_fields(waiter, blocks), "set")
    others = {each for found in sets for each in references.members(found, MANY)} - {waiter.task.address}
    return bool(references.only([*blocks.of(waiter.task).managers, *others], "TaskGroup", C_TASK))


def _managers_fields(waiter: Waiter, blocks: Blocks) -> Iterator[int]:
    return (each for manager in blocks.of(waiter.task).managers for each in blocks.fields(manager))


def _has_timer(waiter: Waiter, references: References, blocks: Blocks) -> bool:
    return any(_is_timer(references, field) for field in _managers_fields(waiter, blocks))


def _is_timer(references: References, address: int) -> bool:
    return references.runtime.objects.type_name(address).endswith("TimerHandle")


def read_timers(reader: TaskReader, loops: Iterable[int]) -> Generator[None, None, Timers]:
    """Reads the timers of these loops, and yields after each batch of them."""
    references, targets = reader.references, [column([])]
    calls: dict[int, int] = {}
    fields = dict.fromkeys(field for loop in loops for field in references.fields(loop))
    for container in references.only(fields, "list", "set"):
        timers = references.members(container, _MAX_TIMERS)
        for start in range(
            0, len(timers) if timers and _is_timer(references, timers[0]) else 0, _BATCH_TIMERS
        ):
            targets += _targets(reader, column(timers[start : start + _BATCH_TIMERS]), calls)
            yield
    found = distinct(np.concatenate(targets))
    return Timers(found[found != 0], list(calls.items()))


def _targets(reader: TaskReader, timers: Column, calls: dict[int, int]) -> Iterator[Column]:
    """Yields what some timers will be called on or with, and adds the functions that they call to `calls`."""
    bulk, layout = reader.bulk, reader.references.runtime.layout
    found = distinct(bulk.fields(timers))
    found = np.append(found, bulk.fields(found[bulk.are_named(bulk.types(found), "functools.partial")]))
    types = bulk.types(found)
    yield bulk.in_tuples(found)
    is_method = bulk.are_named(types, "method", "builtin_function_or_method")
    yield bulk.pointers(found[is_method], layout.function_self)
    yield bulk.closures(found[bulk.are_named(types, "function")])
    calls.update(bulk.calls(found))
