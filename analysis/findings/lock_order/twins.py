"""Finds the locks of different processes that would be one lock, if one process did all their work.

Only the processes of one *program* are compared: those that run one script, with the children that they fork,
or that they start with `python -c`, as pools and xdist do. Each lock gets *keys* that mean the same in all of
them, and locks that share a key are *twins*. A key that fits two locks of one process says nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ....tracefile.arrays import distinct
from ....tracefile.events import ADDRESS_MASK
from ....tracefile.graphs import connected_pieces
from ....tracefile.kinds import Kind
from ....tracefile.recording import Table
from ... import stacks
from ...model import Lock, Run, RunProcess
from ...naming import parent_of
from .classes import LockClasses

_PAGE_BYTES = 4096  # A library moves from process to process by whole pages.


class Basis(IntEnum):
    """Why locks are taken for twins, the surest first."""

    GIL = 0
    STATIC = 1  # one symbol, at one place in one library
    GLOBAL = 2  # one global variable of one module
    INHERITED = 3  # a parent took it at that address, by that name, before it forked the others
    SAME_ADDRESS = 4  # forked processes have it at one address, by one name


class Twins(NamedTuple):
    locks: list[int]  # each is of another process. There is just one if no other process used it.
    basis: Basis


def programs(run: Run) -> dict[int, Hashable]:
    """Returns the program of each process that shares it with another."""
    members = defaultdict(list)
    for process in run.processes:
        if process.python:
            first = _ancestors(run, process, also_helpers=True)[-1]
            members[first.id if _is_helper(first) else (_script(first), process.python)].append(process.id)
    return {process: program for program, own in members.items() if own[1:] for process in own}


def _script(process: RunProcess) -> str:
    return process.name.partition(" ")[2] or process.name


def _is_helper(process: RunProcess) -> bool:
    return _script(process) == "-c"


def _ancestors(run: Run, process: RunProcess, *, also_helpers: bool = False) -> list[RunProcess]:
    """Returns the process, and those of which it is a copy by fork, the oldest last."""
    found = [process]
    while (parent := parent_of(run.processes, process)) and parent.python and parent not in found:
        if parent.id != process.parent and not (also_helpers and _is_helper(process)):
            break
        found.append(process := parent)
    return found


def uses(rows: Table, *ends: tuple[str, str]) -> Iterator[tuple[int, int]]:
    """Yields the distinct pairs of values in these pairs of columns, such as a lock and its site."""
    pairs = np.concatenate([rows[one].astype(np.int64) << 32 | rows[other] for one, other in ends])
    return ((pair >> 32, pair & 0xFFFFFFFF) for pair in distinct(pairs).tolist())


def united(sets: Iterable[Iterable[int]]) -> list[list[int]]:
    """Returns the sets of numbers, of which those that have one in common are made one."""
    pairs = np.array([(min(own), each) for own in map(list, sets) for each in own], np.int64).reshape(-1, 2)
    lowest = connected_pieces(pairs[:, 0], pairs[:, 1], int(pairs.max(initial=0)) + 1)
    members, found = distinct(pairs[:, 1]), defaultdict(list)
    for member, first in zip(members.tolist(), lowest[members].tolist(), strict=True):
        found[first].append(member)
    return list(found.values())


def _global_names(run: Run, rows: Table) -> dict[int, str]:
    """Returns the full name of the global variable whose lock each site takes.

    Before Python 3.11, a site of `with a, b:` has both names. The one that takes `b` does so under the other.
    """
    names = {}
    for site, held_site in uses(rows, ("site", "held_site")):
        inner, outer = ((run.sites[each].text or "").split("\n") for each in (site, held_site))
        if len(inner) == 2 and inner == outer and site != held_site:
            names[held_site], names[site] = inner
        names.update({each: own[0] for each, own in ((site, inner), (held_site, outer)) if len(own) == 1})
    return names


class _Keys:
    """Collects the locks that have each key."""

    def __init__(self, run: Run, rows: Table, program_of: Mapping[int, Hashable]) -> None:
        self._global_names = _global_names(run, rows)
        self._run, self._program_of, self._classes = run, program_of, LockClasses(run)
        self._fork_root = {id: _ancestors(run, run.processes[id])[-1].id for id in program_of}
        self._forked = {root for id, root in self._fork_root.items() if root != id}
        self._statics: dict[Hashable, set[int]] = defaultdict(set)
        self._globals: dict[tuple[Hashable, str], set[int]] = defaultdict(set)
        self._named: dict[Hashable, set[int]] = defaultdict(set)  # other locks, in a family of forks

    def add(self, lock: Lock, site: int) -> None:
        program, where = self._program_of[lock.process], self._run.sites[site]
        if lock.kind == Kind.GIL:
            self._statics[program, lock.name].add(lock.id)
        elif lock.static:
            if taker := self._classes.taker(site) or stacks.culprit(where.frames):
                place = lock.name, lock.key % _PAGE_BYTES, taker.build_id or taker.library
                self._statics[program, lock.kind, place].add(lock.id)
        elif lock.kind.traits.threading_object and (full_name := self._global_names.get(site)):
            self._globals[program, full_name.replace("/", ".")].add(lock.id)
        elif (root := self._fork_root[lock.process]) in self._forked:
            if lock.kind.traits.threading_object:
                name: Hashable = where.variable
            else:
                name = (of_class := self._classes.of(lock.id, site)) and of_class[1:]
            if name:
                self._named[root, lock.kind, name].add(lock.id)

    def twins(self, rows: Table) -> Iterator[Twins]:
        locks = self._run.locks
        for own in filter(self.are_apart, self._statics.values()):
            yield Twins(list(own), Basis.GIL if locks[min(own)].kind == Kind.GIL else Basis.STATIC)
        for own in filter(self.are_apart, self._by_global()):
            yield Twins(list(own), Basis.GLOBAL)
        first_use = np.full(len(locks), np.iinfo(np.int64).max)
        np.minimum.at(first_use, rows["lock"], rows["time"])
        # A global variable keeps its lock alive, so a child has that at its address by whatever name.
        lasting = self._by_address(set[int]().union(*filter(self.are_apart, self._globals.values())))
        for own in filter(self.are_apart, self._named.values()):
            for address, same in self._by_address(own).items():
                first = min((*same, *lasting.get(address, ())), key=first_use.__getitem__)
                others = [id for id in same if id != first]
                if others and all(
                    self._was_forked(locks[id], locks[first], first_use[first]) for id in others
                ):
                    yield Twins([first, *others], Basis.INHERITED)
                elif same[1:]:
                    yield Twins(same, Basis.SAME_ADDRESS)

    def _by_address(self, ids: Iterable[int]) -> dict[Hashable, list[int]]:
        found: dict[Hashable, list[int]] = defaultdict(list)
        for lock in map(self._run.locks.__getitem__, ids):
            found[self._fork_root[lock.process], lock.kind, lock.key & ADDRESS_MASK].append(lock.id)
        return found

    def _was_forked(self, copy: Lock, original: Lock, after: int) -> bool:
        """Returns whether the one lock's process stems from a fork that the other's made after that time."""
        forks = pairwise(_ancestors(self._run, self._run.processes[copy.process]))
        return any(parent.id == original.process and child.start > after for child, parent in forks)

    def _by_global(self) -> Iterable[set[int]]:
        """Returns the locks of each global variable. An imported name means the path that ends so."""
        paths = defaultdict(list)
        for program, name in self._globals:
            for dot in (at for at, character in enumerate(name) if character == "." and name[0] == "."):
                paths[program, name[dot + 1 :]].append(name)
        found: dict[Hashable, set[int]] = defaultdict(set)
        for (program, name), own in self._globals.items():
            if len(fitting := paths.get((program, name), [name])) == 1:
                found[program, fitting[0]] |= own
        return found.values()

    def are_apart(self, locks: Collection[int]) -> bool:
        """Returns whether no two of the locks are of one process."""
        return len({self._run.locks[id].process for id in locks}) == len(locks)


def find_twins(run: Run, rows: Table, program_of: Mapping[int, Hashable]) -> list[Twins]:
    """Returns the twins among the locks of these order rows, whose processes are all in `program_of`."""
    keys = _Keys(run, rows, program_of)
    for lock, site in uses(rows, ("lock", "site"), ("held", "held_site")):
        keys.add(run.locks[lock], site)
    found = sorted(keys.twins(rows), key=lambda each: -each.basis)
    basis = {lock: each.basis for each in found for lock in each.locks}  # its surest
    groups = filter(keys.are_apart, united(each.locks for each in found))
    return [Twins(locks, max(basis[lock] for lock in locks)) for locks in groups]
