"""Works out who holds one of multiprocessing's locks, from the SemLock that each process has for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ....tracefile.records import Need, Releaser
from ....tracefile.resources import Resource, Scope
from ...cpython.frames import is_function
from ...cpython.references import References
from ...cpython.runtime import Runtime
from ...cpython.semaphores import SemLock, find_semlock, semlock_at
from ...process.memory import Unreadable
from ...process.view import ProcessView, Schedule
from ..threads import ThreadCopy
from .holders import Holders
from .waiter import Surroundings

_MAX_SEARCHED_STACKS = 32  # in each process


class _Survey(NamedTuple):
    """What the processes that map a lock say of it."""

    semlocks: dict[int, SemLock]  # by pid
    unknown: list[int]  # the pids of those that may hold it, though no count says so


class SharedLock:
    """One lock, during one snapshot of a process that waits for it."""

    def __init__(
        self, process: Surroundings, mappers: Holders, semaphores: Mapping[int, int], semlock: int
    ) -> None:
        """`semaphores` has the address of its sem_t by pid. `semlock` is that of the waiter's object."""
        self._process, self._mappers = process, mappers
        self._semaphores, self._semlock = semaphores, semlock
        key = SharedLock, tuple(semaphores.items())
        self._survey = process.job.shared(key, self._read_all)
        # The survey may be older than this snapshot, and the lock may have changed hands since.
        takers = [pid for pid, each in self._survey.semlocks.items() if each.taken > 0]
        self._holders = [self._holder(pid) for pid in takers]

    def need(self, name: str, waiter: ThreadCopy) -> Need:
        """Returns the need of a thread that waits for the lock."""
        pid, mappers = self._process.view.pid, self._mappers
        anyone = mappers.need(Resource.SHARED_LOCK, name, pid, inferred=True)
        if any(each.taken < 0 for each in self._survey.semlocks.values()):
            # One process has released what another took, so the program uses it as a signal.
            return mappers.need(Resource.SHARED_SIGNAL, name, pid)
        if not self._holders:
            releasers = tuple(map(Releaser, self._survey.unknown))
            return replace(anyone, releasers=releasers, inferred=bool(releasers) or mappers.unsure)
        # There are several after a bare os.fork, which copies the count of a lock that is held.
        holder = self._holders[0] if len(self._holders) == 1 else None
        if holder is None:
            return anyone
        if holder == Releaser(pid, waiter.task.tid) and len(mappers.pids) > 1 and not _enters_block(waiter):
            return anyone  # to acquire a lock twice is a way to wait until another process releases it
        return Need(Resource.SHARED_LOCK, name, Scope.NOBODY, (holder,), inferred=not holder.tid)

    @contextmanager
    def _opened(self, pid: int) -> Iterator[tuple[ProcessView, Runtime]]:
        """Gives a process's view and runtime, or raises Unreadable."""
        process = self._process
        if pid == process.view.pid and process.runtime:
            yield process.view, process.runtime
            return
        member = process.job.members().get(pid)
        if member is None or member.interpreter is None:
            raise Unreadable(f"Process {pid} runs no Python that is known.")
        with member.view.open_memory() as memory:
            yield member.view, Runtime(memory, member.interpreter)

    def _read(self, pid: int, address: int) -> SemLock | None:
        """Returns a process's SemLock, which is searched for if it is not at this address."""
        try:
            with self._opened(pid) as (_, runtime):
                if known := semlock_at(runtime, address, self._semaphores[pid]):
                    return known
                states = [state for states in runtime.thread_states().values() for state in states]
                # The main thread's state is the oldest, and comes last.
                stacks = (runtime.frames(state)[0] for state in states[::-1][:_MAX_SEARCHED_STACKS])
                frames = (frame for stack in stacks for frame in stack)
                found = find_semlock(References(runtime), self._semaphores[pid], frames)
                return found[1] if found else None
        except Unreadable:
            return None

    def _read_all(self) -> _Survey:
        # A fork has its object at the same address as its parent.
        found = {pid: each for pid in self._semaphores if (each := self._read(pid, self._semlock))}
        if any(each.taken for each in found.values()):
            return _Survey(found, [])
        # A process counts a lock only once its thread has the GIL again, and we read one process after
        # another. So a count of 0 is believed only of a process that slept while all were read once more.
        before = {pid: self._sleep(pid) for pid in found}
        again = {pid: each for pid, old in found.items() if (each := self._read(pid, old.address))}
        is_taken = self._process.memory.read_upto(self._semaphores[self._process.view.pid], 4) == bytes(4)
        asleep = {pid for pid in again if is_taken and before[pid] and before[pid] == self._sleep(pid)}
        return _Survey(again, [pid for pid in self._mappers.pids if pid not in asleep])

    def _sleep(self, pid: int) -> dict[int, Schedule] | None:
        """Returns the scheduler's counts for a process's Python threads, unless one of them wants to run."""
        try:
            with self._opened(pid) as (view, runtime):
                gils, states, counts = runtime.gils(), runtime.thread_states(), {}
                if any(runtime.is_suspended(state) for own in states.values() for state in own):
                    return None
                for tid in view.thread_ids():
                    if (status := view.thread_status(tid)) and status.ns_tid in states:
                        schedule, call = view.schedule(tid), view.syscall(tid)
                        if schedule is None or call is None or call.number < 0:
                            return None
                        if any(call.arguments[0] in gil.futexes for gil in gils):
                            return None
                        counts[tid] = schedule
                return counts
        except Unreadable:
            return None

    def _holder(self, pid: int) -> Releaser | None:
        """Returns the thread of this process that holds the lock now, or the process if that has ended."""
        try:
            with self._opened(pid) as (view, runtime):
                semlock = semlock_at(runtime, self._survey.semlocks[pid].address, self._semaphores[pid])
                if semlock is None or semlock.taken <= 0:
                    return None
                native_id, tids = runtime.native_id(semlock.last_taker), view.thread_ids()
                # Outside a container, the native id is the tid.
                for tid in sorted(tids, key=lambda tid: tid != native_id) if native_id else ():
                    if (status := view.thread_status(tid)) and status.ns_tid == native_id:
                        return Releaser(pid, tid)
                return Releaser(pid)
        except Unreadable:
            return None


def _enters_block(thread: ThreadCopy) -> bool:
    """Whether the thread waits at the start of a `with` block."""
    code = next((frame.code for frame in thread.capture.frames if frame.code), None)
    return is_function(code, "synchronize.py", "__enter__")
