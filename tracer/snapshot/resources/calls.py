"""What a system call's name and arguments say of a wait: whether it has a timeout, and the simplest needs."""

from __future__ import annotations

from ctypes import c_int

from ....tracefile.records import Need
from ....tracefile.resources import Resource
from ...binary.cpu import CPU
from ..threads import ThreadCopy
from .waiter import Waiter

SLEEPS = ("nanosleep", "clock_nanosleep")
SIGNAL_WAITS = ("pause", "rt_sigsuspend", "rt_sigtimedwait")
DISK_CALLS = ("fsync", "fdatasync", "msync", "getdents64", "stat", "lstat", "fstat", "newfstatat", "statx")
# The kernel goes on with this call after a stop interrupted a sleep, a timed futex wait or a poll.
_RESUMED = "restart_syscall"
# Which argument is the timeout: a number that is negative for none, or a pointer that is null for none.
_TIMEOUT_NUMBER = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}
_TIMEOUT_POINTER = {
    "ppoll": 2, "select": 4, "pselect6": 4, "epoll_pwait2": 3, "futex": 3, "futex_waitv": 3,
    "rt_sigtimedwait": 2, "semtimedop": 3, "mq_timedsend": 4, "mq_timedreceive": 4, "io_getevents": 4,
}  # fmt: skip


def call_of(thread: ThreadCopy) -> tuple[str, tuple[int, ...]]:
    """Returns the name and the arguments of the system call that a thread sleeps in. Both may be empty."""
    call = thread.call
    return (CPU.syscall_name(call.number), call.arguments) if call and call.number >= 0 else ("", ())


def as_int(argument: int) -> int:
    """Returns the C int that was passed in a register, whose upper half may hold anything."""
    return c_int(argument).value


def is_timed(thread: ThreadCopy) -> bool:
    """Whether the thread's system call has a timeout. One that is set on a socket can't be seen."""
    return has_timeout(*call_of(thread))


def has_timeout(name: str, arguments: tuple[int, ...]) -> bool:
    """Whether the system call with this name and these arguments has a timeout."""
    if name in _TIMEOUT_NUMBER:
        return as_int(arguments[_TIMEOUT_NUMBER[name]]) >= 0
    if name in _TIMEOUT_POINTER:
        return arguments[_TIMEOUT_POINTER[name]] != 0
    return name in SLEEPS or name == _RESUMED


def sleep_need(thread: ThreadCopy) -> Need:
    """Returns the need of a thread that waits on nothing, so that only time or a signal wakes it."""
    return Need(Resource.TIME if is_timed(thread) else Resource.SIGNAL)


def find_stopped(waiter: Waiter) -> list[Need] | None:
    """Knows the threads that were stopped, whatever call they were in."""
    name = {"T": "a signal to continue", "t": "its debugger"}.get(waiter.thread.task.state)
    return [Need(Resource.OTHER, name)] if name else None


def find(waiter: Waiter) -> list[Need] | None:
    """Knows every system call but futex, so it comes after the finders that know more."""
    name, _ = call_of(waiter.thread)
    if waiter.thread.is_hidden and not waiter.lock:
        return [Need(Resource.OTHER, "something that this kernel doesn't show")]
    if name in ("", "futex"):
        return None
    if name in SLEEPS:
        return [Need(Resource.TIME)]
    if name in SIGNAL_WAITS:
        return [Need(Resource.SIGNAL)]
    if name in DISK_CALLS:
        return [Need(Resource.OTHER, "a disk")]
    if name == _RESUMED:
        return [Need(Resource.OTHER, "a sleep or a poll that was stopped and resumed")]
    return [Need(Resource.OTHER, f"the system call {name.removeprefix('syscall ')}")]
