"""Reads which `with` blocks a task is in, and what it has taken, by those blocks or by hand."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from ...cpython.frames import Code, PythonFrame
from ...cpython.loans import Sources
from ...cpython.locks import kept_values
from ...cpython.objects import MAX_ITEMS
from ...cpython.tasks import Task, TaskReader
from .waits import asyncio_function, is_leaving_block

_MAX_NESTED_MANAGERS = 32
_MAX_MISSES = 24  # at an await, with nothing ever found there, before a quick search skips it

Misses = Counter[tuple[Code | None, int]]  # by await, how often it held nothing. Below 0 if it ever did.


@dataclass(slots=True)
class Taken:
    """What one task has taken. Each is an object's address."""

    is_thorough: bool  # no frame was skipped
    managers: list[int] = field(default_factory=list)  # of its blocks, and of those inside these managers
    entered: list[int] = field(default_factory=list)  # the locks and semaphores among them
    acquired: list[int] = field(default_factory=list)  # what only its source shows it to hold
    # For each lock that a block of its own frames has entered: the frame's address, where in the frame the
    # block keeps the lock, and whether that is in a bound method.
    slots: list[tuple[int, int, bool]] = field(default_factory=list)


class Blocks:
    """Searches the frames of one reading. Most are a framework's and hold nothing, which `misses` learns."""

    def __init__(self, reader: TaskReader, sources: Sources, misses: Misses, *, is_thorough: bool) -> None:
        self._reader, self._references, self._runtime = reader, reader.references, reader.references.runtime
        self._sources, self._misses, self.is_thorough = sources, misses, is_thorough
        self._found: dict[Task, Taken] = {}
        self._fields: dict[int, list[int]] = {}

    def carry_over(self, earlier: Blocks, task: Task) -> None:
        """Keeps what an earlier reading found of a task that has not moved since."""
        if (taken := earlier._found.get(task)) and taken.is_thorough >= self.is_thorough:
            self._found[task] = taken

    def of(self, task: Task) -> Taken:
        if task not in self._found:
            taken = self._found[task] = Taken(self.is_thorough)
            self._add_frames(taken, task.frames, 0, is_suspended=not task.running)
            for frame in task.frames[:2] if taken.entered or taken.acquired else ():
                if asyncio_function(frame.code) == ("locks.py", "wait"):  # a Condition lets go of its lock
                    released = self._references.variable(frame, "self._lock")
                    taken.entered = [each for each in taken.entered if each != released]
                    taken.acquired = [each for each in taken.acquired if each != released]
        return self._found[task]

    def fields(self, manager: int) -> list[int]:
        """Returns the objects that a manager has as attributes."""
        if manager not in self._fields:
            self._fields[manager] = self._references.fields(manager)
        return self._fields[manager]

    def may_hide_lock(self, task: Task) -> bool:
        """Returns whether another task at the same place could hold a lock, though this one holds none."""
        references = self._references
        return any(
            references.is_a(manager, "_BaseExitStack")
            or references.only(self.fields(manager), "_ContextManagerMixin")
            for manager in self.of(task).managers
        )

    def _add_frames(
        self, taken: Taken, frames: Sequence[PythonFrame], depth: int, *, is_suspended: bool
    ) -> None:
        for frame in frames:
            misses = self._misses.get(place := frame[:2], 0)
            if misses < _MAX_MISSES or self.is_thorough:
                before = len(taken.entered) + len(taken.acquired)
                self._add_frame(taken, frame, depth, is_suspended=is_suspended)
                has_held = misses < 0 or len(taken.entered) + len(taken.acquired) > before
                self._misses[place] = -1 if has_held else misses + 1

    def _add_frame(self, taken: Taken, frame: PythonFrame, depth: int, *, is_suspended: bool) -> None:
        if not asyncio_function(frame.code):
            for name in self._sources.at(frame).holds:
                taken.acquired.append(self._primitive(self._references.variable(frame, name)))
        if is_leaving_block(frame):  # its manager is no longer on the value stack
            taken.managers.append(self._references.local(frame, "self"))
        if is_suspended and self._runtime.interpreter.version[1] == 12:
            # It points at its yield, whose own handler also keeps a block that is still being entered.
            frame = frame._replace(instruction=frame.instruction + 2)
        for index, (slot, following) in enumerate(pairwise([*kept_values(self._runtime, frame), 0])):
            kind = self._runtime.objects.type_name(slot)
            if kind == "method":
                manager = self._receiver(slot)
            elif kind == "function" and following:  # from 3.14, __aexit__ is followed by its object
                manager, index = following, index + 1
            else:
                continue
            self._add_manager(taken, manager, depth)
            if not depth and taken.entered[-1:] == [manager]:
                offset = self._reader.value_stack(frame) + 8 * index - frame.address
                taken.slots.append((frame.address, offset, kind == "method"))

    def _receiver(self, method: int) -> int:
        return self._runtime.pointer(method + self._runtime.layout.function_self)

    def _primitive(self, manager: int) -> int:
        is_condition = self._references.is_a(manager, "Condition")
        return self._references.attribute(manager, "_lock") if is_condition else manager

    def _add_manager(self, taken: Taken, manager: int, depth: int) -> None:
        references, types = self._references, self._runtime.objects.type_names(manager)
        if len(taken.managers) >= MAX_ITEMS:
            return
        taken.managers.append(manager)
        if "_ContextManagerMixin" in types:
            taken.entered.append(self._primitive(manager))
        elif "_GeneratorContextManagerBase" in types and depth < _MAX_NESTED_MANAGERS:
            frames = self._reader.chain(references.attribute(manager, "gen"), [])[0]
            self._add_frames(taken, frames[-1:], depth + 1, is_suspended=True)
        elif "_BaseExitStack" in types and depth < _MAX_NESTED_MANAGERS:
            for entry in references.items(references.attribute(manager, "_exit_callbacks")):
                for method in references.only(references.items(entry, 2), "method"):
                    self._add_manager(taken, self._receiver(method), depth + 1)
