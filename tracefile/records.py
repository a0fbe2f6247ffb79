"""Everything in a trace besides the bulk tables: who ran, what was watched, stacks and snapshots.

A Process, Thread or Site replaces an earlier one with its id, and a Coverage one with its process, level
and start. Records may come after the events that refer to them.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from .kinds import Kind
from .levels import Level
from .resources import Purpose, Resource, Scope


class Owner(IntEnum):
    """Whose code a frame is in."""

    PROGRAM = 0  # Python code, extensions and their libraries
    INTERPRETER = 1  # the python binary or libpython
    SYSTEM = 2  # libc, the loader, the vDSO, the C++ runtime


class KillReason(IntEnum):
    """Why gilscope sent SIGKILL to a process that it had launched."""

    NONE = 0
    GRACE = 1  # it had not ended within --grace
    INTERRUPTED = 2  # the user would not wait any longer
    DEADLOCKED = 3  # its GIL was deadlocked, so it could run no Python handler
    REFUSED = 4  # its interpreter can't be probed, and it had run no Python yet
    HUNG = 5  # it hung under pytest, and could not be made to fail its test


@dataclass(frozen=True, slots=True)
class Header:
    """Where, when and how a trace was recorded."""

    host: str
    start: int  # CLOCK_MONOTONIC, like every other time
    wall_start: int  # the same moment, in nanoseconds since 1970
    level: Level | None  # as asked for; None for a dump
    max_overhead: float = 0.0
    throws: bool = False
    engine: str = ""
    kernel: str = ""
    machine: str = ""
    version: str = ""  # gilscope's
    scheduler: bool = False  # its events have every sleep, who ended it, and when a thread had no CPU

    @property
    def is_preloaded(self) -> bool:
        """Whether a library in the job recorded it. That sees waits on futexes, and no other sleep."""
        return self.engine == "preload"

    @property
    def is_core(self) -> bool:
        return self.engine == "core"

    @property
    def tells_purposes(self) -> bool:
        """Whether the site of each wait says if the thread was at work. In format 1, none does."""
        return self.scheduler or self.is_preloaded


@dataclass(frozen=True, slots=True)
class SwitchInterval:
    """A value of sys.getswitchinterval(), from when a waiter for the GIL first found it."""

    since: int
    switch_interval: int  # nanoseconds


@dataclass(frozen=True, slots=True)
class Process:
    """One program image: an exec ends a Process and starts another with the same pid."""

    id: int
    pid: int  # in the recorder's PID namespace
    name: str  # the program, and its script or module; never its other arguments
    start: int
    parent: int | None = None  # the Process that forked it, or that it replaced by exec
    python: str | None = None  # "3.11.7", or None if it runs none
    free_threaded: bool = False
    rank: int | None = None
    switch_interval: int = 5_000_000  # nanoseconds, as it was last seen
    end: int | None = None
    exit: int | None = None  # its status, or minus the signal that ended it
    execed: bool = False  # it ended by exec
    problem: str | None = None  # why its interpreter could not be probed
    told_to_end: int | None = None  # when its job was told to end; End.reason says why
    killed: KillReason = KillReason.NONE
    role: str | None = None  # what its job has it for: "renderer", "DataLoader worker"
    throttled_ns: int = 0  # for how long its cgroup has been throttled since it was first watched
    cpu_limit: float = 0.0  # how many CPUs that cgroup may use
    stopped_ns: int = 0  # for how long a signal has stopped it. With Header.scheduler, the events say that.
    switch_intervals: tuple[SwitchInterval, ...] = ()  # in order. The first holds for earlier times too.
    missed_holds: bool = False  # the acquires and releases of one of its Python locks did not balance


@dataclass(frozen=True, slots=True)
class Thread:
    """One thread of one Process. Its id is never used again, unlike its tid."""

    id: int
    process: int
    tid: int  # in the recorder's PID namespace
    ns_tid: int  # in the process's own, as locks store it
    native_name: str = ""
    name: str | None = None  # from `threading`
    python: bool = False  # it was seen with a PyThreadState


@dataclass(frozen=True, slots=True)
class Frame:
    """One Python or native function call in a stack."""

    function: str  # qualified or demangled; "" where there is no symbol
    file: str | None = None
    line: int | None = None
    python: bool = False
    library: str | None = None
    build_id: str | None = None
    offset: int | None = None  # the address within the library's ELF file, as addr2line takes it
    owner: Owner = Owner.PROGRAM
    cleanup: bool = False  # its FDE has a personality routine: unwinding it runs C++ or Rust code
    standard: bool = False  # its library is a module of the standard library
    inlined: bool = False  # the compiler put its code into the next frame's function


@dataclass(frozen=True, slots=True)
class Releaser:
    """A thread or a process that could end a wait."""

    pid: int
    tid: int = 0  # 0 for any of the process's threads
    likely: bool = True  # False for one that merely could, as a process that holds both ends of a pipe


@dataclass(frozen=True, slots=True)
class Need:
    """One thing that would end a thread's wait, where that is no lock with a known holder."""

    resource: Resource
    name: str = ""  # as a sentence has it: "pipe 4711", "/run/index.lock", "a queue.Queue"
    scope: Scope = Scope.OUTSIDE
    releasers: tuple[Releaser, ...] = ()
    inferred: bool = False  # who could end it was worked out, and not read from the kernel or the object
    accepted: bool = False  # it is a connection that came in through a listening socket
    beyond_limit: bool = False  # there was too much to read, so who could end it is not known
    same_as: int = 0  # if not 0, the tid of a thread with the same need, which lists the many releasers


@dataclass(frozen=True, slots=True)
class Site:
    """A stack, with Python and native frames merged, innermost first."""

    id: int
    frames: tuple[Frame, ...]
    cut: bool = False  # outer frames are missing
    primitive: Kind = Kind.NONE  # for a wait, what the frames show that it waits on
    variable: str | None = None  # the Python lock taken here, such as "logging._lock" or "Handler.lock"
    # A thrown type, an imported module, or a label's name. Where a Python lock is taken through a global
    # variable, that variable's full name; if it may be one of several, each is on a line of its own.
    text: str | None = None
    sections: tuple[int, ...] = ()  # indexes of the frames that opened the critical sections in force
    need: Need | None = None  # for a recorded wait that is for no lock, what it is for. It has no releasers.
    purpose: Purpose | None = None  # for a recorded wait, why the thread waits


@dataclass(frozen=True, slots=True)
class LockName:
    """A lock in a binary's static data. `name` is its symbol, or else its library and offset."""

    process: int
    address: int
    name: str


@dataclass(frozen=True, slots=True)
class Coverage:
    """A stretch in which a process was watched. WAITS spans it all; windows of a higher level lie within."""

    process: int
    level: Level
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Gap:
    """A stretch in which something was missed. With `lost`, nothing may be inferred across it."""

    process: int | None  # None for every process
    cause: str
    start: int
    end: int
    lost: int = 0  # events
    hides_threads: bool = False  # a snapshot was dropped, and no earlier one would have shown a hang


@dataclass(frozen=True, slots=True)
class Hold:
    """A lock that a thread held at a snapshot."""

    lock: int
    kind: Kind
    site: int = 0  # where it was taken, if that was seen
    since: int | None = None
    shared: bool = False


@dataclass(frozen=True, slots=True)
class Wait:
    """The lock that a thread waited for at a snapshot."""

    lock: int  # an address, without a tag
    kind: Kind
    holder: int | None = None  # a native id, perhaps of a thread that is gone (0 if lost); None if unknown
    inferred: bool = False  # the holder was worked out from stacks, not read from the lock or seen
    timed: bool = False  # it has a timeout. Never set for the GIL, whose waiters only poll.
    since: int | None = None
    # These are for a lock that any thread may release, and None in a trace that didn't look.
    holder_releases: bool | None = None  # the holder's own code is going to, or the lock records its owner
    waiter_releases: bool | None = None  # the waiter's own code is going to, once it has the lock


@dataclass(frozen=True, slots=True)
class ThreadState:
    """What one thread was doing at a snapshot."""

    thread: int
    state: str  # "running", "waiting" (for a lock), "idle", "syscall", "stopped" or "parked" (at exit)
    site: int = 0
    syscall: str | None = None
    waits_for: Wait | None = None
    holds: tuple[Hold, ...] = ()  # as far as known, the GIL included
    cpu_time: int = 0  # nanoseconds
    switches: int = 0  # context switches so far: unchanged means that it never woke
    needs: tuple[Need, ...] = ()  # any one of them ends its wait
    timed: bool = False  # its wait has a timeout
    purpose: Purpose = Purpose.WORKING
    asleep_ns: int = 0  # for at least so long it has not run
    still_ns: int = 0  # for so long it was always seen at this point, though it has run or woken
    daemon: bool = False  # the interpreter's exit doesn't wait for it


@dataclass(frozen=True, slots=True)
class GilState:
    """One GIL of a process at a snapshot."""

    lock: int
    holder: int | None  # a native id; None while it is free
    switch_number: int  # CPython's count of changes of holder


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Every thread of a process, read one after another while it ran on."""

    process: int
    time: int
    threads: tuple[ThreadState, ...]
    gils: tuple[GilState, ...] = ()
    finalizing: bool = False
    forked: bool = False  # the process was made by fork, and has not called exec
    caught_signals: int = 0  # bit N - 1 is set if it has a handler for signal N
    frozen: bool = False  # it is from a core file, so one snapshot shows that its threads don't move
    hides_calls: bool = False  # the kernel didn't say what its threads slept in, as gVisor doesn't


@dataclass(frozen=True, slots=True)
class TaskState:
    """An asyncio task, or several that are at one place and wait for the same."""

    id: int  # within its TaskSnapshot
    thread: int  # that runs its event loop
    names: tuple[str, ...]  # of the first few
    count: int = 1
    site: int = 0  # its await chain
    resource: Resource | None = None  # what it waits for; None if it runs or is ready to
    on: str = ""  # the name of that: "cache_lock, an asyncio.Lock"
    releasers: tuple[int, ...] = ()  # the tasks that hold it, or whose end it is
    any_releaser: bool = False  # one of them is enough
    open: bool = False  # something other than they could end the wait
    inferred: bool = False  # that only they could was worked out, and not read
    timed: bool = False  # a timer will end the wait. That is only looked into where tasks form a cycle.
    running: bool = False
    for_work: bool = False  # it has nothing to do
    still_ns: int = 0  # for so long every reading found it at this point, with a future at one address
    waited_ns: int = 0  # this very wait has lasted so long, at least. For a slot, nobody got one meanwhile.
    frozen: bool = False  # as in Snapshot


@dataclass(frozen=True, slots=True)
class TaskSnapshot:
    """The tasks of a process's running event loops, read one after another while it ran on."""

    process: int
    time: int
    tasks: tuple[TaskState, ...] = ()
    left_out: int = 0  # at least so many were beyond a limit, so a deadlock may be missing
    unlisted: int = 0  # so many more were read, and are in no deadlock
    is_late: bool = False  # the recording ended before the tasks could be read once more
    cancellers: tuple[Frame, ...] = ()  # beside a cycle: functions that can still run, and that call `cancel`


@dataclass(frozen=True, slots=True)
class TaskHolder:
    """Tasks that held what others waited for, and where they were meanwhile."""

    thread: int
    names: tuple[str, ...]  # of the first few
    site: int
    total_ns: int  # their share of that waiting
    asleep: bool = False  # they waited for a timer or a socket


@dataclass(frozen=True, slots=True)
class TaskWait:
    """The waiting that samples found at one await chain."""

    thread: int
    names: tuple[str, ...]  # of the first few tasks
    site: int
    resource: Resource
    on: str  # as in TaskState
    total_ns: int
    max_ns: int  # with the part of that wait that earlier records have
    count: int = 0  # of the waits that no earlier sample had seen
    for_work: bool = False
    holders: tuple[TaskHolder, ...] = ()


@dataclass(frozen=True, slots=True)
class TaskWaits:
    """The sums of the samples that were taken of one process's tasks in a span of time."""

    process: int
    start: int
    end: int
    waits: tuple[TaskWait, ...]


@dataclass(frozen=True, slots=True)
class End:
    """The last record of a trace that was not cut short."""

    time: int
    reason: str
    kept_from: int | None = None  # under --keep-last, events before this were dropped


Record = Process | Thread | Site | LockName | Coverage | Gap | Snapshot | TaskSnapshot | TaskWaits | End


def sites_of_tasks(record: TaskSnapshot | TaskWaits) -> set[int]:
    """Returns the ids of the Sites that a record of tasks refers to."""
    if isinstance(record, TaskSnapshot):
        return {task.site for task in record.tasks}
    return {site for wait in record.waits for site in (wait.site, *(each.site for each in wait.holders))}
