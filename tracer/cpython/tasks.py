"""Finds the tasks of a process's running event loops, and the chain of coroutines that each is in.

asyncio registers every task, whatever its loop: in a WeakSet, or from 3.14 in a list for each thread. A
suspended coroutine has what it awaits on top of its value stack. No method raises.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import numpy as np

from ..process.memory import Unreadable
from ..process.space import AddressSpace
from .bulk import BulkReader, Column, column, distinct
from .frames import PythonFrame, is_function
from .layout import ABSENT
from .objects import int32, word
from .references import References
from .task_layouts import TaskLayout, task_layout_for, task_list_offsets

MAX_TASKS = 2_000_000  # of a process
MAX_CHAIN_FRAMES = 4096  # Python's default limit of recursion is 1,000
_MAX_WHOLE_TASKS = 250_000  # that are read one by one
_MAX_FRAMES = 2_500_000  # of those together
_READ_LIMIT_BYTES_PER_FRAME = 16 << 10
_MAX_RETRIES = 10_000  # at a list that changes while it is walked
_NODES_AT_ONCE = 4096
_READ_BYTES = 384  # mostly enough for a coroutine with its variables and its value stack
_MAX_NAME_CHARS = 80
_COMPACT_ASCII = 8 | 16  # in a str's state, from its kind on
_TYPE_DICT_OFFSET = 32  # from tp_base to tp_dictoffset
C_TASK, C_FUTURE = "_asyncio.Task", "_asyncio.Future"
GENERATORS = frozenset({"coroutine", "generator", "async_generator"})
# Each of these has the generator that it drives as its first field.
WRAPPERS = frozenset(
    {"async_generator_asend", "async_generator_athrow", "coroutine_wrapper", "anext_awaitable"}
)
_word = struct.Struct("<Q").unpack_from
_three_words = struct.Struct("<3Q").unpack_from
_Words = TypeVar("_Words", int, Column)


@dataclass(frozen=True, slots=True)
class Registry:
    """Where a process keeps its tasks. That stays the same for as long as it runs."""

    layout: TaskLayout
    weak_set: int  # the set inside asyncio's WeakSet
    lists: tuple[int, int] | None  # as from task_list_offsets


@dataclass(eq=False, slots=True, kw_only=True)
class Task:
    """One task that has not ended. Objects are given by their addresses."""

    address: int
    name: str
    loop: int
    thread: int  # a native id
    future: int  # that it awaits; 0 if it runs or is ready to
    frames: list[PythonFrame] = field(default_factory=list)  # innermost first
    whole: bool = False  # the frames lead all the way to `future`
    running: bool = False
    # What its frames were read from, outermost first. While those bytes stay the same, so do the frames.
    copies: list[tuple[int, bytes]] = field(default_factory=list)


def find_registry(references: References, space: AddressSpace) -> Registry | None:
    """Returns None if the process has not imported asyncio, or if its tasks have an unknown layout."""
    runtime = references.runtime
    if not (task_type := references.global_variable("_asyncio", "Task")):
        return None
    # tp_basicsize comes after tp_name.
    layout = task_layout_for(runtime.interpreter, runtime.pointer(task_type + runtime.layout.type_name + 8))
    name = "_scheduled_tasks" if runtime.interpreter.version >= (3, 12) else "_all_tasks"
    weak_set = references.attribute(references.global_variable("asyncio.tasks", name), "data")
    if layout is None or not weak_set:
        return None
    if layout.task_node == ABSENT:
        return Registry(layout, weak_set, None)
    lists = task_list_offsets(space, layout)
    return Registry(layout, weak_set, lists) if lists else None


class TaskReader:
    """Reads a process's tasks once."""

    def __init__(self, references: References, registry: Registry, states: list[int]) -> None:
        """`states` are the addresses of its thread states."""
        self.references, self._registry, self._states = references, registry, states
        self._runtime = runtime = references.runtime
        self._layout, self.layout, self._read = runtime.layout, registry.layout, runtime.memory.read_upto
        self.bulk = BulkReader(references)
        self._names_of_type = runtime.objects.names_of_type
        self._minor = runtime.interpreter.version[1]
        self._threads: dict[int, tuple[int, int] | None] = {}  # by loop: a native id and a thread state
        self._running: dict[int, list[PythonFrame]] = {}  # by thread state
        self._variable_counts: dict[int, int] = {}  # by the address of the code
        self._receivers: dict[int, list[str]] = {}
        self._kinds: dict[int, str] = {}  # the names of types, by address
        self._whole_tasks = self._frames = 0
        self.left_out = 0  # at least so many tasks are beyond a limit, or changed too fast to be read

    def addresses(self) -> Generator[None, None, Column]:
        """Returns the addresses of the tasks in order, some ended ones too. It yields between pieces."""
        references, weak_set = self.references, self._registry.weak_set
        listed: list[int] = []
        if lists := self._registry.lists:
            heads = [each + lists[0] for each in self._runtime.interpreters[-1:]]
            for head in heads + [state + lists[1] for state in self._states]:
                listed += yield from self._listed(head, MAX_TASKS - len(listed))
        size = references.length(weak_set, 1 << 40)
        weak = references.members(weak_set, MAX_TASKS - len(listed))
        if (
            len(weak) < references.length(weak_set, min(size, MAX_TASKS)) // 2
        ):  # its table was replaced meanwhile
            weak = references.members(weak_set, MAX_TASKS - len(listed))
        self.left_out += max(0, size + len(listed) - MAX_TASKS)
        yield
        found = [
            column(listed) - self.layout.task_node,
            self.bulk.pointers(column(weak), self._layout.var_size),
        ]
        yield
        return distinct(np.concatenate(found))

    def _listed(self, head: int, limit: int) -> Generator[None, None, list[int]]:
        """Returns the nodes of a circular list. Where a task ends under the reader, it goes back a step."""
        memory, size = self._runtime.memory.whole, mmap.PAGESIZE

        @cache
        def page(number: int) -> memoryview:  # with the second link of a node that is at its very end
            return memoryview(memory.read_upto(number * size, size + 8).ljust(size + 8, b"\0")).cast("Q")

        path, node, retries = [head], page(head // size)[head % size // 8], 0
        while node != head and (node or len(path) > 1 or retries) and retries < _MAX_RETRIES:
            words, at = page(node // size), node % size // 8
            if words[at + 1] == path[-1]:  # its link to the one before
                if len(path) > limit:
                    self.left_out += 1
                    break
                path.append(node)
                node = words[at]
                if not len(path) % _NODES_AT_ONCE:
                    page.cache_clear()
                    yield
            else:
                page.cache_clear()
                while len(path) > 1 and self._runtime.pointer(path[-2]) != path[-1]:
                    path.pop()
                node, retries = self._runtime.pointer(path[-1]), retries + 1
        self.left_out += retries >= _MAX_RETRIES
        return path[1:]

    def task(self, address: int, before: Task | None) -> Task | None:
        """Reads a task whole, unless it has ended. Returns `before` if nothing of that has changed."""
        if self._whole_tasks >= _MAX_WHOLE_TASKS or self._frames >= _MAX_FRAMES:
            self.left_out += 1
            return None
        if task := self._task(address, before):
            self._whole_tasks, self._frames = self._whole_tasks + 1, self._frames + len(task.frames)
            self._runtime.memory.allow(_READ_LIMIT_BYTES_PER_FRAME * (1 + len(task.frames)))
        return task

    def _task(self, address: int, before: Task | None) -> Task | None:
        own, raw = self.layout, self._read(address, self.layout.task_size)
        types = self._names_of_type(word(raw, self._layout.object_type))
        if C_TASK in types and len(raw) == own.task_size and not int32(raw, own.future_state):
            loop, (future, coroutine, name) = (
                word(raw, self._layout.var_size),
                _three_words(raw, own.task_waiter),
            )
        elif C_TASK not in types and "Task" in types and self.is_pending(address):  # one written in Python
            names = "_loop", "_fut_waiter", "_coro", "_name"
            loop, future, coroutine, name = (self.references.attribute(address, each) for each in names)
            future = 0 if self.references.is_a(future, "NoneType") else future
        else:
            return None
        if (thread := self.thread_of(loop)) is None:
            return None
        if (
            before
            and future
            and (before.future, before.thread) == (future, thread[0])
            and self._is_same(before)
        ):
            return before
        task = Task(address=address, name=self._name(name), loop=loop, thread=thread[0], future=future)
        task.frames, task.whole = self.chain(coroutine, task.copies)
        if not future:
            self._take_running_frames(task, thread[1])
        return task

    def _is_same(self, task: Task) -> bool:
        return task.whole and all(
            self._read(address, len(raw)) == raw for address, raw in reversed(task.copies)
        )

    def thread_of(self, loop: int) -> tuple[int, int] | None:
        """Returns the native id and the thread state of the thread that runs a loop."""
        if loop not in self._threads:
            self._threads[loop] = self._find_thread(loop)
        return self._threads[loop]

    def _find_thread(self, loop: int) -> tuple[int, int] | None:
        """A loop that is written in C has its pthread_t as a field."""
        references, runtime = self.references, self._runtime
        pthreads = references.words_in(loop)
        if references.is_a(loop, "BaseEventLoop"):
            pthreads = ()
            with suppress(Unreadable):
                pthreads = (runtime.objects.unsigned(references.attribute(loop, "_thread_id")),)
        for state in reversed(self._states) if pthreads else ():
            pthread = runtime.pointer(state + self._layout.tstate_thread_id)
            if pthread in pthreads and (native := runtime.native_id(pthread)):
                return native, state
        return None

    def _take_running_frames(self, task: Task, state: int) -> None:
        """Gives a task the frames of its thread, if that is running it."""
        if state not in self._running:
            self._running[state] = [frame for frame in self._runtime.frames(state)[0] if frame.code]
        frames = self._running[state]
        for index, frame in enumerate(frames if task.frames else ()):
            if frame.address == task.frames[-1].address:
                task.frames, task.running = frames[: index + 1], True
                return

    def chain(self, awaitable: int, copies: list[tuple[int, bytes]]) -> tuple[list[PythonFrame], bool]:
        """Returns the frames of an await chain, innermost first, and whether they lead to a future.

        The bytes that they were read from are added to `copies`.
        """
        frames: list[PythonFrame] = []
        kind, kinds, type_at = "", self._kinds, self._layout.object_type
        for _ in range(MAX_CHAIN_FRAMES):
            raw = self._read(awaitable, _READ_BYTES)
            (address,) = _word(raw, type_at) if len(raw) >= type_at + 8 else (0,)
            if address not in kinds:
                kinds[address] = next(iter(self._names_of_type(address)), "")
            kind = kinds[address]
            if kind in GENERATORS and (found := self._frame_of(awaitable, raw, copies)):
                frame, awaitable = found
                frames.append(frame)
            elif kind in WRAPPERS:
                awaitable = word(raw, self._layout.var_size)
            else:
                break
        else:
            self.left_out += 1
        if frames and is_function(frames[-1].code, "asyncio/futures.py", "__await__"):
            return frames[-2::-1], True
        return frames[::-1], kind == "_asyncio.FutureIter"

    def _frame_of(
        self, generator: int, raw: bytes, copies: list[tuple[int, bytes]]
    ) -> tuple[PythonFrame, int] | None:
        """Returns a generator's frame, and the object on top of its value stack."""
        layout, own, minor = self._layout, self.layout, self._minor
        if minor < 11:
            address, at = word(raw, own.generator_frame), 0
            raw = self._read(address, layout.frame_locals + _READ_BYTES)
        else:
            address, at = generator + own.generator_frame, own.generator_frame
        if (
            len(raw) < at + layout.frame_locals
            or not (frame := self._runtime.parse_frame(address, raw, at)).code
        ):
            return None
        values = word(raw, layout.frame_values) if minor == 10 else 0
        slot = self.awaited_slot(address, _word(raw, at + own.frame_top)[0], values)
        if slot < self._stack_start(frame, raw, at):
            return frame, 0
        offset = slot - address + at
        copies.append((address - at, raw[: offset + 8]))
        if offset + 8 <= len(raw):
            return frame, _word(raw, offset)[0] & ~1
        copies.append((slot, self._read(slot, 8)))
        return frame, word(copies[-1][1], 0) & ~1

    def awaited_slot(self, frame: _Words, top: _Words, values: _Words) -> _Words:
        """Returns where a frame has what it awaits, from its words at frame_top and frame_values."""
        if 10 <= self._minor <= 13:  # it is a count, and -1 while the frame runs
            base = values if self._minor == 10 else frame + self._layout.frame_locals
            top = base + 8 * ((top + 1 & 0xFFFFFFFF) - 1)
        return top - (16 if self._minor >= 15 else 8)  # from 3.15, an index lies above the awaited object

    def value_stack(self, frame: PythonFrame) -> int:
        """Returns the address of a frame's value stack."""
        size = self._layout.frame_locals
        return self._stack_start(frame, self._read(frame.address, size).ljust(size, b"\0"), 0)

    def _stack_start(self, frame: PythonFrame, raw: bytes, at: int) -> int:
        """Returns the address of a frame's value stack, which follows its variables."""
        layout = self._layout
        if layout.frame_values != ABSENT:
            return word(raw, layout.frame_values)
        code = _word(raw, at + layout.frame_code)[0] & ~3
        if code not in self._variable_counts:
            self._variable_counts[code] = int32(self._read(code + layout.code_locals_count, 4), 0)
        return frame.address + layout.frame_locals + 8 * self._variable_counts[code]

    def is_pending(self, future: int) -> bool:
        """Returns whether a future or a task has yet to end."""
        raw = self._read(future, self.layout.future_state + 4)
        if C_FUTURE in self._names_of_type(word(raw, self._layout.object_type)):
            return not int32(raw, self.layout.future_state)
        return self.references.text(self.references.attribute(future, "_state")) not in (
            "FINISHED",
            "CANCELLED",
        )

    def callbacks(self, futures: Iterable[int]) -> list[tuple[int, int]]:
        """Returns the Python functions that these futures will call, each with its `self` or 0."""
        bulk, layout = self.bulk, self._layout
        # After its loop, a future has its first callback, that one's context, and a list of further pairs.
        first, lists = bulk.words(column(list(futures)), [layout.var_size + 8, layout.var_size + 24])
        pairs = bulk.items(lists, MAX_TASKS)
        return bulk.calls(np.append(first, bulk.in_tuples(pairs[1])) if pairs else first)

    def gathered(self, future: int) -> int:
        """Returns the list of futures that `gather` made this one for."""
        references, pointer = self.references, self._runtime.pointer
        if children := references.attribute(future, "_children"):
            return children
        # On 3.11 and 3.12 a future has its dict as a field, unlike an ordinary instance.
        offset = pointer(
            pointer(future + self._layout.object_type) + self._layout.type_base + _TYPE_DICT_OFFSET
        )
        with suppress(Unreadable):
            objects = self._runtime.objects
            return objects.look_up(objects.items(pointer(future + offset)), "_children")
        return 0

    def _name(self, address: int) -> str:
        """Returns a task's name. From 3.12 that is only its number, until the program asks for it."""
        layout, raw = self._layout, self._read(address, self._layout.str_ascii_data + _MAX_NAME_CHARS)
        if "int" in self._names_of_type(word(raw, layout.object_type)):
            return f"Task-{int32(raw, layout.int_digits)}"
        # Nearly every name is short and ASCII, and then this one read has it.
        start = layout.str_ascii_data
        if int32(raw, layout.str_state) >> layout.str_kind_shift & _COMPACT_ASCII == _COMPACT_ASCII:
            return raw[start : start + word(raw, layout.str_length)].decode("ascii", "replace") or "Task"
        return self.references.text(address) or "Task"

    def receiver(self, frame: PythonFrame) -> tuple[int, list[str]]:
        """Returns the `self` of a method that keeps it in no cell, and the names of its types."""
        address = self._runtime.pointer(frame.address + self._layout.frame_locals) & ~1
        if address not in self._receivers:
            self._receivers[address] = self._runtime.objects.type_names(address)
        return address, self._receivers[address]
