"""Stretches: the parts of a process's life in which a level was on and nothing was lost.

No hold or wait reaches from one stretch into another.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ...tracefile.kinds import trait_array
from ...tracefile.levels import Level
from ...tracefile.recording import Recording
from .arrays import NEVER_NS, Array, search
from .numbering import Numbering

HOLD_LEVEL = trait_array(lambda traits: traits.holds_seen_at or 0)  # by kind; 0 if no level sees its holds

# A track is the stretches of one process at one level. That of level 0 is empty.
_TRACKS_PER_PROCESS = max(Level) + 1
_Span = tuple[int, int]


def _union(spans: list[_Span]) -> list[_Span]:
    result: list[_Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        elif start <= end:
            result.append((start, end))
    return result


def _without(spans: list[_Span], gaps: list[_Span]) -> list[_Span]:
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
    """Returns when a flight recorder's figures begin, in the timeline's time, or 0 for any other trace."""
    time = recording.kept_from or (recording.end and recording.end.kept_from)
    return max(0, time - recording.header.start) if time else 0


class Stretches:
    """Each stretch has a `start` and an inclusive `end`. That is NEVER_NS if only the trace ends it."""

    def __init__(self, numbering: Numbering) -> None:
        recording, origin = numbering.recording, numbering.recording.header.start
        coverage: dict[int, list[tuple[Level, int, int]]] = {process: [] for process in numbering.processes}
        cut = kept_from(recording)
        for window in recording.coverage.values():
            if window.process in coverage:
                # A window that a flight recorder clipped also covers the events retained over the cut.
                start = 0 if window.start - origin == cut else window.start - origin
                coverage[window.process].append((window.level, start, window.end - origin))
        losses: dict[int | None, list[_Span]] = defaultdict(list)
        for gap in recording.gaps:
            if gap.lost:
                losses[gap.process].append((gap.start - origin, gap.end - origin))
        stretches: list[tuple[int, int, int]] = []
        self.watched_until = np.full(len(coverage), NEVER_NS, np.int64)  # by process
        for process, number in numbering.processes.items():
            last = max((end for _, _, end in coverage[process]), default=0)
            ended = recording.processes[process].end
            if ended is not None:
                self.watched_until[number] = ended - origin
            elif recording.end and coverage[process]:
                self.watched_until[number] = last
            gaps = _union(losses[None] + losses[process])
            for level in Level:
                spans = [
                    (a, NEVER_NS if b == last else b) for seen, a, b in coverage[process] if seen >= level
                ]
                stretches += [
                    (number * _TRACKS_PER_PROCESS + level, *span) for span in _without(_union(spans), gaps)
                ]
        table = np.array([*stretches, (-1, NEVER_NS, -1)], np.int64)  # the last row is stretch -1
        self._track, self.start, self.end = table.T.copy()
        self._edge_track = np.repeat(self._track[:-1], 2)
        self._edges = (table[:-1, 1:] + [0, 1]).ravel()
        self._all = np.arange(len(coverage) * _TRACKS_PER_PROCESS)

    def find(self, process: Array, level: Array | int, time: Array) -> Array:
        """Returns the stretch that holds each time, or -1."""
        track = process * _TRACKS_PER_PROCESS + level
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
        """Returns for how long a process was watched at a level, between `start` and `end`."""
        track = process * _TRACKS_PER_PROCESS + level
        mine = slice(*np.searchsorted(self._track[:-1], [track, track + 1]))
        lengths = np.minimum(self.end[mine], min(end, self.watched_until[process])) - np.maximum(
            self.start[mine], start
        )
        return int(np.maximum(lengths, 0).sum())

    def _passed(self, track: Array, time: Array) -> Array:
        """Returns how many edges of stretches lie before each time. Inside a stretch, that is odd."""
        return search(self._edge_track, self._edges, track, time, "right")
