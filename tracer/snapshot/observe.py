"""Copies each thread's state and stacks out of a process. Nothing is stopped, so each copy is checked."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ...tracefile.events import Type
from .. import procfs
from ..capture import Capture, PythonFrame
from ..cpython.runtime import Runtime
from ..native.cpu import CPU
from ..native.memory import Memory
from ..native.space import AddressSpace
from ..native.unwind import NativeFrame, unwind
from ..primitives import FUTEX_COMMAND
from ..stacks import native_frames

_MAX_STACK = 512 << 10
_TOP_OF_STACK = 4096  # holds the frames of any primitive, and its caller's
_WAIT_COMMANDS = (0, 6, 9, 11, 13)  # WAIT, LOCK_PI, WAIT_BITSET, WAIT_REQUEUE_PI, LOCK_PI2

# A GIL's waiter wakes at every switch interval, and on a busy host it stays runnable until it gets a CPU.
# So a thread counts as running only once it has had one for a while and has not gone back to sleep.
_BUSY_NS = 1_000_000
_PATIENCE_NS = 100_000_000
_RETRY_SECONDS = 0.001
_FRAME_TRIES = 3


@dataclass
class Observation:
    task: procfs.Task
    space: AddressSpace
    capture: Capture
    cpu_time: int
    call: procfs.Syscall | None = None  # None if it runs
    states: list[int] = field(default_factory=list)  # its PyThreadStates

    @property
    def futex(self) -> int | None:
        """The address that it sleeps on."""
        return self.call.arguments[0] if self.call and self.capture.futex_op is not None else None

    @cached_property
    def unwound(self) -> tuple[list[NativeFrame], bool]:
        return native_frames(self.capture, self.space)

    @cached_property
    def top(self) -> list[NativeFrame]:
        """The innermost frames, which cost little."""
        capture = self.capture
        return unwind(self.space, capture.registers, capture.stack_start, capture.stack[:_TOP_OF_STACK])[0]


class Observer:
    def __init__(
        self, space: AddressSpace, memory: Memory, runtime: Runtime | None, registers: Mapping[int, bytes]
    ) -> None:
        self._pid = memory.pid
        self._space = space
        self._memory = memory
        self._runtime = runtime
        self._registers = registers
        self._tids = procfs.thread_ids(self._pid)
        self._states = runtime.thread_states() if runtime else {}
        self._ends = next(filter(None, (procfs.mapping_ends(self._pid, tid) for tid in self._tids)), [])

    def observe_all(self) -> list[Observation]:
        """Of the threads that are alive, by TID."""
        found = {tid: seen for tid in self._tids if (seen := self._observe(tid))}
        unsure = {tid: seen.cpu_time for tid, seen in found.items() if seen.call is None}
        deadline = time.monotonic_ns() + _PATIENCE_NS
        while unsure and time.monotonic_ns() < deadline:
            time.sleep(_RETRY_SECONDS)
            for tid, since in list(unsure.items()):
                seen = self._observe(tid)
                if seen is None:
                    del found[tid]
                else:
                    found[tid] = seen
                if seen is None or seen.call or seen.cpu_time - since >= _BUSY_NS:
                    del unsure[tid]
        return list(found.values())

    def _observe(self, tid: int) -> Observation | None:
        call = procfs.syscall(self._pid, tid)
        task = procfs.task(self._pid, tid)
        if task is None or task.state in "ZX":
            return None
        capture = Capture(site=0, time=time.monotonic_ns(), type=Type.SAMPLE)
        states = self._states.get(task.ns_tid, [])
        stack = self._copy_stack(call.sp) if call else b""
        for state in states:
            frames, cut = self._frames(state)
            capture.frames += frames
            capture.cut |= cut
        if call and _same_place(call, procfs.syscall(self._pid, tid)):
            capture.registers = self._registers_of(tid, call)
            capture.stack_start, capture.stack = call.sp, stack
            if call.number == CPU.syscalls["futex"] and call.arguments[1] & FUTEX_COMMAND in _WAIT_COMMANDS:
                capture.type = Type.WAIT
                capture.futex_op, capture.futex_value = (n & 0xFFFFFFFF for n in call.arguments[1:3])
        else:
            call = None
        return Observation(task, self._space, capture, procfs.cpu_time(self._pid, tid), call, states)

    def _copy_stack(self, sp: int) -> bytes:
        """Never past its mapping: reading would page in whatever lies behind."""
        index = bisect_right(self._ends, sp)
        size = min(self._ends[index] - sp, _MAX_STACK) if index < len(self._ends) else 0
        return self._memory.read_upto(sp, size)

    def _frames(self, state: int) -> tuple[list[PythonFrame], bool]:
        """A running thread may pop a frame while it is read. The walk then strays, and is made again."""
        assert self._runtime is not None  # there is a thread state
        for _ in range(_FRAME_TRIES):
            frames, cut = self._runtime.frames(state)
            if all(frame.code or frame.entry for frame in frames) and not cut:
                break
        return frames, cut

    def _registers_of(self, tid: int, call: procfs.Syscall) -> dict[int, int]:
        """/proc has only sp and pc. The others were read earlier, and count if the thread is still there."""
        known = {CPU.sp: call.sp, CPU.pc: call.pc}
        given = CPU.from_pt_regs(self._registers.get(tid, b""))
        return given if known.items() <= given.items() else known


def _same_place(before: procfs.Syscall, after: procfs.Syscall | None) -> bool:
    """Not all the arguments: a condition's waiter that timed out comes back with another value."""
    return after is not None and (before.number, before.sp, before.pc) == (after.number, after.sp, after.pc)
