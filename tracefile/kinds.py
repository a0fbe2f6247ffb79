"""The kinds of lock, with one row of traits for each.

Code elsewhere asks for a trait, and names a kind only where that kind is read or worded in a way of its own.
The numbers are part of the file format, and bpf/gilscope.h repeats them: add to them, and never renumber.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt

from .levels import Level


class Kind(IntEnum):
    """What sort of lock an event is about."""

    NONE = 0
    GIL = 1
    MUTEX = 2  # pthread_mutex_t, so std::mutex too
    RWLOCK = 3
    PY_LOCK = 4  # threading.Lock
    PY_RLOCK = 5  # threading.RLock
    PY_THREAD = 6  # PyThread_type_lock, or any private binary sem_t
    PY_MUTEX = 7  # PyMutex, which is seen only when a thread waits for it
    GUARD = 8  # a C++ static's __cxa_guard
    ONCE = 9  # pthread_once
    FUTEX = 10  # some other futex: waits are seen, holds are not
    IDLE = 11  # a condition, event, queue, semaphore or join: waiting for it is not contention
    WORLD = 12  # free-threaded stop-the-world, "held" from the stop to the start

    @property
    def traits(self) -> Traits:
        return TRAITS[self]


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """What is true of every lock of one kind."""

    noun: str  # what a report calls one that has no name of its own
    holds_seen_at: Level | None = None  # the lowest level that records its holds; None if none does
    is_lock: bool = True  # if not, its waits are only recorded like those for a lock
    has_holder: bool = True  # a thread of its process holds it, and its waiters wait for that thread
    has_readers: bool = False  # several threads may hold it at once, to read
    part_of_interpreter: bool = False  # each interpreter has one, which lives as long as it does
    named_by_kind: bool = False  # a report calls it by its noun alone, whatever its address or its users
    cpython: bool = False  # it is one of the locks that CPython implements, other than the GIL
    threading_object: bool = False  # Python code takes it, as an object of the threading module
    drops_gil: bool = False  # a thread lets go of the GIL while it blocks on it
    anyone_may_release: bool = False  # so a program may use it to signal, and not to exclude
    initializer: bool = False  # it is held only while something is initialized, once


TRAITS = {
    Kind.NONE: Traits(noun="lock", has_holder=False),
    Kind.GIL: Traits(noun="GIL", holds_seen_at=Level.GIL, part_of_interpreter=True, named_by_kind=True),
    Kind.MUTEX: Traits(noun="mutex", holds_seen_at=Level.LOCKS),
    Kind.RWLOCK: Traits(noun="rwlock", holds_seen_at=Level.LOCKS, has_readers=True),
    Kind.PY_LOCK: Traits(
        noun="Lock",
        holds_seen_at=Level.LOCKS,
        cpython=True,
        threading_object=True,
        drops_gil=True,
        anyone_may_release=True,
    ),
    Kind.PY_RLOCK: Traits(
        noun="RLock", holds_seen_at=Level.LOCKS, cpython=True, threading_object=True, drops_gil=True
    ),
    Kind.PY_THREAD: Traits(
        noun="PyThread lock", holds_seen_at=Level.LOCKS, cpython=True, anyone_may_release=True
    ),
    Kind.PY_MUTEX: Traits(noun="PyMutex", cpython=True, drops_gil=True, anyone_may_release=True),
    Kind.GUARD: Traits(noun="static guard", holds_seen_at=Level.LOCKS, initializer=True),
    Kind.ONCE: Traits(noun="pthread_once", holds_seen_at=Level.LOCKS, initializer=True),
    # It may be shared with another process, so nothing says that a thread of this one holds it.
    Kind.FUTEX: Traits(noun="futex", has_holder=False),
    Kind.IDLE: Traits(noun="idle waits", is_lock=False, has_holder=False, named_by_kind=True),
    Kind.WORLD: Traits(
        noun="stop-the-world",
        is_lock=False,
        holds_seen_at=Level.WAITS,
        has_holder=False,
        part_of_interpreter=True,
        named_by_kind=True,
    ),
}


def trait_array(trait: Callable[[Traits], int]) -> npt.NDArray[Any]:
    """Returns one trait of every kind, as an array that a column of kinds can index.

    A number that is no kind, as in a damaged table, has the traits of a futex.
    """
    table = np.full(256, trait(TRAITS[Kind.FUTEX]))
    table[list(TRAITS)] = [trait(traits) for traits in TRAITS.values()]
    return table
