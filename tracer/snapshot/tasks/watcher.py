"""Reads one process's tasks again and again, and knows for how long each has waited."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Generator, Hashable
from dataclasses import dataclass, replace

from ....tracefile.recording import Sink
from ....tracefile.records import Frame, Site, TaskSnapshot, TaskState
from ....tracefile.resources import Resource
from ....tracefile.task_graph import MIN_INFERRED_STILL_NS, MIN_STILL_NS
from ...cpython.code_tables import line_of
from ...cpython.loans import Sources
from ...cpython.references import References
from ...cpython.runtime import Runtime
from ...cpython.tasks import MAX_TASKS, Registry, TaskReader, find_registry
from ...process.memory import Memory, Unreadable
from ..builder import SnapshotTarget, with_id
from .blocks import Blocks, Misses
from .crowds import MAX_NAMES, Crowds, place_of
from .holders import find_holders, lack_holders
from .rescuers import find_rescuers
from .summing import group_alike
from .timeouts import find_timeouts, has_timed_group, read_timers, stuck_among
from .waits import Waiter, WaitFinder

_READ_LIMIT_BYTES = 512 << 20  # of one reading, besides what each task is allowed
_REMEMBER_NS = 20_000_000_000  # types and code objects are remembered by address, and addresses get reused
_MAX_SITES = 2048  # await chains of one process. Further ones have no stack. Stuck tasks get as many more.
_MAX_GROUPS = 4096  # in a snapshot
_MAX_STUCK_GROUPS = 16384


@dataclass(slots=True)
class Stay:
    """Since when a task has been seen where it is. Each time is the end of a reading."""

    point: Hashable  # its future, and the address and the instruction of each frame
    at_point: int
    in_wait: int  # in this very wait. A loop's next wait often gets all the same addresses.
    unserved: int  # with nobody leaving the primitive's queue
    position: int = 0  # in that queue
    departures: int = 0  # from it


class TaskWatcher:
    """Run `read` to its end, and then look at `waiters` or call `snapshot`."""

    def __init__(self, target: SnapshotTarget, *, is_thorough: bool = False) -> None:
        """With `is_thorough`, every reading searches all frames for holders, and looks into any cycle."""
        assert target.interpreter is not None
        self._target, self._interpreter = target, target.interpreter
        self._sources = Sources(target.view.space, target.interpreter.version[1])
        self._references: References | None = None
        self._forget_at = 0
        self._registry: Registry | None = None
        self._searched: object = None  # what the process had loaded when the registry was last sought
        self._versions: list[int] | None = None  # of the thread states, before the latest reading
        self._own_loops: set[int] | None = set() if target.view.is_forked() else None
        self._names: dict[object, str] = {}
        self._misses: Misses = Counter()
        self._blocks: Blocks | None = None  # of the latest reading
        self._seeks_holders = False  # some task waited for a lock or a slot, so the next reading needs them
        self._is_thorough = is_thorough
        self._is_in_doubt = False  # the next reading is to be thorough
        self._is_settled = False  # another reading of unmoved tasks would find nothing new
        self._has_unchecked_cycle = False
        self._apart: set[Hashable] = set()  # the places whose tasks are all read whole, while in doubt
        self._thread_ids: dict[int, int] = {}  # by native id
        self._sites: dict[Hashable, Site] = {}
        self.waiters: list[Waiter] = []
        self.stays: dict[int, Stay] = {}  # by the address of the task
        self.stuck: list[Waiter] = []  # in a cycle or behind one, as far as the latest reading shows
        self.cancellers: tuple[Frame, ...] = ()  # as in TaskSnapshot
        self.left_out = 0
        self.started = self.ended = 0  # the latest reading

    def read(self) -> Generator[None]:
        """Reads the tasks anew, and yields after each small piece of work."""
        try:
            memory = self._target.view.open_memory()
        except Unreadable:
            self.waiters, self.stuck, self._versions = [], [], None
            return
        with memory:
            started = time.monotonic_ns()
            references = self._open(memory, started)
            if registry := self._registry or self._seek_registry(references):
                runtime = references.runtime
                states = runtime.walk_states()
                # A loop enters a Context for each step of a task, and the thread state counts that.
                versions = [runtime.pointer(each + runtime.layout.tstate_context_version) for each in states]
                if versions != self._versions:
                    while not (yield from self._read(TaskReader(references, registry, states), states)):
                        runtime.memory.renew(memory, _READ_LIMIT_BYTES)
                    is_running = any(each.task.running for each in self.waiters)
                    self._versions = versions if self._is_settled and not is_running else None
            self.started, self.ended = started, max(self.ended, started)

    def _open(self, memory: Memory, now: int) -> References:
        if self._references is None or now >= self._forget_at:
            self._references = References(Runtime(memory, self._interpreter, _READ_LIMIT_BYTES))
            self._forget_at = now + _REMEMBER_NS * bool(self._references.runtime.interpreters)
            self._names, self._misses = {}, Counter()
        self._references.runtime.memory.renew(memory, _READ_LIMIT_BYTES)
        return self._references

    def _seek_registry(self, references: References) -> Registry | None:
        """Looks for asyncio, unless the process has imported nothing since the last time."""
        runtime, space = references.runtime, self._target.view.space
        modules = [
            runtime.pointer(each + runtime.layout.interp_modules) for each in runtime.interpreters[-1:]
        ]
        loaded = [runtime.pointer(each + runtime.layout.var_size) for each in modules], len(space.modules)
        if loaded != self._searched:
            self._searched, self._registry = loaded, find_registry(references, space)
        return self._registry

    def _read(self, reader: TaskReader, states: list[int]) -> Generator[None, None, bool]:
        """Returns False if it has to be done again, with more of the tasks read whole."""
        finder = WaitFinder(reader, self._sources, self._names)
        blocks = Blocks(
            reader, self._sources, self._misses, is_thorough=self._is_thorough or self._is_in_doubt
        )
        before = {waiter.task.address: waiter for waiter in self.waiters}

        def read_whole(address: int) -> None:
            earlier = before.get(address)
            if task := reader.task(address, earlier.task if earlier else None):
                finder.add(task, earlier)
                if self._blocks:
                    blocks.carry_over(self._blocks, task)
                if self._seeks_holders:
                    blocks.of(task)
                finder.check_still_waits(task)

        crowds = Crowds(reader, finder, blocks, read_whole)
        yield from crowds.read(before, self._apart)
        thread_ids = self._keep_own(finder)
        yield from finder.finish(crowds.standing_for)
        yield from find_holders(finder, reader, blocks)
        waiters = list(finder.waiters.values())
        places = _places_in_queues(reader.references, waiters)
        stuck = stuck_among(waiters)
        unheld = {
            each.primitive for each in waiters if each.wants_hold and not each.releasers and not each.for_work
        }
        lacks_holders = lack_holders(reader, unheld)
        cancellers: tuple[Frame, ...] = ()
        if blocks.is_thorough:
            seeks_holder = lacks_holders or any(each.wants_hold and each.inferred for each in stuck)
            if (
                hiding := {
                    place_of(each)
                    for each in waiters
                    if each.count > 1
                    and (
                        (seeks_holder and blocks.may_hide_lock(each.task))
                        or (stuck and has_timed_group(each, reader.references, blocks))
                    )
                }
                - self._apart
            ):
                self._apart |= hiding
                return False
            if stuck:
                timers = yield from read_timers(reader, {each.task.loop for each in stuck})
                yield from find_timeouts(finder.waiters, stuck, reader, blocks, timers, crowds.standing_for)
                cancellers = yield from find_rescuers(waiters, reader, self._sources, timers, states)
        now = time.monotonic_ns()
        self.stays = {
            each.task.address: self._stay(each, places, now) for each in waiters if each.task.future
        }
        self.waiters, self.ended, self._thread_ids, self.cancellers = waiters, now, thread_ids, cancellers
        self.left_out = reader.left_out or int(reader.references.runtime.memory.is_exhausted)
        self._blocks, self._seeks_holders = blocks, any(each.wants_hold for each in waiters)
        # A quick search may miss a holder, and knows no timeouts. So it only says where to look closer.
        self._is_in_doubt = bool(stuck) or lacks_holders
        self._apart = self._apart if self._is_in_doubt else set()
        self.stuck = stuck_among(waiters) if stuck and blocks.is_thorough else []
        for waiter in () if blocks.is_thorough else stuck:
            waiter.open = True
        self._has_unchecked_cycle = bool(stuck) and not blocks.is_thorough
        self._is_settled = blocks.is_thorough or not self._is_in_doubt
        return True

    def _keep_own(self, finder: WaitFinder) -> dict[int, int]:
        """Drops the tasks that are not this process's to run. Returns the ids of the others' threads."""
        tasks = [waiter.task for waiter in finder.waiters.values()]
        if self._own_loops is not None:
            # A forked child has a copy of its parent's loop, which stays for good in the task that forked.
            copies = {task.loop for task in tasks if task.running} - self._own_loops
            self._own_loops = {task.loop for task in tasks} - copies
        found = {native: self._thread_id(native) for native in {task.thread for task in tasks}}
        for task in tasks:
            if found[task.thread] is None or (
                self._own_loops is not None and task.loop not in self._own_loops
            ):
                del finder.waiters[task.address]
        return {native: id for native, id in found.items() if id is not None}

    def _stay(self, waiter: Waiter, places: dict[int, tuple[int, int]], now: int) -> Stay:
        task = waiter.task
        point = hash((task.future, task.name, *(frame[1:3] for frame in task.frames)))
        stay = Stay(point, now, now, now, *places.get(task.future, ()))
        if (before := self.stays.get(task.address)) and before.point == point:
            stay.at_point = before.at_point
            if task.future in places and stay.departures == before.departures:
                stay.in_wait, stay.unserved = before.in_wait, before.unserved
            elif task.future in places and stay.position < before.position:
                stay.in_wait = before.in_wait
        return stay

    def _thread_id(self, native_id: int) -> int | None:
        """Returns the id of a thread in the trace, or None if it has ended."""
        if native_id in self._thread_ids:
            return self._thread_ids[native_id]
        view = self._target.view
        found = map(view.thread_status, sorted(view.thread_ids(), key=lambda tid: tid != native_id))
        status = next((each for each in found if each and each.ns_tid == native_id), None)
        return self._target.thread_id(status.tid, native_id) if status else None

    def thread(self, waiter: Waiter) -> int:
        """Returns the id in the trace of the thread that runs a task."""
        return self._thread_ids[waiter.task.thread]

    @property
    def has_asyncio(self) -> bool:
        return self._registry is not None

    @property
    def suspects_cycle(self) -> bool:
        """Whether the latest reading shows a cycle that further ones have yet to confirm."""
        return self._has_unchecked_cycle or any(self.still_ns(w) < MIN_INFERRED_STILL_NS for w in self.stuck)

    def runs_tasks(self, thread: int) -> bool:
        return thread in self._thread_ids.values()

    def longest_wait_ns(self) -> int:
        """Returns the longest `waited_ns` of a task that needs a lock or a slot for its work."""
        return max((self.waited_ns(w) for w in self.waiters if w.wants_hold and not w.for_work), default=0)

    def note_sleep(self, thread: int, since: int, until: int) -> None:
        """Takes note that a thread did not run between two times, so that its tasks' waits are older."""
        for waiter in self.waiters:
            stay = self.stays.get(waiter.task.address)
            if stay and self.thread(waiter) == thread and stay.unserved <= until <= self.started:
                stay.at_point, stay.in_wait, stay.unserved = (
                    min(since, each) for each in (stay.at_point, stay.in_wait, stay.unserved)
                )

    def still_ns(self, waiter: Waiter) -> int:
        """Returns what TaskState has by that name."""
        stay = self.stays.get(waiter.task.address)
        return max(0, self.started - stay.at_point) if stay else 0

    def waited_ns(self, waiter: Waiter) -> int:
        """Returns what TaskState has by that name."""
        stay = self.stays.get(waiter.task.address)
        if stay is None or not waiter.primitive:
            return 0
        return max(0, self.started - (stay.unserved if waiter.resource is Resource.SLOT else stay.in_wait))

    def site(self, waiter: Waiter, *, is_stuck: bool = False) -> Site | None:
        """Returns the Site of a task's await chain."""
        key = tuple(frame[:2] for frame in waiter.frames)
        if key not in self._sites and key and len(self._sites) < _MAX_SITES * (2 if is_stuck else 1):
            minor = self._interpreter.version[1]
            frames = (Frame(c.name, c.file, line_of(c, at, minor), python=True) for c, at in key if c)
            self._sites[key] = with_id(Site(0, tuple(frames)))
        return self._sites.get(key)

    def snapshot(self) -> tuple[TaskSnapshot, list[Site]]:
        """Returns the record of the latest reading, and the Sites that it refers to."""
        stuck = _cycle_by_cycle(self.stuck)
        sites = {waiter: self.site(waiter, is_stuck=waiter in stuck) for waiter in self.waiters}

        def likeness(waiter: Waiter) -> Hashable:
            site, still_ns = sites[waiter], self.still_ns(waiter) * (waiter in stuck)
            flags = waiter.any_releaser, waiter.open, waiter.inferred, waiter.timed, waiter.for_work
            ages = still_ns >= MIN_STILL_NS, still_ns >= MIN_INFERRED_STILL_NS
            return waiter.task.thread, site and site.id, waiter.resource, waiter.task.running, flags, ages

        groups = group_alike(self.waiters, likeness)
        groups.sort(
            key=lambda group: (
                min(stuck.get(each, len(stuck)) for each in group),
                -max(self.waited_ns(each) if each.wants_hold else -1 for each in group),
            )
        )
        room = min(max(_MAX_GROUPS, sum(group[0] in stuck for group in groups)), _MAX_STUCK_GROUPS)
        groups, dropped = groups[:room], [each for group in groups[room:] for each in group]
        ids = {waiter: id for id, group in enumerate(groups) for waiter in group}
        states, names = [], _distinct_names(self.waiters)
        for id, group in enumerate(groups):
            group.sort(key=lambda each: (-self.waited_ns(each), len(each.task.name), each.task.name))
            first, site = group[0], sites[group[0]]
            states.append(
                TaskState(
                    id=id,
                    thread=self.thread(first),
                    names=tuple(names[each] for each in group[:MAX_NAMES]),
                    count=sum(each.count for each in group),
                    site=site.id if site else 0,
                    resource=first.resource,
                    on=first.on,
                    releasers=tuple(sorted({ids[each] for each in first.releasers if each in ids})),
                    any_releaser=first.any_releaser,
                    open=first.open or any(each not in ids for each in first.releasers),
                    inferred=first.inferred,
                    timed=first.timed,
                    running=first.task.running,
                    for_work=first.for_work,
                    still_ns=min(map(self.still_ns, group)),
                    waited_ns=self.waited_ns(first),
                    frozen=self._target.view.is_frozen,
                )
            )
        snapshot = TaskSnapshot(
            self._target.process,
            self.started,
            tuple(states),
            left_out=self.left_out + sum(each.count for each in dropped if each in stuck),
            unlisted=sum(each.count for each in dropped if each not in stuck),
            cancellers=self.cancellers,
        )
        return snapshot, list({site.id: site for group in groups if (site := sites[group[0]])}.values())

    def write_snapshot(self, sink: Sink, *, is_late: bool = False) -> None:
        snapshot, sites = self.snapshot()
        for site in sites:
            sink.add(site)
        sink.add(replace(snapshot, is_late=is_late))


def _cycle_by_cycle(stuck: list[Waiter]) -> dict[Waiter, int]:
    """Numbers the stuck tasks so that each comes soon after one that waits for it."""
    numbers: dict[Waiter, int] = {}
    members, unvisited, seen_lists = set(stuck), stuck[::-1], set()
    while unvisited:
        if (waiter := unvisited.pop()) in members and waiter not in numbers:
            numbers[waiter] = len(numbers)
            if id(waiter.releasers) not in seen_lists:
                seen_lists.add(id(waiter.releasers))
                unvisited += waiter.releasers
    return numbers


def _distinct_names(waiters: list[Waiter]) -> dict[Waiter, str]:
    """Returns the tasks' names, with a number after each that several have."""
    totals, so_far = Counter(waiter.task.name for waiter in waiters), Counter[str]()
    names = {}
    for waiter in waiters:
        so_far[name := waiter.task.name] += 1
        names[waiter] = name if totals[name] == 1 else f"{name} #{so_far[name]}"
    return names


def _places_in_queues(references: References, waiters: list[Waiter]) -> dict[int, tuple[int, int]]:
    """Returns each future's position in its primitive's queue, and that queue's count of departures."""
    places, awaited = {}, {waiter.task.future for waiter in waiters}
    for queue in {waiter.futures for waiter in waiters} - {0}:
        departures = references.departures(queue)
        futures = enumerate(references.items(queue, MAX_TASKS))
        places.update({future: (at, departures) for at, future in futures if future in awaited})
    return places
