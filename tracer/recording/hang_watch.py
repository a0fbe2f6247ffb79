"""Decides from snapshots that aren't written when a job may hang, so that some have to be.

A hang in a pipe, a future or a long call makes no event. So the recorder *looks* at the job about once a
second. A thread that has stayed at one place is worth writing only if no thread stayed there half as long
before, so a long healthy recording grows only by the logarithm of its longest waits.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..snapshot.motion import Stay

_LOOK_EVERY_NS = 1_000_000_000
_MIN_STAY_NS = 500_000_000
_COST_FACTOR = 50  # so looking takes a fiftieth of a core
_MAX_PLACES = 4096


class HangWatch:
    """Keeps the time of the next look, and what the earlier ones have had written."""

    def __init__(self) -> None:
        self.next_look = time.monotonic_ns() + _LOOK_EVERY_NS
        self.failures = 0  # processes that have failed or were killed, which may leave an old wait hopeless
        self._written: dict[object, int] = {}  # by place and circumstances, the longest stay
        self._last_cost_ns = 0

    def is_worth_writing(self, stays: Sequence[Stay], cost_ns: int) -> bool:
        """Takes the working threads that one look found, and the CPU time that it took."""
        long = [stay for stay in stays if stay.duration_ns >= _MIN_STAY_NS]
        circumstances = len(long) == len(stays), self.failures
        news: dict[object, int] = {}
        for stay in long:
            if stay.duration_ns >= 2 * self._written.get(key := (stay.place, circumstances), 0):
                news[key] = max(stay.duration_ns, news.get(key, 0))
        if len(self._written) > _MAX_PLACES:
            self._written.clear()
        self._written |= news
        may_settle = any(stay.may_last and stay.duration_ns < _MIN_STAY_NS for stay in stays)
        # The first look at a process reads its symbols, which is not to be held against the next.
        usual_cost_ns, self._last_cost_ns = min(cost_ns, self._last_cost_ns), cost_ns
        pause_ns = max(_MIN_STAY_NS if may_settle else _LOOK_EVERY_NS, _COST_FACTOR * usual_cost_ns)
        self.next_look = time.monotonic_ns() + pause_ns
        return bool(news)
