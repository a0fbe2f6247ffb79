"""The one rule for which asyncio tasks wait for each other for good.

The tracer uses it to decide what to look into and to write, and the analysis to find deadlocks. Tasks are
not in the threads' wait graph, since a task may need *all* of its releasers, as in `gather`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from .records import TaskState

MIN_STILL_NS = 150_000_000  # for so long a task must have been seen at one point, to count as blocked
MIN_INFERRED_STILL_NS = 500_000_000  # the same, if its releasers are inferred
_Key = TypeVar("_Key", bound=Hashable)


class Cycle(NamedTuple):
    """Tasks that wait for each other, and the others that are stuck behind them."""

    tasks: list[TaskState]  # each waits for the next
    victims: list[TaskState]


def find_stuck(blocked: Mapping[_Key, tuple[Collection[_Key], bool]]) -> set[_Key]:
    """Returns those that can never go on. Each comes with its releasers, and whether one is enough."""
    waiters: dict[_Key, list[_Key]] = defaultdict(list)
    lacking: dict[_Key, int] = {}
    for key, (releasers, one_is_enough) in blocked.items():
        lacking[key] = min(len(releasers), 1) if one_is_enough else len(releasers)
        for releaser in releasers:
            waiters[releaser].append(key)
    free = [key for key in waiters if key not in blocked] + [key for key in blocked if not lacking[key]]
    for key in free:
        for waiter in waiters.get(key, ()):
            lacking[waiter] -= 1
            if not lacking[waiter]:
                free.append(waiter)
    return set(blocked).difference(free)


def find_cycles(tasks: Iterable[TaskState]) -> list[Cycle]:
    """Returns the deadlocks among the tasks of one snapshot."""
    blocked = {task.id: task for task in tasks if _is_blocked(task)}
    stuck = find_stuck({id: (task.releasers, task.any_releaser) for id, task in blocked.items()})
    cycles: list[Cycle] = []
    leads_to: dict[int, Cycle] = {}
    for id in sorted(stuck):
        path: dict[int, TaskState] = {}
        while id not in leads_to and id not in path:
            path[id] = blocked[id]
            id = next(releaser for releaser in blocked[id].releasers if releaser in stuck)
        behind = list(path.values())
        if (cycle := leads_to.get(id)) is None:
            start = list(path).index(id)
            cycles.append(cycle := Cycle(behind[start:], []))
            behind = behind[:start]
        cycle.victims.extend(behind)
        leads_to.update(dict.fromkeys(path, cycle))
    return cycles


def _is_blocked(task: TaskState) -> bool:
    has_lasted = task.still_ns >= (MIN_INFERRED_STILL_NS if task.inferred else MIN_STILL_NS)
    return (has_lasted or task.frozen) and bool(task.releasers) and not (task.open or task.timed)
