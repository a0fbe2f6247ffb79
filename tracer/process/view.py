"""ProcessView, the one interface through which a process is read, whether it lives or left a core file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .host import Host
from .memory import Memory
from .space import AddressSpace


@dataclass(frozen=True, slots=True)
class ThreadStatus:
    """What the kernel says of one thread."""

    tid: int
    pid: int
    ns_tid: int  # in its own, innermost PID namespace
    name: str
    state: str  # as ps shows it: R, S, D, T, t or Z
    switches: int  # how often it has left a CPU


@dataclass(frozen=True, slots=True)
class Syscall:
    """Where a thread that is off the CPU entered the kernel."""

    number: int  # -1 if not by a system call
    arguments: tuple[int, ...]
    sp: int
    pc: int


class Schedule(NamedTuple):
    """The scheduler's counts for one thread. They change whenever it gets or leaves a CPU."""

    running_ns: int
    queued_ns: int
    turns: int


class ProcessView(ABC):
    """Reads one process without stopping or changing it.

    A live process changes between two calls, and a thread may end at any moment. So a method returns None,
    or an empty collection, for what is gone. Only `open_memory` raises for that.
    """

    host = Host()  # what lies between it and other processes
    is_frozen = False  # all its threads were stopped at one moment, for good

    def __init__(self, pid: int, space: AddressSpace) -> None:
        self.pid = pid
        self.space = space  # its binaries and its files

    @abstractmethod
    def open_memory(self) -> Memory:
        """Returns the process's memory, for the caller to close. Raises Unreadable if there is none."""

    @abstractmethod
    def mapping_ends(self) -> list[int]:
        """Returns the address at which each of the process's mappings ends, in order."""

    @abstractmethod
    def descriptors(self) -> dict[int, str]:
        """Returns what each open file descriptor refers to: a path, or a name such as "pipe:[4711]"."""

    @abstractmethod
    def thread_ids(self) -> list[int]:
        """Returns the tids of the process's threads, in order."""

    @abstractmethod
    def thread_status(self, tid: int) -> ThreadStatus | None:
        """Returns a thread's ids, name and state."""

    @abstractmethod
    def syscall(self, tid: int) -> Syscall | None:
        """Returns where a thread entered the kernel, or None while it runs and its stack can't be read."""

    @abstractmethod
    def registers(self) -> Mapping[int, bytes]:
        """Returns the struct pt_regs of each thread whose registers are known, by tid."""

    def shows_syscall(self, tid: int) -> bool:
        """Whether `syscall` can tell. If not, its None doesn't mean that the thread runs."""
        return True

    def is_asleep(self, tid: int) -> bool:
        """Whether a thread is neither on a CPU nor waiting for one."""
        return self.syscall(tid) is not None

    def schedule(self, tid: int) -> Schedule | None:
        """Returns the scheduler's counts for a thread, or None where they aren't kept."""
        return None

    def coarse_cpu_time_ns(self, tid: int) -> int:
        """Returns a thread's CPU time as counted in clock ticks, for where `schedule` gives none."""
        return 0

    def last_ran(self, tid: int) -> int | None:
        """Returns a time on the monotonic clock since which a sleeping thread has not run, if it is known."""
        return None

    def is_forked(self) -> bool:
        """Whether the process is known to have been made by fork, and not to have called exec."""
        return False

    def caught_signals(self) -> int:
        """Returns a mask in which bit N - 1 is set if the process is known to have a handler for signal N."""
        return 0
