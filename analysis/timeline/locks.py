"""The table of locks. A lock has a slot, which indexes the table's columns until the lock is folded.

Programs make locks by the million, so those that nothing refers to are summed by where they were used.
"""

from __future__ import annotations

import numpy as np

from ...tracefile.events import ADDRESS_MASK
from ...tracefile.kinds import Kind
from ..model import NOBODY
from .rows import NEVER, Array, Rows, classes

CROWD = 1 << 15  # fold once there are this many more locks than were kept the last time
KEPT_FOR_WAITS = 500  # the locks with the most waiting keep rows of their own
SMALLEST_FOLD = 4

_BLANK = {
    "process": 0,
    "kind": 0,
    "born": NEVER,  # when it was first seen
    "taken_at": 0,  # the first site of each sort
    "waited_at": 0,
    "user": NOBODY,  # the first thread
    "released": -1,  # the last RELEASE
    "written": -1,  # the last one that was not a reader's
    "freed": -1,  # the end of the last hold that blame has let go of
    "folded": 0,
    "acquisitions": 0,
    "held": 0,
    "longest": 0,  # wait
    "waited": 0,  # only to rank by
}
_FORGOTTEN = -2  # as a `user`: a thread that has ended, and so is not the next one
_FLAGS = ("used", "pinned", "signal", "several")
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def _identity(process: Array, key: Array) -> Array:
    result: Array = key + process.astype(np.uint64) * _SPREAD if process.any() else key
    return result


class LockTable:
    """Slot 0 is no lock. Key 0 of kind IDLE stands for all that a process's threads idle on."""

    def __init__(self) -> None:
        self.columns = Rows(
            key=np.zeros(1, np.uint64),
            **{name: np.full(1, fill, np.int64) for name, fill in _BLANK.items()},
            **{name: np.zeros(1, bool) for name in _FLAGS},
        )
        self._slots: dict[int, int] = {}
        self._groups: dict[tuple[int, int, int, bool], int] = {}
        self._free = np.empty(0, np.int64)
        self._kept = 0
        self._tagged: Rows | None = None  # the locks that have a tag, by address; made when it is needed

    def number(self, process: Array, key: Array, kind: Array, time: Array) -> Array:
        """The slots of these locks, which are added if they are new."""
        identity = _identity(process, key)
        number, first = classes(identity)
        identity = identity[first]
        known = self._slots.get
        slots = np.array([known(one, 0) for one in identity.tolist()], np.int64)
        locks = self.columns
        if len(new := np.flatnonzero(slots == 0)):
            slots[new] = fresh = self._allocate(len(new))
            self._slots.update(zip(identity[new].tolist(), fresh.tolist(), strict=True))
            row = first[new]
            locks.process[fresh], locks.key[fresh], locks.kind[fresh] = process[row], key[row], kind[row]
            if (key[row] > ADDRESS_MASK).any():
                self._tagged = None
        locks.born[slots] = np.minimum(locks.born[slots], time[first])
        result = slots.take(number)
        if (locks.kind[slots] == Kind.FUTEX).any():
            better = (locks.kind[result] == Kind.FUTEX) & (kind != Kind.FUTEX) & (kind != Kind.NONE)
            locks.kind[result[better]] = kind[better]
        return result

    def pin(self, process: int, key: int, kind: Kind, time: int) -> int:
        """The slot, for good, of a lock in a snapshot, where an address may lack its tag."""
        locks = self.columns
        if kind == Kind.IDLE:
            key = 0
        elif key <= ADDRESS_MASK:
            here = self._at(process, key)
            here = here[locks.born[here] <= time]
            if len(here):
                key = int(locks.key[here[locks.born[here].argmax()]])
        one = np.array([process]), np.array([key], np.uint64), np.array([kind]), np.array([time])
        slot = int(self.number(*one)[0])
        locks.pinned[slot] = True
        locks.signal[slot] |= kind == Kind.IDLE
        return slot

    def _at(self, process: int, address: int) -> Array:
        """Returns the slots of the locks that have lived at an address, in order."""
        locks = self.columns
        if self._tagged is None:
            slots = np.flatnonzero(locks.used & (locks.key > ADDRESS_MASK))
            places = _identity(locks.process[slots], locks.key[slots] & np.uint64(ADDRESS_MASK))
            self._tagged = Rows(slot=slots, place=places)[np.argsort(places)]
        place = _identity(np.array([process]), np.array([address], np.uint64))
        low, high = (np.searchsorted(self._tagged.place, place, side)[0] for side in ("left", "right"))
        bare = [self._slots[int(place[0])]] if int(place[0]) in self._slots else []
        return np.sort(np.append(self._tagged.slot[low:high], np.array(bare, np.int64)))

    def note_users(self, lock: Array, thread: Array) -> None:
        locks = self.columns
        if len(new := np.flatnonzero(locks.user[lock] == NOBODY)):
            locks.user[lock[new]] = thread[new]
        locks.several[lock[locks.user[lock] != thread]] = True

    @staticmethod
    def note_sites(column: Array, lock: Array, site: Array) -> None:
        new = np.flatnonzero((column[lock] == 0) & (site != 0))[::-1]  # of equal indexes, the last is stored
        column[lock[new]] = site[new]

    def site(self, slots: Array) -> Array:
        return np.where(
            self.columns.waited_at[slots], self.columns.waited_at[slots], self.columns.taken_at[slots]
        )

    @property
    def crowded(self) -> bool:
        return len(self._slots) > 2 * self._kept + CROWD

    def fold(self, busy: list[Array], named: list[tuple[int, int]]) -> Array:
        """Folds all that is not busy, named, pinned or much waited for. Returns each slot's heir."""
        locks = self.columns
        loose = locks.used & ~locks.pinned & (locks.key != 0) & (locks.kind != Kind.GIL)
        loose &= locks.kind != Kind.WORLD
        for slots in busy:
            loose[slots] = False
        if named:
            names = np.array(named, np.uint64)
            addresses = _identity(locks.process, locks.key & np.uint64(ADDRESS_MASK))
            loose &= ~np.isin(addresses, _identity(names[:, 0], names[:, 1]))
        waited = np.flatnonzero(loose & ~locks.signal & (locks.waited > 0))
        loose[waited[np.argsort(-locks.waited[waited], kind="stable")[:KEPT_FOR_WAITS]]] = False

        slots = np.flatnonzero(loose)
        traits = Rows(
            process=locks.process[slots],
            kind=locks.kind[slots],
            site=self.site(slots),
            signal=locks.signal[slots],
        )
        number, first = classes(*vars(traits).values())
        sizes = np.bincount(number).tolist()
        groups = [
            self._group(trait) if size >= SMALLEST_FOLD or trait in self._groups else 0
            for trait, size in zip(traits[first].tuples("process kind site signal"), sizes, strict=True)
        ]
        heir = np.array(groups, np.int64)[number]
        slots, heir = slots[heir > 0], heir[heir > 0]
        np.add.at(locks.folded, heir, 1)
        for column in locks.acquisitions, locks.held:
            np.add.at(column, heir, column[slots])
        np.maximum.at(locks.longest, heir, locks.longest[slots])
        locks.several[heir[locks.several[slots]]] = True
        for identity in _identity(locks.process[slots], locks.key[slots]).tolist():
            del self._slots[identity]
        locks.used[slots] = False
        self._free = np.concatenate((slots, self._free))
        self._kept, self._tagged = len(self._slots), None
        heirs = np.arange(len(locks))
        heirs[slots] = heir
        return heirs

    def drop(self, processes: Array, pinned: Array) -> None:
        """Frees the locks of the processes in the one mask, and leaves only those in the other pinned."""
        locks = self.columns
        slots = np.flatnonzero(locks.used)
        locks.used[slots[processes[locks.process[slots]]]] = False
        locks.pinned &= pinned
        for name in "process", "taken_at", "waited_at", "user":
            getattr(locks, name)[~locks.used] = _BLANK[name]
        self._free = np.flatnonzero(~locks.used)[1:]

    def renumber(self, processes: Array, threads: Array, sites: Array) -> None:
        """Gives the processes, threads and sites the new numbers at their indexes."""
        locks = self.columns
        locks.process = processes[locks.process] * locks.used
        locks.taken_at, locks.waited_at = sites[locks.taken_at], sites[locks.waited_at]
        known = np.flatnonzero(locks.user >= 0)
        users = threads[locks.user[known]]
        locks.user[known] = np.where(users == NOBODY, _FORGOTTEN, users)
        slots = np.fromiter(self._slots.values(), np.int64)
        slots = slots[locks.used[slots]]
        identities = _identity(locks.process[slots], locks.key[slots])
        self._slots, self._tagged = dict(zip(identities.tolist(), slots.tolist(), strict=True)), None
        self._groups = {
            (int(processes[process]), kind, int(sites[site]), signal): slot
            for (process, kind, site, signal), slot in self._groups.items()
            if locks.used[slot]
        }

    def heirs_in(self, other: LockTable, slots: Array) -> Array:
        """Where these locks ended up in a table made from the same events; 0 if that can't be told."""
        locks = self.columns
        number, first = classes(slots)
        slots = slots[first]
        identities = _identity(locks.process[slots], locks.key[slots]).tolist()
        traits = locks.process[slots], locks.kind[slots], self.site(slots), locks.signal[slots]
        found = [
            other._slots.get(identity) or other._groups.get(trait, 0)
            for identity, trait in zip(
                identities, zip(*(t.tolist() for t in traits), strict=True), strict=True
            )
        ]
        return np.array(found, np.int64)[number]

    def _group(self, trait: tuple[int, int, int, bool]) -> int:
        if trait not in self._groups:
            slot = self._groups[trait] = int(self._allocate(1)[0])
            locks = self.columns
            locks.process[slot], locks.kind[slot], locks.taken_at[slot], locks.signal[slot] = trait
        return self._groups[trait]

    def _allocate(self, count: int) -> Array:
        locks = self.columns
        if count > len(self._free):
            size, more = len(locks), max(count, len(locks) // 2)
            for name, column in list(vars(locks).items()):
                setattr(locks, name, np.concatenate((column, np.zeros(more, column.dtype))))
            self._free = np.concatenate((self._free, np.arange(size, size + more)))
        slots, self._free = self._free[:count], self._free[count:]
        for name, column in vars(locks).items():
            column[slots] = _BLANK.get(name, 0)
        locks.used[slots] = True
        return slots
