"""Puts the threads, their waits and their stacks together as a Snapshot."""

from __future__ import annotations

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from ...tracefile.events import ADDRESS_MASK
from ...tracefile.kinds import Kind
from ...tracefile.recording import Sink
from ...tracefile.records import (
    Frame,
    GilState,
    Hold,
    LockName,
    Need,
    Process,
    Site,
    Snapshot,
    Thread,
    ThreadState,
    Wait,
)
from ...tracefile.resources import Purpose, Resource
from ..binary.cpu import CPU
from ..cpython.interpreter import Interpreter
from ..cpython.runtime import Gil, Runtime, read_limit_for
from ..process.memory import Memory, Unreadable
from ..process.view import ProcessView
from ..stacks import merge as merging
from .motion import Stay, note_motion, stay_of, still_ns
from .resources import needs_of
from .resources.calls import is_timed
from .resources.waiter import JobView, Surroundings, Waiter
from .roles import rank_of, role_of
from .threads import ThreadCopy, ThreadReader
from .waits import WaitResolver

_MAX_THREADS_WITH_RUNTIME_LINES = 500


@dataclass(frozen=True, slots=True, kw_only=True)
class SnapshotTarget:
    """A process to take snapshots of, and how the trace numbers it and its threads."""

    process: int  # its Process id
    view: ProcessView
    interpreter: Interpreter | None
    thread_id: Callable[[int, int], int]  # gives the Thread id for a tid and an ns_tid
    last_seen: dict[int, ThreadCopy] = field(default_factory=dict)  # kept from one snapshot to the next
    job: JobView = field(default_factory=JobView)


@dataclass(frozen=True, slots=True)
class SnapshotResult:
    """A snapshot, and what else was learned while it was taken."""

    snapshot: Snapshot
    threads: tuple[Thread, ...]  # with their present names; the caller adds them to the sink
    switch_interval: int | None  # None where there is no GIL
    stays: dict[int, Stay]  # of its working Python threads, by tid
    role: str | None = None
    rank: int | None = None  # as os.environ has it now

    def describe(self, process: Process) -> Process:
        """Returns the process's record with what the snapshot learned of it."""
        return replace(
            process,
            switch_interval=self.switch_interval or process.switch_interval,
            role=self.role or process.role,
            rank=process.rank if self.rank is None else self.rank,
        )


def take_snapshot(
    target: SnapshotTarget,
    sink: Sink,
    *,
    holds: Mapping[int, Sequence[Hold]] | None = None,
    stacks: Collection[int] | None = None,
) -> SnapshotResult | None:
    """Adds a Snapshot to the sink, with its Sites and LockNames. Returns None for an unreadable process.

    `holds` has the locks that the probes saw each thread take. `stacks` limits the Sites, which are most of
    the cost, to some threads or to none. Both go by tid.
    """
    builder = SnapshotBuilder(target)
    for _ in builder.read(holds or {}):
        pass
    for _ in builder.name_stacks([tid for tid in builder.states if stacks is None or tid in stacks]):
        pass
    return builder.finish(sink)


class SnapshotBuilder:
    """Takes one snapshot. Its generators yield after each small piece of work, so a caller can pause.

    Run `read` to its end, then as much of `name_stacks` as is wanted, and then call `finish`.
    """

    def __init__(self, target: SnapshotTarget, *, with_names: bool = True) -> None:
        """Without `with_names`, it saves the cost of the threads' names and the process's role and rank."""
        self._with_names = with_names
        self.states: dict[int, ThreadState] = {}  # by tid
        self.sites: dict[int, Site] = {}
        self.time = time.monotonic_ns()
        self.finalizing = False
        self._target = target
        self._forked, self._caught_signals = target.view.is_forked(), target.view.caught_signals()
        self._threads: dict[int, ThreadCopy] = {}
        self._records: list[Thread] = []
        self._lock_names: dict[int, str | None] = {}
        self._gils: list[Gil] = []
        self._waits: dict[int, Wait] = {}
        self._needs: dict[int, tuple[Need, ...]] = {}
        self._variables: dict[int, str] = {}
        self._role: str | None = None
        self._rank: int | None = None
        self._shared_sites: dict[object, Site] = {}

    def read(self, holds: Mapping[int, Sequence[Hold]]) -> Iterator[None]:
        """Finds each thread's state, wait and holds. `states` stays empty if the process can't be read."""
        target, view, ids = self._target, self._target.view, {}
        try:
            memory = view.open_memory()
        except Unreadable:
            return
        with memory:
            runtime = _open_runtime(view, memory, target.interpreter) if target.interpreter else None
            reader = ThreadReader(view, memory, runtime, target.last_seen)
            for seen in reader.read_all():
                ids[seen.task.tid] = target.thread_id(seen.task.tid, seen.task.ns_tid)
                yield
            yield from reader.sample_running()
            threads = reader.threads
            if runtime:
                self._gils, self.finalizing = runtime.gils(), runtime.finalizing
            waits = WaitResolver(threads, memory, runtime, self._gils, holds, view.space)
            yield from waits.read()
            if runtime and self._with_names:
                yield from _name_threads(threads, runtime)
            process = Surroundings(view=view, memory=memory, runtime=runtime, threads=threads, job=target.job)
            if runtime and self._with_names and (main := target.last_seen.get(view.pid)):
                self._role = role_of(process.references, main.capture.frames)
                self._rank = rank_of(process.references)
            for thread in threads:
                waiter = Waiter(process, thread, waits.found.get(thread.task.tid))
                needs = self._needs[thread.task.tid] = needs_of(waiter)
                note_motion(waiter, needs, self._gils)
                yield
        self._threads = {thread.task.tid: thread for thread in threads}
        self._waits, self._variables = waits.found, waits.variables
        yield from self._add_states(ids, holds)

    def _add_states(self, ids: Mapping[int, int], holds: Mapping[int, Sequence[Hold]]) -> Iterator[None]:
        held: dict[int | None, dict[int, Hold]] = defaultdict(dict)  # by native id and address
        for gil in self._gils:
            held[gil.holder][gil.address] = Hold(gil.address, Kind.GIL)
        for each in self._waits.values():
            if not each.kind.traits.named_by_kind:
                held[each.holder][each.lock] = Hold(each.lock, each.kind)
                if each.lock not in self._lock_names:
                    self._lock_names[each.lock] = self._target.view.space.name_static(each.lock)
        for tid, thread in self._threads.items():
            task, call, wait = thread.task, thread.call, self._waits.get(tid)
            seen = {
                hold.lock & ADDRESS_MASK: hold for hold in holds.get(tid, ()) if hold.kind is not Kind.GIL
            }
            if wait and wait.holder not in (None, task.ns_tid):
                seen.pop(wait.lock, None)  # a waiter for an import takes a Lock once, to sleep on it next
            # A thread that stops the world wakes every millisecond, but it never gives up.
            stops_world = any(need.resource is Resource.WORLD_STOP for need in self._needs[tid])
            is_main = thread.states and tid == self._target.view.pid  # with or without `threading`
            self._records.append(
                Thread(
                    id=ids[tid],
                    process=self._target.process,
                    tid=tid,
                    ns_tid=task.ns_tid,
                    native_name=task.name,
                    name=thread.name or ("MainThread" if is_main else None),
                    python=bool(thread.states),
                )
            )
            self.states[tid] = ThreadState(
                thread=ids[tid],
                state=_state(thread, wait, self.finalizing),
                syscall=CPU.syscall_name(call.number) if call and call.number >= 0 else None,
                waits_for=wait if wait and (wait.kind is not Kind.IDLE or wait.holder) else None,
                holds=tuple((held.get(task.ns_tid, {}) | seen).values()),
                cpu_time=thread.cpu_time,
                # A hidden thread has not moved only while it asks for the same lock, and uses no CPU.
                switches=thread.cpu_time if thread.is_hidden and wait else task.switches,
                needs=self._needs[tid],
                purpose=thread.purpose,
                still_ns=still_ns(thread, self.time),
                timed=is_timed(thread) and not stops_world,
                asleep_ns=max(0, self.time - (thread.asleep_since or self.time)),
                daemon=thread.daemon and tid != self._target.view.pid,
            )
            yield

    def stays(self) -> dict[int, Stay]:
        """Returns, by tid, for how long each working Python thread has been where it is."""
        kinds = {tid: wait.kind for tid, wait in self._waits.items()}
        found = {tid: stay_of(thread, kinds.get(tid), self.time) for tid, thread in self._threads.items()}
        return {tid: stay for tid, stay in found.items() if stay}

    def by_interest(self) -> list[int]:
        """Returns the tids, with those first whose stacks a finding would show.

        First come the threads that others wait for, as all those of a deadlock are. Then come the main
        thread, the running ones, the waiters (the shortest queues first), and the idle ones.
        """
        waits = [state.waits_for for state in self.states.values() if state.waits_for]
        awaited = {wait.holder for wait in waits} | {gil.holder for gil in self._gils}
        queues = Counter(wait.lock for wait in waits)

        def rank(tid: int) -> tuple[bool, bool, bool, int]:
            state, is_awaited = self.states[tid], self._threads[tid].task.ns_tid in awaited
            queue = queues[state.waits_for.lock] if state.waits_for else len(self.states)
            return not is_awaited, tid != self._target.view.pid, state.state != "running", queue

        return sorted(self.states, key=rank)

    def was_named(self, tid: int) -> bool:
        """Whether the thread still has the stack that an earlier snapshot named."""
        return self._threads[tid].site is not None

    def name_stacks(self, tids: Iterable[int]) -> Iterator[None]:
        """Gives these threads their Sites, and yields after each."""
        for tid in tids:
            thread, wait = self._threads[tid], self._waits.get(tid)
            purpose = wait.kind if wait else Kind.NONE, self._variables.get(tid)
            if thread.site is None or thread.site_of != purpose:
                thread.site, thread.site_of = self._site(thread, *purpose), purpose
            if thread.site.frames:
                self.sites[thread.site.id] = thread.site
                self.states[tid] = replace(self.states[tid], site=thread.site.id)
            yield

    def _site(self, thread: ThreadCopy, primitive: Kind, variable: str | None) -> Site:
        """Returns the Site of a thread. Threads with the same frames share one, which is named once."""
        capture, target = thread.capture, self._target
        natives, cut, start = thread.unwound.frames, thread.unwound.cut, capture.stack_start
        size = natives[-1].cfa - natives[0].sp if natives else 0
        key = (
            id(natives),  # alike stacks share the list, and the threads keep it alive
            # Of a Python frame's address, only its place among the native frames matters.
            tuple(
                (code, instruction, entry, at - start if 0 <= at - start < size else None)
                for code, instruction, at, entry in capture.frames
            ),
            *(capture.cut, primitive, variable),
        )
        if key not in self._shared_sites:
            placed = thread.unwound.placed_at(start)
            is_small = len(self._threads) <= _MAX_THREADS_WITH_RUNTIME_LINES
            space = target.view.space
            site = merging.merge(
                capture, placed, cut, primitive, space, target.interpreter, with_runtime_lines=is_small
            )
            self._shared_sites[key] = with_id(replace(site, variable=variable or site.variable))
        return self._shared_sites[key]

    def snapshot(self) -> Snapshot:
        """Returns the snapshot as far as it has been taken."""
        gils = tuple(GilState(gil.address, gil.holder, gil.switch_number) for gil in self._gils)
        return Snapshot(
            process=self._target.process,
            time=self.time,
            threads=tuple(self.states.values()),
            gils=gils,
            finalizing=self.finalizing,
            forked=self._forked,
            caught_signals=self._caught_signals,
            frozen=self._target.view.is_frozen,
            hides_calls=any(thread.is_hidden for thread in self._threads.values()),
        )

    def finish(self, sink: Sink) -> SnapshotResult | None:
        """Adds the Snapshot to the sink, with its Sites and LockNames. None if no thread could be read."""
        if not self.states:
            return None
        process, gils = self._target.process, self._gils
        for address, name in self._lock_names.items():
            if name:
                sink.add(LockName(process, address, name))
        for site in self.sites.values():
            sink.add(site)
        snapshot = self.snapshot()
        sink.add(snapshot)
        return SnapshotResult(
            snapshot=snapshot,
            threads=tuple(self._records),
            switch_interval=(gils[0].interval or None) if gils else None,
            role=self._role,
            rank=self._rank,
            stays=self.stays(),
        )


def _open_runtime(view: ProcessView, memory: Memory, interpreter: Interpreter) -> Runtime:
    main, read_limit = view.thread_status(view.pid), read_limit_for(len(view.thread_ids()))
    return Runtime(memory, interpreter, read_limit, main_thread=main.ns_tid if main else None)


def _name_threads(threads: Sequence[ThreadCopy], runtime: Runtime) -> Iterator[None]:
    unnamed = {thread.task.ns_tid: thread for thread in threads if not thread.named}
    for native_id, address in runtime.thread_objects() if unnamed else ():
        if (thread := unnamed.get(native_id)) and (name := runtime.thread_name(address)) is not None:
            thread.name, thread.daemon = name, runtime.is_daemon(address)
        yield
    for thread in unnamed.values():
        thread.named = True


def _state(thread: ThreadCopy, wait: Wait | None, finalizing: bool) -> str:
    call = thread.call
    if thread.task.state in "Tt":
        return "stopped"
    if call and call.number >= 0 and finalizing and not thread.states:
        # PyThread_hang_thread calls pause(), which on arm64 is a ppoll of nothing.
        name = CPU.syscall_name(call.number)
        if name == "pause" or (name == "ppoll" and not any(call.arguments[:3])):
            return "parked"
    is_native = not thread.states and thread.task.tid != thread.task.pid
    if call and is_native and thread.purpose is not Purpose.WORKING:
        return "idle"
    if wait:
        return "idle" if wait.kind is Kind.IDLE else "waiting"
    return "running" if call is None or (call.number < 0 and not thread.is_hidden) else "syscall"


def with_id(site: Site) -> Site:
    """Returns the site with a hash of its contents as its id."""
    text = "".join([ascii(replace(site, frames=())), *map(_frame_text, site.frames)])
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return replace(site, id=int.from_bytes(digest, "little") >> 1 or 1)


@lru_cache(maxsize=16384)
def _frame_text(frame: Frame) -> str:
    return ascii(frame)
