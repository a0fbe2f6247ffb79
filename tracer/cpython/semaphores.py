"""Finds and reads multiprocessing's SemLock objects. No function raises.

Each process has its own SemLock for a semaphore that they share. It counts how often that process has taken
the semaphore, and notes which thread took it last.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .frames import PythonFrame
from .references import References
from .runtime import Runtime

_FIELDS = struct.Struct("<QQi12xQ")  # handle, last_tid, count and name, which follow the object's header
_MAX_REGISTERED_OBJECTS = 4096


class SemLock(NamedTuple):
    """One process's view of a semaphore."""

    address: int  # of the object
    last_taker: int  # a pthread_t
    taken: int  # how many times more the process has acquired it than released it
    named: bool  # a process that is spawned can open it by its name


def semlock_at(runtime: Runtime, address: int, semaphore: int) -> SemLock | None:
    """Returns the object at `address` if it is a SemLock whose sem_t is at `semaphore`."""
    raw = runtime.memory.read_upto(address + runtime.layout.var_size, _FIELDS.size)
    if len(raw) < _FIELDS.size:
        return None
    handle, last_taker, taken, name = _FIELDS.unpack(raw)
    if handle != semaphore or "_multiprocessing.SemLock" not in runtime.objects.type_names(address):
        return None
    return SemLock(address=address, last_taker=last_taker, taken=taken, named=bool(name))


def find_semlock(
    references: References, semaphore: int, frames: Iterable[PythonFrame]
) -> tuple[int, SemLock] | None:
    """Returns the Lock or Semaphore object whose sem_t is at this address, and the SemLock inside it."""
    for wrapper in _wrappers(references, frames):
        if found := semlock_at(references.runtime, references.attribute(wrapper, "_semlock"), semaphore):
            return wrapper, found
    return None


def _wrappers(references: References, frames: Iterable[PythonFrame]) -> Iterator[int]:
    runtime = references.runtime
    # A registry of weak references has those that this process made, or inherited by a fork.
    registry = references.global_variable("multiprocessing.util", "_afterfork_registry")
    weak = references.items(references.attribute(registry, "data"), _MAX_REGISTERED_OBJECTS)
    yield from references.only((runtime.pointer(each + runtime.layout.var_size) for each in weak), "SemLock")
    yield from references.search(frames, ["SemLock"])
