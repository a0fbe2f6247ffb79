"""Reads the tasks for `gilscope dump`, which has to watch a wait for a lock to know how long it lasts."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable

from ....tracefile.recording import Sink
from ....tracefile.records import Snapshot
from ....tracefile.task_graph import find_cycles
from ..builder import SnapshotTarget
from .watcher import TaskWatcher

_MANY_TASKS = 1000  # that are read whole
_PAUSE_NS = 200_000_000
_SPARE_NS = 1_000_000_000  # on top of --stall, in which a cycle can be confirmed however short that is


class TaskDump:
    """Takes a first reading when it is made. Call `write` once the threads have been read."""

    def __init__(self, targets: Iterable[SnapshotTarget]) -> None:
        watchers = {
            target.process: TaskWatcher(target, is_thorough=True) for target in targets if target.interpreter
        }
        _read(watchers.values())
        self._watchers = {
            process: watcher for process, watcher in watchers.items() if watcher.waiters or watcher.left_out
        }
        self._first_ended = time.monotonic_ns()

    def write(self, threads: Iterable[Snapshot], sink: Sink, stall_ns: int) -> None:
        """Adds a TaskSnapshot of each process, and another if watching on shows a deadlock or a stall."""
        _read(filter(_is_worth_reading_again, self._watchers.values()))
        for snapshot in threads:
            for state in snapshot.threads if snapshot.process in self._watchers else ():
                if state.asleep_ns and self._watchers[snapshot.process].runs_tasks(state.thread):
                    since = snapshot.time - state.asleep_ns
                    self._watchers[snapshot.process].note_sleep(state.thread, since, snapshot.time)
        for watcher in self._watchers.values():
            watcher.write_snapshot(sink)
        watched = [each for each in self._watchers.values() if not _is_settled(each, stall_ns)]
        deadline = max(self._first_ended + stall_ns, time.monotonic_ns()) + _SPARE_NS
        while (watched := list(filter(self._may_last, watched))) and time.monotonic_ns() < deadline:
            time.sleep(_PAUSE_NS / 1e9)
            _read(watched)
            for watcher in [each for each in watched if _is_settled(each, stall_ns)]:
                watcher.write_snapshot(sink)
                watched.remove(watcher)

    def _may_last(self, watcher: TaskWatcher) -> bool:
        """Returns whether a process has a cycle, or a wait for a lock or slot since the first reading."""
        return bool(watcher.stuck) or 0 < watcher.longest_wait_ns() >= watcher.started - self._first_ended


def _read(watchers: Iterable[TaskWatcher]) -> None:
    for watcher in watchers:
        deque(watcher.read(), maxlen=0)


def _is_worth_reading_again(watcher: TaskWatcher) -> bool:
    """A second reading shows which tasks have not moved. With many, read again only if one may be stuck."""
    waiters = watcher.waiters
    return len(waiters) < _MANY_TASKS or bool(watcher.stuck) or any(waiter.wants_hold for waiter in waiters)


def _is_settled(watcher: TaskWatcher, stall_ns: int) -> bool:
    if watcher.stuck:
        return bool(find_cycles(watcher.snapshot()[0].tasks))
    return watcher.longest_wait_ns() >= stall_ns
