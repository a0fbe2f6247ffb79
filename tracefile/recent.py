"""A Recording that forgets what has ended, for those who watch a job for as long as it runs."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Set

import numpy as np

from .arrays import Column, last_of_each
from .events import Type
from .levels import Level
from .recording import Recording, Table
from .records import Coverage, Header, Process, Record, Site, TaskSnapshot, TaskWaits, Thread, sites_of_tasks

LINGER_NS = 5_000_000_000  # Records trail events, so what has ended is remembered for this long.
FORGET_EVERY_NS = 1_000_000_000
_KEPT_EXITS = 64  # The threads that ended last stay, to show that the process has had others.
_KEPT_DEATHS = 8  # The processes that were killed last stay, since others may yet wait for them.
_KEPT_TASK_SNAPSHOTS = 3  # of each process
_MAX_LOST_SITES = 1 << 16  # sites that events have named, and whose stacks have not come
_MAX_SPARE_SITES = 1024  # stacks that no event has used, as those of snapshots


class RecentRecording(Recording):
    """A Sink that keeps no events and no order rows, and drops other records in `forget`."""

    def __init__(self, header: Header) -> None:
        super().__init__(header)
        self.now = self._last_round = header.start  # the latest time up to which a process was watched
        self._exits: dict[int, int] = {}  # by thread, in order of time
        self._used_sites: dict[int, set[int]] = defaultdict(set)  # by process
        self._spare_sites: set[int] = set()  # that were unused in the last round
        # Ids are given in order, so one up to these that isn't known was forgotten.
        self._forgotten_thread = self._forgotten_process = -1

    @property
    def complete(self) -> bool:
        """It lacks an End only because the recording goes on, so nothing is missing from it."""
        return not self.warnings

    def add(self, record: Record) -> None:
        match record:
            case Thread() if record.id <= self._forgotten_thread and record.id not in self.threads:
                return
            case Process() if record.id <= self._forgotten_process and record.id not in self.processes:
                return
            case Site():
                self.sites.pop(record.id, None)  # so that it counts as new
            case Coverage():
                self.now = max(self.now, record.end)
            case TaskWaits():
                self._used_sites[record.process] |= sites_of_tasks(record)
            case TaskSnapshot():
                own = [each for each in self.task_snapshots if each.process == record.process]
                if len(own) >= _KEPT_TASK_SNAPSHOTS:
                    self.task_snapshots.remove(own[0])
        super().add(record)

    def add_events(self, events: Table) -> None:
        types = events["type"]
        for row in np.flatnonzero((types == Type.THREAD_START) | (types == Type.THREAD_EXIT)).tolist():
            self._exits.pop(thread := int(events["thread"][row]), None)
            if types[row] == Type.THREAD_EXIT:
                self._exits[thread] = int(events["time"][row])
        self._note_users(events["thread"], events["site"])

    def add_orders(self, orders: Table) -> None:
        for name in "site", "held_site":
            self._note_users(orders["thread"], orders[name])

    def _note_users(self, threads: Column, sites: Column) -> None:
        rows = np.flatnonzero(sites)
        rows = rows[last_of_each(sites[rows])]  # a site that an event names belongs to one process
        for thread, site in zip(threads[rows].tolist(), sites[rows].tolist(), strict=True):
            if thread in self.threads:
                self._used_sites[self.threads[thread].process].add(site)

    @property
    def forgetting_is_due(self) -> bool:
        return self.now - self._last_round >= FORGET_EVERY_NS

    def ended(self) -> tuple[set[int], set[int]]:
        """Returns the processes and the threads that ended long enough ago to be forgotten."""
        before = self.now - LINGER_NS
        recent = [each for each in self.processes.values() if each.end is None or each.end >= before]
        killed = (each for each in self.processes.values() if (each.exit or 0) < 0)
        recent += heapq.nlargest(_KEPT_DEATHS, killed, key=lambda each: each.end or 0)
        # A child may hang on a lock that its parent held at the fork.
        processes = self.processes.keys() - {id for each in recent for id in (each.id, each.parent)}
        exited = {thread for thread, time in list(self._exits.items())[:-_KEPT_EXITS] if time < before}
        threads = set()
        for thread in self.threads.values():
            process = self.processes.get(thread.process)
            # A main thread that has exited stays in /proc as a zombie, so a snapshot may yet name it.
            if not process or process.id in processes or (thread.id in exited and thread.tid != process.pid):
                threads.add(thread.id)
        return processes, threads

    def forget(self, processes: Set[int], threads: Set[int], needed_sites: Set[int] = frozenset()) -> None:
        """Drops these processes and threads with all that is theirs, and the old windows and gaps."""
        self._last_round, before = self.now, self.now - LINGER_NS
        self._forgotten_process = max([self._forgotten_process, *processes])
        self._forgotten_thread = max([self._forgotten_thread, *threads])
        living = self.processes = {id: each for id, each in self.processes.items() if id not in processes}
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.process in living]
        self.task_snapshots = [each for each in self.task_snapshots if each.process in living]
        states = [state for snapshot in self.snapshots for state in snapshot.threads]
        threads = threads - {state.thread for state in states}
        self.threads = {id: each for id, each in self.threads.items() if id not in threads}
        self._exits = {thread: time for thread, time in self._exits.items() if thread in self.threads}
        self.lock_names = {key: name for key, name in self.lock_names.items() if key[0] in living}
        self.coverage = {
            key: window
            for key, window in self.coverage.items()
            if window.process in living and (window.level == Level.WAITS or window.end >= before)
        }
        # The latest loss stays, since it is where the present stretch begins.
        gaps = [gap for gap in self.gaps if gap.process is None or gap.process in living]
        losses = {gap.process: gap for gap in gaps if gap.lost}
        self.gaps = [gap for gap in gaps if gap.end >= before or gap is losses.get(gap.process)]
        of_tasks = (site for each in self.task_snapshots for site in sites_of_tasks(each))
        self._forget_sites({*needed_sites, *of_tasks, *(state.site for state in states)})

    def _forget_sites(self, needed: set[int]) -> None:
        """Drops unused stacks. The kernel sends each once, so a used one goes only with its process."""
        gone = self._used_sites.keys() - self.processes.keys()
        unwanted = set[int]().union(*map(self._used_sites.pop, gone))
        needed = needed.union(*self._used_sites.values())
        for used in self._used_sites.values():
            if len(used) > len(self.sites) + _MAX_LOST_SITES:
                used &= self.sites.keys()
        spare = [site for site in self.sites if site not in needed and site not in unwanted]
        # A stack may come before its event, so it gets one more round.
        unwanted |= self._spare_sites.intersection(spare[:-_MAX_SPARE_SITES])
        self._spare_sites = set(spare)
        self.sites = {id: site for id, site in self.sites.items() if id in needed or id not in unwanted}
