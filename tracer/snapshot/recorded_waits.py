"""Says of a recorded wait what it is for and why, as a snapshot does of a wait that is under way.

The process has moved on by now, so only the copied stack and system call can tell.
"""

from __future__ import annotations

import stat
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...tracefile.events import IO_EVENTS
from ...tracefile.idle import kind_of_wait
from ...tracefile.kinds import Kind
from ...tracefile.records import Need, Site
from ...tracefile.resources import Purpose, Resource
from ..cpython.interpreter import Interpreter
from ..process.space import AddressSpace
from ..stacks.capture import Capture
from ..stacks.merge import lock_namer
from ..stacks.native_primitives import callers, looks_like_lock
from ..stacks.primitives import FUTEX_PRIVATE, in_simple_queue, in_threading, is_in, libc_function
from ..stacks.unwind import NativeFrame
from .purpose import WaitFacts, judge_purpose
from .resources import calls, descriptors, native, python_objects
from .resources.polls import EPOLLS
from .stack_shape import StackShape, read_shape

_JOIN = Need(Resource.CHILD, "a thread to end")
_DISK = Need(Resource.OTHER, "a disk")
_PAGE_FAULT = Need(Resource.OTHER, "a page of memory")
_SIGNAL_LOCK = "a lock that is used as a signal"
_JOINING_FUNCTIONS = {"join", "_wait_for_tstate_lock", "_shutdown"}  # of threading.py
_POLLS, _SELECTS = ("poll", "ppoll"), ("select", "pselect6")
_BY_CALL = {
    **dict.fromkeys(calls.SLEEPS, Need(Resource.TIME, "a sleep to end")),
    **dict.fromkeys(calls.SIGNAL_WAITS, Need(Resource.SIGNAL, "a signal")),
    **dict.fromkeys(calls.DISK_CALLS, _DISK),
    **dict.fromkeys(EPOLLS, Need(Resource.OTHER, IO_EVENTS)),
    **dict.fromkeys(("accept", "accept4"), Need(Resource.CLIENT, "a client")),
    **dict.fromkeys(("wait4", "waitid"), Need(Resource.CHILD, "a child process to end")),
    **dict.fromkeys(("vfork", "clone"), Need(Resource.CHILD, "a child process to start")),
    **dict.fromkeys(("flock", "fcntl"), Need(Resource.FILE_LOCK, "a file lock")),
    "connect": Need(Resource.SERVER, "a server to accept"),
}
_OBJECT_GOALS = {Resource.QUEUE_ROOM: "room in {}", Resource.QUEUE_DONE: "the tasks of {} to be done"}
_MAX_PRIMITIVE_FRAMES = 12


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordedCall:
    """The system call in which a thread went to sleep."""

    name: str  # "" for a page fault
    arguments: tuple[int, ...]
    file_types: frozenset[int]  # of its first few descriptors, as S_IFMT gives them
    listens: bool  # one of them is a listening socket
    is_main: bool  # the thread is its process's first
    holds_gil: bool


def describe_wait(
    site: Site,
    capture: Capture,
    natives: Sequence[NativeFrame],
    call: RecordedCall,
    space: AddressSpace,
    interpreter: Interpreter,
) -> Site:
    """Returns the Site of a wait with its need and its purpose."""
    kind = kind_of_wait(capture.kind, site.primitive) if call.name == "futex" else None
    if kind is Kind.GIL:
        return replace(site, purpose=Purpose.WORKING)
    top, shape = natives[:_MAX_PRIMITIVE_FRAMES], read_shape(capture.frames, space, interpreter)
    if kind is None:
        need = _of_call(call)
    elif Kind.IDLE in (kind, site.primitive) or kind is Kind.FUTEX:
        need = _of_futex(capture, top, interpreter)
    else:
        need = None
    facts = WaitFacts(
        needs=[need] if need else [],
        lock=kind,
        is_surely_lock=kind is Kind.FUTEX and looks_like_lock(top, capture.futex_value),
        call=call.name,
        first_argument=call.arguments[0],
        timed=calls.has_timeout(call.name, call.arguments),
        holds_gil=call.holds_gil,
        is_main=call.is_main,
        shape=(lambda: shape) if capture.frames else None,
    )
    purpose = Purpose.WORKING if need in (_DISK, _PAGE_FAULT) else judge_purpose(facts)
    if need and kind and capture.frames and need is not _JOIN and need.resource is not Resource.NATIVE:
        need = _with_variable(need, capture, shape, space, interpreter)
    return replace(site, need=need, purpose=purpose)


def _of_call(call: RecordedCall) -> Need:
    if not call.name:
        return _PAGE_FAULT
    if call.name in _BY_CALL:
        return _BY_CALL[call.name]
    polls, writes = call.name in (*_POLLS, *_SELECTS), call.name in descriptors.WRITES
    if not (polls or writes or call.name in descriptors.READS):
        return Need(Resource.OTHER, f"the system call {call.name.removeprefix('syscall ')}")
    if polls and not calls.as_int(call.arguments[call.name in _POLLS]):  # it has no descriptor
        return _BY_CALL["nanosleep" if calls.has_timeout(call.name, call.arguments) else "pause"]
    if call.listens:
        return _BY_CALL["accept"]
    for file_type, noun, reading, writing in (
        (stat.S_IFSOCK, "a socket", Resource.SOCKET_DATA, Resource.SOCKET_ROOM),
        (stat.S_IFIFO, "a pipe", Resource.PIPE_DATA, Resource.PIPE_ROOM),
    ):
        if file_type in call.file_types:
            return Need(writing, f"room in {noun}") if writes else Need(reading, noun)
    if stat.S_IFCHR in call.file_types:
        return Need(Resource.OTHER, "a terminal or a device")
    return _DISK if stat.S_IFREG in call.file_types else Need(Resource.OTHER, "a file descriptor")


def _of_futex(capture: Capture, top: Sequence[NativeFrame], interpreter: Interpreter) -> Need:
    """Returns the need of a wait on a futex that is no lock, or whose holder can't be read."""
    in_libc = next(filter(None, map(libc_function, top)), None)
    if _JOINING_FUNCTIONS.intersection(in_threading(capture.frames)[:1]) or (
        in_libc and "join" in in_libc.name
    ):
        return _JOIN
    if need := python_objects.need_in_frames(capture.frames, in_simple_queue(top, interpreter)):
        return replace(need, name=_OBJECT_GOALS.get(need.resource, "{}").format(need.name))
    frames = callers(top)
    if frames and frames[0].module and frames[0].module.binary.name.startswith("_multiprocessing."):
        return Need(Resource.SHARED_SIGNAL, "a multiprocessing lock or semaphore")
    if frames and is_in(frames[0], interpreter):
        is_shared = not (capture.futex_op or 0) & FUTEX_PRIVATE  # where that module is built in
        return (
            Need(Resource.SHARED_SIGNAL, "a semaphore") if is_shared else Need(Resource.EVENT, _SIGNAL_LOCK)
        )
    return native.need_of(top)


def _with_variable(
    need: Need, capture: Capture, shape: StackShape, space: AddressSpace, interpreter: Interpreter
) -> Need:
    """Returns the need with what its caller's line calls the object, as in "pool, a queue.Queue"."""
    if not shape.calls or not need.name.startswith("a "):
        return need
    name = lock_namer(interpreter).receiver(capture.frames[shape.calls[0].depth], space)
    return replace(need, name=f"{name}, {need.name}") if name else need
