"""Finds the tasks that hold a lock or a slot. asyncio records no owner, so their frames must tell.

An `async with` block keeps its manager on the frame's value stack, which proves the hold. The source may
show an `acquire` above a task's line and a `release` below it, or a manager may have the lock as an
attribute. From those two, the hold is inferred.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from ....tracefile.resources import Resource
from ...cpython.frames import PythonFrame
from ...cpython.locks import kept_values
from ...cpython.tasks import TaskReader
from ...process.memory import Unreadable
from .source import Sources
from .waits import Waiter, WaitFinder, asyncio_function, callers

_MAX_NESTED_MANAGERS = 4
_MAX_STACKED_MANAGERS = 64


class Blocks:
    """Reads which `with` blocks each task is in, for one reading."""

    def __init__(self, reader: TaskReader) -> None:
        self._reader, self._references, self._runtime = reader, reader.references, reader.references.runtime
        self._found: dict[Waiter, tuple[list[int], list[PythonFrame]]] = {}

    def of(self, waiter: Waiter) -> tuple[list[int], list[PythonFrame]]:
        """Returns the managers of a task's blocks, and its frames with those of such managers' generators."""
        if waiter not in self._found:
            self._found[waiter] = [], []
            self._add_frames(waiter, waiter.task.frames, 0)
        return self._found[waiter]

    def _add_frames(self, waiter: Waiter, frames: Sequence[PythonFrame], depth: int) -> None:
        # On 3.12 a suspended frame points at its yield, whose handler also keeps a block being entered.
        skips = self._runtime.interpreter.version[1] == 12 and (depth or not waiter.task.running)
        for frame in frames:
            self._found[waiter][1].append(frame)
            slots = kept_values(
                self._runtime, frame._replace(instruction=frame.instruction + 2) if skips else frame
            )
            for slot, following in pairwise([*slots, 0]):
                kind = self._runtime.objects.type_name(slot)
                if kind == "method":
                    self._add_manager(waiter, self._receiver(slot), depth)
                elif kind == "function" and following:  # from 3.14, __aexit__ is followed by its object
                    self._add_manager(waiter, following, depth)

    def _receiver(self, method: int) -> int:
        return self._runtime.pointer(method + self._runtime.layout.function_self)

    def _add_manager(self, waiter: Waiter, manager: int, depth: int) -> None:
        references, types = self._references, self._runtime.objects.type_names(manager)
        self._found[waiter][0].append(manager)
        if depth >= _MAX_NESTED_MANAGERS:
            return
        if "_GeneratorContextManagerBase" in types:
            self._add_frames(
                waiter, self._reader.chain(references.attribute(manager, "gen"))[0][-1:], depth + 1
            )
        elif "_BaseExitStack" in types:
            for entry in references.items(
                references.attribute(manager, "_exit_callbacks"), _MAX_STACKED_MANAGERS
            ):
                for method in references.only(references.items(entry, 2), "method"):
                    self._add_manager(waiter, self._receiver(method), depth + 1)


def find_holders(finder: WaitFinder, reader: TaskReader, blocks: Blocks, sources: Sources) -> Iterator[None]:
    """Gives each task that waits for a lock or a slot its releasers. It yields after each piece of work."""
    references = reader.references
    queues: dict[int, list[Waiter]] = defaultdict(list)
    for waiter in finder.waiters.values():
        if waiter.wants_hold:
            queues[waiter.primitive].append(waiter)
    entered: dict[int, list[Waiter]] = defaultdict(list)
    acquired: dict[int, list[Waiter]] = defaultdict(list)
    for waiter in finder.waiters.values() if queues else ():
        managers, frames = blocks.of(waiter)
        held = [references.attribute(m, "_lock") if references.is_a(m, "Condition") else m for m in managers]
        taken = [references.variable(f, name) for f in callers(frames) for name in sources.at(f).holds]
        released = {  # for as long as the task is in a Condition's wait
            references.variable(frame, "self._lock")
            for frame in waiter.task.frames[:2]
            if asyncio_function(frame.code) == ("locks.py", "wait")
        }
        for holders, primitives in (entered, held), (acquired, taken):
            for primitive in primitives:
                if primitive in queues and primitive not in released:
                    holders[primitive].append(waiter)
        yield
    unknown = [primitive for primitive in queues if not entered[primitive] and not acquired[primitive]]
    wrapped: dict[int, list[Waiter]] = defaultdict(list)
    for waiter in finder.waiters.values() if any(_is_taken(reader, each) for each in unknown) else ():
        for primitive in {field for manager in blocks.of(waiter)[0] for field in references.fields(manager)}:
            wrapped[primitive].append(waiter)
        yield
    for primitive, waiters in queues.items():
        known = entered[primitive] + acquired[primitive]
        holders_found = list(dict.fromkeys(known or wrapped[primitive]))
        if waiters[0].resource is Resource.TASK_LOCK:
            capacity, is_closed = 1, _is_taken(reader, primitive)
        else:  # only a BoundedSemaphore knows how many slots it has, and anyone may add to a queue
            capacity = _number(reader, primitive, "_bound_value")
            is_closed = references.is_a(primitive, "Semaphore") and not _number(reader, primitive, "_value")
            is_closed = is_closed and len(known) >= max(capacity, 1) and not reader.missed_some
        is_proven = len(entered[primitive]) == len(known) == capacity and not reader.left_out
        for waiter in waiters:
            waiter.releasers, waiter.any_releaser = holders_found, True
            waiter.open, waiter.inferred = not (is_closed and holders_found), not is_proven
            waiter.for_work = _takes_turns(waiter) if holders_found else finder.may_be_signal(waiter)
        yield


def _is_taken(reader: TaskReader, primitive: int) -> bool:
    """Returns False for a Lock that has been released, and that the next waiter has yet to take."""
    locked = reader.references.attribute(primitive, "_locked")
    return not locked or locked == reader.references.runtime.interpreter.true_address


def _number(reader: TaskReader, primitive: int, name: str) -> int:
    with suppress(Unreadable):
        return reader.references.runtime.objects.unsigned(reader.references.attribute(primitive, name))
    return 0


def _takes_turns(waiter: Waiter) -> bool:
    """Returns whether a task queues for a lock whose holder waits for work in the same function."""
    holder = waiter.releasers[0]
    ours, theirs = next(callers(waiter.frames), None), next(callers(holder.frames), None)
    takes_work = holder.for_work and holder.resource in (Resource.QUEUE_ITEM, Resource.CLIENT)
    return bool(takes_work and ours and theirs and ours.code == theirs.code)
