"""Opens one perf event on each CPU. It runs the sampling timer, and reports each mapping of code.

No tracepoint tells of a mapping but those of the system calls, which would tax every process on the host.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from .. import abi
from ..fence import Fence
from . import host, syscalls

_SOFTWARE = 1  # a type of perf event, whose config 0 is the CPU clock
# Bits of perf_event_attr: disabled, mmap, comm, watermark, sample_id_all, comm_exec and use_clockid.
_FLAGS = sum(1 << bit for bit in (0, 8, 9, 14, 18, 24, 25))
_ENABLE, _DISABLE, _SET_BPF = 0x2400, 0x2401, 0x40042408
_RING_BYTES = 1 << 18  # enough for about 2,000 libraries between two readings
_READ_MAPPINGS_EVERY_NS = 200_000_000  # from /proc, where there are no perf events
_HEAD_WORD, _TAIL_WORD = 128, 129  # data_head and data_tail, in the ring's first page
_HEADER = struct.Struct("=IHH")  # a record's type, flags and size. Its last eight bytes are its time.
_MAPPING = struct.Struct("=8xI4xQQQ")  # the pid, address, length and offset. The path follows.
_RECORD_MMAP, _RECORD_LOST, _RECORD_COMM, _BY_EXEC = 1, 2, 3, 1 << 13


class Mapped(NamedTuple):
    """A process has mapped code from a file. Without a pid, some such records were lost."""

    time: int
    pid: int = 0
    address: int = 0
    length: int = 0
    offset: int = 0
    path: bytes = b""


class ExecBegan(NamedTuple):
    """A process's next mappings are those of its new program."""

    time: int
    pid: int


class CpuEvents:
    """Owns the perf events and their rings."""

    def __init__(self, timer_program: int) -> None:
        self.fds: list[int] = []
        self._rings: list[mmap.mmap] = []
        self._fence = Fence()
        self.refusal: str | None = None  # why there are none
        self._next_reading = 0
        self._clock_offset_ns = host.clock_offset_ns()
        self._stack = ExitStack()
        try:
            for cpu in _online_cpus():
                self._open(cpu, timer_program, self._stack)
        except OSError as error:  # some distributions allow them only with CAP_SYS_ADMIN
            self.close()
            self.fds, self._rings, self.refusal = [], [], error.strerror

    def _open(self, cpu: int, timer_program: int, stack: ExitStack) -> None:
        period = abi.CONSTANTS["TIMER_PERIOD_NS"]
        fd = syscalls.open_perf_event(_SOFTWARE, -1, cpu, period=period, flags=_FLAGS)
        stack.callback(os.close, fd)
        self._rings.append(stack.enter_context(mmap.mmap(fd, mmap.PAGESIZE + _RING_BYTES)))
        self.fds.append(fd)
        fcntl.ioctl(fd, _SET_BPF, timer_program)
        fcntl.ioctl(fd, _ENABLE)

    def drain(self) -> Iterator[Mapped | ExecBegan]:
        """Yields the new records of all processes on the host, CPU by CPU."""
        if self.refusal and (now := time.monotonic_ns()) >= self._next_reading:
            self._next_reading = now + _READ_MAPPINGS_EVERY_NS
            yield Mapped(now)
        for ring in self._rings:
            data, at = self._take(ring), 0
            while at < len(data):
                kind, flags, size = _HEADER.unpack_from(data, at)
                record, at = data[at : at + size], at + size
                when = struct.unpack("=q", record[-8:])[0] + self._clock_offset_ns
                if kind == _RECORD_LOST:
                    yield Mapped(when)
                elif kind == _RECORD_COMM and flags & _BY_EXEC:
                    yield ExecBegan(when, struct.unpack_from("=I", record, _HEADER.size)[0])
                elif kind == _RECORD_MMAP:
                    pid, address, length, offset = _MAPPING.unpack_from(record)
                    path = record[_MAPPING.size :].partition(b"\0")[0]
                    if pid and not path.startswith((b"//", b"[")):  # as in "//anon" and "[vdso]"
                        yield Mapped(when, pid, address, length, offset, path)

    def _take(self, ring: mmap.mmap) -> bytes:
        """Returns what a ring holds, and gives the space back. ring.py explains the fences."""
        with memoryview(ring) as pages, pages.cast("Q") as words:
            tail, head = words[_TAIL_WORD], words[_HEAD_WORD]
            if tail == head:
                return b""
            self._fence()
            start = mmap.PAGESIZE + tail % _RING_BYTES
            data = ring[start : start + head - tail]
            data += ring[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(data)]
            self._fence()
            words[_TAIL_WORD] = head
        return data

    def stop(self) -> None:
        for fd in self.fds:
            fcntl.ioctl(fd, _DISABLE)

    def close(self) -> None:
        self._stack.close()


def _online_cpus() -> Iterator[int]:
    for span in Path("/sys/devices/system/cpu/online").read_text().strip().split(","):  # as in "0-3,8"
        first, _, last = span.partition("-")
        yield from range(int(first), int(last or first) + 1)
