"""Decides when to take snapshots: a process that hangs emits nothing, so silence is the sign.

A long wait for a lock shows in the events. For any other hang, see hang_watch.py.

A snapshot of thousands of threads takes a second, so it is made in slices between the recorder's other
work. The last ones have a deadline. Whatever is left out is written to the trace as a Gap.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from ...tracefile.events import Flag, Type
from ...tracefile.idle import kind_of_wait
from ...tracefile.kinds import Kind
from ...tracefile.progress import unmoved_threads
from ...tracefile.recording import Sink, Table
from ...tracefile.records import Gap, Snapshot
from ...tracefile.resources import Purpose
from ..process.live import LiveProcess
from ..snapshot import SnapshotBuilder, SnapshotResult, SnapshotTarget
from ..snapshot.motion import Stay
from ..snapshot.resources.waiter import JobView
from ..snapshot.threads import ThreadCopy
from ..sources.source import Source
from .hang_watch import HangWatch
from .image import Image
from .notes import NoteReader
from .stack_reader import StackReader
from .task_sampler import TaskSampler
from .tree import Tree

# By the type of an event: whether it begins a wait, or shows that none is under way.
_TELLS_OF_WAITS = np.isin(np.arange(256), (Type.SAMPLE, Type.RUNNING, Type.READY), invert=True)
_LONG_WAIT_NS = 100_000_000
_PAUSE_NS = 300_000_000  # between snapshots of one process
_LAST_PAUSE_NS = 100_000_000  # between the two at the end: many switch intervals
_REST_FACTOR = 4  # after a snapshot, none for so many times its cost
_LOOK_DELAY_NS = 1_000_000_000
_SLICE_NS = 20_000_000
_LAST_SNAPSHOTS_NS = 350_000_000
# The last snapshots get this much work however slow the host is: a piece is one stage of reading one thread.
_ASSURED_PIECES = 400
_ASSURED_STACKS = 16
_MAX_STACKS = 200  # different ones in a snapshot
_MANY_THREADS = 100  # their stacks are named at once, since there would be no time for it at the end

_NO_LAST_SNAPSHOT = "there was no time for the last snapshot, so a hang may have been missed"
_NO_TIME_FOR_STACKS = "there was no time to name every thread's stack in the last snapshot"
_TOO_MANY_STACKS = f"a snapshot keeps {_MAX_STACKS} different stacks, so some threads have none"


@dataclass
class _ProcessState:
    waits: dict[int, tuple[int, int, int]] = field(default_factory=dict)  # by tid: since, kind, site
    asleep_with_gil: dict[int, int] = field(default_factory=dict)  # by tid: since
    stuck: bool = False  # its GIL was, when we last looked
    situation: object = None
    to_take: int = 1  # snapshots still to take of it. A cycle counts once it is seen twice.
    with_stacks: bool = False  # those are part of the rounds that a look has asked for
    last: int = 0
    adopted: bool = False  # it was running before we came
    snapshot: Snapshot | None = None  # the latest
    unconfirmed: bool = False  # one of the last snapshots shows what may be a hang, for the first time
    may_be_stuck: bool = False  # as its latest snapshot shows it
    named: bool = False  # that snapshot has stacks
    last_seen: dict[int, ThreadCopy] = field(default_factory=dict)


class SnapshotTaker:
    def __init__(
        self, source: Source, tree: Tree, notes: NoteReader, stacks: StackReader, sink: Sink
    ) -> None:
        self._taken = 0
        self._source, self._tree, self._notes, self._stacks, self._sink = source, tree, notes, stacks, sink
        self._states: dict[Image, _ProcessState] = {}
        self._job = JobView(self._members)
        self._watch = HangWatch()
        self._tasks = TaskSampler(tree, self._target, sink)
        self._resting_until = 0
        self._due: deque[Image] = deque()
        self._taking: Generator[None] | None = None  # the rest of the snapshot that is under way
        self._cost = 0  # its CPU time in earlier slices
        self._slice_start = 0  # our CPU time when this slice began
        self._hurried = False  # it is a look, or its process may be stuck already, so no rest follows
        self._in_round = False  # a look asked for it, and its process's symbols have been read before
        self._deadline: int | None = None  # of the last snapshots
        self._pieces = 0  # of work on the last snapshots

    @property
    def snapshots(self) -> int:
        """How many have been written, of threads or of tasks."""
        return self._taken + self._tasks.snapshots

    @property
    def next_sample(self) -> int:
        """The time at which `work` should be called to sample asyncio's tasks, even if it isn't `busy`."""
        return self._tasks.next_sample

    def adopt(self, image: Image) -> None:
        """Asks for a first snapshot of a process that was running before we came, and may be stuck."""
        self._states[image] = _ProcessState(adopted=True)

    def _state(self, image: Image) -> _ProcessState:
        if image not in self._states:
            self._states[image] = _ProcessState(to_take=0)
        return self._states[image]

    def _target(self, image: Image) -> SnapshotTarget:
        return SnapshotTarget(
            process=image.record.id,
            view=LiveProcess(image.pid, image.space, self._source.registers),
            interpreter=image.interpreter,
            thread_id=lambda tid, ns_tid: image.thread(tid, ns_tid).id,
            last_seen=self._state(image).last_seen,
            job=self._job,
        )

    def _members(self) -> dict[int, SnapshotTarget]:
        return self._job.shared(
            "members", lambda: {pid: self._target(image) for pid, image in self._tree.living.items()}
        )

    def see(self, raw: Table) -> None:
        """Follows who is waiting, from each thread's last event."""
        own = np.flatnonzero(_TELLS_OF_WAITS.take(raw["type"]))[::-1]
        tids = raw["tid"][own]
        own = own[np.append(True, tids[1:] != tids[:-1])[: len(own)]]
        for event in raw[own[np.unique(raw["tid"][own], return_index=True)[1]]]:
            if (image := self._tree.images.get(int(event["image"]))) and image.alive:
                waits, tid = self._state(image).waits, int(event["tid"])
                if event["type"] == Type.WAIT and event["kind"] not in (Kind.IDLE, Kind.GIL):
                    waits[tid] = int(event["time"]), int(event["kind"]), int(event["site"])
                else:
                    waits.pop(tid, None)
                asleep = self._state(image).asleep_with_gil
                flags = event["flags"] & (Flag.HOLDS_GIL | Flag.NO_FUTEX)
                if event["type"] == Type.WAIT and flags == Flag.HOLDS_GIL:
                    asleep[tid] = int(event["time"])
                else:
                    asleep.pop(tid, None)

    def schedule(self, seen_until: int) -> None:
        """Decides which processes are due for a snapshot, which `work` then takes."""
        now = time.monotonic_ns()
        self._watch.failures += sum(bool(image.record.exit) for image in self._states)
        self._states = {image: state for image, state in self._states.items() if image.alive}
        due = []
        for image, state in self._states.items():
            long_waits = frozenset(
                (tid, since)
                for tid, (since, kind, site) in state.waits.items()
                if since < seen_until - _LONG_WAIT_NS and not self._is_for_no_lock(kind, site)
            )
            # A cycle can also be closed by a thread that asks for the GIL, or by a holder's exit.
            # A GIL that stays put with no long wait may be held in a join.
            stuck = self._gil_is_stuck(image, now)
            starved, state.stuck = stuck and state.stuck, stuck  # once may be the scheduler's doing
            joins = starved and any(
                since < seen_until - _LONG_WAIT_NS for since in state.asleep_with_gil.values()
            )
            situation = (long_waits, starved, image.exits) if long_waits or joins else None
            if situation != state.situation:
                state.situation, state.to_take = situation, 2 if situation else state.to_take
            if state.to_take and now - state.last > _PAUSE_NS:
                due.append(image)
        self._due = deque(sorted(due, key=lambda image: (self._states[image].last, image.key)))

    def _is_for_no_lock(self, kind: int, site: int) -> bool:
        """Returns whether a wait is for no lock. An idle wait on a lock may be a join that hangs."""
        in_stack = Kind.IDLE if site in self._stacks.idle_sites else Kind.NONE
        return kind_of_wait(Kind(kind), in_stack) == Kind.IDLE

    @property
    def busy(self) -> bool:
        """Whether `work` has something to do now."""
        if self._taking is not None or self._look_is_due():
            return True
        return bool(self._due) and time.monotonic_ns() >= self._resting_until

    def _look_is_due(self) -> bool:
        """Snapshots come first, but one process that keeps asking for them can't put a look off for ever."""
        return time.monotonic_ns() >= self._watch.next_look + (_LOOK_DELAY_NS if self._due else 0)

    def work(self) -> None:
        """Goes on with the snapshots that are due, for one slice of time."""
        self._tasks.work()
        end = time.monotonic_ns() + _SLICE_NS
        while self.busy and time.monotonic_ns() < end:
            if self._taking is None and self._look_is_due():
                self._taking, self._cost, self._hurried = self._look(), 0, True
                self._in_round = False
            elif self._taking is None:
                state = self._state(image := self._due.popleft())
                stacks = state.with_stacks or state.situation is not None
                self._taking, self._cost = self._take(image, stacks=stacks), 0
                self._hurried = state.with_stacks or (state.adopted and state.snapshot is None)
                self._in_round = state.with_stacks and state.named
            self._slice_start = time.thread_time_ns()
            paused = any(time.monotonic_ns() >= end for _ in self._taking)
            self._cost += time.thread_time_ns() - self._slice_start
            if not paused:
                self._taking = None
                self._rest()

    def _look(self) -> Generator[None]:
        """Reads every Python without writing anything, and asks for two rounds if the job may hang."""
        stays: list[Stay] = []
        for image in [image for image in self._tree.living.values() if image.probes]:
            builder = SnapshotBuilder(self._target(image), with_names=False)
            with closing(self._read(image, builder)) as pieces:
                yield from takewhile(lambda _: image.alive, pieces)  # noqa: B023
            stays += builder.stays().values()
            if len(self._tree.living) > 1 and (state := self._state(image)).snapshot is None:
                state.to_take = state.to_take or 1  # only a snapshot tells a worker's role and its rank
            yield
        if self._watch.is_worth_writing(stays, self._cost + time.thread_time_ns() - self._slice_start):
            self.ask_for_rounds()

    def ask_for_rounds(self) -> None:
        """Asks for two snapshots of every process, with stacks."""
        for image in self._readable():
            state = self._state(image)
            state.to_take, state.with_stacks = 2, True
        self._due = deque(self._readable())

    def _readable(self) -> list[Image]:
        """Returns the living processes, without the Pythons that were refused."""
        return [image for image in self._tree.living.values() if image.probes or not image.error]

    def _rest(self) -> None:
        # The first ones are expensive for reading symbols, which is not to be held against the next.
        cost = min(self._cost, _PAUSE_NS // _REST_FACTOR) if self._taken < 3 else self._cost
        if self._in_round:  # a round is read as one moment, so its rests come afterwards
            self._watch.next_look += _REST_FACTOR * cost
        elif not self._hurried:
            self._resting_until = time.monotonic_ns() + _REST_FACTOR * cost

    def _gil_is_stuck(self, image: Image, now: int) -> bool:
        return image.probes is not None and now - image.probes.gil_stuck_at() < _LONG_WAIT_NS

    def take_last(self, *, with_stacks: bool = False) -> None:
        """Takes a snapshot of each process, and a second where a hang needs confirming, as time allows."""
        if self._taking:
            self._taking.close()  # what it has read is kept, and used again
        self._tasks.take_last()
        self._taking, self._deadline, self._pieces = None, time.monotonic_ns() + _LAST_SNAPSHOTS_NS, 0
        images = self._readable()
        images.sort(
            key=lambda image: (not image.probes, self._state(image).situation is None, len(image.threads))
        )
        first, second = deque(images), deque[tuple[int, Image]]()
        while first or second:
            if second and (not first or second[0][0] <= time.monotonic_ns()):
                due, image = second.popleft()
                time.sleep(0 if self._out_of_time() else max(0, due - time.monotonic_ns()) / 1e9)
                deque(self._take(image, stacks=True), maxlen=0)
            else:
                state = self._state(image := first.popleft())
                deque(self._take(image, stacks=with_stacks), maxlen=0)
                if state.unconfirmed and state.snapshot:
                    second.append((state.snapshot.time + _LAST_PAUSE_NS, image))
                if not first and any(self._state(each).may_be_stuck for each in images):
                    second += self._without_stacks(images)  # any of them may be what the others wait for
        self._deadline = None

    def _without_stacks(self, images: list[Image]) -> Iterator[tuple[int, Image]]:
        """Yields the processes that are getting no stacks so far, with the time for their second snapshot."""
        for image in images:
            state = self._state(image)
            if state.snapshot and not state.named and not state.unconfirmed:
                yield state.snapshot.time + _LAST_PAUSE_NS, image

    def _out_of_time(self) -> bool:
        """Counts one piece of work, and tells whether the last snapshots have to stop before it."""
        if self._deadline is None:
            return False
        self._pieces += 1
        return self._pieces > _ASSURED_PIECES and time.monotonic_ns() > self._deadline

    def _take(self, image: Image, *, stacks: bool) -> Generator[None]:
        """Takes a snapshot, and yields after each piece of the work.

        Naming the frames is most of the cost, and a healthy process needs none. A snapshot that lacks a
        thread would show a lock's holder as ended, so one that can't be read whole is dropped.
        """
        state = self._state(image)
        # No other snapshot tells of a process that was there before us, or of a new long wait for a lock.
        is_first = state.adopted and state.snapshot is None
        is_needed = bool(image.probes and (is_first or (state.situation and state.to_take)))
        state.to_take, state.last, state.unconfirmed = max(0, state.to_take - 1), time.monotonic_ns(), False

        self._notes.read()
        builder = SnapshotBuilder(self._target(image))
        with closing(self._read(image, builder)) as pieces:
            for _ in pieces:
                if not image.alive:
                    return
                if self._out_of_time():
                    self._left_out(image, _NO_LAST_SNAPSHOT, builder.time, hides_threads=is_needed)
                    return
                yield
        state.with_stacks &= state.to_take > 0
        state.may_be_stuck = image.interpreter is not None and _may_be_stuck(builder)
        if self._deadline and state.may_be_stuck:
            state.unconfirmed = not _confirms(builder, state.snapshot)
            # Else the second snapshot gets them. But only its stack shows that a running thread stays put.
            runs = any(each.state == "running" for each in builder.states.values())
            stacks = stacks or runs or not state.unconfirmed
        state.named = stacks or (len(builder.states) > _MANY_THREADS and not state.unconfirmed)
        if state.named:
            yield from builder.name_stacks(self._affordable_stacks(image, builder))
        if taken := builder.finish(self._sink):
            self._taken += 1
            self._learn(image, taken)

    def _read(self, image: Image, builder: SnapshotBuilder) -> Generator[None]:
        yield
        self._source.look_at(image.pid)
        self._notes.read()
        holds = {}
        for tid in list(image.threads):
            holds[tid] = image.held_locks(tid)
            yield
        yield from builder.read(holds)

    def _affordable_stacks(self, image: Image, builder: SnapshotBuilder) -> Iterator[int]:
        """Yields the tids whose stacks are to be named. One that an earlier snapshot named is free."""
        cause, start = None, time.monotonic_ns()
        for number, tid in enumerate(builder.by_interest()):
            if number < _ASSURED_STACKS or builder.was_named(tid):
                yield tid
            elif len(builder.sites) >= _MAX_STACKS:
                cause = _TOO_MANY_STACKS
            elif self._out_of_time():
                cause = _NO_TIME_FOR_STACKS
            else:
                yield tid
        if cause:
            self._left_out(image, cause, start)

    def _left_out(self, image: Image, cause: str, start: int, *, hides_threads: bool = False) -> None:
        self._sink.add(Gap(image.record.id, cause, start, time.monotonic_ns(), hides_threads=hides_threads))

    def _learn(self, image: Image, taken: SnapshotResult) -> None:
        """Notes the threads' names, and from a first snapshot the waits that began before we came."""
        state = self._state(image)
        first, state.snapshot = state.snapshot is None, taken.snapshot
        record = taken.describe(image.record)
        image.update(switch_interval=record.switch_interval, role=record.role, rank=record.rank)
        for seen, thread_state in zip(taken.threads, taken.snapshot.threads, strict=True):
            if (known := image.threads.get(seen.tid)) and known != seen:
                names = {"name": seen.name or known.name, "native_name": seen.native_name}
                image.update_thread(known, python=known.python or seen.python, **names)
            if first and (wait := thread_state.waits_for) and wait.kind != Kind.GIL:
                state.waits.setdefault(seen.tid, (0, wait.kind, 0))


def _may_be_stuck(builder: SnapshotBuilder) -> bool:
    """Returns False for a process that gets on, and whose threads wait for nothing but the GIL."""
    waits = [thread.waits_for for thread in builder.states.values() if thread.waits_for]
    running = any(thread.state == "running" for thread in builder.states.values())
    stays = any(stay.duration_ns >= _LONG_WAIT_NS for stay in builder.stays().values())
    return not running or stays or any(wait.kind != Kind.GIL for wait in waits)


def _confirms(builder: SnapshotBuilder, before: Snapshot | None) -> bool:
    """Whether an earlier snapshot already shows all that may be a hang in this one."""
    if before is None or builder.finalizing or builder.time - before.time < _LAST_PAUSE_NS:
        return False
    unmoved = unmoved_threads(before, builder.snapshot())
    waits = {state.thread: state.waits_for for state in before.threads if state.thread in unmoved}
    working = (state for state in builder.states.values() if state.purpose is Purpose.WORKING)
    return all(state.thread in unmoved for state in working if state.needs or state.still_ns) and all(
        state.waits_for == waits.get(state.thread) for state in builder.states.values() if state.waits_for
    )
