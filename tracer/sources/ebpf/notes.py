"""Merges the probes' notes of fork, exec and exit with the perf events' records of mappings."""

from __future__ import annotations

import select
import time
from collections.abc import Iterator
from typing import Any

from .. import abi
from .cpu_events import CpuEvents, ExecBegan, Mapped
from .ring import BpfRing

_Note = abi.struct("note")
_MAPPING, _FORK, _VFORK, _EXEC, _EXIT = (
    abi.CONSTANTS[f"WHAT_{name}"] for name in ("MAPPING", "FORK", "VFORK", "EXEC", "EXIT")
)
_MAX_EXECS = 4096  # Those of processes that we don't follow get no note that would end them.


class NoteMerger:
    """Gives the notes in order of time. source.Notes says what each method does."""

    def __init__(self, ring: BpfRing, cpus: CpuEvents) -> None:
        self._ring, self._cpus = ring, cpus
        self._later: list[Any] = []
        self._in_exec: dict[int, None] = {}  # the pids, with the oldest first
        self._poll = select.epoll()
        for fd in (ring.fd, *cpus.fds):
            self._poll.register(fd, select.EPOLLIN)
        self.fd = self._poll.fileno()

    def drain(self) -> Iterator[Any]:
        yield from self._drain_once()
        if self._later:  # no descriptor would tell of them
            yield from self._drain_once()

    def _drain_once(self) -> Iterator[Any]:
        # What a process did before a note of this age is in its ring by now, whichever is read first.
        limit = time.monotonic_ns()
        found = [*self._later, *self._cpus.drain(), *map(_Note.from_buffer_copy, self._ring.drain())]
        found.sort(key=lambda each: each.time)
        self._later = [each for each in found if each.time > limit]
        for each in found[: len(found) - len(self._later)]:
            if isinstance(each, ExecBegan):
                self._in_exec[each.pid] = None
                if len(self._in_exec) > _MAX_EXECS:
                    del self._in_exec[next(iter(self._in_exec))]
            elif not isinstance(each, Mapped):
                if each.what in (_FORK, _VFORK, _EXEC, _EXIT):
                    self._in_exec.pop(each.pid, None)
                yield each
            elif each.pid not in self._in_exec:  # the kernel maps the program before the exec's note
                path = each.path[: _Note.path.size - 1]
                yield _Note(what=_MAPPING, **each._replace(path=path)._asdict())

    def close(self) -> None:
        self._poll.close()
