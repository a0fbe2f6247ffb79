"""Waits in a stop-the-world pause of a free-threaded build.

One thread, the *stopper*, takes a mutex and waits until no other thread is attached to the interpreter.
The others are suspended until it is done. Each interpreter has such a pause, and the runtime has one for
all of them, which a fork and the exit use.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....tracefile.kinds import Kind
from ....tracefile.records import Need, Releaser
from ....tracefile.resources import Resource, Scope
from ...cpython.objects import word
from ...cpython.runtime import Runtime
from ..threads import ThreadCopy
from .waiter import Surroundings, Waiter

# struct _stoptheworld_state: the bytes mutex, requested, world_stopped and is_global, and later requester.
_REQUESTED, _STOPPED, _REQUESTER, _STATE_BYTES = 1, 2, 16, 24
# The runtime's has moved between patch releases, so it is looked for by its contents while it is in use.
_GLOBAL_PAUSE = re.compile(rb"[\1\3]\x01[\0\1]\x01")
_SEARCHED_RUNTIME_BYTES = 16 << 10
_MAX_NAMES = 4
_NAME = "a stop-the-world pause"


class _Pause(NamedTuple):
    mutex: int  # its address
    interpreter: int | None  # None for all of them
    stopper: ThreadCopy | None
    stopped: bool  # all other threads have stopped


def find(waiter: Waiter) -> Sequence[Need] | None:
    """Returns the need of a thread that is stopping the world, or that waits for it to start again."""
    process, thread, lock = waiter.process, waiter.thread, waiter.lock
    runtime = process.runtime
    if runtime is None or not runtime.interpreter.free_threaded:
        return None
    for pause in process.once(_pauses, lambda: list(_pauses(process, runtime))):
        if pause.stopper is thread:
            blocker = None if pause.stopped else _blocker(process, runtime, pause)
            return (_need(Resource.WORLD_STOP, process, blocker),) if blocker else None
        at_mutex = lock is not None and lock.lock == pause.mutex
        suspended = lock is not None and lock.kind is Kind.WORLD and _states_in(runtime, pause, thread)
        if pause.stopper and (at_mutex or suspended):
            return (_need(Resource.WORLD_START, process, pause.stopper),)
        if at_mutex:
            # The mutex was handed to a thread that has yet to attach again. Once finalization has begun, a
            # thread that tries is ended or parked for good, with the mutex.
            scope = Scope.NOBODY if runtime.finalizing else Scope.PYTHON_THREADS
            ended = runtime.ended_thread_names()[:_MAX_NAMES] if runtime.finalizing else []
            name = f"{_NAME} by {' or '.join(ended)}" if ended else _NAME
            return (Need(Resource.WORLD_START, name, scope, inferred=True),)
    return None


def _need(resource: Resource, process: Surroundings, releaser: ThreadCopy) -> Need:
    return Need(resource, _NAME, Scope.NOBODY, (Releaser(process.view.pid, releaser.task.tid),))


def _pauses(process: Surroundings, runtime: Runtime) -> Iterator[_Pause]:
    threads = {state: thread for thread in process.threads for state in thread.states}
    start = runtime.interpreter.runtime
    matches = _GLOBAL_PAUSE.finditer(runtime.memory.read_upto(start, _SEARCHED_RUNTIME_BYTES))
    places: list[tuple[int, int | None]] = [(start + match.start(), None) for match in matches]
    places += [(at + runtime.layout.interp_world, at) for at in runtime.interpreters]
    for address, interpreter in places:
        raw = runtime.memory.read_upto(address, _STATE_BYTES)
        if len(raw) == _STATE_BYTES:
            stopper = threads.get(word(raw, _REQUESTER)) if raw[_REQUESTED] == 1 else None
            if stopper or interpreter:
                yield _Pause(address, interpreter, stopper, bool(raw[_STOPPED]))


def _states_in(runtime: Runtime, pause: _Pause, thread: ThreadCopy) -> list[int]:
    """Returns those of a thread's PyThreadStates that a pause applies to."""
    offset = runtime.layout.tstate_interp
    return [state for state in thread.states if pause.interpreter in (None, runtime.pointer(state + offset))]


def _blocker(process: Surroundings, runtime: Runtime, pause: _Pause) -> ThreadCopy | None:
    """Returns the attached thread that is least likely to stop soon. The stopper needs them all to."""
    attached = [
        thread
        for thread in process.threads
        if thread is not pause.stopper and any(map(runtime.is_attached, _states_in(runtime, pause, thread)))
    ]
    return min(attached, key=lambda thread: (thread.call is None, thread.futex is None), default=None)
