"""Reads a run's intervals once, for all that a timeline draws."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from ....tracefile.kinds import Kind
from ....tracefile.levels import Level
from ....tracefile.recording import Table
from ...model import Run, RunThread, State
from .bins import Bins, Floats, LongestIntervals, lengths
from .choice import lane_numbers
from .legend import WAITS

STATE_SLOTS = max(State) + 1
WAIT_EDGES_NS = np.logspace(0, 16, 16 * 6 + 1)  # six bins to a decade
CHART_POINTS = 230  # in a chart over time

Stretches = defaultdict[int, list[tuple[int, int]]]  # starts and ends, by process


class LaneBins:
    """Sums each lane's share of each bin in each state."""

    def __init__(self, run: Run, lanes: Sequence[RunThread], count: int, start: int, end: int) -> None:
        self._numbers = lane_numbers(run, lanes)
        self._bins = Bins(len(lanes) * STATE_SLOTS, count, start, end)
        self._shape = (len(lanes), STATE_SLOTS, count)

    def add(self, intervals: Table) -> Table:
        """Adds the intervals, and returns those of them that are in a lane."""
        own: Table = intervals[self._numbers[intervals["thread"]] >= 0]
        self._bins.add(self._numbers[own["thread"]] * STATE_SLOTS + own["state"], own["start"], own["end"])
        return own

    def shares(self) -> Floats:
        """Returns the shares, indexed by lane, State and bin."""
        return np.minimum(self._bins.shares(), 1).reshape(self._shape)


def watched(run: Run, level: Level) -> Stretches:
    """Returns each process's disjoint stretches in which `level` or a higher one was on."""
    found: Stretches = defaultdict(list)
    for start, end, process in sorted((c.start, c.end, c.process) for c in run.coverage if c.level >= level):
        merged = found[process]
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return found


def cover(stretches: Sequence[tuple[int, int]], count: int, start: int, end: int) -> Floats:
    """Returns the share of each bin that lies in one of the disjoint `stretches`."""
    bins = Bins(1, count, start, end)
    bins.add([0] * len(stretches), [low for low, _ in stretches], [high for _, high in stretches])
    return np.minimum(bins.shares().reshape(count), 1)


class ProcessTotals:
    """How many of each process's threads were in a state at once, at CHART_POINTS times."""

    _STATES = (State.HOLD_GIL, *WAITS)

    def __init__(self, run: Run, processes: Sequence[int], start: int, end: int) -> None:
        self._run, self._stretch = run, (start, end)
        self._rows = np.full(len(run.processes), -1)
        self._rows[list(processes)] = np.arange(len(processes))
        self._row_of_thread = self._rows[[thread.process for thread in run.threads]]
        self.processes = processes
        self._bins = {state: self._new_bins() for state in self._STATES}

    def add(self, intervals: Table) -> None:
        rows = self._row_of_thread[intervals["thread"]]
        for state, bins in self._bins.items():
            own = (rows >= 0) & (intervals["state"] == state)
            bins.add(rows[own], intervals["start"][own], intervals["end"][own])

    def while_watched(self, state: State, level: Level) -> Floats:
        """Returns the means over the time watched at `level`, and NaN where too little was watched."""
        seen = np.maximum(0, self.covered(level) - self.lost())
        return np.where(seen > 0.01, self._bins[state].shares() / np.maximum(seen, 0.01), np.nan)

    def occurred(self, state: State) -> npt.NDArray[np.bool_]:
        """Returns whether each process had a thread in this state."""
        return np.asarray(self._bins[state].shares().any(axis=1))

    def covered(self, level: Level) -> Floats:
        """Returns the share of each point's time in which each process was watched at `level` or above."""
        return self._cover(watched(self._run, level))

    def lost(self) -> Floats:
        """Returns the share of each point's time in which each process's events were lost."""
        return self._cover(_lost(self._run))

    def _new_bins(self) -> Bins:
        return Bins(len(self.processes), CHART_POINTS, *self._stretch)

    def _cover(self, stretches: Stretches) -> Floats:
        rows = [(row, *each) for row, process in enumerate(self.processes) for each in stretches[process]]
        bins = self._new_bins()
        bins.add(*np.array(rows, np.int64).reshape(-1, 3).T)
        return np.minimum(bins.shares(), 1)


def _lost(run: Run) -> Stretches:
    lost: Stretches = defaultdict(list)
    for gap in run.gaps:
        if gap.lost and gap.process is not None:
            lost[gap.process].append((gap.start, gap.end))
    return lost


class Measures:
    """The pixels of the `lanes`, and the waits and totals of all `threads`, from `start` to `end`."""

    def __init__(
        self,
        run: Run,
        threads: Sequence[RunThread],
        lanes: Sequence[RunThread],
        pixels: int,
        start: int,
        end: int,
    ) -> None:
        self.start, self.end = start, end
        self.processes = list(dict.fromkeys(thread.process for thread in lanes))
        self.wait_counts = {state: np.zeros(len(WAIT_EDGES_NS) - 1) for state in WAITS}
        self.wait_totals = {state: np.zeros(len(WAIT_EDGES_NS) - 1) for state in WAITS}
        self.totals = ProcessTotals(run, sorted({thread.process for thread in threads}), start, end)
        place = {process: row for row, process in enumerate(self.processes)}
        row_of = np.array([place.get(thread.process, -1) for thread in run.threads])
        is_chosen = lane_numbers(run, threads) >= 0
        minor = _less_busy_gils(run)
        lane_bins = LaneBins(run, lanes, pixels, start, end)
        stopped = Bins(len(place), pixels, start, end)
        waits, pauses = LongestIntervals(2000), LongestIntervals(200)
        for batch in run.intervals(start, end):
            own = lane_bins.add(batch)
            waits.add(own[np.isin(own["state"], (*WAITS, State.WAIT_OTHER))])
            self.totals.add(batch[~_holds(batch, minor)])
            stops = batch[(row_of[batch["thread"]] >= 0) & (batch["state"] == State.WORLD_STOPPED)]
            stopped.add(row_of[stops["thread"]], stops["start"], stops["end"])
            pauses.add(stops)
            for state in WAITS:
                self._count(state, batch[is_chosen[batch["thread"]] & (batch["state"] == state)])
        self.shares = lane_bins.shares()
        self.stopped = stopped.shares()  # for each process with lanes, how much of each pixel it was paused
        self.longest_waits, self.longest_pauses = waits.intervals(), pauses.intervals()
        windows = {level: watched(run, level) for level in (Level.WAITS, Level.GIL)}
        self.covered = {
            (process, level): cover(windows[level][process], pixels, start, end)
            for process in self.processes
            for level in windows
        }

    def _count(self, state: State, waits: Table) -> None:
        times = lengths(waits)
        size = len(WAIT_EDGES_NS) - 1
        bins = np.clip(np.searchsorted(WAIT_EDGES_NS, times, "right") - 1, 0, size - 1)
        self.wait_counts[state] += np.bincount(bins, minlength=size)
        self.wait_totals[state] += np.bincount(bins, times, size)


def _less_busy_gils(run: Run) -> list[int]:
    """Returns the GILs that don't count, since a process's utilization is that of its busiest one."""
    gils = sorted((lock for lock in run.locks if lock.kind == Kind.GIL), key=lambda lock: lock.hold_ns or 0)
    busiest = {lock.process: lock.id for lock in gils}
    return [lock.id for lock in gils if lock.id != busiest[lock.process]]


def _holds(batch: Table, gils: list[int]) -> npt.NDArray[np.bool_]:
    return np.asarray((batch["state"] == State.HOLD_GIL) & np.isin(batch["lock"], gils))
