"""The ProcessView of a core file. Nothing in it says what lies between processes, or how long a wait was."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from bisect import bisect_right
from collections.abc import Mapping

from ..binary.cpu import CPU
from . import procfs
from .core_file import CoreFile
from .core_space import CoreSpace
from .glibc import Glibc
from .memory import MAX_READ_BYTES, Memory
from .view import ProcessView, Syscall, ThreadStatus

_X86_CALL_NUMBER = struct.Struct("<120xq")  # orig_rax, in struct pt_regs
# What a sleeping call has as its result once a signal has woken it: EINTR, or ERESTARTSYS and its like.
_INTERRUPTED = (-errno.EINTR, *range(-516, -511))
_NOT_IN_CALL = -1


class CoreMemory(Memory):
    def __init__(self, core: CoreFile, space: CoreSpace) -> None:
        self._core, self._space = core, space
        self._starts = [mapping.start for mapping in core.mappings]

    def read_upto(self, address: int, size: int) -> bytes:
        found, size = bytearray(), min(size, MAX_READ_BYTES)
        while len(found) < size:
            at, left = address + len(found), size - len(found)
            if not (piece := self._core.stored(at, left) or self._from_file(at, left)):
                break
            found += piece
        return bytes(found)

    def _from_file(self, address: int, size: int) -> bytes:
        """Returns bytes that the core has left out because a binary has them."""
        mapping = self._core.mappings[bisect_right(self._starts, address) - 1]
        if not mapping.start <= address < mapping.end or not (binary := self._space.files.get(mapping.path)):
            return b""
        offset = mapping.offset + address - mapping.start
        return os.pread(binary.fd, min(size, mapping.end - address), offset) if offset < 1 << 62 else b""


class CoreProcess(ProcessView):
    """A process that stands still for good."""

    is_frozen = True

    def __init__(self, core: CoreFile, space: CoreSpace, libc: Glibc) -> None:
        super().__init__(core.pid, space)
        self._core, self._memory = core, CoreMemory(core, space)
        self._registers = {thread.tid: thread.registers for thread in core.threads}
        # gcore gives the ids of its own namespace, so the one that locks store is read from glibc's struct.
        at = libc.pthread_offset + libc.tid_offset
        self._native_ids = {
            thread.tid: int.from_bytes(self._memory.read_upto(thread.pointer + at, 4), "little") or thread.tid
            for thread in core.threads
        }

    def leave_signal_handler(self, tid: int, context: int) -> None:
        """Makes a thread appear where a signal found it. `context` is the sp of the signal's trampoline."""
        offset, numbers = CPU.signal_registers
        saved = self._memory.read_upto(context + offset, 8 * len(numbers))
        if len(saved) == 8 * len(numbers):
            values = dict(zip(numbers, struct.unpack(f"<{len(numbers)}q", saved), strict=True))
            words = [_NOT_IN_CALL if number is None else values[number] for number in CPU.pt_regs]
            self._registers[tid] = struct.pack(f"<{len(words)}q", *words)

    def open_memory(self) -> Memory:
        return self._memory

    def mapping_ends(self) -> list[int]:
        return self._core.mapping_ends()

    def descriptors(self) -> dict[int, str]:
        return {}

    def thread_ids(self) -> list[int]:
        return sorted(self._registers)

    def thread_status(self, tid: int) -> ThreadStatus | None:
        if tid not in self._registers:
            return None
        return ThreadStatus(tid, self.pid, self._native_ids[tid], self._core.name, "S", 0)

    def registers(self) -> Mapping[int, bytes]:
        return self._registers

    def is_forked(self) -> bool:
        return self._core.is_forked

    def syscall(self, tid: int) -> Syscall:
        """Returns the call that a thread slept in. One that ran has a stack too, and no number."""
        registers = CPU.from_pt_regs(self._registers[tid])
        arguments = tuple(registers[number] for number in CPU.call_arguments)
        number = self._call_number(self._registers[tid], arguments)
        if number == CPU.syscalls["restart_syscall"]:
            number = procfs.resumed_call(arguments) or number
        if number == CPU.syscalls["futex"] and self._is_about_to_wake(arguments):
            number = _NOT_IN_CALL
        return Syscall(number, arguments, registers[CPU.sp], registers[CPU.pc])

    def _call_number(self, raw: bytes, arguments: tuple[int, ...]) -> int:
        registers, instruction = CPU.from_pt_regs(raw), CPU.call_instruction
        pc, result = registers[CPU.pc], ctypes.c_int64(registers[CPU.call_result]).value
        if self._memory.read_upto(pc, len(instruction)) == instruction:  # the kernel has set it to start over
            return registers[CPU.call_number] & 0xFFFF
        if result not in _INTERRUPTED:
            return _NOT_IN_CALL
        if CPU.call_number != CPU.call_result:  # The result has replaced the first argument, and not this.
            number = registers[CPU.call_number] & 0xFFFF
            return _NOT_IN_CALL if number == CPU.syscalls["futex"] else number
        if (number := _X86_CALL_NUMBER.unpack_from(raw)[0]) != _NOT_IN_CALL:
            return int(number)
        # A signal's context has no number. A futex wait is known by its operation and by its value.
        is_futex = (
            arguments[1] & 0xFFFFFFFF in procfs.FUTEX_WAITS
            and self._word(arguments) == arguments[2] & 0xFFFFFFFF
        )
        return CPU.syscalls["futex"] if is_futex else _NOT_IN_CALL

    def _word(self, arguments: tuple[int, ...]) -> int | None:
        raw = self._memory.read_upto(arguments[0], 4)
        return int.from_bytes(raw, "little") if raw else None

    def _is_about_to_wake(self, arguments: tuple[int, ...]) -> bool:
        """Whether a lock was freed or a semaphore posted, since its waiter was stopped before the others."""
        word, expected = self._word(arguments), arguments[2] & 0xFFFFFFFF
        is_wait = arguments[1] & 0x7F in (0, 9)  # FUTEX_WAIT and FUTEX_WAIT_BITSET
        return is_wait and word is not None and (word == 0) != (expected == 0)
