"""Tells which switch interval each process had at each time. A program may change it while it runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...tracefile.records import Process
from ..timeline.arrays import NEVER_NS, Array


class SwitchIntervals:
    def __init__(self, processes: Sequence[Process], origin: int) -> None:
        """Takes the processes in the order of the timeline's numbers, and the time from which it counts."""
        self._first = np.array([(p.switch_intervals or (p,))[0].switch_interval for p in processes], np.int64)
        self._changes = [
            (number, change.since - origin, change.switch_interval)
            for number, process in enumerate(processes)
            for change in process.switch_intervals[1:]
        ]

    def before(self, process: Array, time: Array) -> Array:
        """Returns the interval that each of these processes had last been seen with before each time."""
        result: Array = self._first[process]
        for number, since, interval in self._changes:
            result[(process == number) & (time > since)] = interval
        return result.clip(1, NEVER_NS // 16)
