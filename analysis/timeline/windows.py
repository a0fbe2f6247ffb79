"""Stretches: the parts of a process's life in which a level was on and nothing was lost.

No hold or wait reaches from one stretch into another.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ...tracefile.kinds import Kind
from ...tracefile.levels import Level
from ...tracefile.recording import Recording
from .cast import Cast
from .rows import NEVER, Array, search

# The level at which each kind's holds are seen, or 0.
HOLD_LEVEL = np.zeros(256, np.int64)
HOLD_LEVEL[Kind.WORLD] = Level.WAITS
HOLD_LEVEL[Kind.GIL] = Level.GIL
HOLD_LEVEL[[Kind.MUTEX, Kind.RWLOCK, Kind.GUARD, Kind.ONCE]] = Level.LOCKS
HOLD_LEVEL[[Kind.PY_LOCK, Kind.PY_RLOCK, Kind.PY_THREAD]] = Level.LOCKS

_TRACKS = max(Level) + 1  # for each process; track 0 has no stretches
Span = tuple[int, int]


def _union(spans: list[Span]) -> list[Span]:
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        elif start <= end:
            result.append((start, end))
    return result


def _without(spans: list[Span], gaps: list[Span]) -> list[Span]:
    result = []
    passed = 0
    for start, end in spans:
        while passed < len(gaps) and gaps[passed][1] < start:
            passed += 1
        for index in range(passed, len(gaps)):
            low, high = gaps[index]
            if low > end:
                break
            if low > start:
                result.append((start, low))
            start = max(high, low + 1)
        if start < end:
            result.append((start, end))
    return result


def kept_from(recording: Recording) -> int:
    """Where a flight recorder's figures begin, in the timeline's time. Otherwise 0."""
    time = recording.kept_from or (recording.end and recording.end.kept_from)
    return max(0, time - recording.header.start) if time else 0


class Windows:
    """`start` and `end` (inclusive) are by stretch. One that lasts as long as the watching ends NEVER."""

    def __init__(self, cast: Cast) -> None:
        recording, origin = cast.recording, cast.recording.header.start
        windows: dict[int, list[tuple[Level, int, int]]] = {process: [] for process in cast.processes}
        cut = kept_from(recording)
        for window in recording.coverage.values():
            if window.process in windows:
                # A window that a flight recorder clipped also vouches for the events carried over the cut.
                start = 0 if window.start - origin == cut else window.start - origin
                windows[window.process].append((window.level, start, window.end - origin))
        losses: dict[int | None, list[Span]] = defaultdict(list)
        for gap in recording.gaps:
            if gap.lost:
                losses[gap.process].append((gap.start - origin, gap.end - origin))
        stretches: list[tuple[int, int, int]] = []
        self.last = np.full(len(windows), NEVER, np.int64)  # when each process ceased to be watched
        for process, number in cast.processes.items():
            last = max((end for _, _, end in windows[process]), default=0)
            ended = recording.processes[process].end
            if ended is not None:
                self.last[number] = ended - origin
            elif recording.end and windows[process]:
                self.last[number] = last
            gaps = _union(losses[None] + losses[process])
            for level in Level:
                spans = [(a, NEVER if b == last else b) for seen, a, b in windows[process] if seen >= level]
                stretches += [(number * _TRACKS + level, *span) for span in _without(_union(spans), gaps)]
        table = np.array([*stretches, (-1, NEVER, -1)], np.int64)  # the last row is stretch -1
        self._track, self.start, self.end = table.T.copy()
        self._edge_track = np.repeat(self._track[:-1], 2)
        self._edges = (table[:-1, 1:] + [0, 1]).ravel()
        self._all = np.arange(len(windows) * _TRACKS)

    def find(self, process: Array, level: Array | int, time: Array) -> Array:
        """The stretch that holds each time, or -1."""
        track = process * _TRACKS + level
        if len(time) > len(self._all):
            early, late = (
                self._passed(self._all, np.full_like(self._all, t)) for t in (time.min(), time.max())
            )
            if (early == late).all():
                result: Array = np.where(early & 1, early >> 1, -1)[track]
                return result
        passed = self._passed(track, time)
        return np.where(passed & 1, passed >> 1, -1)

    def covered(self, process: int, level: Level, start: int, end: int) -> int:
        track = process * _TRACKS + level
        mine = slice(*np.searchsorted(self._track[:-1], [track, track + 1]))
        lengths = np.minimum(self.end[mine], min(end, self.last[process])) - np.maximum(
            self.start[mine], start
        )
        return int(np.maximum(lengths, 0).sum())

    def _passed(self, track: Array, time: Array) -> Array:
        return search(self._edge_track, self._edges, track, time, "right")
