"""Tells from the code that takes two locks whether they are one member of one class.

No call shows when a std::mutex is made, so its class can't be known from where that happened, as the kernel's
lockdep does. What is left is the names of its takers.
"""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ....tracefile.events import ADDRESS_MASK
from ....tracefile.kinds import Kind
from ....tracefile.records import Frame
from ... import stacks
from ...model import Run
from ...words import shorten

_METHOD = re.compile(r"((?:.*::)?[A-Z]\w*(?:<…>)?)::[^:]+")  # a class is told from a namespace by its capital
_MALLOC_ALIGNMENT_BYTES = 16


class LockClass(NamedTuple):
    """A mutex that each object of a class has."""

    process: int
    library: str | None
    name: str  # of the class, or of the one function that takes it
    offset: int  # its address within malloc's alignment, which tells most of an object's mutexes apart


class LockClasses:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._takers: dict[int, Frame | None] = {}
        self._pooled: dict[object, bool] = {}
        self._shared: dict[tuple[object, object], int] = {}

    def taker(self, site: int) -> Frame | None:
        if site not in self._takers:
            self._takers[site] = stacks.taker(self._run.sites[site].frames)
        return self._takers[site]

    def of(self, lock: int, site: int) -> LockClass | None:
        """Returns the class of a heap lock that was taken at this site, if its taker has a name."""
        taker, known = self.taker(site), self._run.locks[lock]
        if known.static or taker is None or not taker.function or stacks.is_trampoline(taker):
            return None
        offset = (known.key & ADDRESS_MASK) % _MALLOC_ALIGNMENT_BYTES
        return LockClass(known.process, taker.library, self.class_name(site) or taker.function, offset)

    def class_name(self, site: int) -> str | None:
        """Returns the C++ class of a site's taker, if that is a method."""
        taker = self.taker(site)
        method = taker and _METHOD.fullmatch(shorten(taker.function, 1000))
        return method[1] if method else None

    def locks_taken(self, site: int) -> set[int]:
        """Returns the locks that a site was seen to take."""
        return self._locks_by_site[site]

    def has_several_mutexes(self, key: LockClass) -> bool:
        """Returns whether the class's methods nest locks, so that two of its locks needn't be one member."""
        return (key.process, key.name) in self._nesting_classes

    def is_pooled(self, site: int) -> bool:
        """Returns whether threads took turns with several locks of this site's taker, but never met."""
        if (key := self._taker_key(site)) not in self._pooled:
            locks = [self._run.locks[lock] for lock in self._locks_by_taker[key]]
            locks = [lock for lock in locks if lock.kind != Kind.GIL and not lock.static]
            are_apart = len(locks) > 1 and not any(lock.contended for lock in locks)
            self._pooled[key] = are_apart and any(lock.id in self._passed_back_and_forth for lock in locks)
        return self._pooled[key]

    def shared_addresses(self, one: int, other: int) -> int:
        """Returns at how many addresses the takers of both sites took a lock."""
        if (key := (self._taker_key(one), self._taker_key(other))) not in self._shared:
            self._shared[key] = len(self._addresses_by_taker[key[0]] & self._addresses_by_taker[key[1]])
        return self._shared[key]

    def _taker_key(self, site: int) -> object:
        taker = self.taker(site)
        return (taker.library, taker.function or taker.offset) if taker else site

    @cached_property
    def _locks_by_site(self) -> dict[int, set[int]]:
        rows, found = self._run.orders, defaultdict(set)
        pairs = [
            rows[a].astype(np.int64) << 32 | rows[b] for a, b in (("site", "lock"), ("held_site", "held"))
        ]
        for pair in np.unique(np.concatenate(pairs)).tolist():
            found[pair >> 32].add(pair & 0xFFFFFFFF)
        return found

    @cached_property
    def _nesting_classes(self) -> set[tuple[int, str]]:
        rows = self._run.orders
        rows = rows[(rows["kind"] == Kind.MUTEX) & (rows["held_kind"] == Kind.MUTEX)]
        found = set()
        for lock, site, held_site in set(rows[["lock", "site", "held_site"]].tolist()):
            if (name := self.class_name(site)) and name == self.class_name(held_site):
                found.add((self._run.locks[lock].process, name))
        return found

    @cached_property
    def _passed_back_and_forth(self) -> set[int]:
        """The locks that went from one thread to another more than once."""
        rows = self._run.orders
        lock, time = np.append(rows["lock"], rows["held"]), np.append(rows["time"], rows["held_since"])
        order = np.lexsort((time, lock))
        lock, thread = lock[order], np.tile(rows["thread"], 2)[order]
        passed = lock[1:][(lock[1:] == lock[:-1]) & (thread[1:] != thread[:-1])]
        return set(np.flatnonzero(np.bincount(passed) > 1).tolist())

    @cached_property
    def _locks_by_taker(self) -> dict[object, set[int]]:
        found: dict[object, set[int]] = defaultdict(set)
        for site, locks in list(self._locks_by_site.items()):
            found[self._taker_key(site)].update(locks)
        return found

    @cached_property
    def _addresses_by_taker(self) -> dict[object, set[int]]:
        return defaultdict(
            set,
            {
                taker: {self._run.locks[lock].key & ADDRESS_MASK for lock in locks}
                for taker, locks in self._locks_by_taker.items()
            },
        )
