"""Waits on a semaphore or a futex in memory that processes share. Any process that maps it may end one.

If it is one of multiprocessing's locks, shared_locks.py narrows that down to the holder.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ....tracefile.kinds import Kind
from ....tracefile.records import Need, Releaser
from ....tracefile.resources import Resource, Scope
from ...cpython.semaphores import SemLock, find_semlock
from ...process.host import SharedMapping
from ...stacks.primitives import FUTEX_PRIVATE, libc_function
from .holders import Holders, find_mappers, job_mappings
from .shared_locks import SharedLock
from .waiter import Waiter

_ANONYMOUS = "/dev/zero (deleted)"  # what /proc calls shared memory that has no file
_MAX_DEPTH_FRAMES = 4  # those of a barrier's wait
# By the attribute in which a queue keeps a semaphore: its name, and whether it is used as a lock.
_QUEUE_PARTS = {
    "_rlock": ("the read lock of a multiprocessing queue", True),
    "_wlock": ("the write lock of a multiprocessing queue", True),
    "_sem": ("room in a multiprocessing queue", False),
}
# The classes that wait on a semaphore of their own, the outermost first.
_OWNERS = ("JoinableQueue", "Barrier", "Event", "Condition")
_CLASSES = {"Lock": True, "RLock": True, "BoundedSemaphore": False, "Semaphore": False}


class _Semaphore(NamedTuple):
    """One of multiprocessing's semaphores, as a waiter uses it."""

    name: str
    is_lock: bool
    semlock: SemLock


def find(waiter: Waiter) -> Sequence[Need] | None:
    """Returns the need of a thread that sleeps on a futex in shared memory."""
    process, thread, lock = waiter.process, waiter.thread, waiter.lock
    futex, pid = thread.futex, process.view.pid
    if futex is None or (thread.capture.futex_op or 0) & FUTEX_PRIVATE or lock is None or lock.holder:
        return None
    if process.view.is_frozen:  # A core file doesn't say who else has that memory.
        return (Need(Resource.SHARED_SIGNAL, "a lock or a semaphore in shared memory"),)
    mappings = job_mappings(process)
    mapping = next((each for each in mappings.get(pid, ()) if each.start <= futex < each.end), None)
    if mapping is None:
        return None
    semaphore = thread.once(_Semaphore, lambda: _identify(waiter, futex))
    if semaphore is None and mapping.path != _ANONYMOUS:
        # It has or had a name, by which any process may come to it.
        mappers = Holders(tuple(_addresses(mappings, mapping, futex)), Scope.OUTSIDE)
    else:
        mappers = process.once(("mappers", mapping.file), lambda: find_mappers(process, mapping))
    if semaphore is None:
        noun = (
            "a semaphore" if _in_semaphore(waiter) else "a condition" if lock.kind is Kind.IDLE else "a futex"
        )
        return (mappers.need(Resource.SHARED_SIGNAL, f"{noun} in shared memory", pid),)
    if not semaphore.is_lock:
        need = mappers.need(Resource.SHARED_SIGNAL, semaphore.name, pid)
        # A spawned process opens it only when it has imported its program, which may take long.
        later = mappings.keys() - mappers.pids if semaphore.semlock.named else ()
        unlikely = tuple(Releaser(other, likely=False) for other in sorted(later))
        return (replace(need, releasers=need.releasers + unlikely),)

    def read_lock() -> SharedLock:
        return SharedLock(process, mappers, _addresses(mappings, mapping, futex), semaphore.semlock.address)

    shared = process.once((SharedLock, futex), read_lock)
    name = semaphore.name
    if name.startswith("a multiprocessing."):  # it goes by its inode, as a pipe does, to tell two apart
        name = f"{name.removeprefix('a ')} {mapping.file[1]}"
    return (shared.need(name, thread),)


def _addresses(mappings: dict[int, list[SharedMapping]], own: SharedMapping, address: int) -> dict[int, int]:
    """Returns, by pid, where each process of the job has the memory that the waiter has at `address`."""
    offset = own.offset + address - own.start
    return {
        pid: each.start + offset - each.offset
        for pid, theirs in mappings.items()
        for each in theirs
        if each.file == own.file and 0 <= offset - each.offset < each.end - each.start
    }


def _in_semaphore(waiter: Waiter) -> bool:
    known = next(filter(None, map(libc_function, waiter.thread.top)), None)
    return known is not None and known.name.startswith("sem_")


def _identify(waiter: Waiter, futex: int) -> _Semaphore | None:
    """Returns what the semaphore is to the waiter, if it is multiprocessing's."""
    process, frames = waiter.process, [frame for frame in waiter.thread.capture.frames if frame.code]
    if process.runtime is None or not frames or not _in_semaphore(waiter):
        return None
    references = process.references
    found = process.once((SemLock, futex), lambda: find_semlock(references, futex, frames))
    if found is None:
        return None
    wrapper, semlock = found
    inner = frames[:_MAX_DEPTH_FRAMES]
    receivers = [receiver for frame in inner if (receiver := references.local(frame, "self"))]
    for attribute, (name, is_lock) in _QUEUE_PARTS.items():
        queues = references.only(receivers, "Queue", "SimpleQueue")
        if any(references.attribute(queue, attribute) == wrapper for queue in queues):
            return _Semaphore(name, is_lock, semlock)
    if references.local(frames[0], "writelock") == wrapper:  # a queue's feeder thread has no `self`
        return _Semaphore(*_QUEUE_PARTS["_wlock"], semlock)
    kind = next((name for name in _CLASSES if references.is_a(wrapper, name)), "Semaphore")
    if not _CLASSES[kind] and references.is_a(references.local(frames[0], "self"), "Condition"):
        kind = next(name for name in _OWNERS if references.only(receivers, name))
    return _Semaphore(f"a multiprocessing.{kind}", _CLASSES.get(kind, False), semlock)
