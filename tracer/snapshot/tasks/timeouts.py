"""Finds the timers that would break a cycle of tasks. That is expensive, so it is only done for a cycle.

A timeout is known by its shape, whichever library made it: the manager of a `with` block that has a timer.
It cancels its task, and with it the tasks that this awaits or has in a group.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import chain, islice

from ....tracefile.task_graph import find_stuck
from ...cpython.references import References
from ...cpython.tasks import MAX_TASKS
from .blocks import Blocks
from .waits import Waiter

_MAX_TIMERS = 1000  # of a loop
_MAX_ARGUMENTS = 8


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
    waiters: dict[int, Waiter], stuck: list[Waiter], references: References, blocks: Blocks
) -> Iterator[None]:
    """Sets `timed` of the stuck tasks that a timer will cancel or wake. It yields after each task."""
    loops = {waiter.task.loop for waiter in stuck}
    targets = {each for loop in loops for each in _timer_targets(references, loop)} - {0}
    cancelled: list[Waiter] = []
    for waiter in waiters.values():
        managers = blocks.of(waiter.task).managers
        has_timer = any(
            _is_timer(references, field) for manager in managers for field in blocks.fields(manager)
        )
        if has_timer or waiter.task.address in targets:
            cancelled.append(waiter)
        elif waiter.timed:  # it is in `wait` or `wait_for`, and only what it awaits is under that timeout
            cancelled += waiter.releasers
        yield
    seen = set(cancelled)
    for waiter in cancelled:
        own_fields = (each for manager in blocks.of(waiter.task).managers for each in blocks.fields(manager))
        groups = references.only(own_fields, "set")
        in_groups = (waiters.get(task) for group in groups for task in references.members(group, MAX_TASKS))
        for child in chain(() if waiter.primitive else waiter.releasers, in_groups):
            if child and child not in seen:
                seen.add(child)
                cancelled.append(child)
        yield
    for waiter in stuck:
        waiter.timed = waiter in seen or waiter.task.future in targets or waiter.primitive in targets


def _is_timer(references: References, address: int) -> bool:
    return references.runtime.objects.type_name(address).endswith("TimerHandle")


def _timer_targets(references: References, loop: int) -> Iterator[int]:
    """Yields what a loop's timers will be called on or with, as in `call_later(5, task.cancel)`."""
    containers = references.only(dict.fromkeys(references.fields(loop)), "list", "set")
    for container in containers:
        if not any(_is_timer(references, first) for first in references.members(container)[:1]):
            continue
        for timer in islice(references.members(container), _MAX_TIMERS):
            for field in references.fields(timer):
                if references.is_a(field, "method", "builtin_function_or_method"):
                    yield references.runtime.pointer(field + references.runtime.layout.function_self)
                elif references.is_a(field, "tuple"):
                    yield from references.items(field, _MAX_ARGUMENTS)
                elif references.is_a(field, "function"):
                    yield from references.closure(field)
