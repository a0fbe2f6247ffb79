"""Copies each thread's state and stacks out of a process. Nothing is stopped, so each copy is checked.

A thread that has not run since it was last read is not read again: its ThreadCopy is used once more,
with all that has been worked out from it.
"""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from ...tracefile.events import Type
from ...tracefile.kinds import Kind
from ...tracefile.records import Site
from ...tracefile.resources import Purpose
from ..binary.cpu import CPU
from ..cpython.frames import PythonFrame
from ..cpython.runtime import Runtime
from ..process.host import OpenFile
from ..process.memory import Memory
from ..process.view import ProcessView, Schedule, Syscall, ThreadStatus
from ..stacks.capture import Capture
from ..stacks.primitives import FUTEX_COMMAND
from ..stacks.unwind import NativeFrame
from ..stacks.unwind_cache import UnwindCache, Unwound
from . import running

_T = TypeVar("_T")
_MAX_STACK_BYTES = 512 << 10
_TOP_OF_STACK_BYTES = 4096  # holds the frames of any primitive, and its caller's
_WAIT_COMMANDS = (0, 6, 9, 11, 13)  # WAIT, LOCK_PI, WAIT_BITSET, WAIT_REQUEUE_PI, LOCK_PI2

# A GIL's waiter wakes at every switch interval, and on a busy host it stays runnable until it gets a CPU.
# So a thread counts as running only once it has had one for a while and has not gone back to sleep.
_BUSY_NS = 1_000_000
_RETRY_TIMEOUT_NS = 100_000_000
_RETRY_PAUSE_S = 0.001
_FRAME_TRIES = 3
_NO_FRAMES = Unwound([], False)
_HIDDEN_CALL = Syscall(-1, (), 0, 0)


@dataclass
class Trail:
    """What stillness.py remembers of a thread from one copy to the next."""

    point: object = None  # where it was last seen, or None if a later visit there would prove nothing
    since: int = 0  # when it was first seen there
    cpu_time: int = 0  # its CPU time then
    has_run: bool = False  # it has run or woken since then
    polls: bool = False  # it is in a loop that only waits for something to happen
    counts: tuple[int, int] | None = None  # its context switches and CPU time when it was last seen


@dataclass(kw_only=True)
class ThreadCopy:
    """What was copied from one thread, and what has been worked out from that so far."""

    task: ThreadStatus
    unwind_cache: UnwindCache
    capture: Capture
    cpu_time: int
    call: Syscall | None = None  # None if it runs
    states: list[int] = field(default_factory=list)  # its PyThreadStates
    schedule: Schedule | None = None  # while the thread's counts are these, the copy can be used again
    asleep_since: int | None = None  # it has not run since this time, and perhaps for longer
    samples: list[dict[int, int]] = field(default_factory=list)  # of its registers, if it runs
    trail: Trail = field(default_factory=Trail)  # handed on from copy to copy
    # These are filled in as they are needed.
    purpose: Purpose = Purpose.WORKING
    purpose_of: object = None  # the wait that `purpose` was worked out for
    named: bool = False  # `name` has been looked for
    name: str | None = None  # from `threading`
    daemon: bool = True  # the exit waits only for the main thread, and for some threading.Threads
    kind: Kind | None = None  # what its stack says that it sleeps on
    lock_object: int | None = None  # the Python lock that it waits for, or 0 if none was found
    entered: set[int] | None = None  # the locks whose `with` blocks it is in
    files: dict[int, OpenFile] = field(default_factory=dict)  # those that its call waits on, by descriptor
    site: Site | None = None
    site_of: tuple[Kind, str | None] | None = None  # the primitive and variable that `site` was made for
    _once: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, read: Callable[[], _T]) -> _T:
        """Returns what `read` does, but reads only once for as long as the thread doesn't run."""
        if key not in self._once:
            self._once[key] = read()
        found: _T = self._once[key]
        return found

    @property
    def is_hidden(self) -> bool:
        """Whether it sleeps, and the kernel doesn't say in what, nor whether it has woken meanwhile."""
        return self.call is _HIDDEN_CALL

    @property
    def futex(self) -> int | None:
        """The address of the futex that the thread sleeps on, if it does."""
        return self.call.arguments[0] if self.call and self.capture.futex_op is not None else None

    @cached_property
    def unwound(self) -> Unwound:
        return self._unwind(self.capture.stack)

    @cached_property
    def top(self) -> list[NativeFrame]:
        """The innermost native frames, which cost little. Their sp and cfa may be another thread's."""
        return self._unwind(self.capture.stack[:_TOP_OF_STACK_BYTES]).frames

    def _unwind(self, stack: bytes) -> Unwound:
        if not self.capture.registers:
            return _NO_FRAMES
        unwound = self.unwind_cache.unwind(self.capture.registers, stack)
        if not unwound.frames or unwound.frames[-1].module is None:
            self.schedule = None  # its library may be known by the next time
        return unwound


class ThreadReader:
    """Copies the threads of one process, for one snapshot."""

    def __init__(
        self,
        view: ProcessView,
        memory: Memory,
        runtime: Runtime | None,
        last_seen: dict[int, ThreadCopy] | None = None,
    ) -> None:
        """`last_seen` has each thread's latest ThreadCopy by TID, and is kept up to date."""
        self._view = view
        self._unwind_cache = UnwindCache(view.space)
        self._memory = memory
        self._runtime = runtime
        self._registers = view.registers()
        self._last_seen = {} if last_seen is None else last_seen
        self._tids = view.thread_ids()
        self._states = runtime.thread_states() if runtime else {}

    @cached_property
    def _mapping_ends(self) -> list[int]:
        return self._view.mapping_ends()

    @property
    def threads(self) -> list[ThreadCopy]:
        """The threads that `read_all` found alive, by TID."""
        return [self._last_seen[tid] for tid in self._tids if tid in self._last_seen]

    def read_all(self) -> Iterator[ThreadCopy]:
        """Yields each copy as it is made. A thread that seems to run may come several times."""
        for tid in self._last_seen.keys() - self._tids:
            del self._last_seen[tid]
        yield from filter(None, map(self._update, self._tids))
        unsure = {seen.task.tid: seen.cpu_time for seen in self.threads if seen.call is None}
        deadline = time.monotonic_ns() + _RETRY_TIMEOUT_NS
        while unsure:
            time.sleep(_RETRY_PAUSE_S)
            for tid, since in list(unsure.items()):
                if time.monotonic_ns() >= deadline:
                    return
                if seen := self._update(tid):
                    yield seen
                if seen is None or seen.call or seen.cpu_time - since >= _BUSY_NS:
                    del unsure[tid]

    def sample_running(self) -> Iterator[None]:
        """Gives the threads that run outside the interpreter their samples, and native stacks if possible."""
        found = {
            seen.task.tid: running.Samples(seen.cpu_time)
            for seen in self.threads
            if seen.call is None and self._runs_native_code(seen.task.tid)
        }
        yield from running.sample(self._view, found, self._copy_stack)
        for tid, samples in found.items():
            seen = self._last_seen[tid]
            if [frame for state in seen.states for frame in self._frames(state)[0]] == seen.capture.frames:
                seen.samples = samples.registers
                if samples.stack:
                    seen.capture.registers, seen.capture.stack = samples.stack
                    seen.capture.stack_start = seen.capture.registers[CPU.sp]

    def _runs_native_code(self, tid: int) -> bool:
        """Whether a thread was last seen outside the interpreter, whose own frames tell a reader nothing."""
        pc = CPU.from_pt_regs(self._registers.get(tid, b"")).get(CPU.pc)
        own = self._runtime.interpreter.module if self._runtime else None
        return pc is not None and not (own and own.start <= pc < own.end)

    def _update(self, tid: int) -> ThreadCopy | None:
        before = self._last_seen.pop(tid, None)
        seen = before if before and self._is_current(before) else self._read(tid)
        if seen and before and seen is not before:
            _compare_sleeps(before, seen)
        if seen:
            seen.trail = before.trail if before else seen.trail
            self._last_seen[tid] = seen
        return seen

    def _is_current(self, seen: ThreadCopy) -> bool:
        """Whether the thread has neither run nor been woken since, and there is no more to learn of it."""
        tid = seen.task.tid
        return (
            seen.schedule is not None
            and seen.call is not None
            and seen.states == self._states.get(seen.task.ns_tid, [])
            and (len(seen.capture.registers) > 2 or tid not in self._registers)
            and self._view.is_asleep(tid)
            and self._view.schedule(tid) == seen.schedule
        )

    def _read(self, tid: int) -> ThreadCopy | None:
        schedule_before = self._view.schedule(tid)
        call = self._view.syscall(tid)
        task = self._view.thread_status(tid)
        if task is None or task.state in "ZX":
            return None
        capture = Capture(site=0, time=time.monotonic_ns(), type=Type.SAMPLE)
        states = self._states.get(task.ns_tid, [])
        stack = self._copy_stack(call.sp) if call else b""
        for state in states:
            frames, cut = self._frames(state)
            capture.frames += frames
            capture.cut |= cut
        last_ran = self._view.last_ran(tid) if call else None
        schedule = self._view.schedule(tid)
        if last_ran is None or schedule != schedule_before:
            last_ran = time.monotonic_ns()
        slept = schedule is not None and schedule == schedule_before
        if call and (slept or _same_place(call, self._view.syscall(tid))):
            capture.registers = self._registers_of(tid, call)
            capture.stack_start, capture.stack = call.sp, stack
            if call.number == CPU.syscalls["futex"] and call.arguments[1] & FUTEX_COMMAND in _WAIT_COMMANDS:
                capture.type = Type.WAIT
                capture.futex_op, capture.futex_value = (n & 0xFFFFFFFF for n in call.arguments[1:3])
        elif call is None and task.state == "S" and self._hides_call(tid):
            call, task = _HIDDEN_CALL, replace(task, switches=capture.time)  # so that it counts as woken
        else:
            call = None
        cpu_time = schedule.running_ns if schedule else self._view.coarse_cpu_time_ns(tid)
        reusable = slept and all(frame.code or frame.entry for frame in capture.frames)
        return ThreadCopy(
            task=task,
            unwind_cache=self._unwind_cache,
            capture=capture,
            cpu_time=cpu_time,
            call=call,
            states=states,
            asleep_since=last_ran if call else None,
            schedule=schedule if reusable else None,
        )

    def _hides_call(self, tid: int) -> bool:
        return not self._view.shows_syscall(tid) and self._view.thread_status(tid) is not None

    def _copy_stack(self, sp: int) -> bytes:
        """Copies a stack up to the end of its mapping. Reading on would page in whatever lies behind."""
        index = bisect_right(self._mapping_ends, sp)
        size = min(self._mapping_ends[index] - sp, _MAX_STACK_BYTES) if index < len(self._mapping_ends) else 0
        return self._memory.read_upto(sp, size)

    def _frames(self, state: int) -> tuple[list[PythonFrame], bool]:
        """Returns a thread state's Python frames, and whether outer ones are missing.

        A running thread may pop a frame while it is read. The walk then strays, and is made again.
        """
        assert self._runtime is not None  # there is a thread state
        for _ in range(_FRAME_TRIES):
            frames, cut = self._runtime.frames(state)
            if all(frame.code or frame.entry for frame in frames) and not cut:
                break
        return frames, cut

    def _registers_of(self, tid: int, call: Syscall) -> dict[int, int]:
        """Returns sp and pc, and the registers that were read earlier if the thread has not moved since."""
        known = {CPU.sp: call.sp, CPU.pc: call.pc}
        given = CPU.from_pt_regs(self._registers.get(tid, b""))
        return given if known.items() <= given.items() else known


def _compare_sleeps(before: ThreadCopy, seen: ThreadCopy) -> None:
    """Corrects `seen.asleep_since` by whether the thread has woken since an earlier copy was made."""
    if seen.asleep_since is None:
        return
    if before.asleep_since is not None and before.task.switches == seen.task.switches:
        seen.asleep_since = min(seen.asleep_since, before.asleep_since)
    else:
        seen.asleep_since = max(seen.asleep_since, before.capture.time)


def _same_place(before: Syscall, after: Syscall | None) -> bool:
    """Whether a thread sleeps where it did. Arguments may differ, as after a condition's timeout."""
    return after is not None and (before.number, before.sp, before.pc) == (after.number, after.sp, after.pc)
