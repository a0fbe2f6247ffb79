"""Makes the notes that the kernel would give, from those of the library and from polling /proc.

Only Python processes report themselves, and none can report being killed. The rest is seen when /proc is next
polled, so a process that is shorter than that may not be seen at all.
"""

from __future__ import annotations

import itertools
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...process import procfs
from .. import abi
from .members import Members, has_key, image_key
from .rings import ChunkRing

_Note = abi.struct("note")
_WHAT = {name.removeprefix("WHAT_"): value for name, value in abi.CONSTANTS.items() if "WHAT_" in name}
_PASSED_ON = {
    _WHAT[name] for name in ("THREAD", "THREAD_END", "INTERVAL", "MISSED_HOLD", "WATCHED", "MAPPING")
}
_POLL_EVERY_NS = 50_000_000
_COST_FACTOR = 50  # so polling takes a fiftieth of a core at most
_REMEMBERED_FORKS = 16384


@dataclass(slots=True)
class ImageFacts:
    """What is known of one image."""

    key: int
    start: int
    has_library: bool = False  # it has reported its own start
    is_new_python: bool = False  # it did so after an exec
    watched_since: int | None = None
    unwatched_since: int | None = None
    bypass: int = 0  # an `enum bypass`, if some of its locks can't be seen
    locks: int = 0  # the address of its table of locks
    target: int = 0  # that of its `struct target`
    threads: dict[int, int] = field(default_factory=dict)  # by tid, the address of its `struct thread`
    exit: tuple[int, int] | None = None  # the time and the wait status, as some process has reported them
    becomes: tuple[int, bytes] | None = None  # the time and the program of an exec that it has announced
    is_missing: bool = False  # the last poll found it gone, with no status yet


class JobNotes:
    """Gives the notes in order of time. source.Notes says what each method does."""

    def __init__(self, ring: ChunkRing, members: Members, on_end: Callable[[int], None]) -> None:
        """`on_end` is given the key of each image that has ended."""
        self.fd = os.eventfd(0, os.EFD_CLOEXEC)  # The job can't wake us.
        self.images: dict[int, ImageFacts] = {}  # by pid
        self.unwatched: list[tuple[int, int]] = []  # the start and end of each Python that was never watched
        self._ring, self._members, self._on_end = ring, members, on_end
        self._keys = itertools.count(1)
        self._root = 0  # the key of the command's latest image
        self._root_pid = 0
        self._forks: OrderedDict[tuple[int, int], None] = OrderedDict()  # parent and child both report one
        self._wanted: set[int] = set()
        self._next_poll = 0

    def follow(self, pid: int) -> int:
        self._members.add(pid)
        self._root_pid, self._root = pid, image_key(pid) or next(self._keys)
        self.images[pid] = ImageFacts(self._root, time.monotonic_ns())
        return self._root

    def look_at(self, pid: int) -> None:
        self._wanted.add(pid)

    def forget(self, pid: int) -> None:
        self._members.by_pid.pop(pid, None)
        if image := self.images.pop(pid, None):
            self._on_end(image.key)

    def drain(self) -> Iterator[Any]:
        # /proc is read first. Whatever a process had reported by then is in the ring afterwards.
        wanted, self._wanted = self._wanted, set()
        polled = self._poll(wanted)
        now = time.monotonic_ns()
        for note in sorted(map(_Note.from_buffer_copy, self._ring.drain()), key=lambda note: note.time):
            if note.what in (_WHAT["FORK"], _WHAT["EXEC"]):
                polled.pop(note.pid, None)
            yield from self._from_library(note)
        for pid, key in polled.items():
            yield from self._from_proc(pid, key, now)
        yield from (_Note(what=_WHAT["MAPPING"], pid=pid, time=now) for pid in wanted & self.images.keys())

    def _poll(self, wanted: set[int]) -> dict[int, int | None]:
        """Returns the present keys of some processes: 0 if it can't be read, and None if it has ended."""
        members, began = self._members, time.thread_time_ns()
        pids = [pid for pid in wanted if members.admit(pid)]
        pids += [pid for pid, image in self.images.items() if image.exit]
        if is_due := time.monotonic_ns() >= self._next_poll:
            members.scan()
            pids = [*members.by_pid, *(self.images.keys() - members.by_pid.keys())]
        keys = {pid: image_key(pid) or 0 for pid in pids}
        found = {pid: key if members.is_running(pid) else None for pid, key in keys.items()}
        if is_due:
            cost_ns = time.thread_time_ns() - began
            self._next_poll = time.monotonic_ns() + max(_POLL_EVERY_NS, _COST_FACTOR * cost_ns)
        return found

    def _from_proc(self, pid: int, key: int | None, now: int) -> Iterator[Any]:
        image = self.images.get(pid)
        if key is None and image:
            yield from self._ended(pid, image, now)
        elif key is None:
            self.forget(pid)
        elif not image or (key and key != image.key):
            is_forked = procfs.is_forked(pid)
            if has_key(pid, key):  # Otherwise an exec has come between, and the next poll will show it.
                yield from self._introduce(pid, key or next(self._keys), now, is_forked=is_forked)

    def _ended(self, pid: int, image: ImageFacts, now: int) -> Iterator[Any]:
        code = procfs.zombie_exit(pid) if pid in self._members.by_pid else None
        when, status = image.exit or (now, None)
        status = status if code is None else -code if code < 0 else code << 8
        if status is None and not image.is_missing:  # its parent may be about to report it
            image.is_missing = True
            return
        if image.is_new_python and not image.watched_since:
            self.unwatched.append((image.start, max(image.start, when)))
        if image.becomes:  # and has ended before /proc could show that
            since, name = image.becomes
            note = self._begin("EXEC", pid, next(self._keys), since, image.key)
            note.name, image, when = name, self.images[pid], max(when, since)
            yield note
        self.forget(pid)
        unknown = abi.CONSTANTS["UNKNOWN_STATUS"]
        yield _Note(_WHAT["EXIT"], image.key, when, pid, pid, pid, unknown if status is None else status)

    def _introduce(self, pid: int, key: int, when: int, *, is_forked: bool) -> Iterator[Any]:
        """Yields the notes that lead to an image whose fork no library has reported."""
        if pid not in self.images:
            member = self._members.by_pid.get(pid)
            parent = member.parent if member else 0
            if parent in self._members.by_pid and parent not in self.images:
                was_forked, its_key = procfs.is_forked(parent), image_key(parent) or next(self._keys)
                yield from self._introduce(parent, its_key, when, is_forked=was_forked)
            from_key = self.images[parent].key if parent in self.images else self._root
            if is_forked:
                yield self._begin("VFORK", pid, key, when, from_key)
                return
            yield self._begin("VFORK", pid, next(self._keys), when, from_key)
        yield self._begin("EXEC", pid, key, when, self.images[pid].key)

    def _begin(self, what: str, pid: int, key: int, when: int, before: int) -> Any:
        if (old := self.images.get(pid)) and old.key != key:
            self._on_end(old.key)
        self.images[pid] = ImageFacts(key, when)
        self._root = key if pid == self._root_pid else self._root
        name = procfs.read_text(f"/proc/{pid}/comm").rstrip("\n").encode()[: _Note.name.size - 1]
        return _Note(_WHAT[what], key, when, pid, pid, pid, before, name=name)

    def _from_library(self, note: Any) -> Iterator[Any]:
        image = self.images.get(note.pid)
        if note.what in (_WHAT["FORK"], _WHAT["EXEC"]):
            # A process that is gone can't be checked, but it can't be harmed either.
            if self._members.admit(note.pid) or procfs.start_ticks(note.pid) is None:
                yield from (
                    self._forked(note, image) if note.what == _WHAT["FORK"] else self._execed(note, image)
                )
        elif image and note.what == _WHAT["EXIT"]:
            image.exit = max(image.start, image.exit[0] if image.exit else note.time), note.arg
        elif image and image.key == note.image:
            _learn(image, note)
            if note.what in _PASSED_ON:
                yield note

    def _forked(self, note: Any, known: ImageFacts | None) -> Iterator[Any]:
        if (note.image, note.time) in self._forks:
            return
        self._forks[note.image, note.time] = None
        if len(self._forks) > _REMEMBERED_FORKS:
            self._forks.popitem(last=False)
        if known and known.key != note.image:  # its pid has been used again
            known.is_missing = True
            yield from self._ended(note.pid, known, note.time)
            self._members.admit(note.pid)
        if not known or known.key != note.image:
            self._begin("FORK", note.pid, note.image, note.time, note.arg)
            yield note
        self.images[note.pid].has_library = True

    def _execed(self, note: Any, known: ImageFacts | None) -> Iterator[Any]:
        if not known and note.pid not in self._members.by_pid and note.arg in self.images:
            yield self._begin("VFORK", note.pid, next(self._keys), note.time, self.images[note.arg].key)
        if not known or known.key != note.image or known.has_library:
            for each in self._introduce(note.pid, note.image, note.time, is_forked=False):
                each.name = note.name if each.pid == note.pid else each.name
                yield each
        self.images[note.pid].has_library = self.images[note.pid].is_new_python = True

    def close(self) -> None:
        os.close(self.fd)


def _learn(image: ImageFacts, note: Any) -> None:
    if note.what == _WHAT["THREAD"]:
        image.threads[note.tid] = note.address
    elif note.what == _WHAT["THREAD_END"]:
        image.threads.pop(note.tid, None)
    elif note.what == _WHAT["WATCHED"]:
        image.watched_since, image.locks, image.target = note.time, note.address, note.offset
    elif note.what == _WHAT["EXECING"]:
        image.becomes = (note.time, note.name) if note.name else None
    elif note.what == _WHAT["UNWATCHED"]:
        image.unwatched_since = note.time
    elif note.what == _WHAT["BYPASSED"]:
        image.bypass = note.arg
