"""A Perfetto trace: a track for each thread, and a flow from the holder of a lock to each wait for it.

Field numbers are those of protos/perfetto/trace/ in Perfetto's sources.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np

from ....tracefile.recording import Table
from ... import stacks
from ...findings.finding import Finding
from ...model import NOBODY, Run, State
from ...report import Report
from ...words import safe
from ..lanes.choice import markers, process_title
from ..lanes.legend import WAITS, activity
from ..outfile import write_view
from .protobuf import fixed64, message, number, padded_varints, string, varint

_PACKET = 1  # Trace
_TIMESTAMP, _SEQUENCE, _EVENT, _INTERNED, _FLAGS, _TRACK = 8, 10, 11, 12, 13, 60  # TracePacket
_ANNOTATION, _TYPE, _NAME, _ON_TRACK, _FLOW, _FLOW_END = 4, 9, 10, 11, 47, 48  # TrackEvent
_UUID, _TRACK_NAME, _PROCESS, _THREAD, _PARENT = 1, 2, 3, 4, 5  # TrackDescriptor
_PID, _TID, _THREAD_NAME, _PROCESS_NAME = 1, 2, 5, 6  # ProcessDescriptor and ThreadDescriptor
_EVENT_NAMES, _KEYS, _VALUES = 2, 3, 29  # InternedData
_KEY, _VALUE = 1, 17  # DebugAnnotation
_BEGIN, _END, _INSTANT = (number(_TYPE, value) for value in (1, 2, 3))
_STATE_CLEARED, _NEEDS_STATE = (number(_SEQUENCE, 1) + number(_FLAGS, flag) for flag in (1, 2))
_PID_LIMIT = 1 << 22  # the kernel's PID_MAX_LIMIT
_ORDERED_ROWS = 16  # a group's first tracks are filled from the top, and the rest as they come free

# Slices of one track must nest, and locks needn't, so only the GIL is on the thread's own track.
_TRACK_GROUPS: dict[int, str] = {
    State.HOLD_GIL: "GIL",
    State.WAIT_GIL: "GIL",
    State.WAIT_LOCK: "waits",
    State.WAIT_OTHER: "waits",
    State.IDLE: "waits",
    State.READY: "no CPU",
    State.HOLD_LOCK: "locks held",
    State.WORLD_STOPPED: "pauses",
    State.GILSTATE: "PyGILState",
}


def write(report: Report, path: Path) -> None:
    write_view(path, _packets(report.run, report.findings))


def _packets(run: Run, findings: Sequence[Finding]) -> Iterator[bytes]:
    writer = _PacketWriter(run)
    writer.add_notes(findings)
    writer.add_labels()
    yield writer.take()
    for batch in run.intervals():
        writer.add_intervals(batch[np.lexsort((batch["end"], batch["start"]))])
        yield writer.take()


class _PacketWriter:
    """Collects the packets of a Perfetto trace until `take` hands them over."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._packets = [message(_PACKET, _STATE_CLEARED)]
        self._ids = count(1)
        self._intern = cache(self._intern_anew)
        self._describe = cache(self._describe_anew)
        self._stack = cache(self._stack_anew)
        self._safe = cache(safe)
        self._rows: dict[tuple[int, str], list[list[int]]] = {}  # [track, end of its last slice]
        self._more_rows: dict[tuple[int, str], list[tuple[int, int]]] = {}  # heaps of (end, track)
        self._processes: list[int] = []
        self._threads: list[int] = []
        pids = _unique([process.pid for process in run.processes])
        for process, pid in zip(run.processes, pids, strict=True):
            name = string(_PROCESS_NAME, safe(process_title(run, process.id)))
            self._processes.append(self._track(message(_PROCESS, number(_PID, pid), name)))
        for thread, tid in zip(run.threads, _unique([thread.tid for thread in run.threads]), strict=True):
            ids = number(_PID, pids[thread.process]) + number(_TID, tid)
            self._threads.append(self._track(message(_THREAD, ids, string(_THREAD_NAME, safe(thread.name)))))
            self._rows[self._threads[-1], "GIL"] = [[self._threads[-1], 0]]

    def take(self) -> bytes:
        packets, self._packets = self._packets, []
        return b"".join(packets)

    def add_intervals(self, batch: Table) -> None:
        """Adds a slice for each interval, and a flow to each wait from its holder.

        For speed, packets that differ only in their flow and time share a head, and those two come last.
        """
        width = len(varint(int(batch["end"].max(initial=0))))
        stamps = (padded_varints(np.maximum(batch[edge], 0), width) for edge in ("start", "end"))
        time_tag, add = number(_TIMESTAMP, 0)[:-1], self._packets.append

        def head(track: int, *parts: bytes, flow: int = 0) -> bytes:
            event = message(_EVENT, number(_ON_TRACK, track), *parts, fixed64(flow, 0) if flow else b"")
            packet = message(_PACKET, _NEEDS_STATE, event, time_tag, bytes(width))
            return packet[: -width - (8 + len(time_tag) if flow else 0)]

        @cache
        def slice_heads(track: int, code: int, lock: int, site: int, holder: int) -> tuple[bytes, bytes]:
            flow = _FLOW_END if code in WAITS and holder != NOBODY else 0
            begin = head(track, _BEGIN, self._describe(State(code), lock, site, holder), flow=flow)
            return begin, head(track, _END)

        @cache
        def flow_head(holder: int, waiter: int) -> bytes:
            name = self._name(f"keeps {self._run.threads[waiter].name} waiting")
            return head(self._threads[holder], _INSTANT, name, flow=_FLOW)

        for (start, end, thread, lock, site, holder, code), began, ended in zip(
            batch.tolist(), *stamps, strict=True
        ):
            track = self._row(self._threads[thread], _TRACK_GROUPS[code], start, end)
            begin, finish = slice_heads(track, code, lock, site, holder)
            if holder != NOBODY and code in WAITS:
                began = next(self._ids).to_bytes(8, "little") + time_tag + began
                add(flow_head(holder, thread) + began)
            add(begin + began + finish + ended)

    def add_notes(self, findings: Sequence[Finding]) -> None:
        """Adds the findings, gaps and coverage, on tracks of their process."""
        for marker in markers(self._run, findings):
            summary = [self._annotation("summary", marker.summary)] if marker.summary else []
            for process in marker.processes:
                track = self._row(self._processes[process], "findings", marker.time, marker.time)
                self._event(marker.time, track, _INSTANT, self._name(marker.label), *summary)
        for gap in sorted(self._run.gaps, key=lambda gap: gap.start):
            name = self._name(f"{gap.lost:,} events lost" if gap.lost else gap.cause)
            self._slice(self._processes[gap.process or 0], "gaps", gap.start, gap.end, name)
        for window in sorted(self._run.coverage, key=lambda window: window.start):
            name = self._name(f"level {window.level.name.lower()}")
            self._slice(self._processes[window.process], "watched", window.start, window.end, name)

    def add_labels(self) -> None:
        for start, end, thread, site, _ in self._run.labels.tolist():
            name = self._name(self._run.sites[site].text or "")
            self._slice(self._threads[thread], "labels", start, end, name)

    def _slice(self, parent: int, group: str, start: int, end: int, *parts: bytes) -> None:
        track = self._row(parent, group, start, end)
        self._event(start, track, _BEGIN, *parts)
        self._event(end, track, _END)

    def _row(self, parent: int, group: str, start: int, end: int) -> int:
        """Returns a track of the group, free by `start`. Perfetto shows siblings of one name as one."""
        rows = self._rows.setdefault((parent, group), [])
        for row in rows:
            if row[1] <= start or row[1] <= 0:
                row[1] = end
                return row[0]
        # A thread may hold thousands of locks at once, which are too many tracks to search.
        more = self._more_rows.setdefault((parent, group), [])
        if more and more[0][0] <= max(start, 0):
            track = heapq.heappop(more)[1]
        else:
            track = self._track(number(_PARENT, parent), string(_TRACK_NAME, group))
        if len(rows) < _ORDERED_ROWS:
            rows.append([track, end])
        else:
            heapq.heappush(more, (end, track))
        return track

    def _track(self, *parts: bytes) -> int:
        uuid = next(self._ids)
        self._packets.append(message(_PACKET, _NEEDS_STATE, message(_TRACK, number(_UUID, uuid), *parts)))
        return uuid

    def _event(self, time: int, track: int, *parts: bytes) -> None:
        event = message(_EVENT, number(_ON_TRACK, track), *parts)
        self._packets.append(message(_PACKET, number(_TIMESTAMP, max(time, 0)), _NEEDS_STATE, event))

    def _describe_anew(self, state: State, lock: int, site: int, holder: int) -> bytes:
        parts = [self._name(activity(self._run, state, lock, site))]
        if holder != NOBODY:
            parts.append(self._annotation("holder", self._run.threads[holder].name))
        return b"".join([*parts, self._stack(site)])

    def _stack_anew(self, site: int) -> bytes:
        frames = self._run.sites[site].frames
        return self._annotation("stack", *map(stacks.label, frames)) if frames else b""

    def _name(self, name: str) -> bytes:
        return number(_NAME, self._intern(_EVENT_NAMES, self._safe(name)))

    def _annotation(self, key: str, *lines: str) -> bytes:
        value = self._intern(_VALUES, "\n".join(map(self._safe, lines)))
        return message(_ANNOTATION, number(_KEY, self._intern(_KEYS, key)), number(_VALUE, value))

    def _intern_anew(self, table: int, words: str) -> int:
        iid = next(self._ids)
        entry = message(table, number(1, iid), string(2, words))
        self._packets.append(message(_PACKET, _NEEDS_STATE, message(_INTERNED, entry)))
        return iid


def _unique(ids: list[int]) -> list[int]:
    """Returns the ids, with each repeat replaced by one that no kernel gives.

    Perfetto merges equal ids, which two hosts or an exec can cause.
    """
    first = {value: index for index, value in reversed(list(enumerate(ids)))}
    return [value if first[value] == index else _PID_LIMIT + index for index, value in enumerate(ids)]
