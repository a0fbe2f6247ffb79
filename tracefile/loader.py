"""Reads the chunks of a trace into a Recording. What is unsound is left out, with a warning.

Events are not inflated here. Their chunks are only grouped into batches, which reader.py streams.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from . import arrays, chunks, columns, fields, repair
from .chunks import Chunk, Malformed, Parts, TooLarge
from .events import EVENT
from .recording import Recording, Table
from .records import Frame, Gap, Header

Batch = list[tuple[Chunk, int]]  # chunks of events, each with its number of events

_BATCH_EVENTS = 250_000
# Against decompression bombs: a file may inflate by this ratio, on top of what any file is allowed.
_MAX_INFLATION_RATIO = 100
_ALLOWED_BYTES = 16 << 20
_ALLOWED_EVENTS = 1 << 24
_MAX_INFLATED_BYTES = 2 << 30

_MAX_WARNINGS = 20


class Contents(NamedTuple):
    """What one pass over a file's checksums has found."""

    fd: int
    size: int  # in bytes
    chunks: list[Chunk]  # the sound ones, in the file's order
    damage: list[range]  # the stretches of bytes that are in no sound chunk
    header: Header
    kept_from: int | None


def scan(fd: int, size: int) -> Contents:
    """Finds the sound chunks of a file, and reads its header."""
    found, damage = chunks.scan(fd, size)
    first = found[0] if found else None
    if not first or (first.type, first.number) != (chunks.HEADER, 0) or first.offset > 64:
        raise Malformed("its header is missing")
    inflated = sum(chunk.inflated for chunk in found)
    if inflated > min(_ALLOWED_BYTES + _MAX_INFLATION_RATIO * size, _MAX_INFLATED_BYTES):
        raise TooLarge(f"its {size:,} bytes inflate to {inflated:,}")
    summary = Parts(chunks.load(fd, first)).summary()
    return Contents(
        fd=fd,
        size=size,
        chunks=found,
        damage=damage,
        header=fields.from_json(Header, summary.get("header")),
        kept_from=fields.integer(summary["kept_from"], fields.TIMES) if "kept_from" in summary else None,
    )


def load(contents: Contents, trace: Recording) -> list[Batch]:
    """Adds the file's records and lock order to `trace`, and returns where its events are."""
    return _Loader(contents, trace).load()


class _Loader:
    def __init__(self, contents: Contents, trace: Recording) -> None:
        self.contents, self.trace = contents, trace
        trace.kept_from = contents.kept_from
        self.batches: list[Batch] = []
        self.frames: dict[Frame, Frame] = {}
        self.threads: set[int] = set()  # that events and order rows refer to
        self.children: set[int] = set()  # the processes that FORK events refer to
        self.retained: list[Table] = []
        self.latest: int | None = None  # the time of the last event so far
        self.accounted = 0  # events that were read, or are in a Gap
        self.missing = 0  # events that were skipped since `latest`
        self.losses = 0  # Gap records with `lost` that were read
        self.batch_rows = _BATCH_EVENTS

    def load(self) -> list[Batch]:
        trace = self.trace
        for stretch in self.contents.damage:
            self.warn(
                f"Bytes {stretch.start:,} to {stretch.stop:,} are damaged or cut short, and were skipped."
            )
        ordered = self.in_order()
        loss_record_missing = False
        for chunk in ordered[1:]:
            if trace.end:
                self.warn("There are chunks after the trace's end, which were skipped.")
                break
            self.missing += max(0, chunk.events - self.accounted)
            self.accounted = max(self.accounted, chunk.events)
            loss_record_missing |= chunk.losses > self.losses
            try:
                self.read(chunk)
            except Malformed as error:
                self.warn(f"Chunk {chunk.number} is unsound ({error}), and was skipped.")
                if chunk.type == chunks.EVENTS:
                    self.missing += 1  # at least; the next chunk tells how many
                    self.accounted += 1
        if not trace.end:
            self.warn(
                "The trace has no end: the recorder was killed or is still running, or the file was cut."
            )
            if self.contents.damage and self.contents.damage[-1].stop == self.contents.size:
                self.missing = max(self.missing, 1)
        last = max(repair.last_time(trace), self.latest or 0)
        self.add_gap_for_missing(last)
        if loss_record_missing:
            self.warn("A record of lost events is itself missing.")
            trace.add(
                Gap(None, "events were lost, and the record of when is damaged", trace.header.start, last, 1)
            )
        for warning in repair.add_placeholders(trace, self.threads, self.children):
            self.warn(warning)
        self.apply_cut()
        return self.batches

    def apply_cut(self) -> None:
        """Makes a flight recorder's trace start at its cut, with the events that it retained from before."""
        trace = self.trace
        if trace.end and trace.kept_from is None:
            trace.kept_from = trace.end.kept_from
        if trace.kept_from is None:
            return
        if self.retained:
            events = repair.still_open(trace, arrays.join(self.retained), trace.kept_from)
            if len(events):
                trace.add_events(events)
        repair.clip_coverage(trace, trace.kept_from)
        trace.end = trace.end and dataclasses.replace(trace.end, kept_from=trace.kept_from)

    def warn(self, warning: str) -> None:
        warnings = self.trace.warnings
        if len(warnings) < _MAX_WARNINGS and warning not in warnings:
            warnings.append(warning)
        elif len(warnings) == _MAX_WARNINGS:
            warnings.append("There is more damage than is listed here.")

    def in_order(self) -> list[Chunk]:
        """Returns this trace's own chunks, each once, in the order in which they were written."""
        numbered: dict[int, Chunk] = {}
        for chunk in self.contents.chunks:
            if chunk.trace != self.contents.chunks[0].trace:
                self.warn("Chunks of another trace are mixed in, and were skipped.")
            elif numbered.setdefault(chunk.number, chunk) is not chunk:
                self.warn("Some chunks occur twice, and were read once.")
        numbers = sorted(numbered)
        if numbers != list(numbered):
            self.warn("Some chunks were out of order.")
        if absent := numbers[-1] + 1 - len(numbers):
            self.warn(f"Chunks are missing: {absent:,} of {numbers[-1] + 1:,}.")
        return [numbered[number] for number in numbers]

    def read(self, chunk: Chunk) -> None:
        if chunk.type not in (chunks.RECORDS, chunks.SITES, chunks.EVENTS, chunks.ORDERS):
            return  # from a later gilscope
        parts = Parts(chunks.load(self.contents.fd, chunk))
        summary = parts.summary()
        if chunk.type == chunks.EVENTS:
            self.note_events(chunk, parts, columns.read_summary(summary))
        elif chunk.type == chunks.ORDERS:
            orders = columns.read_orders(parts, summary)
            self.threads.update(arrays.distinct(orders["thread"]).tolist())
            self.trace.add_orders(orders)
        elif chunk.type == chunks.SITES:
            for site in fields.read_sites(summary, self.frames):
                self.trace.add(site)
        else:
            self.read_records(fields.array(summary.get("records")))

    def read_records(self, entries: list[object]) -> None:
        faults = 0
        for entry in entries:
            try:
                record = fields.read_record(entry)
            except Malformed as error:
                faults += 1
                if faults > chunks.MAX_DAMAGED_PLACES:
                    raise
                self.warn(f"A record is unsound ({error}), and was skipped.")
                continue
            if record:
                self.trace.add(record)
                self.losses += isinstance(record, Gap) and record.lost > 0

    def note_events(self, chunk: Chunk, parts: Parts, summary: columns.EventSummary) -> None:
        trace = self.trace
        if summary.first < (self.latest or 0):
            raise Malformed("its events go back in time")
        if trace.event_count + summary.rows > _ALLOWED_EVENTS + _MAX_INFLATION_RATIO * self.contents.size:
            raise TooLarge(f"it has more than {_MAX_INFLATION_RATIO} events for each byte")
        if summary.retained:
            if trace.kept_from is None or self.retained or self.batches:
                raise Malformed("retained events are out of place")
            events = np.empty(summary.rows, EVENT)
            columns.read_events(parts, summary, events)
            self.retained.append(events)
        else:
            if self.batch_rows >= _BATCH_EVENTS or self.batch_rows + summary.rows > 2 * _BATCH_EVENTS:
                self.batches.append([])
                self.batch_rows = 0
            self.batches[-1].append((chunk, summary.rows))
            self.batch_rows += summary.rows
            trace.event_count += summary.rows
        self.add_gap_for_missing(summary.first)
        self.latest = summary.last
        self.accounted += summary.rows
        self.threads.update(summary.threads)
        self.children.update(summary.children)
        if (
            len(self.threads) + len(self.children)
            > len(trace.threads) + len(trace.processes) + repair.MAX_PLACEHOLDERS
        ):
            raise TooLarge("its events name too many threads and processes that it doesn't describe")

    def add_gap_for_missing(self, end: int) -> None:
        """Adds a Gap up to `end` if events were skipped since the last ones that were read."""
        if self.missing:
            start = (
                self.latest if self.latest is not None else self.trace.kept_from or self.trace.header.start
            )
            self.warn("Some events could not be read.")
            self.trace.add(
                Gap(None, "the trace file is damaged", min(start, end), end, min(self.missing, 1 << 47))
            )
            self.missing = 0
