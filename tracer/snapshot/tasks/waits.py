"""Tells from a task's frames what it waits for, and whether it is idle."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from ....tracefile.resources import Resource
from ...cpython.bulk import Column
from ...cpython.frames import Code, PythonFrame
from ...cpython.loans import Sources
from ...cpython.tasks import C_TASK, MAX_TASKS, Task, TaskReader


class _Function(NamedTuple):
    resource: Resource
    noun: str = ""
    waiters: str = ""  # for a primitive, the attribute with its deque of futures


_LOCK = _Function(Resource.TASK_LOCK, "an asyncio.Lock", "_waiters")
_STREAM = _Function(Resource.SOCKET_DATA, "a stream")
_SOCKET = _Function(Resource.SOCKET_DATA, "a socket")
_FUTURE = _Function(Resource.FUTURE, "a future")
# By file and function of asyncio, and then by the class of `self` where that matters.
_FUNCTIONS: dict[tuple[str, str], dict[str | None, _Function]] = {
    ("locks.py", "acquire"): {
        "Lock": _LOCK,
        "Semaphore": _Function(Resource.SLOT, "an asyncio.Semaphore", "_waiters"),
    },
    ("locks.py", "wait"): {
        "Event": _Function(Resource.EVENT, "an asyncio.Event", "_waiters"),
        "Condition": _Function(Resource.CONDITION, "an asyncio.Condition", "_waiters"),
    },
    ("queues.py", "get"): {"Queue": _Function(Resource.QUEUE_ITEM, "an asyncio.Queue", "_getters")},
    ("queues.py", "put"): {"Queue": _Function(Resource.QUEUE_ROOM, "an asyncio.Queue", "_putters")},
    ("tasks.py", "sleep"): {None: _Function(Resource.TIME)},
    ("streams.py", "_wait_for_data"): {None: _STREAM},
    ("streams.py", "_drain_helper"): {None: _Function(Resource.SOCKET_ROOM, "a stream")},
    ("selector_events.py", "sock_recv"): {None: _SOCKET},
    ("selector_events.py", "sock_recv_into"): {None: _SOCKET},
    ("selector_events.py", "sock_accept"): {None: _Function(Resource.CLIENT, "a socket")},
    ("base_events.py", "serve_forever"): {None: _Function(Resource.CLIENT, "its server")},
    ("base_subprocess.py", "_wait"): {None: _Function(Resource.CHILD, "a subprocess")},
    ("threads.py", "to_thread"): {None: _Function(Resource.FUTURE, "a call in another thread")},
}
_IN_ASYNCIO = re.compile(r".*/asyncio/(\w+\.py)")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_IN_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/")
_TAKING_FOR_A_BLOCK = ("locks.py", "__aenter__"), ("locks.py", "wait")  # the latter is a Condition's
_TASK_TYPES = C_TASK, "Task"
# By file and function of asyncio: the variable that has the tasks which it waits for.
TASK_VARIABLES = {
    ("taskgroups.py", "__aexit__"): "self._tasks",
    ("taskgroups.py", "_aexit"): "self._tasks",
    ("tasks.py", "_wait"): "fs",
    ("tasks.py", "wait_for"): "fut",
}


@dataclass(eq=False, slots=True)
class Waiter:
    """A task, and what it waits for. The fields that TaskState has too mean the same."""

    task: Task
    frames: list[PythonFrame]  # the task's. If those are all asyncio's own, its parent's follow.
    resource: Resource | None = None
    on: str = ""
    primitive: int = 0
    futures: int = 0  # the primitive's deque of them
    releasers: Sequence[Waiter] = ()  # the waiters for one primitive share the list
    any_releaser: bool = False
    open: bool = True
    inferred: bool = False
    timed: bool = False
    for_work: bool = False
    is_described: bool = False  # its own frames were enough to tell what it waits for
    parents: list[Waiter] = field(default_factory=list)  # that wait for its end
    awaited: Sequence[int] | None = None  # the futures that it waits for, once that has been read
    others: Column | None = None  # the addresses and the futures of alike tasks, for which it stands

    @property
    def count(self) -> int:
        """How many tasks it stands for."""
        return 1 if self.others is None else 1 + self.others.shape[1]

    @property
    def wants_hold(self) -> bool:
        """Whether it waits for a lock or a slot."""
        return self.resource is not None and self.resource.traits.held_by_task


@lru_cache(maxsize=4096)
def asyncio_function(code: Code | None) -> tuple[str, str] | None:
    """Returns the file and the name of one of asyncio's own functions, or None for any other."""
    match = code and not _INSTALLED.search(code.file) and _IN_ASYNCIO.fullmatch(code.file)
    return (match[1], code.name.rpartition(".")[2]) if match and code else None


def is_leaving_block(frame: PythonFrame) -> bool:
    """Returns whether a frame is that of a manager's `__aexit__`."""
    return frame.code is not None and frame.code.name.endswith("__aexit__")


def is_entering_block(waiter: Waiter) -> bool:
    """Returns whether a task is inside a manager's `__aenter__`."""
    return any(frame.code and frame.code.name.endswith("__aenter__") for frame in waiter.frames)


def callers(frames: Iterable[PythonFrame]) -> Iterator[PythonFrame]:
    """Yields the frames that are not asyncio's own."""
    return (frame for frame in frames if not asyncio_function(frame.code))


@lru_cache(maxsize=4096)
def is_users(code: Code | None) -> bool:
    return code is not None and not _IN_LIBRARY.search(code.file)


@lru_cache(maxsize=4096)
def is_standard(code: Code) -> bool:
    """Returns whether code is the standard library's."""
    return bool(asyncio_function(code)) or not (is_users(code) or _INSTALLED.search(code.file))


class WaitFinder:
    """Works out the waits of one reading."""

    def __init__(self, reader: TaskReader, sources: Sources, names: dict[object, str]) -> None:
        """`names` remembers what the primitive at each await is called, from one reading to the next."""
        self._reader, self._references, self._sources, self._names = reader, reader.references, sources, names
        self.waiters: dict[int, Waiter] = {}  # by the address of the task
        self.moving: set[int] = set()  # the primitives that have woken a task which has yet to run
        self._futures: dict[tuple[int, str], int] = {}
        self._standing_for: Callable[[Sequence[int]], Sequence[int]] = list

    def add(self, task: Task, before: Waiter | None) -> None:
        """Reads what only the task's own frames can tell, before it moves on. `before` is its last Waiter."""
        waiter = self.waiters[task.address] = Waiter(task, task.frames)
        if before and before.task is task and before.is_described:
            waiter.resource, waiter.on, waiter.for_work = before.resource, before.on, before.for_work
            waiter.primitive, waiter.futures, waiter.is_described = before.primitive, before.futures, True
        elif task.future and self._find_in_table(waiter) and any(callers(waiter.frames)):
            self._describe(waiter)
            waiter.is_described = True

    def check_still_waits(self, task: Task) -> None:
        """Makes a task one that is ready to run, if it has been woken."""
        if task.future and not self._reader.is_pending(task.future):
            self.moving.add(self.waiters[task.address].primitive)
            task.future, self.waiters[task.address] = 0, Waiter(task, task.frames)

    def finish(self, standing_for: Callable[[Sequence[int]], Sequence[int]]) -> Iterator[None]:
        """Fills in the rest, but for holders and timeouts. It yields after each piece of work.

        `standing_for` replaces the tasks that were not read whole by those that stand for them.
        """
        self._standing_for = standing_for
        waiting = [each for each in self.waiters.values() if each.task.future and not each.is_described]
        for waiter in waiting:
            if waiter.resource is None and not self._find_tasks(waiter):
                waiter.resource, waiter.on, _ = _FUTURE
            yield
        for waiter in waiting:
            # To 3.11, wait_for makes a task of `lock.acquire()`, and only its parent is in the user's code.
            if waiter.parents and not any(callers(waiter.frames)):
                waiter.frames = waiter.frames + waiter.parents[0].task.frames
            self._describe(waiter)
            yield

    def _find_in_table(self, waiter: Waiter) -> bool:
        frames, references = waiter.frames, self._references
        classes = _FUNCTIONS.get(asyncio_function(frames[0].code) or ("", "")) if frames else None
        if not classes:
            return False
        function = classes.get(None)
        if function is None:
            primitive, types = self._reader.receiver(frames[0])
            if (function := next((each for name, each in classes.items() if name in types), None)) is None:
                return False
            if (key := (primitive, function.waiters)) not in self._futures:
                self._futures[key] = references.attribute(*key)
            waiter.primitive, waiter.futures = primitive, self._futures[key]
        waiter.resource, waiter.on, _ = function
        outer = asyncio_function(frames[1].code) if len(frames) > 1 else None
        if outer == ("queues.py", "join"):
            waiter.resource, waiter.on = Resource.QUEUE_DONE, "an asyncio.Queue"
        elif outer == ("tasks.py", "_wait_for_one"):
            waiter.resource, waiter.on, waiter.primitive = Resource.FUTURE, "one of several tasks", 0
        return True

    def awaited(self, waiter: Waiter) -> Sequence[int]:
        """Returns the futures that a task waits for, which may be other tasks."""
        if waiter.awaited is None:
            waiter.awaited = self._flattened(self._read_awaited(waiter))
        return waiter.awaited

    def _read_awaited(self, waiter: Waiter) -> Sequence[int]:
        references, frame = self._references, waiter.frames[0] if waiter.frames else None
        name = TASK_VARIABLES.get(asyncio_function(frame.code) or ("", "")) if frame else None
        if frame and name:
            if name in ("fs", "fut"):
                waiter.timed = not references.is_a(references.local(frame, "timeout"), "NoneType")
            if name == "fs":
                when = references.text(references.local(frame, "return_when"))
                waiter.any_releaser = when == "FIRST_COMPLETED"
            value = references.variable(frame, name)
            return (value,) if name == "fut" else references.members(value, MAX_TASKS)
        if frame and is_leaving_block(frame) and not references.is_a(waiter.task.future, *_TASK_TYPES):
            # Another library's group of tasks has the same shape: its manager has them in a set.
            sets = references.only(references.fields(references.local(frame, "self")), "set")
            members = {each for found in sets for each in references.members(found, MAX_TASKS)}
            tasks = self._reader.bulk.only(list(members - {waiter.task.address}), *_TASK_TYPES)
            if any(map(self._reader.is_pending, tasks)):
                waiter.inferred = True
                return tasks
        return (waiter.task.future,)

    def _flattened(self, futures: Sequence[int]) -> Sequence[int]:
        """Returns the futures, with each that `gather` has made replaced by those that it stands for."""
        found: list[int] = []
        gathers: set[int] = set()
        while futures and len(found) < MAX_TASKS:
            found += futures
            new = set(self._reader.bulk.only(futures, "_GatheringFuture")) - gathers
            gathers |= new
            lists = map(self._reader.gathered, new)
            futures = [each for children in lists for each in self._references.items(children, MAX_TASKS)]
        return [each for each in found if each not in gathers] if gathers else found

    def _find_tasks(self, waiter: Waiter) -> bool:
        """Returns whether a task waits for the end of others, and if so notes which."""
        awaited = dict.fromkeys(self._standing_for(self.awaited(waiter)))
        waiter.awaited = None
        if not (tasks := [self.waiters[each] for each in awaited if each in self.waiters]):
            return False
        waiter.resource, waiter.releasers = Resource.TASK, tasks
        waiter.open = not waiter.task.whole or (waiter.any_releaser and len(tasks) < len(awaited))
        for each in tasks:
            each.parents.append(waiter)
        return True

    def _describe(self, waiter: Waiter) -> None:
        """Names the primitive, tells a pool from a queue of work, and says whether the task is idle."""
        assert waiter.resource is not None
        caller = next(callers(waiter.frames), None)
        if waiter.primitive and caller:
            if name := self._name(waiter, caller):
                waiter.on = f"{name}, {waiter.on}"
            if waiter.resource is Resource.QUEUE_ITEM and self._sources.at(caller).borrows:
                waiter.resource = Resource.SLOT
        if waiter.resource in (Resource.TIME, Resource.CLIENT):
            waiter.for_work = waiter.resource is Resource.CLIENT or self._rests(waiter.frames)
        elif waiter.resource.traits.brings_work or waiter.resource is Resource.FUTURE:
            waiter.for_work = self._rests(waiter.frames)

    def _name(self, waiter: Waiter, caller: PythonFrame) -> str:
        """Returns the name on the caller's line whose value is the primitive."""
        if (key := caller[:2]) not in self._names:
            references = self._references
            inner = waiter.frames[: waiter.frames.index(caller)]
            objects = {references.local(frame, "self") for frame in inner} - {0}  # a Condition wraps a Lock
            names = self._sources.at(caller).names
            name = next((each for each in names if references.variable(caller, each) in objects), "")
            head, dot, rest = name.partition(".")
            if head == "self":
                owner = references.runtime.objects.type_name(references.local(caller, head))
                name = owner + dot + rest if owner.isidentifier() else name
            if not name and not self._reader.is_pending(waiter.task.future):
                return ""  # the task moved on while it was read
            self._names[key] = name
        return self._names[key]

    def keeps_for_good(self, waiter: Waiter) -> bool:
        """Returns whether a task acquires a lock or a slot by hand, in a function that never releases it.

        Another task has to do that, as with a lock that is a signal, or that is handed over.
        """
        caller = next(callers(waiter.frames), None)
        enters = any(asyncio_function(frame.code) in _TAKING_FOR_A_BLOCK for frame in waiter.frames[1:2])
        return bool(caller and not enters and not self._sources.at(caller).borrows)

    def may_be_signal(self, waiter: Waiter) -> bool:
        """Returns whether a task acquires a lock or a semaphore only to be woken."""
        return self.keeps_for_good(waiter) and self._rests(waiter.frames)

    def _rests(self, frames: Sequence[PythonFrame]) -> bool:
        """Returns whether an await chain has the shape of a task that waits for work."""
        outer = list(callers(frames))
        own = next((frame for frame in outer if is_users(frame.code)), None)
        if own is None or len(outer) == 1:
            return True
        return self._sources.in_endless_loop(own)
