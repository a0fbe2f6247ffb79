"""Divides each wait that the page keeps: for how long its lock was held, and for how long it was seen free.

The page has only some of the holds, so it can't work that out itself.
"""

from __future__ import annotations

import numpy as np

from ....tracefile.levels import Level
from ....tracefile.recording import Table
from ...model import NOBODY, Run, State
from ...timeline.arrays import Array, search, time_order
from ..lanes.bins import LongestIntervals, lengths
from ..lanes.measure import watched

_FULLY_EXPLAINED = 100  # the longest waits, whose holds are kept however short they are
MAX_EXPLAINING_HOLDS = 20_000


class WaitParts:
    """Give `add` every interval of the run."""

    def __init__(self, run: Run, waits: Table) -> None:
        """`waits` are for locks, with the longest first."""
        self._run, self._waits = run, waits
        self._held_ns = np.zeros(len(waits), np.int64)
        self.explaining = LongestIntervals(MAX_EXPLAINING_HOLDS)

    def add(self, intervals: Table) -> None:
        holds = intervals[np.isin(intervals["state"], (State.HOLD_GIL, State.HOLD_LOCK))]
        holds, waits = holds[np.isin(holds["lock"], self._waits["lock"])], self._waits
        self._held_ns += _overlap_ns(
            waits["lock"], waits["start"], waits["end"], holds["lock"], holds["start"], holds["end"]
        )
        first = waits[:_FULLY_EXPLAINED]
        during = _overlap_ns(
            holds["lock"], holds["start"], holds["end"], first["lock"], first["start"], first["end"]
        )
        self.explaining.add(holds[during > 0])

    def held_and_free(self) -> tuple[Array, Array]:
        """Returns both times for each wait. For the rest of it, holds of its lock were not watched."""
        run, waits = self._run, self._waits
        watched_ns = np.zeros(len(waits), np.int64)
        locks = [run.locks[lock] for lock in waits["lock"].tolist()]
        process = np.array([lock.process for lock in locks], np.int64)
        for level in Level.GIL, Level.LOCKS:
            rows = [(id, *stretch) for id, own in watched(run, level).items() for stretch in own]
            seen = _overlap_ns(
                process, waits["start"], waits["end"], *np.array(rows, np.int64).reshape(-1, 3).T
            )
            watched_ns += seen * np.array([lock.kind.traits.holds_seen_at == level for lock in locks], bool)
        held_ns = np.minimum(self._held_ns, lengths(waits))  # readers hold a lock together
        # A hold that began before the watching did, and outlasted it, is not seen.
        is_unseen = (held_ns == 0) & (waits["holder"] != NOBODY)
        return held_ns, np.where(is_unseen, 0, np.maximum(watched_ns - held_ns, 0))


def _overlap_ns(key: Array, start: Array, end: Array, keys: Array, starts: Array, ends: Array) -> Array:
    """Returns for each span the sum of its overlaps with those of the other spans that have its key."""
    key, keys, total = key.astype(np.int64), keys.astype(np.int64), np.zeros(len(key), np.int64)
    # Up to a time, a span has lasted for the time since its start, less the time since its end.
    for edges, sign in (starts, 1), (ends, -1):
        order = time_order(keys, edges)
        ordered_keys, times = keys[order], edges[order]
        sums, first = np.append(0, np.cumsum(times)), np.searchsorted(ordered_keys, key)
        for time, direction in (end, 1), (start, -1):
            stop = search(ordered_keys, times, key, time, "right")
            total += sign * direction * ((stop - first) * time - (sums[stop] - sums[first]))
    return total
