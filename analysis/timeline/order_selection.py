"""Chooses the rows of a very large lock order that the analysis needs.

A lock in an order row is never put in a group, so a million locks would make a million rows in every table.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...tracefile import orders
from ...tracefile.arrays import digest, distinct
from ...tracefile.events import ORDER
from ...tracefile.kinds import trait_array
from ...tracefile.recording import Recording, Table
from .arrays import Array, number_distinct
from .numbering import Numbering

MAX_ORDER_ROWS = 100_000
_INITIALIZER = trait_array(lambda traits: traits.initializer)


def select_orders(recording: Recording) -> tuple[Table, int]:
    """Returns the order rows to analyze, and how many had to be left out though they may be on a cycle."""
    if sum(map(len, recording.order_batches())) <= MAX_ORDER_ROWS:
        return recording.orders(), 0
    numbering = Numbering(recording)
    numbering.refresh()

    def processes_of(batch: Table) -> Array:
        result: Array = np.append(numbering.process_of, -1)[numbering.number_threads(batch["thread"])]
        return result

    def batches() -> Iterator[tuple[Table, Array, Array, Array]]:
        """Yields each batch, with the row, source and target of each of its edges."""
        for batch in recording.order_batches():
            yield batch, *orders.edges(batch, processes_of(batch))

    # Nearly every lock is only ever taken last or first, and a batch at a time is enough to drop those.
    held, wanted = zip(*((distinct(a), distinct(b)) for _, _, a, b in batches()), strict=True)
    inner = np.intersect1d(distinct(np.concatenate(held)), distinct(np.concatenate(wanted)), True)
    del held, wanted
    found = []
    for number, (_, row, source, target) in enumerate(batches()):
        keep = _within(source, inner) & _within(target, inner)
        found.append((number << 32 | row[keep], source[keep], target[keep]))
    place, source, target = map(np.concatenate, zip(*found, strict=True))
    del found
    place = np.sort(place[orders.possibly_on_cycles(source, target)])
    del source, target

    kept, left_out = np.empty(0, ORDER), 0
    on_cycle, named = np.empty(0, bool), np.sort(np.fromiter(recording.sites, np.uint64))
    for number, batch in enumerate(recording.order_batches()):
        request = orders.request_numbers(batch)
        own = place[slice(*np.searchsorted(place, [number << 32, number + 1 << 32]))] & 0xFFFFFFFF
        # An initializer that imports is a finding without a cycle, and a remark can clear a cycle.
        guards = np.flatnonzero(_INITIALIZER.take(batch["held_kind"]))
        remarks = np.flatnonzero(orders.is_remark(batch))
        remarks = remarks[_within(orders.nodes(batch, processes_of(batch))[0][remarks], inner)]
        essential = orders.in_same_request(request, np.concatenate((own, guards, remarks)))
        keep = essential | orders.in_same_request(request, _examples(batch, named))
        kept, on_cycle = np.concatenate((kept, batch[keep])), np.append(on_cycle, essential[keep])
        fits = orders.within_limit(kept, MAX_ORDER_ROWS, ~on_cycle)
        left_out += int(on_cycle[~fits].sum())
        kept, on_cycle = kept[fits], on_cycle[fits]
    return kept, left_out


def _within(values: Array, members: Array) -> Array:
    """Returns whether each value is among the sorted `members`."""
    if not len(members):
        return np.zeros(len(values), bool)
    result: Array = members.take(np.searchsorted(members, values), mode="clip") == values
    return result


def _examples(batch: Table, sites: Array) -> Array:
    """Returns rows with a few of the locks that each of `sites` took, which show whether it takes many."""
    rows = []
    for site, lock in ("site", "lock"), ("held_site", "held"):
        first = number_distinct(digest([batch[site], batch[lock]]))[1]
        first = first[_within(batch[site][first], sites)]
        rows.append(first[orders.count_later_equals(batch[site][first]) < orders.KEPT_EXAMPLES])
    return np.concatenate(rows)
