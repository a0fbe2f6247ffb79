"""Chooses the rows of a very large lock order that the analysis needs.

A lock in an order row is never put in a group, so a million locks would make a million rows in every table.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...tracefile import orders
from ...tracefile.arrays import digest, distinct
from ...tracefile.events import ADDRESS_MASK, ORDER
from ...tracefile.graphs import NO_CYCLE, cycle_components
from ...tracefile.kinds import Kind, trait_array
from ...tracefile.recording import Recording, Table
from .arrays import Array, number_distinct
from .numbering import Numbering

MAX_ORDER_ROWS = 100_000  # beyond these, only the rows on cycles and some examples are kept
MAX_CYCLE_ROWS = 3_000_000  # that are on cycles, and not alike
_ENDS = ("held", "held_kind"), ("lock", "kind")
_INITIALIZER = trait_array(lambda traits: traits.initializer)


def select_orders(recording: Recording) -> tuple[Table, int]:
    """Returns the order rows to analyze, and how many had to be left out though they are on a cycle."""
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
    on_cycle = cycle_components(source, target) != NO_CYCLE
    place, cyclic = np.sort(place[on_cycle]), distinct(source[on_cycle])
    del source, target

    named = np.sort(np.fromiter(recording.sites, np.uint64))
    static = np.sort(np.array([address for _, address in recording.lock_names], np.uint64))
    essential, shown = [], np.empty(0, ORDER)
    for number, batch in enumerate(recording.order_batches()):
        request, holds = orders.request_numbers(batch), orders.nodes(batch, processes_of(batch))[0]
        own = place[slice(*np.searchsorted(place, [number << 32, number + 1 << 32]))] & 0xFFFFFFFF
        # An initializer that imports is a finding without a cycle, and a remark can clear a cycle.
        needed = _INITIALIZER.take(batch["held_kind"]) | (orders.is_remark(batch) & _within(holds, cyclic))
        # Another process may have the opposite order of two static locks.
        needed |= np.logical_and(*(_is_static(batch, *end, static) for end in _ENDS))
        keep = orders.in_same_request(request, np.append(own, np.flatnonzero(needed)))
        essential.append(batch[keep])
        keep = orders.in_same_request(request, _examples(batch, named)) & ~keep
        shown = np.concatenate((shown, batch[keep]))
        shown = shown[orders.within_limit(shown, MAX_ORDER_ROWS, np.zeros(len(shown), bool))]

    kept = np.concatenate(essential)
    del essential
    if len(kept) > MAX_ORDER_ROWS:
        nodes = orders.nodes(kept, processes_of(kept))
        names = [kept[lock] * _is_static(kept, lock, kind, static) for lock, kind in _ENDS]
        kept = kept[orders.examples(kept, *nodes, digest(names))]
    fits = orders.within_limit(kept, MAX_CYCLE_ROWS, np.zeros(len(kept), bool))
    kept = np.concatenate((kept[fits], shown))
    return kept[np.argsort(kept["time"], kind="stable")], int((~fits).sum())


def _is_static(rows: Table, lock: str, kind: str, addresses: Array) -> Array:
    """Returns whether the lock in a column is a GIL, or lies at one of the sorted `addresses`."""
    result: Array = (rows[kind] == Kind.GIL) | _within(rows[lock] & np.uint64(ADDRESS_MASK), addresses)
    return result


def _within(values: Array, members: Array) -> Array:
    """Returns whether each value is among the sorted `members`."""
    if not len(members):
        return np.zeros(len(values), bool)
    result: Array = members.take(np.searchsorted(members, values), mode="clip") == values
    return result


def _examples(batch: Table, sites: Array) -> Array:
    """Returns rows with a few of the locks that each pair of places took, if `sites` has one of them.

    They show whether a place takes many locks, and may be on a cycle with the orders of another process.
    """
    places, rows = digest([batch["site"], batch["held_site"]]), []
    for site, lock in ("site", "lock"), ("held_site", "held"):
        first = number_distinct(digest([places, batch[lock]]))[1]
        first = first[_within(batch[site][first], sites)]
        rows.append(first[orders.count_later_equals(places[first]) < orders.KEPT_EXAMPLES])
    return np.concatenate(rows)
