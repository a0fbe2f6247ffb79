"""The two bulk tables of a trace: events, and the order in which locks were taken.

Both are numpy arrays. Times are CLOCK_MONOTONIC nanoseconds on the traced host. The numbers in these
enums are part of the file format, and bpf/gilscope.h repeats them: add to them, never renumber.
"""

from __future__ import annotations

from enum import IntEnum, IntFlag

import numpy as np

ADDRESS_BITS = 48
ADDRESS_MASK = (1 << ADDRESS_BITS) - 1
SHORT_WAIT_NS = 3_000_000  # only shorter waits are ever SUMMED
SUMMED_TIME_BITS = 24
IO_EVENTS = "I/O events"  # the name of the Need in the Site of a wait in epoll

EVENT = np.dtype(
    [
        ("time", "<i8"),
        # The lock's address. Above ADDRESS_BITS is a tag that tells apart the objects that were seen
        # to live at that address in turn (0 where no birth or death was seen). Unique in a process.
        ("lock", "<u8"),
        ("site", "<u8"),  # a Site's id, or 0. The Site is missing if its stack was lost.
        ("thread", "<u4"),  # a Thread's id
        ("arg", "<u4"),  # see Type
        ("flags", "<u2"),
        ("type", "u1"),
        ("kind", "u1"),
    ]
)

# One row for each lock that a thread held while it made a blocking request for another; the GIL is
# one of them. The rows of one request share `thread` and `time`, and are never split. The kernel
# reports a combination of locks and sites when it is new, when a second thread first makes it, and
# at its 8th and 64th time, so `count` is a lower bound.
ORDER = np.dtype(
    [
        ("time", "<i8"),
        ("lock", "<u8"),
        ("site", "<u8"),
        ("held", "<u8"),
        ("held_site", "<u8"),  # where the held lock was taken; 0 for the GIL
        ("held_since", "<i8"),
        ("birth", "<u4"),  # the whole of the number that the tag in `lock` is cut from
        ("held_birth", "<u4"),
        ("thread", "<u4"),
        ("count", "<u4"),
        ("flags", "<u2"),
        ("held_flags", "<u2"),  # the flags of the held lock's ACQUIRE
        ("kind", "u1"),
        ("held_kind", "u1"),
    ]
)


class Type(IntEnum):
    """What an event says. A "native id" is a TID in the process's own namespace: Thread.ns_tid."""

    # The thread has the lock, or with PENDING has asked for it. A relock of a recursive lock and a
    # failed try make no event. A GIL's ACQUIRE has a site only if the thread holds other locks.
    ACQUIRE = 1
    # Without an ACQUIRE before it, the lock was taken before the coverage began.
    RELEASE = 2
    # The thread blocks, until its WOKEN, its ACQUIRE of that lock, or its end. `arg` is the holder's
    # native id, or 0. One request may block several times. For kind FUTEX, the Site may know better.
    WAIT = 3
    WOKEN = 4  # it has a CPU again. `arg` is the id of the Thread that woke it, or 0.
    # `site` is the present stack of the thread with the native id `arg`, which holds `lock`. Taken by
    # a waiter (Python frames only; at most every millisecond) or by a timer (native frames too).
    SAMPLE = 5
    ENSURE = 6  # PyGILState_Ensure was entered
    ENSURE_RELEASE = 7  # PyGILState_Release was entered
    THREAD_START = 8
    THREAD_EXIT = 9  # locks that it still holds stay held
    FORK = 10  # `arg` is the child's Process id
    FINALIZE = 11  # the runtime's finalizing flag was first seen set, by whichever thread
    TEARDOWN = 12  # a thread other than the finalizing one used the GIL since; `arg` is a Teardown
    SIGNAL = 13  # a signal that dumps core by default was delivered; `arg` is its number
    THROW = 14  # a C++ throw; Site.text is the type
    SUSPEND = 15  # the critical section on the PyMutex `lock` was let go
    RESUME = 16  # and is taken again; `arg` is 1 if another thread has that mutex just then
    GIL_ENABLED = 17  # an import turned the GIL on; Site.text is the module
    REINIT = 18  # a forked child freed or replaced `lock`, which another thread held at the fork
    # A timer found the thread on a CPU, at `site`. It does so once in each `arg` nanoseconds of running.
    RUNNING = 19
    READY = 20  # for the last `arg` microseconds, the thread could have run but had no CPU
    # The thread has made short waits for the GIL `lock` that have no events. The low SUMMED_TIME_BITS of
    # `arg` are their time in microseconds, and the rest is their number.
    SUMMED = 21
    LABEL = 22  # the thread is now in `arg` labels. Site.text is the innermost one's name.


class Flag(IntFlag):
    """The details of an event, or of a row of the lock order."""

    HOLDS_GIL = 1 << 0  # the thread held a GIL at this event
    # The ACQUIRE was seen on entry. The hold starts at the latest of this time, the thread's last WOKEN
    # on the lock and the previous holder's RELEASE, and not at all while the thread is in a WAIT on it.
    PENDING = 1 << 1
    SHARED = 1 << 2  # a read lock
    TRY = 1 << 3  # the request could fail or time out; on a WAIT, it has a timeout
    CONDITION = 1 << 4  # the RELEASE or ACQUIRE that a condition wait makes of its mutex
    # On a RELEASE: a thread other than the holder made it, so the lock is used as a signal. It ends the
    # holder's hold.
    SIGNAL = 1 << 5
    TIMED_OUT = 1 << 6  # on a WOKEN
    # Every birth and death at this address was watched since `birth` was given, so equal births are
    # one object.
    PROVEN = 1 << 7
    NO_THREAD_STATE = 1 << 8  # on a TEARDOWN: the thread has no PyThreadState
    FATAL = 1 << 9  # on a SIGNAL: no handler is set, so the process dies of it
    VFORK = 1 << 10  # on a FORK: the child shares the parent's memory
    NO_FUTEX = 1 << 11  # on a WAIT or a WOKEN of kind IDLE: it is in another call, or in a page fault
    # On a WAIT or a RUNNING: the thread has entered or left a contextvars.Context since the last such event
    # of its own, not counting waits for the GIL. An event loop does so for each callback.
    NEW_CONTEXT = 1 << 12
    STOPPED = 1 << 13  # on a READY: a signal, a debugger or the cgroup freezer had stopped it
    # An order row with one of these is no request, but a remark on the hold in it. Its `lock` is the GIL.
    LAST_HOLD = 1 << 14  # the thread destroyed the lock as soon as it had let go
    CALLS_PYTHON = 1 << 15  # the initializer imported a module at `site`, or with no site, ran Python code


class Teardown(IntEnum):
    """What a thread did with the GIL after another had begun to finalize the interpreter."""

    ASKED = 1  # asked for the GIL
    ENSURE = 2
    RELEASE = 3
    ENDED = 4  # pthread_exit, called by the interpreter
    PARKED = 5  # pause(), called by the interpreter
