"""Where waits and holds meet in time: pair by pair, or summed for each waiter and holder."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from .rows import Array, Rows, expand, search, sums, time_order

_PAIRS_AT_ONCE = 1 << 16
CROWDED = 4096  # spans. A group that covers fewer is not worth a pass of its own.


def overlaps(rows: Rows, spans: Rows) -> Iterator[tuple[Array, Array, Array, Array]]:
    """(row, span, start, end) of every overlap on one lock. `spans` are sorted and disjoint."""
    if len(rows) and len(spans):
        yield from _pairs(rows, spans, *_reach(rows, spans))


def _reach(rows: Rows, spans: Rows) -> tuple[Array, Array]:
    """The range of spans that each row overlaps."""
    first = search(spans.lock, spans.end, rows.lock, rows.start, "right")
    return first, search(spans.lock, spans.start, rows.lock, rows.end, "left")


def _pairs(rows: Rows, spans: Rows, first: Array, stop: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
    total = np.cumsum(np.maximum(stop - first, 0))
    borders = [0, *np.searchsorted(total, np.arange(_PAIRS_AT_ONCE, total[-1], _PAIRS_AT_ONCE)), len(rows)]
    for low, high in itertools.pairwise(borders):
        i, j = expand(first[low:high], stop[low:high])
        i += low
        yield i, j, np.maximum(rows.start[i], spans.start[j]), np.minimum(rows.end[i], spans.end[j])


def overlap_by_group(
    rows: Rows, groups: int, spans: Rows, span_groups: int
) -> Iterator[tuple[Array, Array, Array]]:
    """(a row's `group`, a span's `group`, time in common), in parts. The rows of a group are disjoint too.

    Where hundreds of threads queue, each wait covers hundreds of holds. A pass over all the spans for such
    a waiter costs a tenth as much for each span as listing the pairs does.
    """
    if not len(rows) or not len(spans):
        return
    first, stop = _reach(rows, spans)
    inside = np.maximum(stop - first - 2, 0)  # the spans that a row is sure to cover whole
    crowded = sums(rows.group, inside, groups) > max(CROWDED, len(spans) // 8)
    wide = np.flatnonzero(crowded[rows.group] & (inside > 0))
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
        rows = rows.only("group start end") + rows[wide]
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
