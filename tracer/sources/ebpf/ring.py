"""Drains a BPF ring buffer through its mapping, in bulk: a callback for each record is ten times slower.

The kernel (kernel/bpf/ringbuf.c) writes a record's header marked as busy, publishes the producer's position
with a release, writes the body, and clears the mark with an exchange. It reuses the space once an acquire
of the consumer's position shows that we are past it. So a reader must keep this order, which arm64 does
not keep by itself:

    the producer's position | the headers | the bodies | the consumer's position

libbpf does so with an acquire or a release for each word. Here each bar is one fence for a whole batch.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..fence import Fence

if TYPE_CHECKING:
    import numpy as np

    from ....tracefile.recording import Table

_BUSY, _DISCARDED = 1 << 31, 1 << 30
_HEADER_BYTES = 8
_BATCH_RECORDS = 64  # the kernel gets their space back together


class BpfRing:
    """Reads a BPF ring buffer. source.Ring says what each method does."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self.size = size
        self._consumer_page = mmap.mmap(fd, mmap.PAGESIZE)
        # The kernel maps the data twice in a row, so that no record wraps.
        self._pages = mmap.mmap(fd, mmap.PAGESIZE + 2 * size, prot=mmap.PROT_READ, offset=mmap.PAGESIZE)
        # A memoryview reads and writes a word whole, which struct doesn't promise.
        self._consumer = memoryview(self._consumer_page).cast("Q")
        self._producer = memoryview(self._pages).cast("Q")
        self._lengths = memoryview(self._pages).cast("I")
        self._fence = Fence()

    def backlog(self) -> int:
        return self._producer[0] - self._consumer[0]

    def _offset(self, position: int) -> int:
        return mmap.PAGESIZE + position % self.size

    def drain_fixed(self, record: np.dtype[Any]) -> Table:
        import numpy as np  # only here, since a helper process reads a ring without it

        slot = np.dtype([("length", "u4"), ("page", "u4"), ("record", f"V{record.itemsize}")])
        start, end = self._consumer[0], self._producer[0]
        self._fence()
        slots = np.frombuffer(self._pages, slot, (end - start) // slot.itemsize, self._offset(start))
        busy = np.flatnonzero(slots["length"] >= _BUSY)
        count = int(busy[0]) if len(busy) else len(slots)
        self._fence()
        records: Table = slots["record"][:count].copy().view(record)
        self._give_back(start + count * slot.itemsize)
        return records

    def drain(self) -> Iterator[memoryview]:
        position, end = self._consumer[0], self._producer[0]
        if position == end:
            return
        self._fence()
        with memoryview(self._pages) as pages:
            while batch := self._read_headers(position, end):
                self._fence()
                try:
                    for start, length, following in batch:
                        if not length & _DISCARDED:
                            with pages[start : start + length] as record:
                                yield record
                        position = following
                finally:
                    self._give_back(position)

    def _read_headers(self, position: int, end: int) -> list[tuple[int, int, int]]:
        """Returns a batch of finished records: each body's offset, its length, and the position after it."""
        batch: list[tuple[int, int, int]] = []
        for _ in range(_BATCH_RECORDS):
            if position >= end:
                break
            offset = self._offset(position)
            length = self._lengths[offset // 4]
            if length & _BUSY:
                break
            position += (_HEADER_BYTES + (length & ~_DISCARDED) + 7) & ~7
            batch.append((offset + _HEADER_BYTES, length, position))
        return batch

    def _give_back(self, position: int) -> None:
        self._fence()
        self._consumer[0] = position

    def close(self) -> None:
        for part in (self._consumer, self._producer, self._lengths):
            part.release()
        self._consumer_page.close()
        self._pages.close()
