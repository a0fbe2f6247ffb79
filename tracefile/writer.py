"""Writes a trace as it is recorded, in small and flat memory."""

from __future__ import annotations

import copy
import dataclasses
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from ..base.errors import TraceFileError
from ..base.output import ReplaceableOutput, open_for_reading
from ..base.transaction import Transaction
from . import arrays, columns, fields
from .chunks import HEADER, Appender, Payload, TooLarge, pack
from .flight import FlightRecorder
from .recording import Recording, Table
from .records import Coverage, End, Header, LockName, Record, Site, Snapshot

if TYPE_CHECKING:
    from _typeshed import StrPath

_MAX_PENDING_ROWS = 1 << 17
_MAX_PENDING_RECORDS = 1024


class TraceWriter:
    """A Sink that writes to a file, which stays the caller's to close.

    With `keep_last` (nanoseconds), the file must come from `output.create`, and older events are dropped.
    After a TraceFileError, what was written stays readable, and `close` only cleans up.

    A flight recorder with `outlasts_failures` raises no such error. It notes it in `interruption`, and drops
    events until `reopen` succeeds.
    """

    on_failure = "What was written so far is kept."  # follows the cause in an error's message

    def __init__(self, file: BinaryIO, header: Header, keep_last: int | None = None) -> None:
        self.outlasts_failures = False
        self.interruption: TraceFileError | None = None
        self._flight = None if keep_last is None else FlightRecorder(file, header, keep_last)
        self._appender = Appender(file)
        self._appender.append(Payload(HEADER, pack({"header": fields.to_json(header)})))
        self._sites: list[Site] = []
        self._records: list[Record] = []
        self._events: list[Table] = []
        self._orders: list[Table] = []
        self._rows = 0
        self._latest = 0  # the time of the last event
        self._watched_until = header.start  # the latest end of a Coverage
        self._failure: TraceFileError | None = None
        self._closed = False

    def add(self, record: Record) -> None:
        if isinstance(record, Coverage):
            self._watched_until = max(self._watched_until, record.end)
        if isinstance(record, Site):
            self._sites.append(record)
        elif not (self._flight and self._flight.retained.has_forgotten(record)):
            self._records.append(record)
        if len(self._sites) + len(self._records) >= _MAX_PENDING_RECORDS:
            self._write_pending()

    def add_events(self, events: Table) -> None:
        if not len(events):
            return
        times = events["time"]
        if times[0] < self._latest or (times[1:] < times[:-1]).any():
            raise ValueError("events must come in order of time")
        self._latest = int(times[-1])
        for start in range(0, len(events), _MAX_PENDING_ROWS):
            self._events.append(arrays.join([events[start : start + _MAX_PENDING_ROWS]]))  # a copy
            self._count(self._events[-1])

    def add_orders(self, orders: Table) -> None:
        if len(orders):
            self._orders.append(orders.copy())
            self._count(orders)

    def flush(self) -> None:
        """Hands everything so far to the kernel, where it outlives this process."""
        self._write_pending()
        if self._flight and self.interruption:
            self._flight.advance_without_files()
        elif self._flight:
            with self._stopping_at_failure(), self._noting_interruption():
                self._appender = self._flight.advance() or self._appender

    def reopen(self) -> None:
        """Has a flight recorder go on in a new file at its path. After an interruption, that begins now."""
        assert self._flight
        self._write_pending()
        with self._noting_interruption():
            if self.interruption:
                self._appender, self.interruption = self._flight.start_again(), None
            else:
                self._flight.move()

    def close(self, end: End) -> None:
        if self._flight and self._flight.kept_from is not None:
            end = dataclasses.replace(end, kept_from=self._flight.kept_from)
        try:
            if not self._failure and not self._closed:
                self._records.append(end)
                self._write_pending()
        finally:
            self._closed = True
            if self._flight:
                self._flight.close()

    def copy(self, file: BinaryIO, reason: str) -> None:
        """Writes the trace so far into another file, with an end. The trace's own file must be open."""
        if not self._closed:
            self._write_pending()
        if self.interruption:
            raise TraceFileError(self.interruption.cause, self.interruption.remedy)
        with open_for_reading(self._appender.file) as own:
            shutil.copyfileobj(own, file)
        if not self._closed:
            appender, kept_from = copy.copy(self._appender), self._flight.kept_from if self._flight else None
            appender.file = file
            for payload in fields.pack_records(
                [End(max(self._latest, self._watched_until), reason, kept_from)]
            ):
                appender.append(payload)

    def _is_removed(self) -> bool:
        file = self._appender.file
        return isinstance(file, ReplaceableOutput) and not os.fstat(file.fileno()).st_nlink

    def _count(self, table: Table) -> None:
        self._rows += len(table)
        if self._rows >= _MAX_PENDING_ROWS:
            self._write_pending()

    def _write_pending(self) -> None:
        sites, records, events, orders = self._sites, self._records, self._events, self._orders
        self._sites, self._records, self._events, self._orders, self._rows = [], [], [], [], 0
        retained = self._flight.retained if self._flight else None
        # Wherever the file is cut, names precede the events that use them, and no Coverage vouches for
        # events that are missing.
        late = Coverage | Snapshot | End
        with self._stopping_at_failure():
            for ids, payload in fields.pack_sites(sites):
                self._append([payload])
                if retained:
                    retained.sites.add(ids, payload)
            self._append(fields.pack_records([r for r in records if not isinstance(r, late)]))
            if retained:
                retained.add_records(records)
            if events:
                table = events[0] if len(events) == 1 else arrays.join(events)
                self._append(columns.pack_events(table))
                if retained:
                    retained.add_events(table)
            if orders:
                table = np.concatenate(orders)
                self._append(columns.pack_orders(table))
                if retained:
                    retained.add_orders(table)
            self._append(fields.pack_records([r for r in records if isinstance(r, late)]))

    def _append(self, payloads: Iterable[Payload]) -> None:
        with self._noting_interruption():
            for payload in () if self.interruption else payloads:
                self._appender.append(payload)
                if self._flight:
                    self._flight.append(payload)

    @contextmanager
    def _noting_interruption(self) -> Iterator[None]:
        try:
            yield
        except TraceFileError as error:
            if not (self._flight and self.outlasts_failures):
                raise
            self.interruption = error
            self._flight.close()

    @contextmanager
    def _stopping_at_failure(self) -> Iterator[None]:
        """Refuses every write after a failed one, which could leave a hole that no chunk tells of."""
        if self._closed:
            raise ValueError("the trace is closed")
        if self._failure:
            raise self._failure
        try:
            yield
        except (TraceFileError, TooLarge) as error:
            if isinstance(error, TooLarge):
                error = TraceFileError("A record is too large for a trace.", "Please report this.")
            outcome = "The trace has been removed." if self._is_removed() else self.on_failure
            self._failure = TraceFileError(f"{error.cause} {outcome}", error.remedy)
            raise self._failure from error


def save(recording: Recording, path: StrPath, *, overwrite: bool = False) -> None:
    """Writes a whole recording. One that is not complete is saved without its End, so it stays that way.

    A failure leaves the path as it was.
    """
    with Transaction() as files, files.create(path, overwrite=overwrite) as file:
        writer = TraceWriter(file, recording.header)
        writer.on_failure = "Nothing was saved."
        for table in (recording.processes, recording.threads, recording.sites):
            for record in table.values():
                writer.add(record)
        for (process, address), name in recording.lock_names.items():
            writer.add(LockName(process, address, name))
        for gap in recording.gaps:
            writer.add(gap)
        for events in recording.events():
            writer.add_events(events)
        writer.add_orders(recording.orders())
        for window in recording.coverage.values():
            writer.add(window)
        for records in (recording.snapshots, recording.task_snapshots, recording.task_waits):
            for each in records:
                writer.add(each)
        if recording.end and recording.complete:
            writer.close(recording.end)
        else:
            writer.flush()
