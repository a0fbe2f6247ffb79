"""An image is one program in one process, with its threads. Each change to it goes to the trace at once."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...base.errors import GilscopeError
from ...tracefile.kinds import Kind
from ...tracefile.recording import Sink
from ...tracefile.records import Gap, Hold, Process, SwitchInterval, Thread
from ..cpython.interpreter import Interpreter
from ..process import procfs
from ..process.live_space import LiveAddressSpace
from ..sources.source import Probes
from .set_aside import SetAside

_MAX_SWITCH_INTERVALS = 32


@dataclass(eq=False, kw_only=True)
class Image:
    key: int  # the source's number for it
    record: Process
    space: LiveAddressSpace
    start_ticks: int | None  # tells it from a later process with its pid
    sink: Sink
    thread_ids: Iterator[int]  # shared by all images
    interpreter: Interpreter | None = None
    probes: Probes | None = None
    error: GilscopeError | None = None  # why it has no probes, though it has an interpreter
    watched_from: int | None = None
    has_all_mappings: bool = (
        False  # `space` was filled from /proc or from the parent, so notes only add to it
    )
    threads: dict[int, Thread] = field(default_factory=dict)  # the living, by tid
    by_native_id: dict[int, int] = field(default_factory=dict)
    named_locks: set[int] = field(default_factory=set)
    set_aside: dict[int, SetAside] = field(default_factory=dict)  # by tid. OrderWriter keeps it.
    exits: int = 0  # of threads
    throttled_before: dict[Path, int] = field(default_factory=dict)  # by cgroup, when it was first read

    @property
    def pid(self) -> int:
        return self.record.pid

    @property
    def alive(self) -> bool:
        return self.record.end is None

    def update(self, **changes: Any) -> None:
        """Changes fields of the image's Process record."""
        record = dataclasses.replace(self.record, **changes)
        if record != self.record:
            self.record = record
            self.sink.add(record)

    def saw_switch_interval(self, seen: SwitchInterval) -> None:
        """Notes the interval with which a thread waits. If it keeps changing, the longest one stays."""
        known = self.record.switch_intervals
        if len(known) >= _MAX_SWITCH_INTERVALS:
            longest = max(seen.switch_interval, known[-1].switch_interval)
            self.update(switch_intervals=(*known[:-1], SwitchInterval(known[-1].since, longest)))
        elif not known or known[-1].switch_interval != seen.switch_interval:
            self.update(switch_intervals=(*known, seen), switch_interval=seen.switch_interval)

    def add_gap(self, cause: str, start: int) -> None:
        """Notes that something was missed, from `start` until now."""
        self.sink.add(Gap(self.record.id, cause, start, time.monotonic_ns()))

    def thread(self, tid: int, ns_tid: int | None = None, name: str = "") -> Thread:
        """Returns the record of a thread, which is made if this is the first that we hear of it."""
        if tid not in self.threads:
            if ns_tid is None and (task := procfs.task(self.pid, tid)):
                ns_tid, name = task.ns_tid, task.name
            thread = Thread(next(self.thread_ids), self.record.id, tid, ns_tid or tid, name)
            # `threading` calls the first thread so, and in a forked child the thread that is left.
            thread = dataclasses.replace(thread, name="MainThread") if tid == self.pid else thread
            self.threads[tid] = thread
            self.by_native_id[thread.ns_tid] = tid
            self.sink.add(thread)
        return self.threads[tid]

    def update_thread(self, thread: Thread, **changes: Any) -> None:
        changed = dataclasses.replace(thread, **changes)
        if changed != thread:
            self.threads[thread.tid] = changed
            self.sink.add(changed)

    def forget_thread(self, tid: int) -> None:
        """Drops a thread that has ended, whose tid may go to another."""
        if thread := self.threads.pop(tid, None):
            self.by_native_id.pop(thread.ns_tid, None)

    def held_locks(self, tid: int) -> list[Hold]:
        """Returns the locks that one of its threads is known to hold."""
        holds, aside = self.probes.held_locks(tid) if self.probes else [], self.set_aside.get(tid)
        listed = [hold for hold in holds if hold.kind is not Kind.NONE]
        return aside.shown() + listed if aside and Hold(0, Kind.NONE, since=aside.since) in holds else listed
