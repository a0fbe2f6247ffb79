"""Picks moments that stand for a lot of waiting, so that the cost of explaining it doesn't grow with it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..timeline.arrays import Array, expand, stable_order, sums
from ..timeline.rows import Rows

_MAX_INSTANTS = 1 << 14  # at once, unless there are more groups
_MAX_PER_GROUP = 512
_MIN_SPACING_NS = 100_000


@dataclass(kw_only=True)
class Instants(Rows):
    row: Array  # the span that it lies in
    time: Array
    value: Array  # how many nanoseconds it stands for


def pick_instants(group: Array, start: Array, end: Array) -> Instants:
    """Returns instants spread evenly over each group's spans, laid end to end. Groups are dense numbers.

    The values of a group's instants add up to the lengths of its spans exactly.
    """
    order = stable_order(group)
    lengths = (end - start)[order]
    ends, totals = np.cumsum(lengths), sums(group, end - start, int(group.max(initial=-1)) + 1)
    most = min(_MAX_PER_GROUP, max(1, _MAX_INSTANTS // max(1, len(totals))))
    counts = np.minimum(-(-totals // _MIN_SPACING_NS), most)
    which, number = expand(np.zeros(len(counts), np.int64), counts)
    width, spare = np.divmod(totals[which], counts[which])
    position = (np.cumsum(totals) - totals)[which] + width * number + width // 2
    at = np.searchsorted(ends, position, "right")
    return Instants(
        row=order[at], time=end[order[at]] - (ends[at] - position), value=width + (number < spare)
    )
