"""The lock-order graph of a Run: an edge A -> B is a blocking request for B by a thread that held A.

numpy cuts the rows down to those inside a strongly connected component. Only those become objects.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ....tracefile.events import Flag
from ....tracefile.kinds import Kind
from ....tracefile.orders import edge_rows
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


def order_components(run: Run) -> Iterator[Component]:
    """Yields each part of the run's lock-order graph that has a cycle."""
    signal = np.array([lock.signal or _is_held_for_good(lock) for lock in run.locks], bool)
    rows = run.orders[~signal[run.orders["lock"]] & ~signal[run.orders["held"]]]
    if not len(rows):
        return
    rows["birth"][rows["kind"] == Kind.GIL] = rows["held_birth"][rows["held_kind"] == Kind.GIL] = 0
    rows = rows[np.lexsort((rows["lock"], rows["time"], rows["thread"]))]
    changed = [np.diff(rows[name], prepend=-1) != 0 for name in ("thread", "time", "lock")]
    request = np.cumsum(np.logical_or.reduce(changed))

    # An address is no identity, and the tag in a lock's id wraps, so a node is an id and a whole birth.
    keys = [rows[a].astype(np.int64) << 32 | rows[b] for a, b in (("held", "held_birth"), ("lock", "birth"))]
    nodes, numbers = np.unique(np.concatenate(keys), return_inverse=True)
    held, wanted = np.split(numbers.astype(np.int64), 2)
    plain, both = edge_rows(rows)
    row_of = np.concatenate([plain, both])
    sources, targets = (
        np.concatenate([held[plain], wanted[both]]),
        np.concatenate([wanted[plain], held[both]]),
    )

    graphs = components(sources, targets)
    member = np.full(len(nodes), -1)
    for number, graph in enumerate(graphs):
        member[list(graph)] = number
    edges = np.flatnonzero(
        (member[sources] >= 0) & (member[sources] == member[targets]) & (sources != targets)
    )
    holds = _holds(rows, request, held, request[row_of[edges]])

    found: list[dict[tuple[int, int], list[Order]]] = [defaultdict(list) for _ in graphs]
    columns = (edges, request[row_of[edges]], sources[edges], targets[edges], member[sources[edges]])
    for row, edge, key, source, target, number in zip(
        rows[row_of[edges]][_COLUMNS].tolist(), *(column.tolist() for column in columns), strict=True
    ):
        found[number][source, target].append(_order(Order(*row), holds[key], turned=edge >= len(plain)))
    yield from map(Component, graphs, found)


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
