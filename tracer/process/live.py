"""The ProcessView of a running process, which reads /proc."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from ..binary.files import Descriptor
from . import procfs, sleep_clock
from .live_host import LiveHost
from .memory import MAX_READ_BYTES, Memory, Unreadable
from .space import AddressSpace
from .view import ProcessView, Schedule, Syscall, ThreadStatus

RegisterReader = Callable[[int], Mapping[int, bytes]]  # given a pid, returns each struct pt_regs by tid


class LiveProcess(ProcessView):
    """A process that runs on while it is read. The view itself keeps nothing open.

    The caller keeps `space` up to date. /proc shows only sp and pc, so the other registers come from
    `read_registers`. Without them, some stacks are cut.
    """

    host = LiveHost()

    def __init__(self, pid: int, space: AddressSpace, read_registers: RegisterReader | None = None) -> None:
        super().__init__(pid, space)
        self._read_registers = read_registers
        self._is_own: dict[int, bool] = {}  # by tid. The kernel's workers aren't the process's own threads.

    def open_memory(self) -> Memory:
        return LiveMemory(self.pid)

    def mapping_ends(self) -> list[int]:
        # A main thread that has exited shows neither mappings nor descriptors, but the other threads do.
        return next(filter(None, map(procfs.mapping_ends, procfs.task_folders(self.pid))), [])

    def descriptors(self) -> dict[int, str]:
        return next(filter(None, map(procfs.descriptors, procfs.task_folders(self.pid))), {})

    def thread_ids(self) -> list[int]:
        known = self._is_own
        self._is_own = {
            tid: known[tid] if tid in known else not procfs.is_io_worker(self.pid, tid)
            for tid in procfs.thread_ids(self.pid)
        }
        return [tid for tid, is_own in self._is_own.items() if is_own]

    def thread_status(self, tid: int) -> ThreadStatus | None:
        return procfs.task(self.pid, tid)

    def syscall(self, tid: int) -> Syscall | None:
        return procfs.syscall(self.pid, tid)

    def shows_syscall(self, tid: int) -> bool:
        return procfs.shows_syscall(self.pid, tid)

    def registers(self) -> Mapping[int, bytes]:
        try:
            return self._read_registers(self.pid) if self._read_registers else {}
        except OSError:
            return {}

    def is_asleep(self, tid: int) -> bool:
        return procfs.is_asleep(self.pid, tid)

    def schedule(self, tid: int) -> Schedule | None:
        return procfs.schedule(self.pid, tid)

    def coarse_cpu_time_ns(self, tid: int) -> int:
        return procfs.coarse_cpu_time_ns(self.pid, tid)

    def last_ran(self, tid: int) -> int | None:
        return sleep_clock.last_ran(self.pid, tid)

    def is_forked(self) -> bool:
        return procfs.is_forked(self.pid)

    def caught_signals(self) -> int:
        return procfs.caught_signals(self.pid)


class LiveMemory(Memory):
    """The memory of the program that a process runs now. It follows neither an exec nor a reused PID."""

    def __init__(self, pid: int) -> None:
        self._file = _open_memory(pid)

    def read_upto(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._file.fd, min(size, MAX_READ_BYTES), address)
        except (OSError, OverflowError):
            return b""

    def close(self) -> None:
        self._file.close()


def _open_memory(pid: int) -> Descriptor:
    try:
        for task in procfs.task_folders(pid):
            with suppress(ProcessLookupError, FileNotFoundError):
                (task / "exe").readlink()  # fails for a thread that has let go of its memory
                return Descriptor(os.open(task / "mem", os.O_RDONLY))
    except PermissionError:
        raise Unreadable(f"Not allowed to read process {pid}.", "Run gilscope with sudo.") from None
    raise Unreadable(f"Process {pid} is gone.")
