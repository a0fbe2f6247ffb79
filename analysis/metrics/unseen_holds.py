"""Keeps the holds that began before the watching did, so that only their release was seen.

The probes didn't know of such a hold, so the lock order lacks it. Yet it may be what keeps two conflicting
orders apart, which matters to the verdict on them.
"""

from __future__ import annotations

import numpy as np

from ...tracefile.levels import Level
from ...tracefile.recent import LINGER_NS
from ..timeline.arrays import Array, search, time_order
from ..timeline.stream import Step, Timeline
from ..timeline.stretches import HOLD_LEVEL, kept_from
from ..timeline.tables import ThreadSpans

_MIN_ROWS_TO_PRUNE = 1024


class UnseenHolds:
    """Only a hold during which its thread made an order row is kept for long, which bounds their number."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.holds = ThreadSpans.empty()
        self._kept_rows = 0

    def add(self, step: Step) -> None:
        locks, stretches = self._timeline.locks, self._timeline.stretches
        holds = ThreadSpans.of(step.holds)[np.flatnonzero(step.holds.take_seen == 0)]
        holds = holds[HOLD_LEVEL.take(locks.kind[holds.lock]) == Level.LOCKS]
        if not len(holds):
            return
        stretch = stretches.find(locks.process[holds.lock], Level.LOCKS, holds.end)
        watched_from = np.maximum(stretches.start[stretch], kept_from(self._timeline.recording))
        from_before = (holds.start <= watched_from) & (watched_from <= holds.end)
        holds.start = watched_from
        self.holds += holds[from_before]
        if len(self.holds) > 2 * self._kept_rows + _MIN_ROWS_TO_PRUNE:
            self.prune()

    def prune(self) -> None:
        """Forgets the holds that have no order row in them, and are too old for one still to come."""
        holds, orders = self.holds, self._timeline.orders
        order = time_order(orders.thread, orders.time)
        thread, time = orders.thread[order], orders.time[order]
        first = search(thread, time, holds.thread, holds.start, "left")
        stop = search(thread, time, holds.thread, holds.end, "right")
        self.holds = holds[(first < stop) | (holds.end >= self._timeline.now - LINGER_NS)]
        self._kept_rows = len(self.holds)

    def cover(self, thread: Array, time: Array) -> Array:
        """Returns whether each thread may have been in such a hold at each time."""
        # Starts and ends are sorted apart. A time is in a hold if more have begun by then than have ended.
        holds = self.holds
        by_start, by_end = time_order(holds.thread, holds.start), time_order(holds.thread, holds.end)
        begun = search(holds.thread[by_start], holds.start[by_start], thread, time, "right")
        result: Array = begun > search(holds.thread[by_end], holds.end[by_end], thread, time, "left")
        return result

    def drop(self, threads: Array) -> None:
        """Forgets the holds of the threads in this mask, and all that `prune` does."""
        self.holds = self.holds[~threads[self.holds.thread]]
        self.prune()

    def move(self, new_locks: Array) -> None:
        self.holds.lock = new_locks[self.holds.lock]
