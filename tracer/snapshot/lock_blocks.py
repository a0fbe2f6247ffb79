"""Finds out whether a thread will release a Python Lock by itself.

Any thread may release a Lock, so a program may use one to signal, and not to exclude. A thread is in a
*block* of a lock if its own code is going to release it: it is inside `with lock:`, or between
`lock.acquire()` and `lock.release()` in one function. A release by another thread would break that code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from ..cpython import locks
from ..cpython.code_tables import handler_depth
from ..cpython.frames import PythonFrame, is_function
from ..cpython.layout import ABSENT
from ..cpython.loans import Sources
from ..cpython.references import References
from ..cpython.runtime import Runtime
from ..process.memory import Unreadable
from ..process.space import AddressSpace

_MAX_FRAMES = 64  # from the innermost, whose source is read
_MAX_LOOPS = 4  # between a `with` statement and the block around it
_SETUP_WITH = 143  # the opcode, to 3.10
_BYTECODE_BEFORE_NAMES = 24  # to 3.10, co_code lies so many bytes before co_varnames
_CALL_BYTES = 8  # of an instruction that calls __enter__, with its caches, at most


class LockBlocks:
    """Reads the blocks of one process's threads, for one snapshot."""

    def __init__(self, runtime: Runtime, space: AddressSpace) -> None:
        self._runtime, self._references = runtime, References(runtime)
        self._sources = Sources(space, runtime.interpreter.version[1])

    def entered(self, frames: Sequence[PythonFrame]) -> set[int]:
        """Returns the locks whose `with` blocks a thread is in, less those that a Condition has released."""
        found = {self._lock_of(manager) for frame in frames for manager in self._managers(frame)} - {0}
        return found and found - self._released(frames)

    def to_release(self, frames: Sequence[PythonFrame]) -> set[int]:
        """Returns the locks that these frames are going to release, if they have them.

        A signal's handler or a finalizer may run at the very edge of a block, so the edges count too.
        """
        found: list[int] = []
        for frame in frames[:_MAX_FRAMES]:
            source = self._sources.at(frame)
            by_hand = (*source.holds, *(source.names if source.borrows else ()))
            managers = [*self._managers(frame), *(self._references.variable(frame, name) for name in by_hand)]
            if is_function(frame.code, "threading.py", "__exit__"):
                managers.append(self._references.local(frame, "self"))
            found += map(self._lock_of, managers)
            found += [lock.address] if (lock := self.asked_for(frame)) else []
        return set(found)

    def enters_with(self, frame: PythonFrame) -> bool:
        """Whether a frame is taking a lock for a `with` statement."""
        if is_function(frame.code, "threading.py", "__enter__"):
            return True
        runtime, layout, at = self._runtime, self._runtime.layout, frame.instruction
        code = runtime.code_of(frame)
        with suppress(Unreadable):
            if layout.frame_blocks != ABSENT:
                at *= 2 if runtime.interpreter.version >= (3, 10) else 1  # it counts instructions there
                start = runtime.pointer(code + layout.code_local_names - _BYTECODE_BEFORE_NAMES)
                return runtime.objects.data(start)[at : at + 1] == bytes([_SETUP_WITH])
            # From 3.11, the block's exception handler begins right after the call, and keeps __exit__.
            table = runtime.objects.data(runtime.pointer(code + layout.code_handlers))
            before, *after = (handler_depth(table, each) for each in range(at, at + _CALL_BYTES + 1, 2))
            return max(after) > before
        return False

    def asked_for(self, frame: PythonFrame) -> locks.PythonLock | None:
        """Returns the lock that a frame is taking for a `with` statement, from its value stack alone."""
        if not self.enters_with(frame):
            return None
        if is_function(frame.code, "threading.py", "__enter__"):
            return self._lock(self._references.local(frame, "self"))
        runtime, kept = self._runtime, len(locks.kept_values(self._runtime, frame))
        # Above what the outer blocks keep are the iterators of loops, and then the lock or its __exit__.
        slots = locks.values(runtime, frame, kept + _MAX_LOOPS + 2)[kept:]
        candidates = (each for s in slots for each in (s, runtime.pointer(s + runtime.layout.function_self)))
        return next(filter(None, map(self._lock, candidates)), None)

    def acquires_by_hand(self, frame: PythonFrame) -> bool:
        """Whether a frame's line acquires a lock that its function releases further down."""
        return self._sources.at(frame).borrows

    def _managers(self, frame: PythonFrame) -> Iterator[int]:
        """Yields the objects of a frame's `with` blocks.

        A block keeps its object's __exit__ on the value stack: bound, or from 3.14 followed by the object.
        """
        runtime, layout, objects = self._runtime, self._runtime.layout, self._runtime.objects
        for slot, following in pairwise([*locks.kept_values(runtime, frame), 0]):
            kind = objects.type_name(slot)
            if kind == "builtin_function_or_method":
                if self._is_exit(slot + layout.function_method):
                    yield runtime.pointer(slot + layout.function_self)
            elif kind == "method_descriptor":
                if self._is_exit(slot + layout.descriptor_method):
                    yield following
            elif kind in ("method", "function"):  # only a Condition has its lock and a Python __exit__
                manager = runtime.pointer(slot + layout.function_self) if kind == "method" else following
                yield from self._references.only([manager], "Condition")

    def _is_exit(self, method: int) -> bool:
        runtime = self._runtime
        return runtime.objects.c_string(runtime.pointer(runtime.pointer(method))) == "__exit__"

    def _released(self, frames: Sequence[PythonFrame]) -> set[int]:
        waits = (frame for frame in frames if is_function(frame.code, "threading.py", "wait"))
        return {self._lock_of(self._references.local(frame, "self")) for frame in waits}

    def _lock_of(self, manager: int) -> int:
        """Returns the address of the sem_t or PyMutex of a Lock, an RLock or a Condition, or else 0."""
        return lock.address if (lock := self._lock(manager)) else 0

    def _lock(self, manager: int) -> locks.PythonLock | None:
        if self._references.is_a(manager, "Condition"):
            manager = self._references.attribute(manager, "_lock")
        lock = locks.as_lock(self._runtime, manager) if manager else None
        return lock if lock and lock.kind.traits.threading_object else None
