"""Finds the processes that have a file open or mapped, in the job and outside it. They are its *holders*."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from ....tracefile.records import Need, Releaser
from ....tracefile.resources import Resource, Scope
from ...process.host import DescriptorInfo, Host, OpenFile, Relations, SharedMapping
from .waiter import Surroundings

_MAPPINGS_LAST_NS = 50_000_000  # less than the time between any two snapshots of one process
_SCAN_TIMEOUT_NS = 150_000_000
# For so long, only new processes are looked at. An old one is seldom handed a file that the job already had.
_SCAN_LASTS_NS = 5_000_000_000

_Descriptors = dict[str, list[tuple[int, int]]]  # each holder's pid and descriptor, by link
Test = Callable[[int, int], bool]  # whether a pid's descriptor counts


@dataclass(frozen=True, slots=True)
class Holders:
    """The processes that have a file open in a way that could end a wait."""

    pids: tuple[int, ...] = ()
    scope: Scope = Scope.OUTSIDE
    unsure: bool = False  # one outside the job may have been missed

    def need(self, resource: Resource, name: str, waiter: int, *, inferred: bool = False) -> Need:
        """Returns the need of a thread in the process `waiter` for the holders of its file's other end."""
        releasers = tuple(Releaser(pid, likely=pid != waiter or len(self.pids) == 1) for pid in self.pids)
        return Need(resource, name, self.scope, releasers, inferred=inferred or self.unsure)


@dataclass(kw_only=True)
class _HostScan:
    """Which of the job's files the processes outside it have open."""

    links: Collection[str]  # those that are looked for
    processes: dict[int, Relations] = field(default_factory=dict)
    done: set[int] = field(default_factory=set)  # the pids that were looked at
    found: _Descriptors = field(default_factory=dict)
    unreadable: list[int] = field(default_factory=list)
    complete: bool = False

    def catch_up(self, process: Surroundings) -> _HostScan:
        """Looks at the processes that it has yet to, for a bounded time. Returns itself."""
        host, job = process.view.host, job_pids(process)
        deadline = time.monotonic_ns() + _SCAN_TIMEOUT_NS
        self.complete = True
        # A member that shows no descriptors may have become unreadable.
        silent = job - {pid for holders in job_descriptors(process).values() for pid, _ in holders}
        if not (left := (set(host.pids()) - job | silent) - self.done):
            return self
        self.processes |= host.relations(left - self.processes.keys() | job)
        for pid in _nearest_first(self.processes, job):
            if pid not in left:
                continue
            if time.monotonic_ns() > deadline:
                self.complete = False
                break
            self.done.add(pid)
            if not self.look_at(host, pid) and not self.processes[pid].ended:
                self.unreadable.append(pid)
        return self

    def look_at(self, host: Host, pid: int) -> bool:
        """Notes what one process has. Returns whether we may read that."""
        links = host.links(pid)
        for descriptor, link in (links or {}).items():
            if link in self.links:
                self.found.setdefault(link, []).append((pid, descriptor))
        return links is not None


@dataclass(kw_only=True)
class _MappingScan(_HostScan):
    """Which files the processes outside the job have mapped as shared memory."""

    mappers: dict[tuple[str, int], set[int]] = field(default_factory=dict)  # pids by device and inode

    def look_at(self, host: Host, pid: int) -> bool:
        mappings = host.shared_mappings(pid)
        for mapping in mappings or ():
            self.mappers.setdefault(mapping.file, set()).add(pid)
        return mappings is not None


def job_pids(process: Surroundings) -> frozenset[int]:
    return process.once("job pids", lambda: frozenset({process.view.pid, *process.job.members()}))


def info_of(process: Surroundings, pid: int, descriptor: int) -> DescriptorInfo:
    key = "descriptor info", pid, descriptor
    return process.once(key, lambda: process.view.host.descriptor_info(pid, descriptor))


def access_of(process: Surroundings, pid: int, descriptor: int, file: OpenFile) -> int | None:
    """Returns O_RDONLY, O_WRONLY or O_RDWR for a holder's descriptor, or None if that is gone.

    A member's is remembered: it would change only if the pipe's other end took the same number.
    """
    known: dict[tuple[int, int, int], int | None] = process.job.shared(
        "access", dict, lasts_ns=_SCAN_LASTS_NS
    )
    key = pid, descriptor, file.inode
    if known.get(key) is None or pid not in job_pids(process):
        known[key] = info_of(process, pid, descriptor).access
    return known[key]


def job_descriptors(process: Surroundings) -> _Descriptors:
    """Returns the pid and the descriptor of each holder in the job, by link."""

    def read() -> _Descriptors:
        found = defaultdict(list)
        for pid in sorted(job_pids(process)):
            for descriptor, link in (process.view.host.links(pid) or {}).items():
                found[link].append((pid, descriptor))
        return dict(found)

    return process.once("descriptors", lambda: process.job.shared(("descriptors", job_pids(process)), read))


def find_holders(process: Surroundings, file: OpenFile, links: Collection[str], counts: Test) -> Holders:
    """Returns those that could end a wait on `file`: who has any of `links` by a descriptor that `counts`.

    If the job has none, the wait depends on something outside it, and the host is not searched.
    """

    def among(descriptors: _Descriptors) -> set[int]:
        return {pid for link in links for pid, number in descriptors.get(link, ()) if counts(pid, number)}

    in_job = job_descriptors(process)
    if not (inside := among(in_job)):
        return Holders()
    scan = _scan_for(process, [link for link in links if link in in_job])
    pids = tuple(sorted(inside | among(scan.found)))
    if not job_pids(process).issuperset(pids):
        return Holders(pids, Scope.OUTSIDE)
    related = {pid for link in (*links, file.link) for pid, _ in in_job.get(link, ())}
    missed = not scan.complete or not all(link in scan.links for link in links)
    return Holders(pids, Scope.NOBODY, unsure=missed or _may_have_inherited(scan, file.owner, related))


def _scan_for(process: Surroundings, links: Collection[str]) -> _HostScan:
    """Returns a scan that is up to date, and that looks for these links unless they are very new."""

    def start() -> _HostScan:
        return _HostScan(links=job_descriptors(process).keys())

    job = process.job
    scan = job.shared("lasting scan", start, lasts_ns=_SCAN_LASTS_NS)
    if not all(link in scan.links for link in links):
        return process.once("new scan", lambda: job.shared("new scan", lambda: start().catch_up(process)))
    return process.once("scan", lambda: job.shared("scan", lambda: scan.catch_up(process)))


def job_mappings(process: Surroundings) -> dict[int, list[SharedMapping]]:
    """Returns the shared mappings of each process of the job, by pid."""
    pids, host = job_pids(process), process.view.host

    def read() -> dict[int, list[SharedMapping]]:
        return {pid: host.shared_mappings(pid) or [] for pid in sorted(pids)}

    return process.once(
        "mappings", lambda: process.job.shared(("mappings", pids), read, lasts_ns=_MAPPINGS_LAST_NS)
    )


def find_mappers(process: Surroundings, mapping: SharedMapping) -> Holders:
    """Returns the processes that map the same memory, which must be of a kind that only relatives share."""
    job, mappings = process.job, job_mappings(process)
    inside = {pid for pid, theirs in mappings.items() if any(each.file == mapping.file for each in theirs)}
    scan = job.shared("lasting mapping scan", lambda: _MappingScan(links=()), lasts_ns=_SCAN_LASTS_NS)
    process.once("mapping scan", lambda: job.shared("mapping scan", lambda: scan.catch_up(process)))
    if outside := scan.mappers.get(mapping.file, set()) - job_pids(process):
        return Holders(tuple(sorted(inside | outside)), Scope.OUTSIDE)
    unsure = not scan.complete or _may_have_inherited(scan, os.geteuid(), inside)
    return Holders(tuple(sorted(inside)), Scope.NOBODY, unsure)


def _nearest_first(processes: Mapping[int, Relations], job: Collection[int]) -> list[int]:
    """Returns the pids by their distance from the job in the tree of processes."""
    relatives = defaultdict(list)
    for pid, relations in processes.items():
        relatives[pid].append(relations.parent)
        relatives[relations.parent].append(pid)
    order, seen = list(job), set(job)
    for pid in order:
        order += [other for other in relatives[pid] if other not in seen]
        seen.update(relatives[pid])
    return [pid for pid in dict.fromkeys([*order, *processes]) if pid in processes]


def _may_have_inherited(scan: _HostScan, owner: int, holders: Iterable[int]) -> bool:
    """Whether a process that we may not read could have the file from a holder, or from its maker."""
    if not scan.unreadable:
        return False
    if os.geteuid() not in (0, owner):  # another user made it
        return True
    known = {pid: scan.processes[pid] for pid in holders if pid in scan.processes}
    for pid in scan.unreadable:
        other = scan.processes[pid]
        # An orphan has lost its ancestors, but it seldom leaves their session.
        if any(
            other.session == own.session and other.start_ticks >= own.start_ticks for own in known.values()
        ):
            return True
        ancestors = []
        while pid in scan.processes and pid not in ancestors:
            ancestors.append(pid)
            pid = scan.processes[pid].parent
        if not known.keys().isdisjoint(ancestors):
            return True
    return False
