"""Waits for a lock on a file: by flock, or by fcntl as a process's lock or an open file's (OFD) lock.

The kernel queues a request behind one lock, and wakes it only when that lock changes. So only the holders
of that lock are releasers, even where several readers are in the way.
"""

from __future__ import annotations

import fcntl
from collections.abc import Collection

from ....base.linux import F_OFD_SETLKW
from ....tracefile.records import Need, Releaser
from ....tracefile.resources import Resource, Scope
from ...process.host import FileLock, OpenFile
from .calls import as_int, call_of
from .holders import Holders, find_holders, info_of, job_pids
from .waiter import Surroundings, Waiter, printable

_FCNTL_FAMILIES = {fcntl.F_SETLKW: "POSIX", F_OFD_SETLKW: "OFDLCK"}


def find(waiter: Waiter) -> list[Need] | None:
    """Knows the threads that wait in flock or fcntl."""
    process, (call, arguments) = waiter.process, call_of(waiter.thread)
    family = _FCNTL_FAMILIES.get(as_int(arguments[1])) if call == "fcntl" else None
    if not (family := "FLOCK" if call == "flock" else family):
        return None
    descriptor = as_int(arguments[0])
    if (file := process.view.host.open_file(waiter.thread.task.tid, descriptor)) is None:
        return [Need(Resource.FILE_LOCK, "a file")]
    return [process.once(("file lock", descriptor, family), lambda: _need(process, descriptor, file, family))]


def _need(process: Surroundings, descriptor: int, file: OpenFile, family: str) -> Need:
    name, asker = printable(file.link), -1 if family == "OFDLCK" else process.view.pid
    in_the_way = {
        held
        for wanted, held in process.job.shared("blocked locks", process.view.host.blocked_locks)
        if (wanted.family, wanted.pid, wanted.inode) == (family, asker, file.inode)
    }
    if not in_the_way:
        # /proc/locks leaves out a lock of another host or PID namespace, and in a container one whose
        # taker has ended. Whoever in the job has some lock on the file is a guess.
        guess = find_holders(process, file, [file.link], lambda *at: bool(info_of(process, *at).locks()))
        return Holders(guess.pids).need(Resource.FILE_LOCK, name, process.view.pid, inferred=True)
    each = {lock: _holders_of(process, descriptor, file, lock) for lock in in_the_way}
    pids = sorted({pid for holders in each.values() for pid in holders.pids})
    takers: Collection[int] = {lock.pid for lock in in_the_way}.intersection(pids) or pids
    return Need(
        resource=Resource.FILE_LOCK,
        name=name,
        scope=Scope.NOBODY if all(one.scope is Scope.NOBODY for one in each.values()) else Scope.OUTSIDE,
        releasers=tuple(Releaser(pid, likely=pid in takers) for pid in pids),
        # Requests that look alike may wait behind different locks, and we can't tell which is this one.
        inferred=len(each) > 1 or any(one.unsure for one in each.values()),
    )


def _holders_of(process: Surroundings, descriptor: int, file: OpenFile, lock: FileLock) -> Holders:
    """Returns who can release a lock. Any but a POSIX lock belongs to an open file, which forks share."""
    taker = (lock.pid,) if lock.pid > 0 else ()
    if lock.family == "POSIX":
        return Holders(taker, Scope.NOBODY if lock.pid in job_pids(process) else Scope.OUTSIDE)

    def has_it(pid: int, number: int) -> bool:
        return (pid, number) != (process.view.pid, descriptor) and lock in info_of(
            process, pid, number
        ).locks()

    holders = find_holders(process, file, [file.link], has_it)
    return holders if holders.pids else Holders(taker)
