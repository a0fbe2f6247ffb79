"""Dense numbers for a recording's processes, threads and sites, so that they can index arrays."""

from __future__ import annotations

from itertools import compress
from typing import TypeVar

import numpy as np

from ...tracefile.kinds import Kind
from ...tracefile.recording import Recording
from ...tracefile.resources import Purpose
from ..model import NOBODY
from .arrays import NEVER_NS, Array, number_distinct
from .renumbering import Lookup, Renumbering

MAX_LOST_SITES = 10_000  # Past this many whose stacks were lost, further ones count as no site.
_Key = TypeVar("_Key")


def _grown(column: Array, size: int, fill: int) -> Array:
    return np.concatenate((column, np.full(size - len(column), fill, np.int64)))


def _renumbered(numbers: dict[_Key, int], new: Lookup) -> dict[_Key, int]:
    fresh = new[np.fromiter(numbers.values(), np.int64)].tolist()
    return {key: number for key, number in zip(numbers, fresh, strict=True) if number != NOBODY}


class Numbering:
    """Maps recorded ids to numbers, in order of appearance. Only `renumber` changes one. Site 0 is none."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.processes: dict[int, int] = {}
        self.threads: dict[int, int] = {}
        self.sites: dict[int, int] = {0: 0}
        # A thread's number indexes these six.
        self.process_of = np.empty(0, np.int64)
        self.started_at = np.empty(0, np.int64)
        self.exited_at = np.empty(0, np.int64)
        self.last_gil = np.empty(0, np.int64)  # the GIL that it last took
        self.has_events = np.empty(0, np.int64)  # 1 if it made an event in an earlier batch
        self.waited_for_gil = np.empty(0, np.int64)  # 1 if it ever did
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
        self.process_of = np.array([process for process, _ in self._native_ids], np.int64)
        self.started_at = _grown(self.started_at, len(self.threads), -1)
        self.exited_at = _grown(self.exited_at, len(self.threads), NEVER_NS)
        self.has_events = _grown(self.has_events, len(self.threads), 0)
        self.waited_for_gil = _grown(self.waited_for_gil, len(self.threads), 0)
        self.last_gil = _grown(self.last_gil, len(self.threads), NOBODY)

    def renumber(self, new: Renumbering) -> None:
        """Gives each process, thread and site its new number, or forgets it for NOBODY. The order stays."""
        processes, threads, sites = new.processes, new.threads, new.sites
        count = len(self.processes)
        kept = threads[np.arange(len(self.threads))] != NOBODY
        self.processes, self.threads = (
            _renumbered(self.processes, processes),
            _renumbered(self.threads, threads),
        )
        self.sites = _renumbered(self.sites, sites)
        self.process_of = processes[self.process_of[kept]]
        self.started_at, self.exited_at, self.last_gil = (
            self.started_at[kept],
            self.exited_at[kept],
            self.last_gil[kept],
        )
        self.has_events, self.waited_for_gil = self.has_events[kept], self.waited_for_gil[kept]
        new_process = processes[np.arange(count)].tolist()
        self._native_ids = [(new_process[process], id) for process, id in compress(self._native_ids, kept)]
        self._native = {
            (new_process[process], id): n for (process, id), n in _renumbered(self._native, threads).items()
        }

    def number_threads(self, ids: Array) -> Array:
        """Returns the numbers of these threads, with NOBODY for one that has no record."""
        ids = ids.astype(np.int64, copy=False)
        low, high = int(ids.min(initial=NEVER_NS)), int(ids.max(initial=0))
        if 0 <= high - low < len(ids) // 16:
            number, distinct = ids - low, np.arange(low, high + 1)
        else:
            number, first = number_distinct(ids)
            distinct = ids[first]
        numbers = [self.threads.get(thread, NOBODY) for thread in distinct.tolist()]
        result: Array = np.array(numbers, np.int64).take(number)
        return result

    def number_sites(self, ids: Array) -> Array:
        result = np.zeros(len(ids), np.int64)
        sited = np.flatnonzero(ids != 0)
        ids = ids[sited]
        number, first = number_distinct(ids)
        result[sited] = np.array([self.site(site) for site in ids[first].tolist()], np.int64)[number]
        return result

    def site(self, site: int) -> int:
        known = self.recording.sites
        if len(self.sites) > len(known) + MAX_LOST_SITES and site not in known:
            return self.sites.get(site, 0)
        return self.sites.setdefault(site, len(self.sites))

    def primitives(self, ids: Array) -> Array:
        """Returns the kind of wait that the stack of each recorded site shows."""
        number, first = number_distinct(ids)
        sites = [self.recording.sites.get(site) for site in ids[first].tolist()]
        return np.array([site.primitive if site else Kind.NONE for site in sites], np.uint8)[number]

    def are_working(self, sites: Array) -> Array:
        """Returns whether the stack of each site, by its number, shows a wait in the middle of work."""
        (number, first), ids = number_distinct(sites), list(self.sites)
        stacks = (self.recording.sites.get(ids[site]) for site in sites[first].tolist())
        return np.array([stack is not None and stack.purpose is Purpose.WORKING for stack in stacks], bool)[
            number
        ]

    def note_start(self, thread: int, time: int) -> None:
        self.started_at[thread] = time
        self._native[self._native_ids[thread]] = thread  # the kernel reuses native ids

    def by_native_id(self, process: int, native_id: int | None) -> int:
        return self._native.get((process, native_id), NOBODY) if native_id else NOBODY

    def by_native_ids(self, process: Array, native_id: Array) -> Array:
        number, first = number_distinct(native_id, process)
        pairs = zip(process[first].tolist(), native_id[first].tolist(), strict=True)
        return np.array([self.by_native_id(*pair) for pair in pairs], np.int64)[number]
