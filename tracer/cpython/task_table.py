"""Reads in bulk where each of very many tasks is, so that only a few at each place need to be read whole."""

from __future__ import annotations

from collections.abc import Generator, Iterator

import numpy as np

from .bulk import MANY, Column, Mask, distinct, mixed
from .layout import ABSENT
from .tasks import C_FUTURE, C_TASK, GENERATORS, MAX_CHAIN_FRAMES, WRAPPERS, TaskReader

_BATCH_TASKS = 1 << 14
_LOW_HALF = 0xFFFFFFFF


class TaskTable:
    """A row for each task that may still run, in order of address. Run `read` to its end first."""

    def __init__(self, reader: TaskReader, addresses: Column) -> None:
        self._reader, self._bulk = reader, reader.bulk
        self._layout, self._own = reader.references.runtime.layout, reader.layout
        self.addresses = addresses
        self.futures = np.zeros_like(addresses)  # that they await
        self.is_woken: Mask = np.zeros(len(addresses), bool)  # that future has ended
        # A hash of its loop, the instructions of its await chain, and its future's type and state. It is 0
        # for a task that has ended or whose loop doesn't run, and its address for one that is too unusual.
        self.places = np.zeros_like(addresses)
        self.frames: list[Column] = []  # their addresses, outermost first

    def read(self) -> Iterator[None]:
        for start in range(0, len(self.addresses), _BATCH_TASKS):
            rows = np.arange(start, min(start + _BATCH_TASKS, len(self.addresses)))
            rows, awaited = yield from self._read_tasks(rows)
            for depth in range(MAX_CHAIN_FRAMES):
                if len(rows) < MANY // 8:
                    break
                rows, awaited = self._read_frames(rows, awaited, depth)
                yield
            self.places[rows] = self.addresses[rows]

    def _read_tasks(self, rows: Column) -> Generator[None, None, tuple[Column, Column]]:
        """Returns the rows whose await chains are to be followed, and their coroutines."""
        bulk, layout, own, addresses = self._bulk, self._layout, self._own, self.addresses[rows]
        offsets = layout.object_type, layout.var_size, own.future_state, own.task_waiter, own.task_waiter + 8
        types, loops, states, futures, coroutines = bulk.words(addresses, offsets)
        yield
        future_types, future_states = bulk.words(futures, [layout.object_type, own.future_state])
        is_usual = bulk.are_named(types, C_TASK) & (bulk.are_named(future_types, C_FUTURE) | (futures == 0))
        running = [each for each in distinct(loops[is_usual]).tolist() if self._reader.thread_of(each)]
        lives = is_usual & (states & _LOW_HALF == 0) & np.isin(loops, running)
        self.futures[rows], self.is_woken[rows] = futures, future_states & _LOW_HALF != 0
        places = mixed(loops, future_types, self.is_woken[rows])
        self.places[rows] = np.where(
            is_usual, places * lives, addresses * bulk.are_named(types, C_TASK, "Task")
        )
        yield
        return rows[lives], coroutines[lives]

    def _read_frames(self, rows: Column, awaited: Column, depth: int) -> tuple[Column, Column]:
        """Follows the await chains by one frame, as TaskReader.chain does. Returns those that go on."""
        bulk, layout, own = self._bulk, self._layout, self._own
        offsets = layout.frame_code, layout.frame_instruction, own.frame_top, max(layout.frame_values, 0)
        is_inline = layout.frame_values == ABSENT  # a generator has its frame, and not a pointer to it
        wanted = layout.object_type, *(own.generator_frame + each * is_inline for each in offsets)
        found = bulk.words(awaited, wanted)
        for _ in WRAPPERS:
            if not (is_wrapper := bulk.are_named(found[0], *WRAPPERS)).any():
                break
            awaited[is_wrapper] = bulk.pointers(awaited[is_wrapper], layout.var_size)
            found[:, is_wrapper] = bulk.words(awaited[is_wrapper], wanted)
        goes_on = bulk.are_named(found[0], *GENERATORS)
        rows, found = rows[goes_on], found[1:, goes_on]
        frames = awaited[goes_on] + own.generator_frame if is_inline else found[0]
        codes, instructions, tops, values = found if is_inline else bulk.words(frames, offsets)
        slots = self._reader.awaited_slot(frames, tops, values)
        if depth == len(self.frames):
            self.frames.append(np.zeros(len(self.addresses), np.int64))
        self.frames[depth][rows] = frames
        self.places[rows] = mixed(self.places[rows], codes, instructions & _LOW_HALF, slots - frames)
        return rows, bulk.pointers(slots) & ~1
