"""Answers the recorder's questions about one image, from what the library keeps in that process's memory."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ....tracefile.levels import Level
from ....tracefile.records import Coverage, Hold
from ...binary.elf import Binary
from ...process.live import LiveMemory
from ...process.memory import Memory, Unreadable
from .. import abi
from ..map_values import holds_of
from ..source import Subject
from .notes import ImageFacts
from .tables import bucket_index

_START_TIMEOUT_NS = 2_000_000_000
_NO_LIBRARY = (
    "gilscope's library did not start in it. Its parent may have dropped LD_PRELOAD or put it in a sandbox, "
    "or it may load Python only later. The eBPF engines can watch it."
)
_SANDBOXED = (
    "It has restricted its system calls, so gilscope's library stopped. The eBPF engines can watch it."
)
_BYPASSED = {
    abi.CONSTANTS["BYPASS_NAMESPACE"]: (
        "The locks of the libraries that it loaded with dlmopen were not watched, since those have their own "
        "copy of glibc. The rest of it was. The eBPF engines can watch it all."
    ),
    abi.CONSTANTS["BYPASS_BINDING"]: (
        "The locks of the libraries that it loaded with RTLD_DEEPBIND, and calls through glibc's own handle, "
        "were not watched. Another library wraps the same functions, or a security policy forbids "
        "redirecting them. The rest of it was watched. The eBPF engines can watch it all."
    ),
}


class PreloadProbes:
    """The library in one image. source.Probes says what each method does."""

    since = 0
    missed_since_start: str | None = None

    def __init__(self, subject: Subject, facts: ImageFacts, level: Level, lock_buckets: int) -> None:
        self._process, self._pid = subject.process, subject.pid
        self._facts, self._level, self._lock_buckets = facts, level, lock_buckets
        self._probed_at = time.monotonic_ns()
        self._end: int | None = None

    @property
    def window_since(self) -> int | None:
        return self._facts.watched_since

    def problem(self) -> str | None:
        if self._facts.unwatched_since:
            return _SANDBOXED
        if self._facts.bypass:
            return _BYPASSED.get(self._facts.bypass)
        is_overdue = self._end is not None or time.monotonic_ns() - self._probed_at > _START_TIMEOUT_NS
        return _NO_LIBRARY if is_overdue and not self._facts.has_library else None

    def add_library(self, binary: Binary) -> bool:
        return False

    def stop_watching_deletes(self) -> None:
        pass  # the library stops by itself

    def main_thread_exited(self, when: int) -> str:
        return "the main thread has exited"

    def coverage(self, now: int) -> Iterable[Coverage]:
        start, end = self._facts.watched_since, self._facts.unwatched_since or self._end or now
        return [Coverage(self._process, self._level, start, max(start, end))] if start else []

    def held_locks(self, tid: int) -> list[Hold]:
        with suppress(Unreadable, KeyError), LiveMemory(self._pid) as memory:
            thread = _read(memory, "thread", self._facts.threads[tid])
            if (thread.tid, thread.image) == (tid, self._facts.key):
                return holds_of(thread, lambda address: self._lock(memory, address))
        return []

    def pointer_to_lock(self, address: int) -> int:
        with suppress(Unreadable), LiveMemory(self._pid) as memory:
            if lock := self._lock(memory, address):
                return int(lock.object)
        return 0

    def _lock(self, memory: Memory, address: int) -> Any:
        """Returns the `struct lock` of the lock at this address, or None."""
        offset = bucket_index(address, self._lock_buckets) * ctypes.sizeof(abi.struct("lock_bucket"))
        bucket = _read(memory, "lock_bucket", self._facts.locks + offset)
        if not bucket.entries:
            return None
        entries = _read(memory, "lock_entries", bucket.entries)
        return dict(zip(entries.keys, entries.values, strict=True)).get(address)

    def gil_stuck_at(self) -> int:
        with suppress(Unreadable), LiveMemory(self._pid) as memory:
            return min(
                memory.u64(self._facts.target + abi.struct("target").starved.offset), time.monotonic_ns()
            )
        return 0

    def end(self, when: int) -> None:
        self._end = when


def _read(memory: Memory, name: str, address: int) -> Any:
    return abi.struct(name).from_buffer_copy(memory.read(address, ctypes.sizeof(abi.struct(name))))
