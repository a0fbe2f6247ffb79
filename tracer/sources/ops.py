"""Defines what a watched call means to the probes. bpf/gilscope.h repeats the numbers."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, IntFlag


class Op(IntEnum):
    """Says what a hit means. By default, an op fires once a call, with the arguments intact."""

    # Where a function that can fail returns, with the stack pointer as it was on entry. The entries
    # that need one are marked (R).
    RESULT = 1

    THREAD_EXIT = 2  # pthread_exit
    THROW = 3  # __cxa_throw
    STOP_WORLD = 4
    START_WORLD = 5
    WARN_FORMAT = 6  # PyErr_WarnFormat, which announces that an import turned the GIL on
    SIGACTION = 7  # which finalization calls early on
    NATIVE_ID = 8  # _thread.get_native_id, which a new Thread calls at once
    MESSAGE = 9  # a64l, through which gilscope.label speaks

    COND_SIGNAL = 10  # the GIL's take and drop at level gil. Level locks reads them from its mutexes.
    ENSURE = 11
    ENSURE_RELEASE = 12
    SUSPEND = 13  # _PyCriticalSection_SuspendAll
    RESUME = 14  # _PyCriticalSection_Resume

    MUTEX_LOCK = 20
    MUTEX_UNLOCK = 21
    MUTEX_TRY = 22  # trylock, timedlock, clocklock (R)
    COND_WAIT = 23  # wait, timedwait, clockwait
    INIT = 24  # of a mutex, a rwlock or a semaphore
    DESTROY = 25  # likewise
    RW_READ = 26
    RW_WRITE = 27
    RW_TRY_READ = 28  # try, timed and clock (R)
    RW_TRY_WRITE = 29  # (R)
    RW_UNLOCK = 30
    SEM_WAIT = 31  # (R)
    SEM_TRY = 32  # trywait, timedwait, clockwait (R)
    SEM_TRIED = 33  # where sem_trywait returns, if its argument is still intact: saves the entry probe
    SEM_POST = 34  # may lie in the retry loop, since repeats are dropped
    GUARD_ACQUIRE = 35  # (R)
    GUARD_RELEASE = 36  # and abort
    ONCE = 37  # pthread_once's slow path
    ONCE_DONE = 38  # where that returns
    IMPORT = 39  # PyImport_ImportModuleLevelObject

    # The methods of Lock and RLock. Where the type wraps a sem_t, only the acquires are probed, and
    # without (R): the probes on sem_* see the rest.
    LOCK_ACQUIRE = 40  # (R)
    RLOCK_ACQUIRE = 41  # _acquire_restore too (R)
    LOCK_RELEASE = 42
    RLOCK_RELEASE = 43
    RLOCK_RELEASE_ALL = 44  # _release_save
    LOCK_DEALLOC = 45
    RLOCK_DEALLOC = 46
    LOCK_REINIT = 47  # _at_fork_reinit, which is probed however the lock is made
    RLOCK_REINIT = 48

    DELETE = 49  # operator delete

    # PyThread_type_lock where it is a PyMutex. PyThread_free_lock is a DESTROY.
    PYTHREAD_ACQUIRE = 50  # the second argument is 0 for a try (R)
    PYTHREAD_RELEASE = 51
    PYTHREAD_TRIED = 52  # just after an inlined atomic swap, which has set the zero flag if it took the lock


class Hint(IntFlag):
    """Tells the BPF program how to read the arguments or the result at one probe."""

    NONE = 0
    NO_ARGUMENTS = 1  # an acquire that always blocks: __enter__, _acquire_restore
    FASTCALL = 2  # an acquire that takes (self, args, nargs, kwnames), not (self, tuple, dict)
    IN_ARGUMENT = 4  # a RESULT at a tail call of PyBool_FromLong: the first argument is the result
    TIMEOUT = 8  # it has a timeout. A PYTHREAD_ACQUIRE's is the second argument, and negative for none.
    FROM_FRAME_POINTER = 16  # `pushed` counts from the frame pointer
    TRY = 32  # a PYTHREAD_ACQUIRE that only tries, whatever its arguments
    ONLY_KNOWN_LOCKS = 64  # a PYTHREAD_ACQUIRE that counts only for a lock which another probe has seen
    ONLY_TRIES = 128  # one that counts only if its timeout and its flags are both 0
    SUCCEEDED = 256  # a SEM_TRIED whose result is known to be 0. It fits no uprobe's cookie.


@dataclass(frozen=True, slots=True)
class Probe:
    """One instruction to probe, and what a hit on it means."""

    offset: int  # in the file
    op: Op
    hint: Hint = Hint.NONE
    pushed: int = 0  # bytes by which the stack pointer lies below its value on entry
    emulated: bool = True  # False if the kernel has to single-step the instruction
    arguments: tuple[int, ...] = ()  # in an inlined copy, the word of struct pt_regs that has each one
