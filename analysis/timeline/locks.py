"""The table of locks. A lock has a number, which indexes the table's columns until it is put in a group.

Programs make locks by the million, so those that nothing refers to are summed by where they were used. Such a
*group* has one number, and its members' numbers are given out again. A *pinned* lock is never put in one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tracefile.events import ADDRESS_MASK
from ...tracefile.kinds import Kind, trait_array
from ..model import NOBODY
from .arrays import NEVER_NS, Array, number_distinct
from .renumbering import Renumbering
from .rows import Rows, tuples

MAX_NEW_LOCKS = 1 << 15  # Locks are grouped once there are this many more than twice those that were kept.
MOST_WAITED_LOCKS = 500  # The locks with the most waiting keep rows of their own.
MIN_GROUP_LOCKS = 4

_FORGOTTEN = -2  # as a `user`: a thread that has ended, and so is not the next one
_PART_OF_INTERPRETER = trait_array(lambda traits: traits.part_of_interpreter)
_GroupKey = tuple[int, int, int, bool]  # process, kind, site, signal
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def _identity(process: Array, key: Array) -> Array:
    """Returns one integer for each pair of a process and a key."""
    result: Array = key + process.astype(np.uint64) * _SPREAD if process.any() else key
    return result


@dataclass(kw_only=True)
class LockColumns(Rows):
    """What is known of each lock, by its number."""

    used: Array  # false if the number is free
    pinned: Array
    process: Array
    key: Array  # the tagged address; 0 for a group
    kind: Array
    signal: Array  # it is used as a signal, so its waits are idle and it has no holds
    first_seen: Array
    taken_at: Array  # the first site that took it
    waited_at: Array  # the first site that waited for it
    user: Array  # the first thread that used it
    several_threads: Array
    group_size: Array  # 0 unless it is a group
    last_moved: Array  # when a GIL was last taken or dropped
    last_release: Array
    last_exclusive_release: Array  # the last that was not a reader's
    last_blamed_release: Array  # the end of the last hold that blame has finished with
    earlier_hold_ns: Array  # before the present period of a live analysis
    # These count the present period only.
    acquisitions: Array
    hold_ns: Array
    longest_wait_ns: Array
    rough_wait_ns: Array  # serves only to rank locks

    @classmethod
    def blank(cls, count: int) -> LockColumns:
        """Returns the rows of locks of which nothing is known."""
        rows = cls.empty()
        rows.grow(count)
        rows.key = np.zeros(count, np.uint64)
        rows.used, rows.pinned, rows.signal, rows.several_threads = np.zeros((4, count), bool)
        rows.first_seen[:], rows.user[:] = NEVER_NS, NOBODY
        rows.last_release[:] = rows.last_exclusive_release[:] = rows.last_blamed_release[:] = -1
        rows.last_moved[:] = -1
        return rows


_BLANK = LockColumns.blank(1)


@dataclass(kw_only=True)
class _Addresses(Rows):
    lock: Array
    place: Array  # stands for its process and its address without the tag


class LockTable:
    """Number 0 is no lock. Key 0 of kind IDLE stands for all that a process's threads idle on."""

    def __init__(self) -> None:
        self.columns = LockColumns.blank(1)
        self.columns.signal[0] = True  # a wait for no lock has no holder
        self._numbers: dict[int, int] = {}  # by identity
        self._groups: dict[_GroupKey, int] = {}
        self._free = np.empty(0, np.int64)
        self._kept = 0
        self._tagged: _Addresses | None = None  # the locks that have a tag, sorted; made when it is needed

    def number(self, process: Array, key: Array, kind: Array, time: Array) -> Array:
        """Returns the numbers of these locks, which are added if they are new."""
        identity = _identity(process, key)
        distinct, first = number_distinct(identity)
        identity = identity[first]
        known = self._numbers.get
        numbers = np.array([known(one, 0) for one in identity.tolist()], np.int64)
        locks = self.columns
        if len(new := np.flatnonzero(numbers == 0)):
            numbers[new] = fresh = self._allocate(len(new))
            self._numbers.update(zip(identity[new].tolist(), fresh.tolist(), strict=True))
            row = first[new]
            locks.process[fresh], locks.key[fresh], locks.kind[fresh] = process[row], key[row], kind[row]
            if (key[row] > ADDRESS_MASK).any():
                self._tagged = None
        locks.first_seen[numbers] = np.minimum(locks.first_seen[numbers], time[first])
        result = numbers.take(distinct)
        if (locks.kind[numbers] == Kind.FUTEX).any():
            better = (locks.kind[result] == Kind.FUTEX) & (kind != Kind.FUTEX) & (kind != Kind.NONE)
            locks.kind[result[better]] = kind[better]
        return result

    def pin(self, process: int, key: int, kind: Kind, time: int) -> int:
        """Pins a lock that a snapshot names, perhaps without its tag, and returns its number."""
        locks = self.columns
        if kind == Kind.IDLE:
            key = 0
        elif key <= ADDRESS_MASK:
            here = self._at(process, key)
            here = here[locks.first_seen[here] <= time]
            if len(here):
                key = int(locks.key[here[locks.first_seen[here].argmax()]])
        one = np.array([process]), np.array([key], np.uint64), np.array([kind]), np.array([time])
        number = int(self.number(*one)[0])
        locks.pinned[number] = True
        locks.signal[number] |= kind == Kind.IDLE
        return number

    def _at(self, process: int, address: int) -> Array:
        """Returns the numbers of the locks that have lived at an address, in order."""
        locks = self.columns
        if self._tagged is None:
            numbers = np.flatnonzero(locks.used & (locks.key > ADDRESS_MASK))
            places = _identity(locks.process[numbers], locks.key[numbers] & np.uint64(ADDRESS_MASK))
            self._tagged = _Addresses(lock=numbers, place=places)[np.argsort(places)]
        place = _identity(np.array([process]), np.array([address], np.uint64))
        low, high = (np.searchsorted(self._tagged.place, place, side)[0] for side in ("left", "right"))
        bare = [self._numbers[int(place[0])]] if int(place[0]) in self._numbers else []
        return np.sort(np.append(self._tagged.lock[low:high], np.array(bare, np.int64)))

    def note_users(self, lock: Array, thread: Array) -> None:
        locks = self.columns
        if len(new := np.flatnonzero(locks.user[lock] == NOBODY)):
            locks.user[lock[new]] = thread[new]
        locks.several_threads[lock[locks.user[lock] != thread]] = True

    @staticmethod
    def note_sites(column: Array, lock: Array, site: Array) -> None:
        """Stores in `column` the first site of each lock that has none there yet."""
        new = np.flatnonzero((column[lock] == 0) & (site != 0))[::-1]  # of equal indexes, the last is stored
        column[lock[new]] = site[new]

    def site(self, numbers: Array) -> Array:
        """Returns where each lock was first waited for, or else where it was first taken."""
        return np.where(
            self.columns.waited_at[numbers], self.columns.waited_at[numbers], self.columns.taken_at[numbers]
        )

    @property
    def needs_grouping(self) -> bool:
        return len(self._numbers) > 2 * self._kept + MAX_NEW_LOCKS

    def group(self, busy: list[Array], named: list[tuple[int, int]]) -> Array:
        """Groups the locks that aren't busy, named, pinned or much waited for. Returns all new numbers."""
        locks = self.columns
        groupable = locks.used & ~locks.pinned & (locks.key != 0) & ~_PART_OF_INTERPRETER.take(locks.kind)
        for numbers in busy:
            groupable[numbers] = False
        if named:
            names = np.array(named, np.uint64)
            addresses = _identity(locks.process, locks.key & np.uint64(ADDRESS_MASK))
            groupable &= ~np.isin(addresses, _identity(names[:, 0], names[:, 1]))
        waited = np.flatnonzero(groupable & ~locks.signal & (locks.rough_wait_ns > 0))
        groupable[waited[np.argsort(-locks.rough_wait_ns[waited], kind="stable")[:MOST_WAITED_LOCKS]]] = False

        numbers = np.flatnonzero(groupable)
        keys = self._group_keys(numbers)
        alike, first = number_distinct(*keys)
        groups = [
            self._number_of_group(key) if size >= MIN_GROUP_LOCKS or key in self._groups else 0
            for key, size in zip(
                tuples(*(column[first] for column in keys)), np.bincount(alike).tolist(), strict=True
            )
        ]
        group = np.array(groups, np.int64)[alike]
        numbers, group = numbers[group > 0], group[group > 0]
        np.add.at(locks.group_size, group, 1)
        for column in locks.acquisitions, locks.hold_ns, locks.earlier_hold_ns:
            np.add.at(column, group, column[numbers])
        np.maximum.at(locks.longest_wait_ns, group, locks.longest_wait_ns[numbers])
        locks.several_threads[group[locks.several_threads[numbers]]] = True
        for identity in _identity(locks.process[numbers], locks.key[numbers]).tolist():
            del self._numbers[identity]
        locks.used[numbers] = False
        self._free = np.concatenate((numbers, self._free))
        self._kept, self._tagged = len(self._numbers), None
        new_numbers = np.arange(len(locks))
        new_numbers[numbers] = group
        return new_numbers

    def drop(self, processes: Array, pinned: Array) -> None:
        """Frees the locks of the processes in the one mask, and leaves only those in the other pinned."""
        locks = self.columns
        numbers = np.flatnonzero(locks.used)
        locks.used[numbers[processes[locks.process[numbers]]]] = False
        locks.pinned &= pinned
        free = ~locks.used
        locks.process[free] = locks.taken_at[free] = locks.waited_at[free] = 0
        locks.user[free] = NOBODY
        self._free = np.flatnonzero(~locks.used)[1:]

    def renumber(self, new: Renumbering) -> None:
        """Follows a renumbering of processes, threads and sites. The locks keep their own numbers."""
        locks, processes, threads, sites = self.columns, new.processes, new.threads, new.sites
        locks.process = processes[locks.process] * locks.used
        locks.taken_at, locks.waited_at = sites[locks.taken_at], sites[locks.waited_at]
        known = np.flatnonzero(locks.user >= 0)
        users = threads[locks.user[known]]
        locks.user[known] = np.where(users == NOBODY, _FORGOTTEN, users)
        numbers = np.fromiter(self._numbers.values(), np.int64)
        numbers = numbers[locks.used[numbers]]
        identities = _identity(locks.process[numbers], locks.key[numbers])
        self._numbers, self._tagged = dict(zip(identities.tolist(), numbers.tolist(), strict=True)), None
        self._groups = {
            (int(processes[process]), kind, int(sites[site]), signal): number
            for (process, kind, site, signal), number in self._groups.items()
            if locks.used[number]
        }

    def numbers_in(self, other: LockTable, numbers: Array) -> Array:
        """Returns the numbers that another table of the same events has for these locks, or else 0."""
        locks = self.columns
        distinct, first = number_distinct(numbers)
        numbers = numbers[first]
        identities = _identity(locks.process[numbers], locks.key[numbers]).tolist()
        found = [
            other._numbers.get(identity) or other._groups.get(key, 0)
            for identity, key in zip(identities, tuples(*self._group_keys(numbers)), strict=True)
        ]
        return np.where(numbers != 0, found, 0).astype(np.int64)[distinct]

    def _group_keys(self, numbers: Array) -> tuple[Array, Array, Array, Array]:
        """Returns the columns in which the members of a group are equal."""
        locks = self.columns
        return locks.process[numbers], locks.kind[numbers], self.site(numbers), locks.signal[numbers]

    def _number_of_group(self, key: _GroupKey) -> int:
        if key not in self._groups:
            number = self._groups[key] = int(self._allocate(1)[0])
            locks = self.columns
            locks.process[number], locks.kind[number], locks.taken_at[number], locks.signal[number] = key
        return self._groups[key]

    def _allocate(self, count: int) -> Array:
        """Returns so many free numbers, whose rows are now blank and in use."""
        locks = self.columns
        if count > len(self._free):
            size, more = len(locks), max(count, len(locks) // 2)
            locks.grow(size + more)
            self._free = np.concatenate((self._free, np.arange(size, size + more)))
        numbers, self._free = self._free[:count], self._free[count:]
        for column, blank in zip(vars(locks).values(), vars(_BLANK).values(), strict=True):
            column[numbers] = blank[0]
        locks.used[numbers] = True
        return numbers
