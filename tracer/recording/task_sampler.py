"""Samples asyncio's tasks during a recording, with at most a fiftieth of a core for all processes.

The waits that the samples find are summed, and written as TaskWaits. A TaskSnapshot is written only when a
deadlock forms or ends, when a wait is longer than any before it at that place, and at the end.
"""

from __future__ import annotations

import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Hashable
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from ...tracefile.recording import Sink
from ...tracefile.records import TaskHolder, TaskWait, TaskWaits
from ...tracefile.resources import Resource
from ...tracefile.task_graph import MIN_INFERRED_STILL_NS, MIN_STILL_NS, find_cycles
from ..snapshot import SnapshotTarget
from ..snapshot.tasks.crowds import MAX_NAMES
from ..snapshot.tasks.waits import Waiter
from ..snapshot.tasks.watcher import TaskWatcher
from .image import Image
from .tree import Tree

_PAUSES_NS = 40_000_000, 90_000_000  # a pause is random, so that samples keep no step with the program
# A process without tasks is left alone for a tenth of the time that it has had none, within these bounds.
_IDLE_PAUSES_NS = 100_000_000, 2_000_000_000
_COST_FACTOR = 50
_SAVINGS_NS = 10_000_000_000  # the allowance of so much time may be spent at once
_MAX_ADVANCES = 4  # rounds that may be taken before they are earned, to confirm a cycle
_SLICE_NS = 10_000_000
_LAST_READINGS_NS = 300_000_000  # for a last look at the processes that had no tasks before
_LAST_READINGS_CPU_NS = 5_000_000_000  # for all the last readings
_MAX_LAST_READINGS = 5  # of one process: enough to find a cycle, to look into it and to confirm it
_WRITE_EVERY_NS = 500_000_000
_WRITE_IDLE_EVERY_NS = 5_000_000_000  # if all the waiting was for work
_MIN_LONG_WAIT_NS = 500_000_000
_GROWTH = 1.2  # a long wait is written again when it has grown by this factor
_MAX_HOLDERS = 8  # places of holders, in one TaskWait
_OUTSIDE = (Resource.TIME, Resource.SOCKET_DATA, Resource.SOCKET_ROOM)


class _Place(NamedTuple):
    thread: int
    site: int
    resource: Resource
    on: str
    for_work: bool


@dataclass(slots=True)
class _Sum:
    count: int = 0
    total_ns: int = 0
    max_ns: int = 0
    names: dict[str, None] = field(default_factory=dict)
    holders: dict[tuple[int, int, bool], _Sum] = field(default_factory=dict)  # by thread, site and `asleep`

    def add(self, name: str, ns: int) -> None:
        self.total_ns += ns
        if len(self.names) < MAX_NAMES:
            self.names[name] = None


class _Sampled:
    """One process, with the sums that are yet to be written."""

    def __init__(self, target: SnapshotTarget, sink: Sink) -> None:
        self.watcher, self._process, self._sink = TaskWatcher(target), target.process, sink
        self.snapshots = self.next_sample = 0
        self._queue_lengths = Counter[_Place]()
        self._had_tasks_at = time.monotonic_ns()
        self._written_wait_ns = 0  # the longest in the latest snapshot, while it goes on
        self._sums: dict[_Place, _Sum] = defaultdict(_Sum)
        self._written_until = self._sampled_until = self._last_ended = 0
        self._sent_sites: set[int] = set()
        self._longest_ns: dict[int, int] = {}  # the longest wait that was written, by site
        self._stuck: Hashable = frozenset()
        self._has_deadlock = False
        self._counted: tuple[list[Waiter], list[tuple[_Place, list[Waiter]]]] = [], []

    def sample(self) -> Generator[None]:
        watcher, had_tasks = self.watcher, bool(self.watcher.waiters)
        yield from watcher.read()
        if watcher.waiters:
            self._had_tasks_at, self.next_sample = watcher.started, 0
        else:
            now = time.monotonic_ns()
            pause_ns = max(_IDLE_PAUSES_NS[0], (now - self._had_tasks_at) // 10)
            self.next_sample = now + min(pause_ns, _IDLE_PAUSES_NS[1])
        if watcher.started <= self._sampled_until:
            return  # the process could not be read
        span_ns = watcher.started - self._sampled_until if self._sampled_until else 0
        span_ns = span_ns if had_tasks else min(span_ns, _PAUSES_NS[0])
        self._written_until = self._written_until if self._sums else watcher.started - span_ns
        self._sampled_until = watcher.started
        if span_ns:
            self._add(span_ns)
            self._last_ended = watcher.ended
        is_busy = any(not place.for_work for place in self._sums)
        if watcher.started - self._written_until >= (_WRITE_EVERY_NS if is_busy else _WRITE_IDLE_EVERY_NS):
            self.write_waits()
        if self._deadlocks_have_changed() | self._long_waits_have_changed():
            self.write_snapshot()

    def _site(self, waiter: Waiter, *, is_stuck: bool = False) -> int:
        if (site := self.watcher.site(waiter, is_stuck=is_stuck)) is None:
            return 0
        if site.id not in self._sent_sites:
            self._sent_sites.add(site.id)
            self._sink.add(site)
        return site.id

    def _queues(self) -> list[tuple[_Place, list[Waiter]]]:
        """Returns the tasks that wait on a primitive, by their place and by whom they wait for."""
        if self._counted[0] is not self.watcher.waiters:  # else no task has moved
            queues: dict[tuple[_Place, int], list[Waiter]] = defaultdict(list)
            for each in self.watcher.waiters:
                if each.primitive and each.resource is not None:
                    place = _Place(
                        self.watcher.thread(each), self._site(each), each.resource, each.on, each.for_work
                    )
                    queues[place, each.primitive * bool(each.releasers)].append(each)
            self._counted = self.watcher.waiters, [(place, queue) for (place, _), queue in queues.items()]
        return self._counted[1]

    def _add(self, span_ns: int) -> None:
        """Adds the latest reading, which stands for the time since the one before."""
        watcher, lengths, arrivals = self.watcher, Counter[_Place](), Counter[_Place]()
        for place, queue in self._queues():
            sums, starts = self._sums[place], [watcher.stays[each.task.address].in_wait for each in queue]
            lengths[place] += (length := sum(each.count for each in queue))
            arrivals[place] += sum(start > self._last_ended for start in starts)
            sums.max_ns = max(
                sums.max_ns, max(watcher.started - min(starts), 0) + min(span_ns, _PAUSES_NS[1])
            )
            for waiter in queue:
                sums.add(waiter.task.name, span_ns * waiter.count)
            for holder in (holders := queue[0].releasers):
                key = watcher.thread(holder), self._site(holder), holder.resource in _OUTSIDE
                sums.holders.setdefault(key, _Sum()).add(holder.task.name, span_ns * length // len(holders))
        # Of the tasks that were not read whole, only the growth of their queue shows how many are new.
        for place, count in (arrivals | (lengths - self._queue_lengths)).items():
            self._sums[place].count += count
        self._queue_lengths = lengths

    def write_waits(self) -> None:
        waits = []
        for place, sums in self._sums.items():
            greatest = sorted(sums.holders.items(), key=lambda item: -item[1].total_ns)[:_MAX_HOLDERS]
            holders = (
                TaskHolder(thread, tuple(each.names), site, each.total_ns, asleep)
                for (thread, site, asleep), each in greatest
            )
            waits.append(
                TaskWait(
                    **place._asdict(),
                    names=tuple(sums.names),
                    total_ns=sums.total_ns,
                    max_ns=sums.max_ns,
                    count=sums.count,
                    holders=tuple(holders),
                )
            )
        if waits:
            self._sink.add(TaskWaits(self._process, self._written_until, self._sampled_until, tuple(waits)))
        self._sums.clear()

    def _deadlocks_have_changed(self) -> bool:
        watcher = self.watcher
        ages = ((watcher.still_ns(each), each) for each in watcher.stuck)
        stuck = frozenset(
            (self._site(each, is_stuck=True), ns >= MIN_INFERRED_STILL_NS, watcher.cancellers)
            for ns, each in ages
            if ns >= MIN_STILL_NS
        )
        before, self._stuck = self._stuck, stuck
        if stuck == before:
            return False
        had_deadlock, self._has_deadlock = self._has_deadlock, bool(find_cycles(watcher.snapshot()[0].tasks))
        return had_deadlock or self._has_deadlock

    def _long_waits_have_changed(self) -> bool:
        """Returns whether a wait is the longest so far at its place, or whether such a one has ended."""
        news = Counter[int]()
        for place, queue in self._queues():
            if place.resource.traits.held_by_task and not place.for_work:
                waited_ns = max(map(self.watcher.waited_ns, queue))
                if waited_ns >= max(_MIN_LONG_WAIT_NS, _GROWTH * self._longest_ns.get(place.site, 0)):
                    news[place.site] = max(news[place.site], waited_ns)
        self._longest_ns |= news
        has_ended = self._written_wait_ns > 0 and self.watcher.longest_wait_ns() < self._written_wait_ns
        if news or has_ended:
            self._written_wait_ns = max(news.values(), default=0)
        return bool(news) or has_ended

    def write_snapshot(self, *, is_late: bool = False) -> None:
        self.watcher.write_snapshot(self._sink, is_late=is_late)
        self.snapshots += 1


class TaskSampler:
    """Call `work` whenever `next_sample` has come, and `take_last` at the end."""

    def __init__(self, tree: Tree, target: Callable[[Image], SnapshotTarget], sink: Sink) -> None:
        self._tree, self._target, self._sink = tree, target, sink
        self.next_sample = 0
        self.snapshots = 0
        self._processes: dict[Image, _Sampled] = {}
        self._round: Generator[None] | None = None  # the rest of the one that is under way
        self._paid_until = 0  # the time by which the work so far will have been earned
        self._cost_ns, self._greatest_cost_ns = 0, _SAVINGS_NS // _COST_FACTOR  # of this round, and of any
        self._advances = 0

    def work(self) -> None:
        """Goes on with a round of samples if one is due, for one slice of time."""
        if (now := time.monotonic_ns()) < self.next_sample:
            return
        cpu_ns = time.thread_time_ns()
        if self._round is None:
            if self._paid_until <= now:
                self._paid_until, self._advances = max(self._paid_until, now - _SAVINGS_NS), _MAX_ADVANCES
            self._round, self._cost_ns = self._sample_all(), 0
        is_paused = any(time.monotonic_ns() >= now + _SLICE_NS for _ in self._round)
        self._cost_ns += time.thread_time_ns() - cpu_ns
        if not is_paused:
            self._round, self.next_sample = None, self._rest_until(now)

    def _rest_until(self, now: int) -> int:
        """Charges the round that has ended, and returns the time for the next."""
        # A round that first meets many tasks reads them whole, which is not to be held against the next.
        self._paid_until += _COST_FACTOR * min(self._cost_ns, self._greatest_cost_ns)
        self._greatest_cost_ns = max(self._greatest_cost_ns, self._cost_ns)
        processes = self._processes.values()
        if (
            self._paid_until > now
            and self._advances
            and any(each.watcher.suspects_cycle for each in processes)
        ):
            self._advances -= 1
            return now + MIN_INFERRED_STILL_NS // 2
        # A new process may come before any of the known ones is due.
        due = min([now + _IDLE_PAUSES_NS[0], *(each.next_sample for each in processes)])
        return max(due, now + random.randrange(*_PAUSES_NS), self._paid_until)

    def _living(self) -> list[tuple[Image, _Sampled]]:
        for image in [image for image in self._processes if not image.alive]:
            self._processes.pop(image).write_waits()
        for image in self._tree.living.values():
            if image.probes and image.interpreter and image not in self._processes:
                self._processes[image] = _Sampled(self._target(image), self._sink)
        return list(self._processes.items())

    def _sample(self, sampled: _Sampled) -> Generator[None]:
        before = sampled.snapshots
        yield from sampled.sample()
        self.snapshots += sampled.snapshots - before

    def _sample_all(self) -> Generator[None]:
        for image, sampled in self._living():
            if image.alive and time.monotonic_ns() >= sampled.next_sample:
                yield from self._sample(sampled)
            yield

    def take_last(self) -> None:
        """Writes what is left, and each process's tasks as they are now or, if time is short, last were."""
        if self._round:
            self._round.close()
        self._round, deadline = None, time.thread_time_ns() + _LAST_READINGS_CPU_NS
        processes = [sampled for _, sampled in self._living()]
        unfinished = set(processes)
        with closing(self._sample_last(processes, unfinished)) as pieces:
            any(time.thread_time_ns() >= deadline for _ in pieces)
        for sampled in processes:
            is_late = sampled in unfinished and sampled.watcher.has_asyncio
            sampled.write_waits()
            if sampled.watcher.waiters or sampled.watcher.left_out or sampled.snapshots or is_late:
                sampled.write_snapshot(is_late=is_late)

    def _sample_last(self, processes: list[_Sampled], unfinished: set[_Sampled]) -> Generator[None]:
        """Reads until no cycle is in doubt, and takes each process out of `unfinished` when it is done."""
        hurry_at = time.monotonic_ns() + _LAST_READINGS_NS
        for _ in range(_MAX_LAST_READINGS):
            for sampled in [each for each in processes if each in unfinished]:
                watcher = sampled.watcher
                if watcher.has_asyncio or not watcher.started or time.monotonic_ns() < hurry_at:
                    yield from self._sample(sampled)
                if not watcher.suspects_cycle:
                    unfinished.remove(sampled)
                yield
            if not unfinished:
                return
            time.sleep(MIN_INFERRED_STILL_NS / 2e9)
        unfinished.clear()  # Their cycles come and go.
