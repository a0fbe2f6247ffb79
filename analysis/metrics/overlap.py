"""Where waits and holds meet in time: pair by pair, or summed for each waiter and holder."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..timeline.arrays import Array, expand, number_distinct, repeats, search, sums, time_order
from ..timeline.rows import LockSums
from ..timeline.tables import Spans
from .blame_tables import HoldParts

_PAIRS_AT_ONCE = 1 << 16
MIN_SPANS_FOR_PASS = 4096  # A group that covers fewer is not worth a pass of its own.
FEW_SPANS = 8  # A row that overlaps no more than this is always paired with each.


@dataclass(kw_only=True)
class GroupedSpans(Spans):
    group: Array  # a dense number, by which overlaps are summed


def overlaps(rows: Spans, spans: Spans) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Yields (row, span, start, end) of every overlap on one lock. `spans` are sorted and disjoint."""
    if len(rows) and len(spans):
        yield from _pairs(rows, spans, *reach(rows, spans))


def reach(rows: Spans, spans: Spans) -> tuple[Array, Array]:
    """Returns the range of spans that each row overlaps."""
    first = search(spans.lock, spans.end, rows.lock, rows.start, "right")
    return first, search(spans.lock, spans.start, rows.lock, rows.end, "left")


def _pairs(
    rows: Spans, spans: Spans, first: Array, stop: Array
) -> Iterator[tuple[Array, Array, Array, Array]]:
    for i, j in _expanded(first, stop):
        yield i, j, np.maximum(rows.start[i], spans.start[j]), np.minimum(rows.end[i], spans.end[j])


def _expanded(first: Array, stop: Array) -> Iterator[tuple[Array, Array]]:
    """Yields every (i, j) with first[i] <= j < stop[i], a bounded number at a time."""
    total = np.cumsum(np.maximum(stop - first, 0))
    borders = [0, *np.searchsorted(total, np.arange(_PAIRS_AT_ONCE, total[-1], _PAIRS_AT_ONCE)), len(first)]
    for low, high in itertools.pairwise(borders):
        i, j = expand(first[low:high], stop[low:high])
        yield i + low, j


def overlap_by_group(
    rows: GroupedSpans, groups: int, spans: GroupedSpans, span_groups: int
) -> Iterator[tuple[Array, Array, Array]]:
    """Yields (a row's group, a span's group, time in common) in parts. A group's rows are disjoint too.

    Where hundreds of threads queue, each wait covers hundreds of holds. A pass over all the spans for such
    a waiter costs a tenth as much for each span as listing the pairs does.
    """
    if not len(rows) or not len(spans):
        return
    first, stop = reach(rows, spans)
    inside = np.maximum(stop - first - 2, 0)  # the spans that a row is sure to cover whole
    own_pass = sums(rows.group, inside, groups) > max(MIN_SPANS_FOR_PASS, len(spans) // 8)
    wide = np.flatnonzero(own_pass[rows.group] & (inside > 0))
    if len(wide):
        wide = wide[time_order(rows.group[wide], first[wide])]
        lengths = spans.end - spans.start
        for own in np.split(wide, np.flatnonzero(np.diff(rows.group[wide])) + 1):
            runs = np.diff(
                np.column_stack((first[own] + 1, stop[own] - 1)).ravel(), prepend=0, append=len(spans)
            )
            covered = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
            value = sums(spans.group, lengths * covered, span_groups)
            met = np.flatnonzero(value)
            yield np.full(len(met), rows.group[own[0]]), met, value[met]
        # What is left of these rows is their first span and their last.
        rows = rows + rows[wide]
        first, stop = np.append(first, stop[wide] - 1), np.append(stop, stop[wide])
        stop[wide] = first[wide] + 1
    size = groups * span_groups
    for i, j, start, end in _pairs(rows, spans, first, stop):
        pair, value = rows.group[i] * span_groups + spans.group[j], end - start
        if size <= 4 * len(pair):
            value = sums(pair, value, size)
            pair = np.flatnonzero(value)
            value = value[pair]
        yield pair // span_groups, pair % span_groups, value


def overlap_by_holder(waits: Spans, parts: HoldParts) -> Iterator[tuple[Array, Array, Array]]:
    """Yields (a wait, a part that stands for all with its lock, holder and stack, their time in common).

    The work for one wait is at most the number of those groups, however many parts it overlaps.
    """
    if not len(waits) or not len(parts):
        return
    group, leaders = number_distinct(
        parts.lock, parts.thread, parts.site, parts.basis
    )  # which are in order of lock
    low, high = (np.searchsorted(parts.lock[leaders], waits.lock, side) for side in ("left", "right"))
    first, stop = reach(waits, parts)
    wide = stop - first > high - low
    for i, j, start, end in _pairs(waits, parts, first, np.where(wide, first, stop)):
        yield i, j, end - start
    spans = Spans(lock=group, start=parts.start, end=parts.end)[np.argsort(group, kind="stable")]
    for i, j in _expanded(low, np.where(wide, high, low)):
        value = time_in(spans, Spans(lock=j, start=waits.start[i], end=waits.end[i]))
        yield i[value > 0], leaders[j[value > 0]], value[value > 0]


def time_in(spans: Spans, waits: Spans) -> Array:
    """Returns how much of each wait lies in `spans`, which are sorted, disjoint, and include its lock."""
    lengths = spans.end - spans.start
    earlier = np.cumsum(lengths) - lengths
    first = np.searchsorted(spans.lock, np.arange(spans.lock[-1] + 1))[waits.lock]

    def running_total(time: Array) -> Array:
        at = np.maximum(search(spans.lock, spans.start, waits.lock, time, "right") - 1, first)
        result: Array = earlier[at] + np.minimum(np.maximum(time - spans.start[at], 0), lengths[at])
        return result

    return running_total(waits.end) - running_total(waits.start)


def waiting_in(spans: Spans, waits: Spans) -> Array:
    """Returns the sum of all the waiting for each span's lock during that span, without pairing them."""
    total = np.zeros(len(spans), np.int64)
    # A wait adds the time since its start, and takes away the time since its end. Sums may wrap around,
    # and their differences are right all the same.
    for edges, sign in (waits.start, 1), (waits.end, -1):
        order = time_order(waits.lock, edges)
        lock, edges = waits.lock[order], edges[order]
        earlier, first = np.append(0, np.cumsum(edges)), np.searchsorted(lock, spans.lock)
        for time, side in (spans.end, sign), (spans.start, -sign):
            stop = search(lock, edges, spans.lock, time, "right")
            total += side * ((stop - first) * time - (earlier[stop] - earlier[first]))
    return total


def longest_at(spans: Spans, lock: Array, time: Array) -> Array:
    """Returns, of each lock's spans that had begun by each time, the one that ends last, or else -1.

    `spans` are sorted by lock and start, and may overlap.
    """
    by_end = time_order(spans.lock, spans.end)
    rank = np.empty(len(spans), np.int64)
    rank[by_end] = np.arange(len(spans))
    begun = search(spans.lock, spans.start, lock, time, "right") - 1
    found = by_end[np.maximum.accumulate(rank)[begun]]
    return np.where((begun >= 0) & (spans.lock[found] == lock), found, -1)


def time_with_any(spans: Spans, since: int) -> LockSums:
    """Returns for how long after `since` each lock had at least one of these spans."""
    if not len(spans):
        return LockSums.empty()
    # With starts and ends each sorted, the i-th pair covers the same time as the spans do.
    order = time_order(spans.lock, spans.start)
    lock, start = spans.lock[order], np.maximum(spans.start[order], since)
    end = np.maximum(spans.end[time_order(spans.lock, spans.end)], since)
    start = np.where(repeats(lock), np.maximum(start, np.roll(end, 1)), start)
    heads = np.flatnonzero(~repeats(lock))
    return LockSums(lock=lock[heads], value=np.add.reduceat(end - start, heads))
