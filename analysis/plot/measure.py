"""One pass over a run's intervals, for all that a timeline draws."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...tracefile.events import Kind
from ...tracefile.recording import Table
from ...tracefile.records import Level
from ..model import Run, State, Thread
from .bins import Bins, Floats, Longest, lengths
from .lanes import lane_numbers
from .legend import WAITS

SLOTS = max(State) + 1
WAIT_EDGES = np.logspace(0, 16, 16 * 6 + 1)  # in nanoseconds, six bins to a decade


class LaneBins:
    """Each lane's share of each bin in each state."""

    def __init__(self, run: Run, lanes: Sequence[Thread], count: int, start: int, end: int) -> None:
        self._numbers = lane_numbers(run, lanes)
        self._bins = Bins(len(lanes) * SLOTS, count, start, end)
        self._shape = (len(lanes), SLOTS, count)

    def add(self, intervals: Table) -> Table:
        """Returns those that are in a lane."""
        own: Table = intervals[self._numbers[intervals["thread"]] >= 0]
        self._bins.add(self._numbers[own["thread"]] * SLOTS + own["state"], own["start"], own["end"])
        return own

    def shares(self) -> Floats:
        """Indexed by lane, State and bin."""
        return np.minimum(self._bins.shares(), 1).reshape(self._shape)


def watched(run: Run, process: int, level: Level) -> list[tuple[int, int]]:
    """The disjoint stretches in which `level` or a higher one was on."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(
        (c.start, c.end) for c in run.coverage if c.process == process and c.level >= level
    ):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def cover(stretches: Sequence[tuple[int, int]], count: int, start: int, end: int) -> Floats:
    """The share of each bin that lies in one of the disjoint `stretches`."""
    bins = Bins(1, count, start, end)
    bins.add([0] * len(stretches), [low for low, _ in stretches], [high for _, high in stretches])
    return np.minimum(bins.shares().reshape(count), 1)


class Measures:
    """The lanes' pixels and waits, and the totals of their processes, from `start` to `end`."""

    def __init__(self, run: Run, lanes: Sequence[Thread], pixels: int, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.processes = list(dict.fromkeys(thread.process for thread in lanes))
        self.wait_counts = {state: np.zeros(len(WAIT_EDGES) - 1) for state in WAITS}
        self.wait_totals = {state: np.zeros(len(WAIT_EDGES) - 1) for state in WAITS}
        place = {process: row for row, process in enumerate(self.processes)}
        row_of = np.array([place.get(thread.process, -1) for thread in run.threads])
        minor = _minor_gils(run)
        lane_bins = LaneBins(run, lanes, pixels, start, end)
        totals = Bins(len(place) * SLOTS, pixels, start, end)
        waits, pauses = Longest(2000), Longest(200)
        for batch in run.intervals(start, end):
            own = lane_bins.add(batch)
            waits.add(own[np.isin(own["state"], WAITS)])
            batch = batch[(row_of[batch["thread"]] >= 0) & ~_holds(batch, minor)]
            totals.add(row_of[batch["thread"]] * SLOTS + batch["state"], batch["start"], batch["end"])
            pauses.add(batch[batch["state"] == State.WORLD_STOPPED])
            for state in WAITS:
                self._count(state, own[own["state"] == state])
        self.shares = lane_bins.shares()
        self.totals = totals.shares().reshape(len(place), SLOTS, pixels)  # threads at once, on average
        self.longest_waits, self.longest_pauses = waits.intervals(), pauses.intervals()
        self.covered = {
            (process, level): cover(watched(run, process, level), pixels, start, end)
            for process in self.processes
            for level in (Level.WAITS, Level.GIL)
        }

    def _count(self, state: State, waits: Table) -> None:
        times = lengths(waits)
        size = len(WAIT_EDGES) - 1
        bins = np.clip(np.searchsorted(WAIT_EDGES, times, "right") - 1, 0, size - 1)
        self.wait_counts[state] += np.bincount(bins, minlength=size)
        self.wait_totals[state] += np.bincount(bins, times, size)


def _minor_gils(run: Run) -> list[int]:
    """With a GIL for each interpreter, a process's utilization is that of its busiest one."""
    gils = sorted((lock for lock in run.locks if lock.kind == Kind.GIL), key=lambda lock: lock.hold_ns or 0)
    busiest = {lock.process: lock.id for lock in gils}
    return [lock.id for lock in gils if lock.id != busiest[lock.process]]


def _holds(batch: Table, gils: list[int]) -> np.typing.NDArray[np.bool_]:
    return np.asarray((batch["state"] == State.HOLD_GIL) & np.isin(batch["lock"], gils))
