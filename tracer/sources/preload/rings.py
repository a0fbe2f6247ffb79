"""Reads the rings of chunks that the library writes. bpf/preload/shared.h says how they work.

A writer stores a chunk's records, then how much is used, and at last its stamp. So a reader keeps this order:

    the last stamp given | the chunks' stamps | how much is used | the records | the freeing

Only a chunk that was stamped before the reading began counts as closed. Then so does every earlier chunk of
its thread. Records are copied before they are checked, since the job can still change them.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ....tracefile.recording import Table
from ..fence import Fence
from .checks import Checker
from .memory import SharedMemory

_RECORD_HEAD = struct.Struct("=II")
_OPEN = np.iinfo(np.uint64).max  # in place of a stamp, so that open chunks sort last


class _News(NamedTuple):
    """The chunks that have something to read or are finished, in the order in which they were written."""

    chunk: np.ndarray
    owner: np.ndarray
    start: np.ndarray
    end: np.ndarray
    is_finished: np.ndarray


class ChunkRing:
    """Reads one ring. source.Ring says what each method does."""

    def __init__(self, memory: SharedMemory, name: str, checker: Checker) -> None:
        self.ended: deque[int] = deque()  # images that write no more, whose open chunks are to be freed
        self._header, self._pool, self._checker = memory.header, memory.pools[name], checker
        self._reads_open_chunks = name in ("events", "orders")
        checks = {"orders": checker.order, "notes": checker.note, "captures": checker.capture}
        self._is_sound: Callable[[bytes], bool] | None = checks.get(name)
        self._read = np.zeros(len(self._pool.owners), np.int64)  # bytes of each chunk
        self._fence = Fence()

    def _claimed(self) -> np.ndarray:
        return np.flatnonzero(self._pool.owners.copy())  # It passes twice over what it is given.

    def backlog(self) -> int:
        heads = self._pool.heads[self._claimed()]
        is_closed = (heads["stamp"] > 0) & (heads["stamp"] <= self._header.stamps)
        return int(np.minimum(heads["used"][is_closed], self._pool.bodies.shape[1]).sum())

    def _news(self) -> _News:
        pool, ended = self._pool, [self.ended.popleft() for _ in range(len(self.ended))]
        last_stamp = self._header.stamps
        self._fence()
        index = self._claimed()
        owner, stamp = pool.owners[index], pool.heads["stamp"][index]
        self._fence()
        end = np.minimum(pool.heads["used"][index], pool.bodies.shape[1]).astype(np.int64)
        self._fence()
        stamp[(stamp == 0) | (stamp > last_stamp)] = _OPEN
        is_finished = (stamp != _OPEN) | np.isin(owner, ended) if ended else stamp != _OPEN
        start = self._read[index]
        rows = np.flatnonzero(is_finished | (end > start) if self._reads_open_chunks else is_finished)
        rows = rows[np.argsort(stamp[rows], kind="stable")]
        return _News(index[rows], owner[rows], start[rows], end[rows], is_finished[rows])

    def _done_with(self, news: _News) -> None:
        finished = news.chunk[news.is_finished]
        self._read[news.chunk] = news.end
        self._read[finished] = self._pool.heads[finished] = 0
        self._fence()
        self._pool.owners[finished] = 0

    def drain_fixed(self, record: np.dtype[Any]) -> Table:
        news, size = self._news(), record.itemsize
        slots = np.arange(self._pool.bodies.shape[1] // size)
        is_new = (slots >= news.start[:, None] // size) & (slots < news.end[:, None] // size)
        chunks = self._pool.bodies[:, : len(slots) * size].view(f"V{size}")
        records: Table = chunks[news.chunk][is_new].view(record)
        self._done_with(news)
        return self._checker.events(records, np.repeat(news.owner, is_new.sum(axis=1)))

    def drain(self) -> Iterator[memoryview]:
        assert self._is_sound
        news = self._news()
        places = zip(news.chunk.tolist(), news.start.tolist(), news.end.tolist(), strict=True)
        copies = [self._pool.bodies[index, start:end].tobytes() for index, start, end in places]
        self._done_with(news)
        for data in copies:
            at = 0
            while at + _RECORD_HEAD.size <= len(data):
                size, is_discarded = _RECORD_HEAD.unpack_from(data, at)
                at += _RECORD_HEAD.size
                record, at = data[at : at + size], at + size + -size % 8
                if is_discarded:
                    continue
                if len(record) != size or not self._is_sound(record):
                    self._checker.rejected += 1
                    break
                yield memoryview(record)
