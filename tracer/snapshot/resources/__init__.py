"""Works out what a thread waits on when that is no lock with a known holder, and who could end the wait.

A *releaser* is a thread or a process that could end a wait. Each module here knows one family of resources.
Its `find` returns the thread's needs if the wait is one of its own, and None otherwise. To add a resource,
give it a row in tracefile/resources.py, and a module that is listed in FINDERS.

No module opens, reads or peeks at a target's pipe or socket: even an open changes who counts as a reader.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....tracefile.records import Need
from . import (
    calls,
    children,
    descriptors,
    file_locks,
    futures,
    native,
    pipes,
    python_objects,
    shared_memory,
    spin,
    world,
)
from .waiter import Waiter

# The first that knows the wait is believed.
FINDERS: tuple[Callable[[Waiter], Sequence[Need] | None], ...] = (
    calls.find_stopped,
    world.find,
    futures.find,
    python_objects.find,
    shared_memory.find,
    descriptors.find,
    pipes.find,
    children.find,
    file_locks.find,
    calls.find,
    spin.find,
    native.find,  # last, since it takes any futex
)


def needs_of(waiter: Waiter) -> tuple[Need, ...]:
    """Returns the things of which any one would end a thread's wait."""
    return tuple(next((needs for find in FINDERS if (needs := find(waiter)) is not None), ()))
