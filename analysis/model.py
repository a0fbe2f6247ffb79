"""A Run: one or more traces on one clock, with the figures that reports, detectors and views read.

Times are nanoseconds from the run's start. The id of a process, thread, lock or site is its index in
the Run's list; site 0 is the empty stack. A figure that was not measured is None.

A class whose name begins with Run stands for the record of that name in tracefile/records.py, with the Run's
ids and times. The *period* is the time that the figures cover, from Run.start to Run.duration_ns.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..tracefile.events import ORDER, Flag, Type
from ..tracefile.kinds import Kind
from ..tracefile.levels import Level
from ..tracefile.recording import Table
from ..tracefile.records import Coverage, Gap, Header, KillReason, Need, Site, TaskSnapshot
from ..tracefile.resources import Purpose
from .wait_model import HolderTime, LoopBlocks, StarvedHolder, WaitPlace

NOBODY = -1  # in an array, where a dataclass has None
NO_FLAGS = Flag(0)
SEVERAL_THREADS = "(several threads)"  # the name of the holder in a row of blame that sums them


class State(IntEnum):
    """What a thread does in an interval. For the rest of its watched life, it runs without the GIL."""

    HOLD_GIL = 1
    WAIT_GIL = 2
    HOLD_LOCK = 3
    WAIT_LOCK = 4
    IDLE = 5  # waiting for work; in a trace of format 1, for any condition, event, queue or join
    WORLD_STOPPED = 6  # `thread` has stopped all the others
    GILSTATE = 7  # from PyGILState_Ensure to its Release. These nest, overlap the rest, and have no lock.
    WAIT_OTHER = 8  # waiting inside its work, for anything but a lock: a queue, a socket, a child, a sleep
    READY = 9  # it could run, but has no CPU. These overlap holds, and the ends of waits.


INTERVAL = np.dtype(
    [
        ("start", "<i8"),
        ("end", "<i8"),
        ("thread", "<i4"),
        ("lock", "<i4"),  # NOBODY for GILSTATE, and rarely for a lock whose group can't be told
        ("site", "<i4"),  # where it waited or took the lock; for a GIL hold, a stack sampled during it
        ("holder", "<i4"),  # of a wait: the thread that held the lock when it began, or NOBODY
        ("state", "u1"),
    ]
)

# A thread's stack at one moment.
SAMPLE = np.dtype([("time", "<i8"), ("thread", "<i4"), ("site", "<i4")])

# A span that the program named with gilscope.label. The name is the `text` of its site. Depths count from 1.
LABEL_SPAN = np.dtype([("start", "<i8"), ("end", "<i8"), ("thread", "<i4"), ("site", "<i4"), ("depth", "u1")])

# tracefile's ORDER with the Run's times and ids: `lock` and `held` index Run.locks.
RUN_ORDER = np.dtype(
    [
        (name, "<i4" if name in ("lock", "held", "site", "held_site", "thread") else ORDER[name])
        for name in ORDER.names or ()
    ]
)


@dataclass(slots=True)
class RunProcess:
    id: int
    pid: int
    name: str
    host: str
    label: str  # tells it from the run's other processes: "rank 1 (pid 42 on node7)"
    trace: int  # index in Run.headers
    id_in_trace: int
    start: int
    end: int  # of its life, or else of its trace
    ended: bool = False  # it exited or execed while traced
    parent: int | None = None
    python: str | None = None
    free_threaded: bool = False
    rank: int | None = None
    switch_interval: int = 5_000_000
    exit: int | None = None
    execed: bool = False
    problem: str | None = None
    missed_holds: bool = False  # some holds of its Python locks were not seen
    told_to_end: int | None = None  # when its job was, by a signal or by gilscope
    killed: KillReason = KillReason.NONE
    role: str | None = None
    throttled_ns: int = 0  # of its cgroup, since it was first watched
    cpu_limit: float = 0.0  # that cgroup's, in CPUs
    stopped_ns: int = 0  # by a signal, a debugger or the freezer
    title: str = ""  # what its job calls it, if anything: "rank 1", "DataLoader worker 2"
    pid_label: str = ""  # the rest of its label: "pid 42 on node7"
    is_only_python: bool = False  # so its threads need no word on which process they are in
    # For how long each level, or a higher one, was on and no event was lost.
    covered_ns: dict[Level, int] = field(default_factory=lambda: dict.fromkeys(Level, 0))
    gil_utilization: float | None = None  # share of covered_ns[GIL] in which its busiest GIL was held
    gil_contention: float | None = None  # share of covered_ns[WAITS] in which a thread waited for that GIL

    @property
    def own_exit(self) -> int | None:
        """The process's exit status, or None if it was told to end: that may have freed it from a hang."""
        return self.exit if self.told_to_end is None else None

    def covered_share(self, level: Level) -> float:
        """Returns the share of the watched time in which `level` was on. Its figures count only that."""
        watched = self.covered_ns[Level.WAITS]
        return self.covered_ns[level] / watched if watched else 0.0


@dataclass(slots=True)
class RunThread:
    id: int
    process: int
    tid: int
    ns_tid: int
    name: str  # from `threading`, else the native one, else "thread TID"
    python: bool
    start: int  # its life, as far as it lies within the period
    end: int
    whole_life: tuple[int, int]  # the same, but with the earlier periods of a live analysis
    exited: bool = False
    gil_acquisitions: int | None = None  # this, gil_hold_ns and gilstate_ensures need Level.GIL
    gil_hold_ns: int | None = None
    gilstate_ensures: int | None = None
    gil_wait_ns: int | None = None
    lock_wait_ns: int | None = None
    idle_ns: int | None = None  # as in State.IDLE
    # These need Header.scheduler. With the three before them, they add up to the time from `start` to `end`.
    other_wait_ns: int | None = None  # as in State.WAIT_OTHER
    ready_ns: int | None = None  # without a CPU, and in no wait
    stopped_ns: int = 0  # the part of `ready_ns` in which it was stopped
    running_ns: int | None = None
    unwatched_ns: int | None = None


class NamedBy(Enum):
    """What a lock's name comes from."""

    KIND = auto()  # only its kind's noun, and a number for each GIL after the main interpreter's
    SYMBOL = auto()  # its symbol in a binary
    VARIABLE = auto()  # what Python code calls it
    POSITION = auto()  # the source line that uses it, or else its address
    USER = auto()  # the native function or library that uses it


class LockLabel(NamedTuple):
    """The parts of a lock's name. naming.py chooses them, and words them for a sentence."""

    named_by: NamedBy
    text: str = ""  # the number, symbol, variable, position or user
    suffix: str = ""  # " (3 locks)" for a row that sums several, or " #2" beside a lock of the same name


@dataclass(slots=True)
class Lock:
    """One lock, which is a process and a tagged address, or a group of many that nothing else refers to."""

    id: int
    process: int
    key: int  # the tagged address; 0 for a group
    label: LockLabel
    kind: Kind
    site: int = 0  # where it was first waited for, else first taken
    static: bool = False
    signal: bool = False  # used as a signal or a condition: its waits are idle, and it has no holder
    several_threads: bool = False  # more than one thread took it or waited for it
    group_size: int = 0  # the number of locks, all first used at `site`, that this row sums
    acquisitions: int | None = None
    hold_ns: int | None = None
    mostly_held: bool = False  # for over half of all the time at Level.LOCKS, earlier periods included
    contended: int = 0  # requests that had to wait
    wait_ns: int = 0
    # Of those, the short ones that were only summed. With any, the percentiles and the blame are estimates.
    summed_waits: int = 0
    summed_ns: int = 0
    wait_p50_ns: int | None = None
    wait_p99_ns: int | None = None
    wait_max_ns: int | None = None
    wait_histogram: tuple[tuple[int, int], ...] = ()  # (a bin's middle in ns, waits), ascending
    # Each is where a thread waited, and where the holder had taken it or 0. Earlier periods count too.
    contended_sites: frozenset[tuple[int, int]] = frozenset()
    holder_time: HolderTime | None = None

    @property
    def name(self) -> str:
        """The lock's name in tables, JSON and exports: "GIL", "logging._lock", "mutex in flush"."""
        named_by, text, suffix = self.label
        if named_by in (NamedBy.SYMBOL, NamedBy.VARIABLE):
            return text + suffix
        link = " at " if named_by is NamedBy.POSITION else " in " if named_by is NamedBy.USER else " "
        return self.kind.traits.noun + (link + text if text else "") + suffix


class Cause(str, Enum):
    """Why a waiter didn't have the lock."""

    HELD = "held"
    HANDOFF = "hand-off"  # nobody held it: the waiter was being woken and scheduled
    UNKNOWN = "unknown"  # the holder wasn't seen


class Basis(str, Enum):
    """What a holder's stack shows."""

    DURING = "during"  # it was seen during the hold
    TAKEN = "taken"  # where the lock was taken
    NONE = "none"


@dataclass(slots=True, unsafe_hash=True)  # frozen ones are slow to make, and there are many
class Blame:
    """Some of one thread's waiting for a lock, and its cause. A lock's rows add up to its wait_ns exactly."""

    lock: int
    waiter: int
    cause: Cause
    holder: int | None  # a thread, if `cause` is HELD and the row doesn't sum several
    site: int  # the holder's stack
    basis: Basis
    wait_ns: int
    # The hold wasn't watched, so all of a sleep went to whoever held the lock as it began; or the hold
    # had no sample, and `site` is from the same thread's other short holds.
    estimated: bool = False
    mixed: bool = False  # it sums several stacks, so `site` has only the frames that they share, or is 0

    @property
    def summed(self) -> bool:
        """Whether the row stands for several holders or stacks, since the table was too large."""
        return self.mixed or (self.cause is Cause.HELD and self.holder is None)


@dataclass(frozen=True, slots=True)
class Held:
    """A lock that a thread held at some moment."""

    thread: int
    lock: int
    site: int = 0  # where it was taken
    since: int | None = None  # None if that wasn't seen
    shared: bool = False


@dataclass(frozen=True, slots=True)
class Waiting:
    """A wait that a thread was in at some moment."""

    thread: int
    lock: int
    site: int = 0
    since: int | None = None
    holder: int | None = None  # a thread
    holder_tid: int | None = None  # the holder's native id; with no `holder`, it names no known thread
    inferred: bool = False  # the holder was worked out from stacks
    timed: bool = False
    idle: bool = False
    holds_gil: bool = False
    holder_releases: bool | None = None  # these two are as in tracefile's Wait
    waiter_releases: bool | None = None


@dataclass(slots=True)
class RareEvent:
    """A fork, throw, signal or the like, with its repeats: those that differ only in time or child."""

    type: Type
    thread: int
    time: int  # the first
    last: int
    count: int = 1
    site: int = 0
    lock: int | None = None
    arg: int = 0  # as in tracefile's Type; 0 for a FORK
    flags: Flag = NO_FLAGS
    held: tuple[Held, ...] = ()  # by this thread, the first time; never the GIL (see flags) or signals
    others: tuple[Held, ...] = ()  # for a FORK: by the process's other threads, likewise
    children: list[int] = field(default_factory=list)  # for a FORK: the processes that it made


@dataclass(frozen=True, slots=True)
class RunThreadState:
    thread: int
    state: str  # as in tracefile's ThreadState
    site: int = 0
    syscall: str | None = None
    waits_for: Waiting | None = None
    holds: tuple[Held, ...] = ()
    cpu_time: int = 0
    switches: int = 0
    # These are as in tracefile's ThreadState. A need's releasers are pids and tids, not the Run's ids.
    needs: tuple[Need, ...] = ()
    timed: bool = False
    purpose: Purpose = Purpose.WORKING
    asleep_ns: int = 0
    still_ns: int = 0
    daemon: bool = False


@dataclass(frozen=True, slots=True)
class RunGilState:
    lock: int
    holder: int | None  # a thread
    holder_tid: int | None  # None while it is free
    switch_number: int


@dataclass(frozen=True)
class RunSnapshot:
    process: int
    time: int
    threads: tuple[RunThreadState, ...]
    gils: tuple[RunGilState, ...] = ()
    finalizing: bool = False
    forked: bool = False
    caught_signals: int = 0
    frozen: bool = False
    hides_calls: bool = False

    @cached_property
    def states(self) -> dict[int, RunThreadState]:
        """The threads' states, by thread."""
        return {state.thread: state for state in reversed(self.threads)}


@dataclass(slots=True)
class LongHold:
    """GIL holds of one thread, mostly at one stack, that kept a waiter for LONG_HOLD_INTERVALS or more."""

    lock: int
    thread: int
    site: int  # the stack to which most of the waiting is blamed; 0 if there was no sample
    count: int
    longest_ns: int  # the longest that one hold kept any one thread waiting
    time: int  # when that began
    cost_ns: int  # all the waiting during these holds
    waiters: set[int] = field(default_factory=set)
    ongoing: bool = False  # one had not ended when the trace or its thread did
    asleep_ns: int = 0  # of `cost_ns`, the part in which the holder slept
    switch_interval: int = 5_000_000  # during the longest
    more_waiters: bool = False  # the blame was summed, so `waiters` has only some of them


LONG_HOLD_INTERVALS = 3  # switch intervals


@dataclass(slots=True)
class BlockedWithGil:
    """Waits of one thread at one site, each over a switch interval long, made with the GIL held."""

    lock: int
    thread: int
    site: int
    count: int = 0
    wait_ns: int = 0
    earlier_ns: int = 0  # the part of those waits that lies before a live reading's span
    longest_ns: int = 0
    time: int = 0  # when the longest began
    cost_ns: int = 0  # the time that others waited for the GIL meanwhile
    starved_ns: int = 0  # of that, the share in which this thread or the lock's holder had no CPU
    holder: int | None = None  # of the lock, when the longest began
    holder_site: int = 0


@dataclass(slots=True)
class Convoy:
    """GIL waits of 0.8 switch intervals or more, each after under 0.2 of one away from the GIL.

    A wait after a forced drop is not among them. At Level.WAITS the drop isn't seen, so the time away
    is taken from the end of the thread's last GIL wait, which is an upper bound.
    """

    lock: int
    waiter: int
    holder: int | None  # when the wait began
    site: int  # the waiter's
    time: int  # when the first began
    last: int  # when the last ended
    count: int = 0
    wait_ns: int = 0
    away_ns: int = 0  # the time without the GIL before these waits


def _no_intervals(start: int, end: int) -> Iterator[Table]:
    return iter(())


@dataclass(slots=True)
class PastHangs:
    """What has been seen to hang. All readings of a live analysis share one, since old snapshots go."""

    cycles: set[frozenset[Hashable]] = field(default_factory=set)  # each has its locks' `Run.lasting_key`
    named_locks: set[frozenset[str]] = field(default_factory=set)  # of the hangs that have no cycle
    inversions: set[str] = field(default_factory=set)  # the ids of those that a deadlock stands for


@dataclass(slots=True)
class Run:
    """All that the analysis knows of one or more traces."""

    headers: list[Header]  # one for each trace; `level` is None for a dump
    wall_start: int  # time 0, in nanoseconds since 1970
    duration_ns: int
    start: int = 0  # where the figures begin: later under --keep-last, or after a live reading
    complete: bool = True
    warnings: list[str] = field(default_factory=list)
    end_reasons: list[str | None] = field(default_factory=list)  # one for each trace
    event_count: int = 0
    lost_events: int = 0
    processes: list[RunProcess] = field(default_factory=list)
    threads: list[RunThread] = field(default_factory=list)
    locks: list[Lock] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)  # `process` is never None: one for each process
    blame: list[Blame] = field(default_factory=list)  # the greatest first
    rare_events: list[RareEvent] = field(default_factory=list)  # in order of time
    open_holds: list[Held] = field(default_factory=list)  # never released; a dead thread's too, but no GIL
    open_waits: list[Waiting] = field(default_factory=list)  # at the thread's end or the trace's
    orders: Table = field(default_factory=lambda: np.empty(0, RUN_ORDER))
    orders_left_out: int = 0  # rows that are on cycles, but were more than the analysis takes
    # By thread, the (start, end) of holds that began before the watching did, so that `orders` lacks them.
    unseen_holds: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    snapshots: list[RunSnapshot] = field(default_factory=list)  # in order of time
    task_snapshots: list[TaskSnapshot] = field(default_factory=list)  # each process's in order of time
    long_holds: list[LongHold] = field(default_factory=list)
    blocked_with_gil: list[BlockedWithGil] = field(default_factory=list)
    convoys: list[Convoy] = field(default_factory=list)
    waits: list[WaitPlace] = field(default_factory=list)  # the greatest first
    starved_holders: list[StarvedHolder] = field(default_factory=list)
    loop_blocks: list[LoopBlocks] = field(default_factory=list)
    labels: Table = field(default_factory=lambda: np.empty(0, LABEL_SPAN))
    replay: Callable[[int, int], Iterator[Table]] = _no_intervals
    samples: Callable[[], Iterator[Table]] = lambda: iter(())  # reads the events again, as `intervals` does
    past_hangs: PastHangs = field(default_factory=PastHangs)

    def intervals(self, start: int | None = None, end: int | None = None) -> Iterator[Table]:
        """Yields batches of the INTERVALs that overlap a span of time, uncut and unordered.

        This reads the events again, and a live Run has none. So it is for views, never for findings.
        """
        return self.replay(self.start if start is None else start, self.duration_ns if end is None else end)

    @property
    def watched(self) -> tuple[int, int]:
        """When the first probes went on within the period, and when the last came off."""
        first = max(self.start, min((window.start for window in self.coverage), default=self.start))
        last = min(self.duration_ns, max((window.end for window in self.coverage), default=self.duration_ns))
        return (first, last) if first < last else (self.start, self.duration_ns)

    @property
    def watched_ns(self) -> int:
        """The length that every view gives for the run."""
        return self.watched[1] - self.watched[0]

    def holder_name(self, row: Blame) -> str | None:
        """Returns who is blamed, or None for a hand-off and for a holder that wasn't seen."""
        if row.holder is not None:
            return self.threads[row.holder].name
        return SEVERAL_THREADS if row.cause is Cause.HELD else None

    def lasting_key(self, lock: int) -> Hashable:
        """Returns what identifies a lock in every reading of a live analysis, where its id may change."""
        process = self.processes[self.locks[lock].process]
        return process.trace, process.id_in_trace, self.locks[lock].key

    def process_of(self, thread: int) -> RunProcess:
        return self.processes[self.threads[thread].process]
