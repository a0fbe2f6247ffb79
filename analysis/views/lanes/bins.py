"""Reduces any number of intervals to a bounded size: their share of each pixel, and the longest of them."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from ....tracefile.recording import Table
from ...model import INTERVAL

Floats = npt.NDArray[np.float64]


class Bins:
    """Sums, for each of `rows` rows, how much of each of `count` equal bins its intervals cover."""

    def __init__(self, rows: int, count: int, start: int, end: int) -> None:
        self._count, self._start, self._end = count, start, end
        # Changes from one bin to the next, so that a long interval costs no more than a short one.
        self._steps = np.zeros((rows, count + 2))

    def add(self, rows: npt.ArrayLike, starts: npt.ArrayLike, ends: npt.ArrayLike) -> None:
        steps = self._steps.reshape(-1)
        first = np.asarray(rows, np.int64) * (self._count + 2)
        for times, sign in ((starts, 1.0), (ends, -1.0)):
            offsets = np.clip(np.asarray(times, np.int64), self._start, self._end) - self._start
            place = offsets * (self._count / (self._end - self._start))
            whole = place.astype(np.int64)
            part = sign * (place - whole)
            np.add.at(steps, first + whole, sign - part)
            np.add.at(steps, first + whole + 1, part)

    def shares(self) -> Floats:
        """Returns the covered share of each row's bins. It is above 1 where intervals overlap."""
        shares: Floats = np.cumsum(self._steps[:, : self._count], axis=1)
        shares[shares < 1e-9] = 0  # what rounding leaves behind an interval's end
        return shares


def lengths(intervals: Table) -> npt.NDArray[np.int64]:
    return np.asarray(intervals["end"] - intervals["start"], np.int64)


class LongestIntervals:
    """Keeps the `limit` longest intervals of all that are added."""

    def __init__(self, limit: int) -> None:
        self.seen = 0
        self._limit = limit
        self._kept: Table = np.empty(0, INTERVAL)
        self._floor = -1

    def add(self, intervals: Table) -> None:
        self.seen += len(intervals)
        kept = np.concatenate([self._kept, intervals[lengths(intervals) > self._floor]])
        if len(kept) > self._limit:
            kept = kept[np.argpartition(-lengths(kept), self._limit)[: self._limit]]
            self._floor = int(lengths(kept).min())
        self._kept = kept

    def intervals(self) -> Table:
        """Returns the kept intervals, the longest first."""
        return self._kept[np.lexsort((self._kept["start"], -lengths(self._kept)))]
