"""Works out which lock each sleeping thread waits for, and who holds it.

A holder is read from the lock where the lock records one, else taken from what the probes saw, else
inferred from the threads' stacks. Where two threads fit, none is named.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile, takewhile

from ...tracefile.events import ADDRESS_MASK
from ...tracefile.kinds import Kind
from ...tracefile.records import Hold, Wait
from ..binary.references import data_addresses
from ..cpython import locks
from ..cpython.objects import int32, words
from ..cpython.runtime import SUSPENDED, Gil, Runtime
from ..process import glibc
from ..process.memory import Memory
from ..process.space import AddressSpace
from ..stacks.primitives import FUTEX_PRIVATE, classify, in_libc_file, in_threading, libc_function
from ..stacks.unwind import NativeFrame
from . import stdlib_waits
from .lock_blocks import LockBlocks
from .threads import ThreadCopy

GONE = 0  # as a holder: a thread that has ended, and whose native id went with it

_SEARCHED_STACK_BYTES = 2048  # so much of a waiter's stack is searched for its lock object
_WAIT_ENTRY_REACH_BYTES = 4096  # a wait_entry lies within this of the stack pointer
_MAX_TID = 1 << 22
_IN_JOIN = (["join"], ["_wait_for_tstate_lock"])
_GUARD_RUNTIMES = ("libc.so", "libstdc++", "libc++")


class WaitResolver:
    """Finds the Wait of every thread in one snapshot that sleeps on a futex."""

    def __init__(
        self,
        threads: Sequence[ThreadCopy],
        memory: Memory,
        runtime: Runtime | None,
        gils: Sequence[Gil],
        holds: Mapping[int, Sequence[Hold]],
        space: AddressSpace,
    ) -> None:
        self.found: dict[int, Wait] = {}  # by tid
        self.variables: dict[int, str] = {}  # by tid, what its lock is called, where only memory tells
        self._threads = threads
        self._memory = memory
        self._runtime = runtime
        self._gils = gils
        self._by_native_id = {thread.task.ns_tid: thread for thread in threads}
        self._alive = set(self._by_native_id)
        self._blocks = LockBlocks(runtime, space) if runtime else None
        self._traced_holds: dict[int, list[tuple[int, Hold]]] = defaultdict(list)
        for thread in threads:
            for hold in holds.get(thread.task.tid, ()):
                self._traced_holds[hold.lock & ADDRESS_MASK].append((thread.task.ns_tid, hold))
        # By the lock's address, the native ids of the threads that are inside it.
        self._in_with: dict[int, set[int]] = defaultdict(set)
        self._in_section: dict[int, set[int]] = defaultdict(set)
        self._initializers: dict[object, set[int]] = {}
        self._lock_objects: dict[int, int] = {}  # by the address of a sem_t or a PyMutex

    def read(self) -> Iterator[None]:
        """Fills `found` and `variables`. Yields after each small piece of the work."""
        runtime = self._runtime
        sleepers = [thread for thread in self._threads if thread.futex is not None]
        for thread in sleepers:
            if thread.kind is None:
                thread.kind = classify(thread.capture, thread.top, runtime.interpreter if runtime else None)
                yield
        kinds = {thread.kind for thread in sleepers if thread.kind is not None}
        hidden = [thread for thread in self._threads if thread.is_hidden]
        any_in_cpython = any(map(_is_in_cpython, kinds)) or bool(hidden)
        any_initializer = any(kind.traits.initializer for kind in kinds)
        for thread in self._threads:
            if runtime and any_in_cpython:
                self._note_entered(thread, runtime)
            if any_initializer:
                _ = thread.unwound  # now, so that no one piece of the work unwinds them all
            yield
        for thread in sleepers:
            if wait := self._wait_of(thread):
                self.found[thread.task.tid] = wait
            yield
        for thread in hidden:
            if wait := self._hidden_wait(thread):
                self.found[thread.task.tid] = wait
            yield

    def _note_entered(self, thread: ThreadCopy, runtime: Runtime) -> None:
        """Notes the locks whose `with` blocks and critical sections a thread is in."""
        if thread.entered is None:
            thread.entered = self._blocks.entered(thread.capture.frames) if self._blocks else set()
        for address in thread.entered:
            self._in_with[address].add(thread.task.ns_tid)
        for state in thread.states:
            for mutex in runtime.section_mutexes(state):
                self._in_section[mutex].add(thread.task.ns_tid)

    def _wait_of(self, thread: ThreadCopy) -> Wait | None:
        futex, kind, frames = thread.futex, thread.kind, thread.capture.frames
        if futex is None or kind is None or thread.call is None:
            return None
        for gil in self._gils:
            if futex in gil.futexes:
                return Wait(gil.address, Kind.GIL, None if gil.holder == thread.task.ns_tid else gil.holder)
        if _is_in_cpython(kind) and self._runtime:
            wait = self._python_wait(thread, futex, kind, self._runtime)
        elif kind is Kind.MUTEX:
            wait = Wait(futex, kind, self._recorded_owner(thread, futex + glibc.MUTEX_OWNER_OFFSET))
        elif kind is Kind.RWLOCK:
            lock = glibc.rwlock_around(futex, thread.capture.futex_value)
            wait = Wait(lock, kind, self._recorded_owner(thread, lock + glibc.RWLOCK_WRITER_OFFSET))
        elif kind is Kind.GUARD:
            wait = _inferred(Wait(futex, kind), self._guard_initializers(thread, futex))
        elif kind is Kind.ONCE:
            wait = _inferred(Wait(futex, kind), self._once_runners(futex))
        else:  # a condition that is no known GIL's belongs to a program that embeds CPython
            wait = Wait(futex, Kind.IDLE if kind is Kind.GIL else kind)
        if wait.kind is Kind.IDLE and (joined := self._joined_thread(thread)) in self._alive:
            wait = replace(wait, holder=joined)
        elif wait.kind is Kind.IDLE and self._runtime and in_threading(frames)[:1] == ["_shutdown"]:
            joined, inferred = stdlib_waits.joined_at_exit(
                self._runtime, frames, self._alive - {thread.task.ns_tid}
            )
            wait = replace(wait, holder=joined, inferred=inferred)
        seen = self._traced_holds.get(wait.lock, [])
        if len(seen) == 1 and wait.kind is not Kind.IDLE and (not wait.holder or wait.inferred):
            holder, hold = seen[0]
            wait = Wait(wait.lock, hold.kind if wait.kind is Kind.FUTEX else wait.kind, holder)
        if wait.kind.traits.anyone_may_release and wait.holder_releases is None:
            wait = self._with_releasers(thread, wait)
        return replace(wait, timed=True) if thread.call.arguments[3] else wait

    def _hidden_wait(self, thread: ThreadCopy) -> Wait | None:
        """Returns the wait of a thread that sleeps in a `with` statement whose lock a known thread has."""
        frame = next((frame for frame in thread.capture.frames if frame.code), None)
        if not (frame and self._runtime and self._blocks and (lock := self._blocks.asked_for(frame))):
            return None
        if lock.owner:
            wait = Wait(lock.address, lock.kind, self._runtime.native_id(lock.owner) or GONE)
        else:
            wait = _inferred(Wait(lock.address, lock.kind), self._in_with.get(lock.address, ()))
        return None if wait.holder is None else _owned(wait)

    def _with_releasers(self, waiter: ThreadCopy, wait: Wait) -> Wait:
        """Returns the wait with whether its holder and its waiter will release the lock themselves."""
        blocks, frames = self._blocks, [frame for frame in waiter.capture.frames if frame.code]
        if not (blocks and frames and wait.kind.traits.threading_object):
            return wait
        by_with = waiter.once(LockBlocks.enters_with, lambda: blocks.enters_with(frames[0]))
        holder = self._by_native_id.get(wait.holder or GONE)
        in_block = holder is not None and wait.lock in (holder.entered or ())
        if holder and not in_block:
            # The frame that asks for the lock again has one release, which can't count for both acquires.
            asking = 1 + (in_threading(frames)[:1] == ["__enter__"])
            own = frames[asking:] if holder is waiter else holder.capture.frames
            key = LockBlocks.to_release, len(own)
            in_block = wait.lock in holder.once(key, lambda: blocks.to_release(own))
        return replace(
            wait, holder_releases=in_block, waiter_releases=by_with or blocks.acquires_by_hand(frames[0])
        )

    def _joined_thread(self, thread: ThreadCopy) -> int | None:
        if (runtime := self._runtime) and in_threading(thread.capture.frames)[:1] in _IN_JOIN:
            return stdlib_waits.joined_thread(runtime, thread.capture.frames)
        known = next(filter(None, map(libc_function, thread.top)), None)
        if not (known and "join" in known.name and thread.futex):
            return None
        return glibc.thread_around(self._memory, thread.futex, runtime.interpreter.libc if runtime else None)

    def _recorded_owner(self, waiter: ThreadCopy, address: int) -> int | None:
        """Returns the native id that a glibc lock stores at this address, if it can be believed."""
        owner = int32(self._memory.read_upto(address, 4), 0)
        # A lock that is shared with other processes may be held by a thread of theirs.
        private = (waiter.capture.futex_op or 0) & FUTEX_PRIVATE
        return owner if owner in self._alive or (private and 0 < owner < _MAX_TID) else None

    def _python_wait(self, thread: ThreadCopy, futex: int, kind: Kind, runtime: Runtime) -> Wait:
        """Returns the Wait of a thread that sleeps on one of CPython's semaphores."""
        capture, address = thread.capture, futex
        if (
            runtime.interpreter.version >= (3, 13)
            and 0 <= futex - capture.stack_start < _WAIT_ENTRY_REACH_BYTES
        ):
            address, is_mutex = locks.parked_on(runtime, futex)
            if not is_mutex:
                in_own_state = any(
                    0 <= address - state < runtime.layout.tstate_frame for state in thread.states
                )
                stopped = in_own_state and int32(self._memory.read_upto(address, 4), 0) in SUSPENDED
                if stopped or kind is Kind.WORLD:
                    return Wait(runtime.interpreter.runtime, Kind.WORLD)
                return Wait(address, Kind.IDLE if kind is Kind.PY_MUTEX else kind)
            # A stripped build's stack doesn't tell, but before 3.15 no PyThread lock parks.
            if kind is Kind.WORLD or (kind is Kind.PY_THREAD and runtime.interpreter.version < (3, 15)):
                kind = Kind.PY_MUTEX
        frame = next((frame for frame in capture.frames if frame.code), None)
        if frame and (importing := stdlib_waits.import_lock(runtime, frame)):
            self.variables[thread.task.tid] = f"import lock of {importing.module}"
            return _owned(Wait(address, Kind.PY_LOCK, importing.importer))
        known = thread.lock_object or self._lock_objects.get(address, 0)
        lock = locks.lock_at(runtime, known, address)
        if lock is None and thread.lock_object != 0:
            lock = locks.find_lock(runtime, address, frame, capture.stack[:_SEARCHED_STACK_BYTES])
        lock = lock or locks.PythonLock(address, kind)
        thread.lock_object = self._lock_objects[address] = lock.object
        if lock.owner:
            return _owned(Wait(address, lock.kind, runtime.native_id(lock.owner) or GONE))
        if holders := self._in_section.get(address):
            return _owned(Wait(address, lock.kind, min(holders) if len(holders) == 1 else None))
        if lock.kind is Kind.PY_MUTEX and address % 8 == 0:
            # A _PyRecursiveMutex, such as the import lock, is a PyMutex and then its owner's pthread_t.
            owner = runtime.native_id(runtime.pointer(address + 8))
            return _inferred(Wait(address, lock.kind), self._alive.intersection([owner]))
        return _inferred(Wait(address, lock.kind), self._in_with.get(address, ()))

    def _guard_initializers(self, waiter: ThreadCopy, guard: int) -> set[int]:
        """Returns the threads that are in a function which tests this guard, and don't wait for it there."""
        callers = _past_runtime(waiter.top)
        if not callers or (module := callers[0].module) is None:
            return set()
        if (key := (guard, module, callers[0].function)) in self._initializers:
            return self._initializers[key]
        tests: dict[range | None, bool] = {None: False}
        found = self._initializers[key] = set()
        for thread in self._threads:
            frames = thread.unwound.frames
            for frame in _past_runtime(frames)[1:] if thread.futex == guard else frames:
                if frame.module is not module:
                    continue
                if frame.function not in tests:
                    # The static of an inline function is tested wherever that was inlined: by its
                    # address, or through the GOT.
                    tests[frame.function] = frame.function == callers[0].function or any(
                        module.bias + address == guard or self._points_to(module.bias + address, guard)
                        for address in set(data_addresses(module.binary, frame.address))
                        if module.start <= module.bias + address < module.end
                    )
                if tests[frame.function]:
                    found.add(thread.task.ns_tid)
        return found

    def _points_to(self, slot: int, target: int) -> bool:
        return words(self._memory.read_upto(slot, 8)) == (target,)

    def _once_runners(self, control: int) -> set[int]:
        """Returns the threads that run the initializer of this pthread_once_t.

        pthread_once keeps the control's address in its frame, for the cleanup handler.
        """
        if control in self._initializers:
            return self._initializers[control]
        found = self._initializers[control] = set()
        for thread in self._threads:
            frames, stack = thread.unwound.frames, thread.capture.stack
            calls = [f for f in frames if (known := libc_function(f)) and known.kind is Kind.ONCE]
            waiting = [*takewhile(in_libc_file, frames)] if thread.futex == control else []
            for frame in (call for call in calls if call not in waiting):
                if control in words(stack[frame.sp - frames[0].sp : frame.cfa - frames[0].sp]):
                    found.add(thread.task.ns_tid)
        return found


def _is_in_cpython(kind: Kind) -> bool:
    """Whether a thread that waits for this kind sleeps on one of CPython's semaphores."""
    return kind.traits.cpython or kind is Kind.WORLD


def _past_runtime(frames: Iterable[NativeFrame]) -> list[NativeFrame]:
    """Returns the frames from the caller of __cxa_guard_acquire outwards, wherever that was linked in."""

    def in_runtime(frame: NativeFrame) -> bool:
        if frame.module is None:
            return False
        binary = frame.module.binary
        if (binary.soname or "").startswith(_GUARD_RUNTIMES):
            return True
        symbol = binary.symbol_at(frame.address)
        return symbol is not None and symbol.name == "__cxa_guard_acquire"

    return list(dropwhile(in_runtime, frames))


def _owned(wait: Wait) -> Wait:
    """Returns the wait for a lock that only its holder will release, and so is no signal."""
    return replace(wait, holder_releases=True, waiter_releases=True)


def _inferred(wait: Wait, candidates: Collection[int]) -> Wait:
    """Returns the wait with an inferred holder if there is just one candidate, and else unchanged."""
    return Wait(wait.lock, wait.kind, min(candidates), inferred=True) if len(candidates) == 1 else wait
