"""Puts the threads, their waits and their stacks together as a Snapshot."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ...tracefile.events import ADDRESS_MASK, Kind
from ...tracefile.recording import Sink
from ...tracefile.records import GilState, Hold, LockName, Snapshot, Thread, ThreadState, Wait
from .. import stacks as merging
from ..cpython.interpreter import Interpreter
from ..cpython.runtime import Gil, Runtime
from ..native.cpu import CPU
from ..native.memory import Memory, Unreadable
from ..native.space import AddressSpace
from .observe import Observation, Observer
from .waits import Waits

_UNNAMED = (Kind.GIL, Kind.IDLE, Kind.WORLD)


@dataclass(frozen=True, slots=True)
class Target:
    process: int  # its Process id
    pid: int
    space: AddressSpace  # the caller keeps it up to date
    interpreter: Interpreter | None
    thread_id: Callable[[int, int], int]  # gives the Thread id for a tid and an ns_tid


@dataclass(frozen=True, slots=True)
class Taken:
    snapshot: Snapshot
    threads: tuple[Thread, ...]  # with their present names; the caller adds them to the sink
    switch_interval: int | None  # None where there is no GIL


def take_snapshot(
    target: Target,
    sink: Sink,
    *,
    registers: Mapping[int, bytes] | None = None,
    holds: Mapping[int, Sequence[Hold]] | None = None,
    stacks: Collection[int] | None = None,
) -> Taken | None:
    """Adds a Snapshot to the sink, with its Sites and LockNames. None if the process can't be read.

    `registers` has the threads' struct pt_regs, and `holds` the locks that the probes saw them take.
    `stacks` limits the Sites, which are most of the cost, to some threads or to none. All go by tid.
    """
    try:
        memory = Memory(target.pid)
    except Unreadable:
        return None
    with memory:
        now = time.monotonic_ns()
        runtime = Runtime(memory, target.interpreter) if target.interpreter else None
        threads = Observer(target.space, memory, runtime, registers or {}).observe_all()
        gils = runtime.gils() if runtime else []
        finalizing = runtime is not None and runtime.finalizing
        names = runtime.thread_names() if runtime else {}
        reader = Waits(threads, memory, runtime, gils, holds or {})
        waits = list(map(reader.of, threads))
    if not threads:
        return None

    locks = [wait for wait in waits if wait and wait.kind not in _UNNAMED]
    for address in {wait.lock for wait in locks}:
        if name := target.space.name_static(address):
            sink.add(LockName(target.process, address, name))
    records, states = [], []
    for thread, wait in zip(threads, waits, strict=True):
        task, call = thread.task, thread.call
        id_ = target.thread_id(task.tid, task.ns_tid)
        name, variable = names.get(task.ns_tid), reader.variables.get(task.tid)
        records.append(
            Thread(id_, target.process, task.tid, task.ns_tid, task.name, name, bool(thread.states))
        )
        states.append(
            ThreadState(
                thread=id_,
                state=_state(thread, wait, finalizing),
                site=_add_site(thread, wait, variable, target, sink)
                if stacks is None or task.tid in stacks
                else 0,
                syscall=CPU.syscall_name(call.number) if call and call.number >= 0 else None,
                waits_for=wait if wait and (wait.kind is not Kind.IDLE or wait.holder) else None,
                holds=_holds(task.ns_tid, (holds or {}).get(task.tid, ()), gils, locks),
                cpu_time=thread.cpu_time,
                switches=task.switches,
            )
        )
    gil_states = tuple(GilState(gil.address, gil.holder, gil.switch_number) for gil in gils)
    snapshot = Snapshot(target.process, now, tuple(states), gil_states, finalizing)
    sink.add(snapshot)
    return Taken(snapshot, tuple(records), (gils[0].interval or None) if gils else None)


def _state(thread: Observation, wait: Wait | None, finalizing: bool) -> str:
    call = thread.call
    if thread.task.state in "Tt":
        return "stopped"
    if wait:
        return "idle" if wait.kind is Kind.IDLE else "waiting"
    if call is None or call.number < 0:
        return "running"
    # PyThread_hang_thread calls pause(), which on arm64 is a ppoll of nothing.
    name = CPU.syscall_name(call.number)
    paused = name == "pause" or (name == "ppoll" and not any(call.arguments[:3]))
    return "parked" if finalizing and paused and not thread.states else "syscall"


def _holds(thread: int, seen: Sequence[Hold], gils: list[Gil], waits: list[Wait]) -> tuple[Hold, ...]:
    found = {gil.address: Hold(gil.address, Kind.GIL) for gil in gils if gil.holder == thread}
    found |= {wait.lock: Hold(wait.lock, wait.kind) for wait in waits if wait.holder == thread}
    found |= {hold.lock & ADDRESS_MASK: hold for hold in seen if hold.kind is not Kind.GIL}
    return tuple(found.values())


def _add_site(
    thread: Observation, wait: Wait | None, variable: str | None, target: Target, sink: Sink
) -> int:
    natives, cut = thread.unwound
    primitive = wait.kind if wait else Kind.NONE
    site = merging.merge(thread.capture, natives, cut, primitive, target.space, target.interpreter)
    if not site.frames:
        return 0
    site = replace(site, variable=variable or site.variable)
    digest = hashlib.blake2b(ascii(site).encode(), digest_size=8).digest()
    site = replace(site, id=int.from_bytes(digest, "little") >> 1 or 1)
    sink.add(site)
    return site.id
