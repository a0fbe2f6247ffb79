"""Waits on file descriptors, in a read, a write or a poll. Each kind of file goes to the module for it."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import replace

from ....tracefile.records import Need, Releaser
from ....tracefile.resources import Resource, Scope
from ...process.host import OpenFile
from ...process.memory import Unreadable
from . import children, pipes, sockets
from .calls import as_int, call_of, is_timed, sleep_need
from .holders import access_of, info_of, job_descriptors
from .polls import EPOLLS, Watch, watches_of
from .waiter import Surroundings, Waiter, printable

_MAX_NEEDS = 64  # of a thread that can go on anyway. One more need stands for the rest.
_MAX_FOLLOWED = 8192  # descriptors of a thread that only the job's own processes can wake
_REST = Need(Resource.OTHER, "one of many more file descriptors")
_BEYOND_LIMIT = Need(
    Resource.OTHER, f"one of more than {_MAX_FOLLOWED:,} file descriptors", beyond_limit=True
)

# The calls whose first argument is the descriptor that they wait on.
READS = ("read", "readv", "pread64", "recvfrom", "recvmsg", "recvmmsg", "accept", "accept4")
WRITES = ("write", "writev", "pwrite64", "sendto", "sendmsg", "sendmmsg", "sendfile", "connect")
_TERMINAL = re.compile(r"/dev/(pts/\d+|tty\w*|console)")
_UNKNOWN = Need(Resource.OTHER, "a file descriptor")


def find(waiter: Waiter) -> list[Need] | None:
    """Knows the threads that read, write or poll."""
    name, arguments = call_of(waiter.thread)
    if name in READS or name in WRITES:
        watch = Watch(as_int(arguments[0]), reading=name in READS, writing=name in WRITES)
        return [_need(waiter, watch, polled=False)]
    if (unread := watches_of(waiter)) is None:
        return None
    try:
        needs = _polled_needs(waiter, unread)
    except Unreadable:
        return [_UNKNOWN]
    if name not in EPOLLS:
        return needs or [sleep_need(waiter.thread)]
    if len(waiter.process.threads) > 1:  # another thread could add a file to the set
        needs = [replace(need, inferred=True) if need.scope is Scope.NOBODY else need for need in needs]
    return needs or [Need(Resource.OTHER, "an empty epoll set")]


def _polled_needs(waiter: Waiter, watches: Iterator[Watch]) -> list[Need]:
    needs: list[Need] = []
    can_go_on = is_timed(waiter.thread)
    for watch in watches:
        if len(needs) >= (_MAX_NEEDS if can_go_on else _MAX_FOLLOWED):
            return [*needs, _REST if can_go_on else _BEYOND_LIMIT]
        needs.append(_need(waiter, watch, polled=True))
        can_go_on |= needs[-1].scope is Scope.OUTSIDE
    return needs


def _need(waiter: Waiter, watch: Watch, *, polled: bool) -> Need:
    """Returns the need for one descriptor. The threads that wait on it in the same way share the work."""
    key = "descriptor need", watch, call_of(waiter.thread)[0]
    return waiter.process.once(key, lambda: _work_out(waiter, watch, polled=polled))


def _work_out(waiter: Waiter, watch: Watch, *, polled: bool) -> Need:
    process = waiter.process
    if (file := _file_of(waiter, watch)) is None:
        return _UNKNOWN
    if file.type == stat.S_IFIFO:
        access = access_of(process, process.view.pid, watch.descriptor, file)
        writing = watch.writing and access != os.O_RDONLY
        if access is None or (access == os.O_WRONLY and not writing):
            return Need(Resource.OTHER, f"the other end of pipe {file.inode} to be closed")
        key = "pipe need", file.link, file.inode, writing  # many descriptors may lead to one pipe
        return process.once(key, lambda: pipes.need_of(process, file, writing=writing))
    if file.type == stat.S_IFSOCK:
        return sockets.need_of(waiter, file, writing=watch.writing, polled=polled)
    if file.link.startswith(("anon_inode:[pidfd]", "pidfd:")):
        return children.need_of_pidfd(process, watch.descriptor)
    if file.link == "anon_inode:[eventfd]":
        return _eventfd_need(process, file, watch.descriptor)
    if file.link == "anon_inode:[signalfd]":
        return Need(Resource.SIGNAL)
    return Need(Resource.OTHER, _other_name(file))


def _file_of(waiter: Waiter, watch: Watch) -> OpenFile | None:
    """Returns the file that is watched. A call keeps its files, whatever becomes of their descriptors."""
    thread = waiter.thread
    file = thread.files.get(watch.descriptor)
    if file is None or watch.inode is not None:  # but an epoll set can change meanwhile
        file = waiter.process.view.host.open_file(thread.task.tid, watch.descriptor)
    if file is None or watch.inode not in (None, file.inode):
        return None
    thread.files[watch.descriptor] = file
    return file


def _eventfd_need(process: Surroundings, file: OpenFile, descriptor: int) -> Need:
    """Returns the need for an eventfd. It is inferred, since a driver too can be told to signal one."""

    def sharers() -> dict[int | None, set[int]]:
        found: dict[int | None, set[int]] = {}
        for pid, number in job_descriptors(process).get(file.link, ()):
            if pid != process.view.pid:
                found.setdefault(info_of(process, pid, number).number("eventfd-id"), set()).add(pid)
        return found

    identity = info_of(process, process.view.pid, descriptor).number("eventfd-id")
    others = sorted(process.once("eventfds", sharers).get(identity, ()))
    releasers = tuple(Releaser(pid, likely=False) for pid in others)
    return Need(Resource.OTHER, "an eventfd", Scope.THREADS, releasers, inferred=True)


def _other_name(file: OpenFile) -> str:
    if _TERMINAL.fullmatch(file.link):
        return "the terminal"
    if file.link == "anon_inode:[timerfd]":
        return "a timer"
    if file.link.startswith("anon_inode:"):
        return f"an event from {file.link.removeprefix('anon_inode:').strip('[]')}"
    if file.type == stat.S_IFCHR:
        return f"the device {printable(file.link)}"
    return printable(file.link) if file.link.startswith(("/proc/", "/sys/")) else "a disk"
