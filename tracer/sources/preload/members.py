"""Finds the processes of a job in /proc. Only /proc can make one a member, since members may be killed."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass

from ...process import procfs
from .tables import mix_hash

_SCAN_EVERY_NS = 30_000_000
_FROM_HASH = 1 << 31  # Keys that the recorder counts out lack this bit.


@dataclass(slots=True)
class Member:
    pid: int
    parent: int
    start_ticks: int

    def is_running(self) -> bool:
        now = procfs.relations(self.pid)
        return now is not None and now.start_ticks == self.start_ticks and not now.ended


def image_key(pid: int) -> int | None:
    """Returns the key that the library gives a process's present image. An exec changes it."""
    words = procfs.auxiliary_vector(pid)
    return mix_hash(mix_hash(0, words), [pid]) & 0xFFFFFFFF | _FROM_HASH if any(words) else None


def has_execed(pid: int, key: int) -> bool:
    """Returns whether a process is known to have left the image with this key, or to be in an exec."""
    return _is_in_exec(pid) or bool(key & _FROM_HASH and image_key(pid) not in (key, None))


def has_key(pid: int, key: int) -> bool:
    """Returns whether a process still has the key that was read earlier: 0 if none could be."""
    return not _is_in_exec(pid) and (image_key(pid) or 0) == key


def _is_in_exec(pid: int) -> bool:
    return procfs.auxiliary_vector(pid) == [0, 0]


class Members:
    """The job's processes, with parents before their children."""

    def __init__(self, variable: str) -> None:
        """`variable` is NAME=VALUE, as the job has it in its environment. An orphan is known by that."""
        self.by_pid: dict[int, Member] = {}
        self._variable = variable
        self._seen = set(procfs.pids())
        self._next_scan = 0
        self._adopters, pid = {1}, os.getpid()  # an orphan's new parent is among our own ancestors
        while pid and pid not in self._adopters:
            self._adopters.add(pid)
            pid = procfs.parent(pid) or 0

    def add(self, pid: int) -> None:
        if found := procfs.relations(pid):
            self.by_pid[pid] = Member(pid, found.parent, found.start_ticks)

    def admit(self, pid: int) -> bool:
        """Returns whether a process is of the job, and if so makes it and its parents members."""
        if not (found := procfs.relations(pid)) or pid == os.getpid():
            return False
        if known := self.by_pid.get(pid):
            return known.start_ticks == found.start_ticks
        if found.parent in self._adopters:
            is_of_job = procfs.has_variable(pid, self._variable)
        else:
            is_of_job = self.admit(found.parent)
        if is_of_job:
            self.by_pid[pid] = Member(pid, found.parent, found.start_ticks)
        return is_of_job

    def scan(self) -> None:
        """Adds the processes that have started since the last scan, unless that was a moment ago."""
        if (now := time.monotonic_ns()) >= self._next_scan:
            self._next_scan, pids = now + _SCAN_EVERY_NS, set(procfs.pids())
            for pid in sorted(pids - self._seen):
                self.admit(pid)
            self._seen = pids

    def is_running(self, pid: int) -> bool:
        return pid in self.by_pid and self.by_pid[pid].is_running()
