"""The lock-order graph of a Run: an edge A -> B is a blocking request for B by a thread that held A.

numpy cuts the rows down to those inside a strongly connected component. Only those become objects.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ....tracefile.arrays import Column
from ....tracefile.events import Flag
from ....tracefile.kinds import Kind
from ....tracefile.orders import KEPT_EXAMPLES, count_later_equals, edge_rows, is_remark
from ....tracefile.recording import Table
from ...model import Lock, Run
from .cycles import Graph, Ints, components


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
    gates: frozenset[tuple[int, bool]] = frozenset()  # (node, shared) of all that was held, except the GIL
    gil_unbroken: bool = False  # from taking `held` to this request
    one_hold: bool = False  # this GIL -> lock edge is the very hold that then asked for the GIL
    last_hold: bool = False  # the thread destroyed `held` as soon as it had let go


_COLUMNS = [*Order._fields[: Order._fields.index("times")], "count"]


class _HeldNode(NamedTuple):
    """One of the locks that a thread held when it made a request."""

    node: int
    shared: bool
    since: int
    gil: bool


@dataclass(frozen=True, slots=True)
class Component:
    """Locks that all lie on cycles with each other, and the orders that made each edge between them."""

    graph: Graph
    orders: dict[tuple[int, int], list[Order]]


def _is_held_for_good(lock: Lock) -> bool:
    """Returns whether the lock only keeps a watchdog asleep, as faulthandler's does.

    Such a lock would pass for a gate around all that its thread does.
    """
    return lock.kind == Kind.PY_THREAD and not lock.group_size and lock.mostly_held


class OrderGraph:
    """All the edges of a Run."""

    def __init__(self, run: Run) -> None:
        signal = np.array([lock.signal or _is_held_for_good(lock) for lock in run.locks], bool)
        rows = run.orders[~signal[run.orders["lock"]] & ~signal[run.orders["held"]]]
        last = rows[rows["flags"] & int(Flag.LAST_HOLD) != 0]
        self._last_holds = set(last[["thread", "held", "held_since"]].tolist())
        rows = rows[~is_remark(rows)]
        rows["birth"][rows["kind"] == Kind.GIL] = rows["held_birth"][rows["held_kind"] == Kind.GIL] = 0
        rows = self._rows = rows[np.lexsort((rows["lock"], rows["time"], rows["thread"]))]
        changed = [np.diff(rows[name], prepend=-1) != 0 for name in ("thread", "time", "lock")]
        self._request = np.cumsum(np.logical_or.reduce(changed))

        # An address is no identity, and the tag in a lock's id wraps, so a node is an id and a whole birth.
        names = ("held", "held_birth"), ("lock", "birth")
        keys = np.concatenate([rows[id].astype(np.int64) << 32 | rows[birth] for id, birth in names])
        self._held, wanted = np.split(np.unique(keys, return_inverse=True)[1].astype(np.int64), 2)
        plain, both = edge_rows(rows)
        self._row_of, self._plain_edges = np.concatenate([plain, both]), len(plain)
        self._sources = np.concatenate([self._held[plain], wanted[both]])
        self._targets = np.concatenate([wanted[plain], self._held[both]])

    def components(self) -> Iterator[Component]:
        """Yields each part of the graph that has a cycle."""
        sources, targets = self._sources, self._targets
        graphs = components(sources, targets)
        member = np.full(2 * len(self._rows), -1)
        for number, graph in enumerate(graphs):
            member[list(graph)] = number
        edges = np.flatnonzero(
            (member[sources] >= 0) & (member[sources] == member[targets]) & (sources != targets)
        )
        found: list[dict[tuple[int, int], list[Order]]] = [defaultdict(list) for _ in graphs]
        columns = sources[edges], targets[edges], member[sources[edges]]
        for order, source, target, number in zip(
            self._orders(edges), *(column.tolist() for column in columns), strict=True
        ):
            found[number][source, target].append(order)
        yield from map(Component, graphs, found)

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
        return self._orders(edges[count_later_equals(sites[edges]) < KEPT_EXAMPLES])

    def _orders(self, edges: Ints) -> list[Order]:
        rows = self._row_of[edges]
        requests = self._request[rows]
        holds = _holds(self._rows, self._request, self._held, requests)
        orders = (
            _order(Order(*row), holds[request], turned=edge >= self._plain_edges)
            for row, request, edge in zip(
                self._rows[rows][_COLUMNS].tolist(), requests.tolist(), edges.tolist(), strict=True
            )
        )
        return [
            order._replace(last_hold=True)
            if (order.thread, order.held, order.held_since) in self._last_holds
            else order
            for order in orders
        ]


def _holds(rows: Table, request: Ints, nodes: Ints, needed: Ints) -> dict[int, list[_HeldNode]]:
    """Returns all that was held at each of the needed requests."""
    chosen = np.isin(request, needed)
    some = rows[chosen]
    shared = some["held_flags"] & int(Flag.SHARED) != 0
    columns = (request[chosen], nodes[chosen], shared, some["held_since"], some["held_kind"] == Kind.GIL)
    holds = defaultdict(list)
    for key, *hold in zip(*(column.tolist() for column in columns), strict=True):
        holds[key].append(_HeldNode(*hold))
    return holds


def _order(row: Order, holds: list[_HeldNode], *, turned: bool) -> Order:
    """Returns the order with its gates. With `turned`, it is the GIL -> lock edge of the same hold."""
    if turned:
        gates = frozenset((h.node, h.shared) for h in holds if not h.gil and h.since < row.held_since)
        since, site, flags = row.held_since, row.held_site, row.held_flags
        return Order(
            row.thread, since, row.lock, 0, since, 0, row.held, site, flags, row.times, gates, one_hold=True
        )
    gates = frozenset((hold.node, hold.shared) for hold in holds if not hold.gil)
    return row._replace(gates=gates, gil_unbroken=any(h.gil and h.since <= row.held_since for h in holds))
