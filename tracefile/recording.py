"""A trace in memory: what the analysis reads, whether from a file, a dump or a live recorder."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import numpy.typing as npt

from .events import ORDER
from .records import (
    Coverage,
    End,
    Gap,
    Header,
    LockName,
    Process,
    Record,
    Site,
    Snapshot,
    TaskSnapshot,
    TaskWaits,
    Thread,
)

Table = npt.NDArray[np.void]
_ORDER_BATCH_ROWS = 1 << 16


class Sink(Protocol):
    """Where a tracer puts what it sees. Events come in order of time, across calls too."""

    def add(self, record: Record) -> None: ...

    def add_events(self, events: Table) -> None: ...

    def add_orders(self, orders: Table) -> None: ...


class Tee:
    """A Sink that passes everything on to several others."""

    def __init__(self, *sinks: Sink) -> None:
        self._sinks = sinks

    def add(self, record: Record) -> None:
        for sink in self._sinks:
            sink.add(record)

    def add_events(self, events: Table) -> None:
        for sink in self._sinks:
            sink.add_events(events)

    def add_orders(self, orders: Table) -> None:
        for sink in self._sinks:
            sink.add_orders(orders)


class Recording:
    """A Sink that keeps everything."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.processes: dict[int, Process] = {}
        self.threads: dict[int, Thread] = {}
        self.sites: dict[int, Site] = {}
        self.lock_names: dict[tuple[int, int], str] = {}
        self.coverage: dict[tuple[int, int, int], Coverage] = {}
        self.gaps: list[Gap] = []
        self.snapshots: list[Snapshot] = []
        self.task_snapshots: list[TaskSnapshot] = []
        self.task_waits: list[TaskWaits] = []
        self.end: End | None = None
        self.kept_from: int | None = None  # as in End, but known without one too
        self.warnings: list[str] = []  # damage that a reader met
        self.event_count = 0
        self._events: list[Table] = []
        self._orders: list[Table] = []

    @property
    def complete(self) -> bool:
        return self.end is not None and not self.warnings

    def add(self, record: Record) -> None:
        match record:
            case Process():
                self.processes[record.id] = record
            case Thread():
                self.threads[record.id] = record
            case Site():
                self.sites[record.id] = record
            case LockName():
                self.lock_names[record.process, record.address] = record.name
            case Coverage():
                self.coverage[record.process, record.level, record.start] = record
            case Gap():
                self.gaps.append(record)
            case Snapshot():
                self.snapshots.append(record)
            case TaskSnapshot():
                self.task_snapshots.append(record)
            case TaskWaits():
                self.task_waits.append(record)
            case End():
                self.end = record

    def add_events(self, events: Table) -> None:
        self._events.append(events)
        self.event_count += len(events)

    def add_orders(self, orders: Table) -> None:
        self._orders.append(orders)

    def events(self) -> Iterator[Table]:
        """Yields the events in order of time, a batch at a time. It may be called again."""
        return iter(self._events)

    def order_batches(self) -> Iterator[Table]:
        """Yields the order rows without copying them all at once. No request is split."""
        parts: list[Table] = []
        count = 0
        for number, part in enumerate(self._orders, 1):
            parts.append(part)
            count += len(part)
            if count >= _ORDER_BATCH_ROWS or number == len(self._orders):
                yield np.concatenate(parts) if len(parts) > 1 else part
                parts, count = [], 0

    def orders(self) -> Table:
        return np.concatenate(self._orders) if self._orders else np.empty(0, ORDER)
