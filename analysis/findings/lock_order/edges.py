"""The lock-order graph of a Run: an edge A -> B is a blocking request for B by a thread that held A.

numpy cuts the rows down to those inside a strongly connected component. Only those become objects.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ....tracefile.arrays import Column, digest
from ....tracefile.events import Flag
from ....tracefile.graphs import NO_CYCLE, cycle_components
from ....tracefile.kinds import Kind
from ....tracefile.orders import (
    KEPT_EXAMPLES,
    count_later_equals,
    edge_rows,
    examples,
    in_same_request,
    is_remark,
)
from ....tracefile.recording import Table
from ...model import Lock, Run

Gate = tuple[int, bool]  # a node, and whether it was held only for reading
_ORDERS_AT_ONCE = 1 << 16


class Order(NamedTuple):
    """One way in which an edge was made. Locks, sites and threads are the Run's ids."""

    thread: int
    time: int
    held: int
    held_site: int
    held_since: int
    held_flags: int
    lock: int
    site: int
    flags: int
    times: int
    gates: frozenset[Gate] = frozenset()  # all that was held, except the GIL
    gil_unbroken: bool = False  # from taking `held` to this request
    one_hold: bool = False  # this GIL -> lock edge is the very hold that then asked for the GIL
    last_hold: bool = False  # the thread destroyed `held` as soon as it had let go
    is_repeat: bool = False  # enough other locks play the same part as its own


_COLUMNS = [*Order._fields[: Order._fields.index("times")], "count"]


Edge = tuple[int, int]  # two nodes
Ways = dict[Edge, list[Order]]  # the orders that made each edge


def _is_held_for_good(lock: Lock) -> bool:
    """Returns whether the lock only keeps a watchdog asleep, as faulthandler's does.

    Such a lock would pass for a gate around all that its thread does.
    """
    return lock.kind == Kind.PY_THREAD and not lock.group_size and lock.mostly_held


def without_signals(run: Run) -> Table:
    """Returns a copy of the Run's order rows, without those of the locks that keep no threads apart."""
    signal = np.array([lock.signal or _is_held_for_good(lock) for lock in run.locks], bool)
    rows: Table = run.orders[~signal[run.orders["lock"]] & ~signal[run.orders["held"]]]
    return rows


def _traits(lock: Lock) -> int:
    """Returns a number that two locks share only if nothing but their orders tells them apart."""
    return -1 - lock.id if lock.static else lock.several_threads + 2 * bool(lock.contended_sites)


class OrderGraph:
    """All the edges of a Run."""

    def __init__(self, run: Run) -> None:
        rows, self._locks = without_signals(run), run.locks
        last = rows[rows["flags"] & int(Flag.LAST_HOLD) != 0]
        self._last_holds = set(last[["thread", "held", "held_since"]].tolist())
        rows = rows[~is_remark(rows)]
        rows["birth"][rows["kind"] == Kind.GIL] = rows["held_birth"][rows["held_kind"] == Kind.GIL] = 0
        rows = self._rows = rows[np.lexsort((rows["lock"], rows["time"], rows["thread"]))]
        changed = [np.diff(rows[name], prepend=-1) != 0 for name in ("thread", "time", "lock")]
        self._request = np.cumsum(np.logical_or.reduce(changed)) - 1

        # An address is no identity, and the tag in a lock's id wraps, so a node is an id and a whole birth.
        names = ("held", "held_birth"), ("lock", "birth")
        keys = np.concatenate([rows[id].astype(np.int64) << 32 | rows[birth] for id, birth in names])
        self._held, self._wanted = np.split(np.unique(keys, return_inverse=True)[1].astype(np.int64), 2)
        plain, both = edge_rows(rows)
        self._row_of, self._plain_edges = np.concatenate([plain, both]), len(plain)
        self._sources = np.concatenate([self._held[plain], self._wanted[both]])
        self._targets = np.concatenate([self._wanted[plain], self._held[both]])

    def components(self) -> Iterator[Ways]:
        """Yields each set of edges that all lie on cycles with each other."""
        component = cycle_components(self._sources, self._targets)
        edges = np.flatnonzero(component != NO_CYCLE)
        found: dict[int, Ways] = defaultdict(lambda: defaultdict(list))
        columns = (column[edges].tolist() for column in (self._sources, self._targets, component))
        orders = self._orders(edges, self._repeats(self._row_of[edges]))
        for order, source, target, number in zip(orders, *columns, strict=True):
            found[number][source, target].append(order)
        yield from found.values()

    def _repeats(self, on_cycles: Column) -> Column:
        """Returns whether each of these rows only repeats what others show, with other locks."""
        chosen = np.flatnonzero(in_same_request(self._request, on_cycles))
        rows, repeats = self._rows[chosen], np.zeros(len(self._rows), bool)
        traits = np.array([_traits(lock) for lock in self._locks] if len(rows) else (), np.int64)
        details = digest([traits[rows["held"]], traits[rows["lock"]]])
        repeats[chosen] = ~examples(rows, self._held[chosen], self._wanted[chosen], details)
        result: Column = repeats[on_cycles]
        return result

    def gil_under_mutex(self) -> list[Order]:
        """Returns a few orders for each place that took a mutex, and then asked for the GIL."""
        rows = self._rows[self._row_of[: self._plain_edges]]
        return self._examples(
            (rows["kind"] == Kind.GIL) & (rows["held_kind"] == Kind.MUTEX), rows["held_site"]
        )

    def mutex_under_gil(self) -> list[Order]:
        """Returns a few orders for each place at which a mutex was asked for with the GIL."""
        rows = self._rows[self._row_of[: self._plain_edges]]
        return self._examples((rows["held_kind"] == Kind.GIL) & (rows["kind"] == Kind.MUTEX), rows["site"])

    def _examples(self, chosen: Column, sites: Column) -> list[Order]:
        edges = np.flatnonzero(chosen & (sites != 0))
        edges = edges[count_later_equals(sites[edges]) < KEPT_EXAMPLES]
        return list(self._orders(edges, np.zeros(len(edges), bool)))

    def _orders(self, edges: Column, repeats: Column) -> Iterator[Order]:
        for start in range(0, len(edges), _ORDERS_AT_ONCE):
            some, rest = edges[start : start + _ORDERS_AT_ONCE], repeats[start : start + _ORDERS_AT_ONCE]
            rows = self._row_of[some]
            requests = self._request[rows]
            holds = _holds(self._rows, self._request, self._held, requests)
            columns = self._rows[rows][_COLUMNS], requests, some >= self._plain_edges, rest
            for row, request, turned, is_repeat in zip(*(each.tolist() for each in columns), strict=True):
                order = _order(row, holds[request], turned=turned, is_repeat=is_repeat)
                is_last = (order.thread, order.held, order.held_since) in self._last_holds
                yield order._replace(last_hold=True) if is_last else order


class _Holds(NamedTuple):
    """All that a thread held when it made a request. The request's orders share one set of gates."""

    gates: frozenset[Gate]
    since: dict[Gate, int]
    gil_since: float  # infinite without the GIL


def _holds(rows: Table, request: Column, nodes: Column, needed: Column) -> dict[int, _Holds]:
    """Returns what was held at each of the needed requests."""
    chosen = np.isin(request, needed)
    some = rows[chosen]
    shared = some["held_flags"] & int(Flag.SHARED) != 0
    columns = (request[chosen], nodes[chosen], shared, some["held_since"], some["held_kind"] == Kind.GIL)
    locks: dict[int, dict[Gate, int]] = {key: {} for key in needed.tolist()}
    gils: dict[int, int] = {}
    for key, node, is_shared, since, is_gil in zip(*(column.tolist() for column in columns), strict=True):
        if is_gil:
            gils[key] = since
        else:
            locks[key][node, is_shared] = since
    return {key: _Holds(frozenset(own), own, gils.get(key, math.inf)) for key, own in locks.items()}


def _order(row: tuple[Any, ...], holds: _Holds, *, turned: bool, is_repeat: bool) -> Order:
    """Returns the order with its gates. With `turned`, it is the GIL -> lock edge of the same hold."""
    thread, _, held, held_site, since, held_flags, lock, _, _, times = row
    if not turned:
        return Order._make((*row, holds.gates, holds.gil_since <= since, False, False, is_repeat))
    gates = frozenset(gate for gate, taken in holds.since.items() if taken < since)
    asked = thread, since, lock, 0, since, 0, held, held_site, held_flags, times
    return Order(*asked, gates, one_hold=True, is_repeat=is_repeat)
