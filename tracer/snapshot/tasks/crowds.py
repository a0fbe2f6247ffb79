"""Chooses which of very many tasks to read whole. Each of the others is alike to one of those.

Tasks are alike if they are at one place, wait for the same lock if for any, hold none that a task wants, and
have alike parents and children. All that is read in bulk. What cannot be makes a task alike to no other.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Sequence
from itertools import chain

import numpy as np

from ...cpython.bulk import MANY, Column, column, distinct, mixed, rows_of
from ...cpython.task_table import TaskTable
from ...cpython.tasks import C_TASK, MAX_TASKS, TaskReader
from .blocks import Blocks
from .waits import TASK_VARIABLES, Waiter, WaitFinder, asyncio_function, is_leaving_block

MAX_NAMES = 3  # of tasks, in one record. So many of each crowd are read whole.
_MIN_TASKS = 4 * MANY
_MAX_SLOTS = 4 * MAX_TASKS  # in the lists and sets of one crowd's children
_MAX_ROUNDS = 16  # of telling tasks apart by their parents and children: one for each generation


def place_of(waiter: Waiter) -> Hashable:
    return tuple(frame[:2] for frame in waiter.task.frames)


class Crowds:
    """Reads the tasks of one reading. `read_whole` adds the task at an address to `finder`."""

    def __init__(
        self, reader: TaskReader, finder: WaitFinder, blocks: Blocks, read_whole: Callable[[int], None]
    ) -> None:
        self._reader, self._finder, self._blocks, self._read_whole = reader, finder, blocks, read_whole
        self._bulk, self._references, self._layout = (
            reader.bulk,
            reader.references,
            reader.references.runtime.layout,
        )
        self._table = TaskTable(reader, column([]))
        self._stand_ins = column([])  # by row, the address of the task that was read for it

    def read(self, known: Collection[int], apart: Collection[Hashable]) -> Iterator[None]:
        """Reads the tasks, and yields after each piece of work.

        The `known` tasks are preferred, since it is known for how long they have waited. All tasks at the
        places in `apart` are read whole.
        """
        addresses = yield from self._reader.addresses()
        if len(addresses) < _MIN_TASKS:
            for address in addresses.tolist():
                self._read_whole(address)
                yield
            return
        table = self._table = TaskTable(self._reader, addresses)
        yield from table.read()
        self._stand_ins = np.zeros_like(addresses)
        self._is_known = rows_of(addresses, distinct(column(list(known)))) >= 0
        self._labels = table.places.copy()  # alike tasks have the same
        self._rests = np.zeros(len(addresses), bool)  # it waits for no lock and no task, so it is in no cycle
        self._edges: list[tuple[Column, Column]] = []  # the rows of parents, and the futures that they await
        crowds: list[tuple[Column, Waiter]] = []
        for rows in self._alike():
            sample = (yield from self._read_some(rows, 1)) if len(rows) >= MANY else None
            if sample and place_of(sample) not in apart and self._compare_waits(rows, sample):
                crowds.append((rows, sample))
            else:
                yield from self._read_each(rows)
            yield
        yield from self._set_holders_apart(crowds)
        yield from self._compare_relatives()
        for rows in self._alike():
            stand_in = yield from self._read_some(rows, MAX_NAMES)
            if stand_in and len(rest := rows[self._stand_ins[rows] == 0]):
                for each in map(self._finder.waiters.get, distinct(self._stand_ins[rows]).tolist()):
                    if each:  # Its own parent may not have been read, but an alike one has.
                        each.parents = stand_in.parents
                stand_in.others = np.array([addresses[rest], table.futures[rest]])
                self._stand_ins[rest] = stand_in.task.address

    def standing_for(self, futures: Sequence[int]) -> Sequence[int]:
        """Returns the futures, with each task that was not read whole replaced by the one that was."""
        if not len(self._stand_ins) or (len(futures) < MANY and all(map(self._finder.waiters.get, futures))):
            return futures
        rows = rows_of(addresses := column(futures), self._table.addresses)
        found: list[int] = np.where(rows < 0, addresses, self._stand_ins[rows]).tolist()
        return found

    def _alike(self) -> list[Column]:
        """Returns the rows of each set of alike tasks, the known ones first."""
        rows = np.flatnonzero(self._table.places)
        rows = np.concatenate([rows[self._is_known[rows]], rows[~self._is_known[rows]]])
        rows = rows[np.argsort(self._labels[rows], kind="stable")]
        return np.split(rows, np.flatnonzero(np.diff(self._labels[rows])) + 1)

    def _read(self, row: int) -> Waiter | None:
        address = int(self._table.addresses[row])
        if not self._stand_ins[row]:
            self._stand_ins[row], self._is_known[row] = address, True
            self._read_whole(address)
        return self._finder.waiters.get(address)

    def _read_some(self, rows: Column, count: int) -> Generator[None, None, Waiter | None]:
        """Reads `count` tasks whole that are still where the table has them. Returns the first."""
        table, found = self._table, []
        for row in rows:
            if waiter := self._read(row):
                frames = [frame.address for frame in reversed(waiter.task.frames)]
                future = 0 if table.is_woken[row] else table.futures[row]
                in_table = [each[row] for each in table.frames[: len(frames)]]
                if waiter.task.future == future and not waiter.task.running and frames == in_table:
                    found.append(waiter)
            yield
            if len(found) == count:
                break
        return found[0] if found else None

    def _read_each(self, rows: Column) -> Iterator[None]:
        """Reads tasks whole, as alike to no other."""
        self._labels[rows] = self._table.addresses[rows]
        awaited: list[Sequence[int]] = []
        for row in rows.tolist():
            waiter = self._read(row)
            is_parent = waiter and waiter.task.future and waiter.resource is None
            awaited.append(self._finder.awaited(waiter) if waiter and is_parent else ())
            yield
        self._edges.append((np.repeat(rows, list(map(len, awaited))), column(list(chain(*awaited)))))

    def _tell_apart(self, rows: Column, keys: Column) -> None:
        self._labels[rows] = mixed(self._labels[rows], keys)

    def _local(self, rows: Column, sample: Waiter, name: str) -> Column:
        """Returns a variable of these tasks' innermost frames."""
        frames = sample.task.frames
        offset = self._references.local_offset(frames[0], name)
        values = self._bulk.pointers(self._table.frames[len(frames) - 1][rows], offset) & ~1
        is_cell = self._references.is_a(int(values[0]), "cell")
        return self._bulk.pointers(values, self._layout.var_size) if is_cell else values

    def _compare_waits(self, rows: Column, sample: Waiter) -> bool:
        """Tells tasks at one place apart by what they wait for. Returns False if that can't be done."""
        if not sample.task.future:
            if self._table.is_woken[rows[0]] and sample.task.frames:
                self._finder.moving.update(self._local(rows, sample, "self").tolist())
        elif sample.primitive:
            primitives = self._local(rows, sample, "self")
            _, index, counts = np.unique(primitives, return_inverse=True, return_counts=True)
            self._tell_apart(rows, primitives * (sample.wants_hold | (counts[index] >= MANY)))
        elif sample.resource is None:
            return self._find_children(rows, sample)
        self._rests[rows] = not sample.wants_hold
        return True

    def _find_children(self, rows: Column, sample: Waiter) -> bool:
        """Does in bulk what WaitFinder.awaited does. Returns False if that can't be done."""
        bulk, references, frames = self._bulk, self._references, sample.task.frames
        name = TASK_VARIABLES.get(asyncio_function(frames[0].code) or ("", "")) if frames else None
        futures = self._table.futures[rows]
        if name in ("fs", "fut"):
            futures = self._local(rows, sample, name)
            self._tell_apart(rows, bulk.types(self._local(rows, sample, "timeout")))
        elif name:
            groups = self._local(rows, sample, "self")
            futures = bulk.attributes(groups, "_tasks", references.attribute(int(groups[0]), "_tasks"))
        elif frames and is_leaving_block(frames[0]):
            return False
        elif not references.is_a(sample.task.future, C_TASK, "_GatheringFuture"):
            self._rests[rows] = True
            return True
        if name == "fs":
            self._tell_apart(rows, self._local(rows, sample, "return_when"))
        for _ in range(_MAX_ROUNDS):  # a gather may be given others
            types = bulk.types(futures)
            is_gather = bulk.are_named(types, "_GatheringFuture")
            if is_gather.any():
                gathers = futures[is_gather]
                futures[is_gather] = bulk.attributes(
                    gathers, "_children", self._reader.gathered(int(gathers[0]))
                )
            has_items = is_gather | bulk.are_named(types, "set")
            self._edges.append((rows[~has_items], futures[~has_items]))
            if (items := bulk.items(futures[has_items], _MAX_SLOTS)) is None:
                return False
            rows, futures = rows[has_items][items[0]], items[1]
            if not len(rows):
                return True
        return False

    def _set_holders_apart(self, crowds: list[tuple[Column, Waiter]]) -> Iterator[None]:
        """Makes each task alike to no other that may hold a lock or a slot which some task waits for."""
        table = self._table
        singles = column([each.primitive for each in self._finder.waiters.values() if each.wants_hold])
        queued = (self._local(rows, sample, "self") for rows, sample in crowds if sample.wants_hold)
        wanted = distinct(np.concatenate([singles, *queued]))
        for rows, sample in crowds if len(wanted) else ():
            taken = self._blocks.of(sample.task)
            may_hold = np.full(len(rows), len(taken.entered) + len(taken.acquired) > len(taken.slots))
            depths = {frame.address: depth for depth, frame in enumerate(reversed(sample.task.frames))}
            for frame, offset, is_bound in taken.slots:
                kept = self._bulk.pointers(table.frames[depths[frame]][rows], offset & 0xFFFF) & ~1
                locks = self._bulk.pointers(kept, self._layout.function_self) if is_bound else kept
                may_hold |= rows_of(locks, wanted) >= 0
            self._labels[rows[may_hold]] = table.addresses[rows[may_hold]]
            yield

    def _compare_relatives(self) -> Iterator[None]:
        """Tells tasks apart until alike ones have alike parents and children."""
        table = self._table
        parents, futures = map(np.concatenate, zip((column([]), column([])), *self._edges, strict=True))
        children = rows_of(futures, table.addresses)
        is_task = (children >= 0) & (table.places[children] != 0)
        self._tell_apart(others := distinct(parents[~is_task]), np.ones_like(others))
        parents, children = parents[is_task], children[is_task]
        kinds = 0
        for _ in range(_MAX_ROUNDS if len(parents) else 0):
            above, below = np.zeros_like(self._labels), np.zeros_like(self._labels)
            # All that a resting task needs of its parent is the place, which continues its await chain.
            keys = np.where(self._rests[children], table.places[parents], self._labels[parents])
            np.add.at(above, children, mixed(keys))
            np.add.at(below, parents, mixed(self._labels[children]))
            self._labels = mixed(self._labels, above, below)
            yield
            if kinds == (kinds := len(distinct(self._labels))):
                return
        for rows in (parents, children):
            self._labels[rows] = table.addresses[rows]
