"""What the modules of resources/ are given to work with."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

from ....tracefile.records import Wait
from ...cpython.interpreter import Interpreter
from ...cpython.references import References
from ...cpython.runtime import Runtime
from ...process.memory import Memory
from ...process.view import ProcessView
from ..threads import ThreadCopy

_T = TypeVar("_T")
_FRESH_NS = 150_000_000  # less than the time between two snapshots that confirm a hang


class Member(Protocol):
    """One process of the job."""

    @property
    def view(self) -> ProcessView: ...

    @property
    def interpreter(self) -> Interpreter | None: ...

    @property
    def last_seen(self) -> Mapping[int, ThreadCopy]:
        """Its threads, by tid, as its latest snapshot found them."""


class JobView:
    """The processes that are read together. Any other process is *outside* the job."""

    def __init__(self, members: Callable[[], Mapping[int, Member]] = dict) -> None:
        self.members = members  # returns them by pid
        self._shared: dict[Hashable, tuple[int, Any]] = {}

    def shared(self, key: Hashable, read: Callable[[], _T], *, lasts_ns: int = _FRESH_NS) -> _T:
        """Returns what `read` does, but reads only once for all the snapshots that are taken together."""
        now = time.monotonic_ns()
        if key not in self._shared or self._shared[key][0] < now:
            self._shared = {other: entry for other, entry in self._shared.items() if entry[0] >= now}
            value = read()
            done = time.monotonic_ns()
            self._shared[key] = done + max(lasts_ns, 4 * (done - now)), value
        found: _T = self._shared[key][1]
        return found


@dataclass(kw_only=True)
class Surroundings:
    """A process during one snapshot."""

    view: ProcessView
    memory: Memory
    runtime: Runtime | None
    threads: Sequence[ThreadCopy]
    job: JobView
    _once: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def references(self) -> References:
        """Reads the process's Python objects. Only for a process that has a `runtime`."""
        assert self.runtime is not None
        return References(self.runtime)

    def once(self, key: Hashable, read: Callable[[], _T]) -> _T:
        """Returns what `read` does, but reads only once in this snapshot."""
        if key not in self._once:
            self._once[key] = read()
        found: _T = self._once[key]
        return found


@dataclass(frozen=True, slots=True)
class Waiter:
    """A thread whose wait is to be explained."""

    process: Surroundings
    thread: ThreadCopy
    lock: Wait | None  # what waits.py made of its futex, if it sleeps on one


def printable(name: str) -> str:
    """Returns a name that a target chose, such as a path, with "?" for each character that can't be shown."""
    return name if name.isprintable() else "".join(each if each.isprintable() else "?" for each in name)
