"""Drains a BPF ring buffer through its mapping, in bulk: a callback for each record is ten times slower."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...tracefile.recording import Table

_BUSY, _DISCARDED = 1 << 31, 1 << 30
_HEADER = struct.Struct("=I4x")


class Ring:
    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self.size = size
        self._consumer_page = mmap.mmap(fd, mmap.PAGESIZE)
        # The kernel maps the data twice in a row, so that no record wraps.
        self._pages = mmap.mmap(fd, mmap.PAGESIZE + 2 * size, prot=mmap.PROT_READ, offset=mmap.PAGESIZE)
        # A memoryview reads and writes a word whole, which struct doesn't promise.
        self._consumer = memoryview(self._consumer_page).cast("Q")
        self._producer = memoryview(self._pages).cast("Q")

    def backlog(self) -> int:
        return self._producer[0] - self._consumer[0]

    def _position(self) -> int:
        return mmap.PAGESIZE + self._consumer[0] % self.size

    def drain_fixed(self, record: np.dtype[Any]) -> Table:
        """All that is ready, where every record is a `record` and none is discarded."""
        slot = np.dtype([("length", "u4"), ("page", "u4"), ("record", f"V{record.itemsize}")])
        slots = np.frombuffer(self._pages, slot, self.backlog() // slot.itemsize, self._position())
        busy = np.flatnonzero(slots["length"] >= _BUSY)
        count = int(busy[0]) if len(busy) else len(slots)
        records: Table = slots["record"][:count].copy().view(record)
        self._consumer[0] += count * slot.itemsize
        return records

    def drain(self) -> Iterator[memoryview]:
        """Each record that is ready. One is valid only until the next is asked for."""
        end = self._producer[0]
        with memoryview(self._pages) as pages:
            while self._consumer[0] < end:
                position = self._position()
                (length,) = _HEADER.unpack_from(pages, position)
                if length & _BUSY:
                    return
                size = length & ~_DISCARDED
                start = position + _HEADER.size
                if not length & _DISCARDED:
                    with pages[start : start + size] as record:
                        yield record
                self._consumer[0] += (_HEADER.size + size + 7) & ~7

    def close(self) -> None:
        for part in (self._consumer, self._producer):
            part.release()
        self._consumer_page.close()
        self._pages.close()
