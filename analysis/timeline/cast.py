"""Dense numbers for a recording's processes, threads and sites, so that they can index arrays."""

from __future__ import annotations

from itertools import compress
from typing import TypeVar

import numpy as np

from ...tracefile.kinds import Kind
from ...tracefile.recording import Recording
from ..model import NOBODY
from .rows import NEVER, Array, classes

MAX_LOST_SITES = 10_000  # Past this many whose stacks were lost, further ones count as no site.
_Key = TypeVar("_Key")


def _grown(column: Array, size: int, fill: int) -> Array:
    return np.concatenate((column, np.full(size - len(column), fill, np.int64)))


def _renumbered(numbers: dict[_Key, int], new: Array) -> dict[_Key, int]:
    table = new.tolist()
    return {key: table[number] for key, number in numbers.items() if table[number] != NOBODY}


class Cast:
    """Numbers are given in order of appearance, and only `renumber` changes them. Site 0 is no site."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.processes: dict[int, int] = {}
        self.threads: dict[int, int] = {}
        self.sites: dict[int, int] = {0: 0}
        self.process = np.empty(0, np.int64)  # of each thread, like the next four
        self.born = np.empty(0, np.int64)
        self.exited = np.empty(0, np.int64)
        self.gil = np.empty(0, np.int64)  # the one that it last took
        self.active = np.empty(0, np.int64)  # 1 if it made an event in an earlier batch
        self._native: dict[tuple[int, int], int] = {}
        self._native_ids: list[tuple[int, int]] = []

    def refresh(self) -> None:
        """Takes in the records that have come since the last call."""
        for process in self.recording.processes:
            self.processes.setdefault(process, len(self.processes))
        for thread in self.recording.threads.values():
            if thread.id not in self.threads and thread.process in self.processes:
                native = self.processes[thread.process], thread.ns_tid
                self.threads[thread.id] = len(self.threads)
                self._native.setdefault(native, self.threads[thread.id])
                self._native_ids.append(native)
        self.process = np.array([process for process, _ in self._native_ids], np.int64)
        self.born = _grown(self.born, len(self.threads), -1)
        self.exited = _grown(self.exited, len(self.threads), NEVER)
        self.active = _grown(self.active, len(self.threads), 0)
        self.gil = _grown(self.gil, len(self.threads), NOBODY)

    def renumber(self, processes: Array, threads: Array, sites: Array) -> None:
        """Gives each number the new one at its index, or forgets it if that is NOBODY. The order stays."""
        kept = threads[: len(self.threads)] != NOBODY
        self.processes, self.threads = (
            _renumbered(self.processes, processes),
            _renumbered(self.threads, threads),
        )
        self.sites = _renumbered(self.sites, sites)
        self.process = processes[self.process[kept]]
        self.born, self.exited, self.gil = self.born[kept], self.exited[kept], self.gil[kept]
        self.active = self.active[kept]
        homes = processes.tolist()
        self._native_ids = [(homes[home], id) for home, id in compress(self._native_ids, kept)]
        self._native = {(homes[home], id): n for (home, id), n in _renumbered(self._native, threads).items()}

    def number_threads(self, ids: Array) -> Array:
        """NOBODY for a thread without a record."""
        ids = ids.astype(np.int64, copy=False)
        low, high = int(ids.min(initial=NEVER)), int(ids.max(initial=0))
        if 0 <= high - low < len(ids) // 16:
            number, distinct = ids - low, np.arange(low, high + 1)
        else:
            number, first = classes(ids)
            distinct = ids[first]
        numbers = [self.threads.get(thread, NOBODY) for thread in distinct.tolist()]
        result: Array = np.array(numbers, np.int64).take(number)
        return result

    def number_sites(self, ids: Array) -> Array:
        result = np.zeros(len(ids), np.int64)
        sited = np.flatnonzero(ids != 0)
        ids = ids[sited]
        number, first = classes(ids)
        result[sited] = np.array([self.site(site) for site in ids[first].tolist()], np.int64)[number]
        return result

    def site(self, site: int) -> int:
        known = self.recording.sites
        if len(self.sites) > len(known) + MAX_LOST_SITES and site not in known:
            return self.sites.get(site, 0)
        return self.sites.setdefault(site, len(self.sites))

    def primitives(self, ids: Array) -> Array:
        number, first = classes(ids)
        sites = [self.recording.sites.get(site) for site in ids[first].tolist()]
        return np.array([site.primitive if site else Kind.NONE for site in sites], np.uint8)[number]

    def started(self, thread: int, time: int) -> None:
        self.born[thread] = time
        self._native[self._native_ids[thread]] = thread  # the kernel reuses native ids

    def by_native_id(self, process: int, native_id: int | None) -> int:
        return self._native.get((process, native_id), NOBODY) if native_id else NOBODY

    def by_native_ids(self, process: Array, native_id: Array) -> Array:
        number, first = classes(native_id, process)
        pairs = zip(process[first].tolist(), native_id[first].tolist(), strict=True)
        return np.array([self.by_native_id(*pair) for pair in pairs], np.int64)[number]
