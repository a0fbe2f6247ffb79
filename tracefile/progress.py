"""The one rule for whether a thread has moved between two snapshots.

The recorder uses it to decide whether another snapshot is needed, and the analysis to decide what is hung.
It takes a trace's snapshots and a Run's alike.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Protocol


class _OfLock(Protocol):
    @property
    def lock(self) -> int: ...


class _GilLike(_OfLock, Protocol):
    @property
    def switch_number(self) -> int: ...


class _ThreadLike(Protocol):
    @property
    def thread(self) -> int: ...
    @property
    def state(self) -> str: ...
    @property
    def switches(self) -> int: ...
    @property
    def waits_for(self) -> _OfLock | None: ...


class _SnapshotLike(Protocol):
    @property
    def threads(self) -> Sequence[_ThreadLike]: ...
    @property
    def gils(self) -> Sequence[_GilLike]: ...


def progress(state: _ThreadLike, snapshot: _SnapshotLike) -> Hashable:
    """Returns a value that is the same in two snapshots only if the thread slept through both.

    That is its count of context switches. A GIL's waiter wakes at every switch interval without getting
    anywhere, so for it the value is how often that GIL has changed hands.
    """
    if state.waits_for:
        for gil in snapshot.gils:
            if gil.lock == state.waits_for.lock:
                return gil.lock, gil.switch_number
    return state.switches


def unmoved_threads(before: _SnapshotLike, after: _SnapshotLike) -> set[int]:
    """Returns the ids of the threads that have not moved from one snapshot to the other."""
    earlier = {state.thread: progress(state, before) for state in before.threads}
    return {
        state.thread
        for state in after.threads
        # A thread that keeps its CPU makes no context switch either.
        if state.state != "running" and earlier.get(state.thread) == progress(state, after)
    }
