"""Opens a trace. Everything in the file is checked, and what is unsound is left out with a warning.

Opening verifies each checksum and reads all but the events, which are streamed.
"""

from __future__ import annotations

import dataclasses
import errno
import itertools
import os
import re
import shlex
import stat
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..base.errors import TraceFileError
from . import arrays, chunks, columns, fields, repair
from .chunks import Chunk, Malformed, Parts, TooLarge
from .events import EVENT
from .recording import Recording, Table
from .records import Frame, Gap, Header

if TYPE_CHECKING:
    from _typeshed import StrPath

BATCH = 250_000
# Against decompression bombs: how far a file may inflate, besides a fixed allowance.
MAX_RATIO = 100
FREE_BYTES = 16 << 20
FREE_EVENTS = 1 << 24
MAX_INFLATED = 2 << 30

_MAX_WARNINGS = 20
_AGAIN = "Copy it again from where it was recorded, or record again."
# Compressors: the bytes that their files start with, and the program whose -dc writes out the content.
_COMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # as pzstd writes it
    b"\xfd7zXZ\0": "xz",
    b"BZh": "bzip2",
    b"\x04\x22\x4d\x18": "lz4",
}
# Archives: where their mark is, the mark, what they are called, and the command that unpacks them.
_ARCHIVES = (
    (0, b"PK\x03\x04", "zip", "unzip"),
    (0, b"7z\xbc\xaf\x27\x1c", "7z", "7z x"),
    (257, b"ustar", "tar", "tar -xf"),
)
_TAR_NAME = re.compile(r"\.(tar\.\w+|tgz|tzst|txz|tbz2?)$", re.IGNORECASE)


class TraceFile(Recording):
    """A trace on disk. It holds the file open, so a flight recorder may replace the path meanwhile."""

    def __init__(self, header: Header, path: str, fd: int) -> None:
        super().__init__(header)
        self.path = path
        self._fd = fd
        self._batches: list[list[tuple[Chunk, int]]] = []

    def events(self) -> Iterator[Table]:
        yield from self._events  # those retained over a cut, which are few
        for batch in self._batches:
            events = np.empty(sum(rows for _, rows in batch), EVENT)
            start = 0
            with _reading(self.path):
                for chunk, rows in batch:
                    parts = Parts(chunks.load(self._fd, chunk))
                    columns.read_events(
                        parts, columns.read_summary(parts.summary()), events[start : start + rows]
                    )
                    start += rows
            yield events


def open_trace(path: StrPath) -> TraceFile:
    path = os.fspath(path)
    if "\0" in path:
        raise TraceFileError(f"{path!r} is not a path.", "Check the path.")
    with _reading(path):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)  # a FIFO must not hang the open
        try:
            trace = _Loader(path, fd).load()
        except BaseException:
            os.close(fd)
            raise
    weakref.finalize(trace, os.close, fd)
    return trace


def open_traces(paths: Iterable[StrPath]) -> list[TraceFile]:
    """A file that is named twice, as by two globs, counts once."""
    found: dict[tuple[int, int], TraceFile] = {}
    for trace in map(open_trace, paths):
        status = os.fstat(trace._fd)
        found.setdefault((status.st_dev, status.st_ino), trace)
    return list(found.values())


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        remedy = "A trace is private to whoever recorded it. Ask them for a copy, or use sudo."
        raise TraceFileError(f"Can't read {path}: permission denied.", remedy) from None
    except OSError as error:
        crowded = error.errno == errno.EMFILE
        remedy = "Each trace stays open: raise the limit with ulimit -n." if crowded else "Check the path."
        raise TraceFileError(f"Can't read {path}: {error.strerror}.", remedy) from None
    except Malformed as error:
        raise TraceFileError(f"{path} is damaged: {error}.", _AGAIN) from None
    except TooLarge as error:
        remedy = "If it is a real trace, record a shorter one, or use --keep-last."
        raise TraceFileError(f"{path} is beyond the limits of a trace: {error}.", remedy) from None
    except MemoryError:
        raise TraceFileError(f"{path} doesn't fit in memory.", "Open it on a larger machine.") from None


def _check_preamble(path: str, fd: int) -> int:
    """Returns the file's size."""
    found = os.fstat(fd)
    if not stat.S_ISREG(found.st_mode):
        what = "a folder" if stat.S_ISDIR(found.st_mode) else "a pipe or a device"
        raise TraceFileError(f"{path} is {what}, not a trace.", "Give the path of a trace file.")
    preamble = os.pread(fd, chunks.PREAMBLE.size, 0)
    if len(preamble) < chunks.PREAMBLE.size or not preamble.startswith(chunks.MAGIC):
        _refuse_packed(path, os.pread(fd, 512, 0))
        what = "not a gilscope trace" if preamble else "empty"
        raise TraceFileError(f"{path} is {what}.", "Make a trace with `gilscope record -o FILE`.")
    _, version = chunks.PREAMBLE.unpack(preamble)
    if version > chunks.VERSION:
        raise TraceFileError(
            f"{path} has a newer format (version {version}; this gilscope reads up to {chunks.VERSION}).",
            "Upgrade gilscope.",
        )
    if version == 0:
        raise Malformed("it has no version")
    return found.st_size


def _refuse_packed(path: str, head: bytes) -> None:
    """Raises an error with the command that unpacks the file, if it is compressed or an archive."""
    quoted = shlex.quote(f"./{path}" if path.startswith("-") else path)
    for offset, mark, name, command in _ARCHIVES:
        if head.startswith(mark, offset):
            raise TraceFileError(
                f"{path} is a {name} archive, not a trace.", f"Unpack it first: {command} {quoted}"
            )
    for mark, program in _COMPRESSORS.items():
        if not head.startswith(mark):
            continue
        if _TAR_NAME.search(path):
            remedy = f"Unpack it first: {program} -dc {quoted} | tar -xf -"
        else:
            remedy = f"Unzip it first: {program} -dc {quoted} > {shlex.quote(_unpacked_name(path))}"
        raise TraceFileError(f"{path} is compressed with {program}.", remedy)


def _unpacked_name(path: str) -> str:
    """Returns a name beside the compressed file that is not taken, since the shell's `>` would empty it."""
    stem = os.fspath(Path(path).with_suffix("")).removesuffix(".gilscope")
    names = (f"{stem}-{number}.gilscope" if number else f"{stem}.gilscope" for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))


class _Loader:
    def __init__(self, path: str, fd: int) -> None:
        self.fd = fd
        self.size = _check_preamble(path, fd)
        self.found, self.damage = chunks.scan(fd, self.size)
        first = self.found[0] if self.found else None
        if not first or (first.type, first.number) != (chunks.HEADER, 0) or first.offset > 64:
            raise Malformed("its header is missing")
        inflated = sum(chunk.inflated for chunk in self.found)
        if inflated > min(FREE_BYTES + MAX_RATIO * self.size, MAX_INFLATED):
            raise TooLarge(f"its {self.size:,} bytes inflate to {inflated:,}")
        summary = Parts(chunks.load(fd, first)).summary()
        self.trace = TraceFile(fields.from_json(Header, summary.get("header")), path, fd)
        if "kept_from" in summary:
            self.trace.kept_from = fields.integer(summary["kept_from"], fields.TIMES)
        self.frames: dict[Frame, Frame] = {}
        self.threads: set[int] = set()
        self.children: set[int] = set()
        self.retained: list[Table] = []
        self.latest: int | None = None  # of the events so far
        self.accounted = 0  # events that were read, or are in a Gap
        self.missing = 0  # events that were skipped since `latest`
        self.losses = 0
        self.batch_rows = BATCH

    def load(self) -> TraceFile:
        trace = self.trace
        for stretch in self.damage:
            self.warn(
                f"Bytes {stretch.start:,} to {stretch.stop:,} are damaged or cut short, and were skipped."
            )
        ordered = self.in_order()
        doubt = False
        for chunk in ordered[1:]:
            if trace.end:
                self.warn("There are chunks after the trace's end, which were skipped.")
                break
            self.missing += max(0, chunk.events - self.accounted)
            self.accounted = max(self.accounted, chunk.events)
            doubt |= chunk.losses > self.losses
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
            if self.damage and self.damage[-1].stop == self.size:
                self.missing = max(self.missing, 1)
        last = max(repair.last_time(trace), self.latest or 0)
        self.close_gap(last)
        if doubt:
            self.warn("A record of lost events is itself missing.")
            trace.add(
                Gap(None, "events were lost, and the record of when is damaged", trace.header.start, last, 1)
            )
        for warning in repair.add_placeholders(trace, self.threads, self.children):
            self.warn(warning)
        if trace.end and trace.kept_from is None:
            trace.kept_from = trace.end.kept_from
        if trace.kept_from is not None:
            if self.retained and len(
                events := repair.still_open(trace, arrays.join(self.retained), trace.kept_from)
            ):
                trace.add_events(events)
            repair.clip(trace, trace.kept_from)
            trace.end = trace.end and dataclasses.replace(trace.end, kept_from=trace.kept_from)
        return trace

    def warn(self, warning: str) -> None:
        warnings = self.trace.warnings
        if len(warnings) < _MAX_WARNINGS and warning not in warnings:
            warnings.append(warning)
        elif len(warnings) == _MAX_WARNINGS:
            warnings.append("There is more damage than is listed here.")

    def in_order(self) -> list[Chunk]:
        numbered: dict[int, Chunk] = {}
        for chunk in self.found:
            if chunk.trace != self.found[0].trace:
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
        parts = Parts(chunks.load(self.fd, chunk))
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
                if faults > chunks.MAX_DAMAGE:
                    raise
                self.warn(f"A record is unsound ({error}), and was skipped.")
                continue
            if record:
                self.trace.add(record)
                self.losses += isinstance(record, Gap) and record.lost > 0

    def note_events(self, chunk: Chunk, parts: Parts, summary: columns.Summary) -> None:
        trace = self.trace
        if summary.first < (self.latest or 0):
            raise Malformed("its events go back in time")
        if trace.event_count + summary.rows > FREE_EVENTS + MAX_RATIO * self.size:
            raise TooLarge(f"it has more than {MAX_RATIO} events for each byte")
        if summary.retained:
            if trace.kept_from is None or self.retained or trace._batches:
                raise Malformed("retained events are out of place")
            events = np.empty(summary.rows, EVENT)
            columns.read_events(parts, summary, events)
            self.retained.append(events)
        else:
            if self.batch_rows >= BATCH or self.batch_rows + summary.rows > 2 * BATCH:
                trace._batches.append([])
                self.batch_rows = 0
            trace._batches[-1].append((chunk, summary.rows))
            self.batch_rows += summary.rows
            trace.event_count += summary.rows
        self.close_gap(summary.first)
        self.latest = summary.last
        self.accounted += summary.rows
        self.threads.update(summary.threads)
        self.children.update(summary.children)
        if (
            len(self.threads) + len(self.children)
            > len(trace.threads) + len(trace.processes) + repair.MAX_UNKNOWN
        ):
            raise TooLarge("its events name too many threads and processes that it doesn't describe")

    def close_gap(self, end: int) -> None:
        if self.missing:
            start = (
                self.latest if self.latest is not None else self.trace.kept_from or self.trace.header.start
            )
            self.warn("Some events could not be read.")
            self.trace.add(
                Gap(None, "the trace file is damaged", min(start, end), end, min(self.missing, 1 << 47))
            )
            self.missing = 0
