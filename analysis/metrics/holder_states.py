"""Splits the waiting for each lock by what its holder did meanwhile: it ran, had no CPU, or slept."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..model import NOBODY
from ..timeline.arrays import Array, number_distinct, search
from ..timeline.rows import LockSums, Tally, tuples
from ..timeline.tables import Spans, ThreadSpans
from .blame_tables import UnsettledWaits
from .history import History
from .instants import pick_instants

# These are the values of `state`.
RUNNING, READY, STOPPED, ASLEEP, HANDOFF_READY = range(5)


@dataclass(kw_only=True)
class StateSums(LockSums):
    """For how many nanoseconds others waited while `thread` was in `state`. A starved one has a `site`."""

    thread: Array
    state: Array
    site: Array


class HolderStates:
    """Counts the period that began last. The sums are estimates, from instants spread over the waits."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.begin_period()

    def begin_period(self) -> None:
        self.tally = Tally(StateSums)
        # By holder and state: that time's length, and its start.
        self.longest_ready: dict[tuple[int, int], tuple[int, int]] = {}

    def add(self, waits: UnsettledWaits, holds: ThreadSpans, free: Spans) -> None:
        """Takes waits with their locks' holds and free times, which are each sorted and disjoint."""
        picked = pick_instants(number_distinct(waits.lock)[0], waits.start, waits.end)
        lock, time, holder = waits.lock[picked.row], picked.time, waits.named_holder[picked.row]
        is_free = _next_span(free, lock, time)[1]
        if len(holds):
            index, is_held = _next_span(holds, lock, time)
            follows = is_free & (holds.lock[index] == lock) & (holds.start[index] > time)
            holder = np.where(is_held | follows, holds.thread[index], np.where(is_free, NOBODY, holder))
        doing = self._history.at(holder, time)
        is_ready = doing.ready_ns > 0
        state = np.select(
            [is_free, doing.stopped, is_ready, doing.waiting], [HANDOFF_READY, STOPPED, READY, ASLEEP]
        )
        starved, known = is_ready & ~is_free, (holder != NOBODY) & (is_ready | ~is_free)
        sums = StateSums(lock=lock, thread=holder, state=state, site=doing.site * starved, value=picked.value)
        self.tally.add(sums[known])
        columns = holder, state, doing.ready_ns, doing.ready_since
        for thread, why, length, since in set(tuples(*(column[starved] for column in columns))):
            longest = self.longest_ready.get((thread, why), (0, 0))
            self.longest_ready[thread, why] = max(longest, (length, since))


def _next_span(spans: Spans, lock: Array, time: Array) -> tuple[Array, Array]:
    """Returns the first of each lock's spans that ends after each time, and whether it holds that time."""
    index = search(spans.lock, spans.end, lock, time, "right").clip(max=len(spans) - 1)
    return index, (spans.lock[index] == lock) & (spans.start[index] <= time) & (time < spans.end[index])
