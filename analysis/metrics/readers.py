"""Shares the blame for a wait among the readers that held a lock together."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..timeline.arrays import Array, expand, repeats, search, time_order
from ..timeline.rows import Rows
from ..timeline.tables import Spans
from .blame_tables import ESTIMATED, SEVERAL, HoldParts
from .overlap import FEW_SPANS, longest_at

MAX_READER_SLICES = 1 << 19  # Past this many at once, many readers together are blamed as one.


@dataclass(kw_only=True)
class _Edges(Rows):
    """The times at which a hold or a wait begins or ends."""

    lock: Array
    time: Array


def shared_out(parts: HoldParts, waits: Spans) -> HoldParts:
    """Makes readers' holds disjoint: between any two events, each gets an equal slice."""
    edges = _Edges.empty()
    for rows in parts, waits:
        edges = edges + _Edges(lock=rows.lock, time=rows.start) + _Edges(lock=rows.lock, time=rows.end)
    edges = edges[time_order(edges.lock, edges.time)]
    edges = edges[~repeats(edges.lock, edges.time)]
    first, stop = (search(edges.lock, edges.time, parts.lock, t, "left") for t in (parts.start, parts.end))
    many = np.zeros(len(edges), bool)
    if (stop - first).sum() > MAX_READER_SLICES:
        begun, ended = (np.bincount(index, minlength=len(edges)) for index in (first, stop))
        many = np.cumsum(begun - ended) > FEW_SPANS
    few = np.flatnonzero(~many)
    part, edge = expand(np.searchsorted(few, first), np.searchsorted(few, stop))
    edge = few[edge]
    order = np.argsort(edge, kind="stable")
    slices, edge = parts[part[order]], edge[order]
    rank, readers = np.arange(len(edge)) - np.searchsorted(edge, edge), np.bincount(edge)[edge]
    start, length = edges.time[edge], edges.time[edge + 1] - edges.time[edge]
    slices.start, slices.end = start + length * rank // readers, start + length * (rank + 1) // readers
    if len(edge := np.flatnonzero(many)):
        # The stack of the reader that stays the longest stands for them all.
        parts = parts[time_order(parts.lock, parts.start)]
        as_one = parts[longest_at(parts, edges.lock[edge], edges.time[edge])]
        as_one.start, as_one.end = edges.time[edge], edges.time[edge + 1]
        as_one.thread, as_one.basis = np.full(len(edge), SEVERAL), as_one.basis | ESTIMATED
        slices += as_one
        slices = slices[time_order(slices.lock, slices.start)]
    return slices[slices.end > slices.start]
