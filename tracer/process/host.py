"""Host, the interface to what the kernel keeps between processes: open files, sockets and file locks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ...base.linux import O_PATH

_LOCK = re.compile(
    r"(\d+): +(-> +)?(FLOCK|POSIX|OFDLCK) +\w+ +(READ|WRITE) +(-?\d+) +(\w+:\w+):(\d+) +(\d+) +(\w+)"
)
_WATCH = re.compile(r"^tfd: *(\d+) events: *(\w+) data: *\w+(?: +pos:-?\d+ ino:(\w+))?", re.M)


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenFile:
    """What one file descriptor refers to."""

    link: str  # a path, or a name such as "pipe:[4711]"
    type: int  # as stat.S_IFMT gives it
    inode: int
    owner: int  # a user id. For a pipe it is that of the process that made it.
    protocol: str = ""  # of a socket, as the kernel names it: "TCP", "UNIX-STREAM"


class FileLock(NamedTuple):
    """A lock on a file, or a request for one."""

    family: str  # FLOCK, POSIX or OFDLCK
    mode: str  # READ or WRITE
    pid: int  # the process that took it, or -1 for an OFDLCK
    device: str
    inode: int
    start: int
    end: str  # a number, or EOF


def parse_locks(text: str) -> Iterator[tuple[int, bool, FileLock]]:
    """Yields each lock's number in the text, whether it is a request that waits behind it, and the lock."""
    for number, arrow, family, mode, pid, device, inode, start, end in _LOCK.findall(text):
        yield int(number), bool(arrow), FileLock(family, mode, int(pid), device, int(inode), int(start), end)


@dataclass(frozen=True)
class DescriptorInfo:
    """The text of /proc/PID/fdinfo/N, which is empty for a descriptor that is gone."""

    text: str = ""

    def number(self, name: str, base: int = 10) -> int | None:
        found = re.search(rf"^{name}:\s*(-?\d+)", self.text, re.M)
        return int(found[1], base) if found else None

    @cached_property
    def access(self) -> int | None:
        """O_RDONLY, O_WRONLY or O_RDWR. None if it can neither be read nor written."""
        flags = self.number("flags", 8)
        return None if flags is None or flags & O_PATH else flags & os.O_ACCMODE

    def locks(self) -> list[FileLock]:
        return [lock for _, _, lock in parse_locks(self.text)]

    def watches(self) -> Iterator[tuple[int, int, int | None]]:
        """Yields the descriptor, the events and the inode of each file in an epoll set."""
        for found in _WATCH.finditer(self.text):
            yield int(found[1]), int(found[2], 16), int(found[3], 16) if found[3] else None


class SharedMapping(NamedTuple):
    """A range of a process's memory that other processes may have too."""

    start: int
    end: int
    offset: int  # in the file
    file: tuple[str, int]  # its device and inode, which anonymous memory has too
    path: str


class Relations(NamedTuple):
    """Where a process stands among the others."""

    parent: int
    session: int
    start_ticks: int
    ended: bool  # it is a zombie


@dataclass(frozen=True, slots=True, kw_only=True)
class Socket:
    """A Unix or TCP socket. Other sockets are given by their inodes."""

    address: str  # its own: "127.0.0.1:80", a path, "@name", or nothing
    remote: str = ""  # the address of its other end
    listening: bool = False
    connecting: bool = False
    accepted: bool = False  # it came in through a socket that still listens
    peers: tuple[int, ...] = ()  # its other end, or the listeners that have yet to accept that


@dataclass(frozen=True, slots=True)
class SocketTable:
    """The sockets of one family in one network namespace."""

    by_inode: Mapping[int, Socket] = field(default_factory=dict)
    listeners: Mapping[str, Sequence[int]] = field(default_factory=dict)  # inodes by address


class Host:
    """Reads the machine that a process runs on. This base class knows nothing, which suits a core file.

    No method opens a file that a process has open, or waits for that file's file system.
    """

    def pids(self) -> list[int]:
        """Returns the pid of every process that we can see."""
        return []

    def relations(self, pids: Iterable[int]) -> dict[int, Relations]:
        """Returns where each of these processes stands, unless it is gone."""
        return {}

    def process_name(self, pid: int) -> str:
        """Returns a process's program, with a Python's script or module."""
        return ""

    def namespace_ids(self, pid: int) -> list[tuple[int, int]]:
        """Returns a process's pid and process group in each of its PID namespaces, from ours inwards."""
        return []

    def links(self, pid: int) -> dict[int, str] | None:
        """Returns what each of a process's descriptors refers to, or None if we may not read that."""
        return None

    def shared_mappings(self, pid: int) -> list[SharedMapping] | None:
        """Returns a process's shared mappings, or None if we may not read them."""
        return None

    def open_file(self, tid: int, descriptor: int) -> OpenFile | None:
        """Returns what one of a thread's descriptors refers to."""
        return None

    def descriptor_info(self, pid: int, descriptor: int) -> DescriptorInfo:
        """Returns the flags, the locks and the other details of a process's or a thread's descriptor."""
        return DescriptorInfo()

    def kernel_function(self, tid: int) -> str:
        """Returns the name of the kernel's function in which a thread sleeps, if it is known."""
        return ""

    def blocked_locks(self) -> list[tuple[FileLock, FileLock]]:
        """Returns each request for a file lock that waits, with the lock that it waits behind."""
        return []

    def network(self, tid: int) -> str:
        """Returns a name for a thread's network namespace."""
        return ""

    def unix_sockets(self, tid: int) -> SocketTable:
        """Returns the Unix sockets of a thread's network namespace."""
        return SocketTable()

    def tcp_sockets(self, tid: int) -> SocketTable:
        """Returns the TCP sockets of a thread's network namespace."""
        return SocketTable()
