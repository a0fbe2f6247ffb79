"""Puts together the tasks that are alike, so that a snapshot of thousands is small.

Tasks are alike if they are at one place, and if what they wait for is alike too. So the groups form a cycle
only if the tasks do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable

from .waits import Waiter

_MAX_DEPTH = 100  # of tasks that await each other. Deeper ones are alike to no other.


def group_alike(waiters: Collection[Waiter], likeness: Callable[[Waiter], Hashable]) -> list[list[Waiter]]:
    """Returns the groups. `likeness` gives what else their members must have in common."""
    holds: dict[Waiter, list[int]] = defaultdict(list)
    for primitive, holders in {each.primitive: each.releasers for each in waiters if each.wants_hold}.items():
        for holder in holders:
            holds[holder].append(primitive)
    numbers: dict[Hashable, int] = {}
    group_of: dict[Waiter, Hashable] = {}

    def group(waiter: Waiter, depth: int) -> Hashable:
        if waiter not in group_of:
            if depth > _MAX_DEPTH:
                return waiter
            group_of[waiter] = waiter  # for a cycle that comes back to it
            if waiter.wants_hold:
                awaited: Hashable = waiter.primitive
            else:
                awaited = frozenset(group(each, depth + 1) for each in waiter.releasers)
            key = likeness(waiter), tuple(holds.get(waiter, ())), awaited
            group_of[waiter] = numbers.setdefault(key, len(numbers))
        return group_of[waiter]

    groups: dict[Hashable, list[Waiter]] = defaultdict(list)
    for waiter in waiters:
        groups[group(waiter, 0)].append(waiter)
    return list(groups.values())
