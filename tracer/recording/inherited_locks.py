"""Finds out whether a forked child has made safe the locks that other threads held at the fork.

Fork handlers run before the child can have uprobes, so we look at the result in its memory.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ...tracefile.events import ADDRESS_MASK, Flag, Type
from ...tracefile.holds import pair_holds
from ...tracefile.kinds import Kind
from ...tracefile.recording import Table
from ...tracefile.records import Hold
from ..cpython.locks import object_of
from ..cpython.objects import Objects
from ..cpython.references import References
from ..cpython.runtime import Runtime
from ..process.live import LiveMemory
from ..process.memory import Unreadable
from .image import Image
from .tree import Tree

_WATCH_CHILD_NS = 2_000_000_000
_MAX_REMEMBERED = 256  # locks whose variables were searched for


@dataclass
class _Inherited:
    parent: Image
    child: Image
    lock: int
    kind: Kind


class InheritedLocks:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._inherited: list[_Inherited] = []
        self._found: dict[int, set[int]] = {}  # the locks so far, by child, for forks that may come again
        self._holds: dict[Image, dict[int, list[Hold]]] = {}  # read once for all the forks in a batch
        self._variables: dict[tuple[int, int], list[tuple[int, int]]] = {}  # by image and lock

    def see(self, *batches: Table) -> Iterator[tuple[Image, int, Kind]]:
        """Reads the latest events, in order, and yields each child and lock that they show to be safe."""
        earlier, self._found, self._holds = self._found, {}, {}
        for number, batch in enumerate(batches):
            for index in np.flatnonzero((batch["type"] == Type.FORK) & (batch["flags"] & Flag.VFORK == 0)):
                # A fork comes twice, and a release that shows a hold may have arrived only the second time.
                child = int(batch[index]["arg"])
                found = self._found[child] = earlier.get(child, set())
                held = self._held_at(batch[index], [batch[index:], *batches[number + 1 :]])
                self._inherited += [each for each in held if each.lock not in found]
                found.update(each.lock for each in held)
        now, waiting = time.monotonic_ns(), []
        for each in self._inherited:
            if each.child.alive and (self._is_safe(each) or self._is_rebound(each)):
                yield each.child, each.lock, each.kind
            elif each.child.alive and now - each.child.record.start < _WATCH_CHILD_NS:
                waiting.append(each)
        self._inherited = waiting

    def _held_at(self, fork: np.void, later: list[Table]) -> list[_Inherited]:
        """Returns the locks that other threads held at a fork, whether they still do or not."""
        parent, child = (self._tree.images.get(int(fork[name])) for name in ("image", "arg"))
        if not parent or not child or not child.alive:
            return []
        if parent not in self._holds:
            self._holds[parent] = {tid: parent.held_locks(tid) for tid in list(parent.threads)}
        locks = {
            hold.lock: hold.kind
            for tid, holds in self._holds[parent].items()
            for hold in holds
            if tid != fork["tid"] and (hold.since or 0) < fork["time"]
        }
        takes = (Type.ACQUIRE, Type.RELEASE)
        since = np.concatenate([e[(e["image"] == parent.key) & np.isin(e["type"], takes)] for e in later])
        since = since[np.argsort(since["lock"], kind="stable")]
        runs = pair_holds(since["type"], since["lock"])
        first_of_each = np.unique(since["lock"][runs.first], return_index=True)[1]
        # A lock whose first hold since the fork has no take was held at the fork.
        for event in since[runs.last[first_of_each[~runs.take_seen[first_of_each]]]]:
            if event["tid"] != fork["tid"]:
                locks[int(event["lock"])] = Kind(event["kind"])
        readable = {lock: kind for lock, kind in locks.items() if kind is Kind.MUTEX or kind.traits.cpython}
        return [_Inherited(parent, child, lock, kind) for lock, kind in readable.items()]

    def _is_safe(self, each: _Inherited) -> bool:
        address = each.lock & ADDRESS_MASK
        pointer = each.parent.probes.pointer_to_lock(address) if each.parent.probes else 0
        with suppress(Unreadable), LiveMemory(each.child.pid) as memory:
            if each.kind is Kind.MUTEX:
                return memory.u32(address) == 0
            if pointer:
                # _at_fork_reinit gives the object a new semaphore, and leaks the old one.
                return memory.u64(pointer) != address or memory.u32(address) > 0
            is_semaphore = each.kind is Kind.PY_THREAD and not _all_are_mutexes(each.parent)
            return memory.read(address, 1)[0] & 1 == is_semaphore
        return False

    def _is_rebound(self, each: _Inherited) -> bool:
        """Returns whether each global variable that has the lock in the parent has another in the child."""
        interpreter, probes = each.parent.interpreter, each.parent.probes
        if not (each.kind.traits.threading_object and interpreter and probes):
            return False
        address = each.lock & ADDRESS_MASK
        lock = object_of(interpreter.layout, each.kind, address, probes.pointer_to_lock(address))
        with suppress(Unreadable):
            if (key := (each.parent.key, each.lock)) not in self._variables:
                with LiveMemory(each.parent.pid) as memory:
                    found = References(Runtime(memory, interpreter)).globals_with(lock)
                self._variables = {**dict(list(self._variables.items())[-_MAX_REMEMBERED:]), key: found}
            with LiveMemory(each.child.pid) as memory:
                objects, variables = Objects(memory, interpreter.layout), self._variables[key]
                return bool(variables) and all(
                    (name, lock) not in objects.items(at) for at, name in variables
                )
        return False


def _all_are_mutexes(image: Image) -> bool:
    return image.interpreter is not None and image.interpreter.version >= (3, 15)
