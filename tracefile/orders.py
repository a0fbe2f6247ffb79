"""Thins a lock order to the rows that can matter for a cycle, since a program may make locks without end.

The flight recorder uses this to bound its file, and the analysis to bound its memory.

A *request* is the rows that share a thread and a time, and it is kept or dropped whole. A *node* is one lock
object: a process, a tagged address and a birth. `processes` is always the process of each row.
"""

from __future__ import annotations

import numpy as np

from .arrays import Column, digest, distinct
from .events import ADDRESS_MASK, Flag
from .graphs import NO_CYCLE, connected_pieces, cycle_components, in_order_of_appearance
from .kinds import Kind, trait_array
from .recording import Table

MAX_ORDERS = 1 << 16  # rows that a recording without end keeps
REPEATED_COUNT = 8  # the kernel reports an order again at its 8th time
KEPT_EXAMPLES = 5  # how many of equal things are kept: enough to show that there were more than a few
# A thread lets go of the GIL while it blocks on such a lock, so holding the GIL then is no edge.
_DROPS_GIL = trait_array(lambda traits: traits.drops_gil)
_HUB_REQUESTS = 64  # a lock that is in more requests is a hub
_SHAPE_ROUNDS = 3


def is_remark(orders: Table) -> Column:
    """Returns whether each row only says something about a hold, and is no request."""
    result: Column = orders["flags"] & int(Flag.LAST_HOLD | Flag.CALLS_PYTHON) != 0
    return result


def edge_rows(orders: Table) -> tuple[Column, Column]:
    """Returns the rows that are an edge from `held` to `lock`, and those that are one the other way too."""
    is_request = ~is_remark(orders)
    plain = np.flatnonzero(is_request & ~((orders["held_kind"] == Kind.GIL) & _DROPS_GIL[orders["kind"]]))
    # M -> GIL also stands for GIL -> M where that very hold of M was requested with the GIL.
    with_gil = is_request & (orders["held_flags"] & int(Flag.HOLDS_GIL | Flag.TRY) == Flag.HOLDS_GIL)
    both = np.flatnonzero((orders["kind"] == Kind.GIL) & with_gil & ~_DROPS_GIL[orders["held_kind"]])
    return plain, both


def nodes(orders: Table, processes: Column) -> tuple[Column, Column]:
    """Returns a hash of the node that each row held, and of the one that it asked for."""
    return (
        digest([processes, orders["held"], orders["held_birth"] * (orders["held_kind"] != Kind.GIL)]),
        digest([processes, orders["lock"], orders["birth"] * (orders["kind"] != Kind.GIL)]),
    )


def edges(orders: Table, processes: Column) -> tuple[Column, Column, Column]:
    """Returns each edge's row, source and target."""
    (held, wanted), (plain, both) = nodes(orders, processes), edge_rows(orders)
    return np.append(plain, both), np.append(held[plain], wanted[both]), np.append(wanted[plain], held[both])


def request_numbers(orders: Table) -> Column:
    """Returns the number of each row's request. The numbers are in order of time."""
    order = np.lexsort((orders["thread"], orders["time"]))
    time, thread = orders["time"][order], orders["thread"][order]
    number = np.zeros(len(orders), np.int64)
    number[order[1:]] = np.cumsum((time[1:] != time[:-1]) | (thread[1:] != thread[:-1]))
    return number


def in_same_request(request: Column, rows: Column) -> Column:
    """Returns whether each row belongs to the same request as one of `rows`."""
    result: Column = (np.bincount(request[rows], minlength=len(request)) > 0)[request]
    return result


def near_cycles(orders: Table, processes: Column) -> Column:
    """Returns whether each row's request is part of a cycle, or is a remark on a lock that is."""
    row, sources, targets = edges(orders, processes)
    index = cycle_components(sources, targets) != NO_CYCLE
    remarks = np.flatnonzero(is_remark(orders) & np.isin(nodes(orders, processes)[0], sources[index]))
    return in_same_request(request_numbers(orders), np.append(row[index], remarks))


def without_repeats(orders: Table, processes: Column) -> Column:
    """Returns which rows to keep so that every cycle that is there, or that could yet form, still shows.

    Of equal requests, the latest few threads' are kept. A lock is dead once another was born at its address,
    and can get no further edge. Of the dead locks that were used alike, the latest few are kept.
    """
    if not len(orders):
        return np.zeros(0, bool)
    request, (held, wanted) = request_numbers(orders), nodes(orders, processes)
    details = [*_details(orders), processes]
    same = _summed(request, digest([held, wanted, *details]))
    thread = np.zeros(len(same), np.int64)
    thread[request] = orders["thread"]
    newest = np.flatnonzero(count_later_equals(digest([same, thread])) == 0)
    keep = np.zeros(len(same), bool)
    keep[newest[count_later_equals(same[newest]) < KEPT_EXAMPLES]] = True

    node, dead = np.append(held, wanted), _dead(orders, processes, np.append(held, wanted))
    shape = _summed(request, digest([*np.split(node * ~dead, 2), *details, near_cycles(orders, processes)]))
    mentions = np.flatnonzero(dead & np.tile(keep[request], 2))
    mentions = mentions[np.argsort(request[mentions % len(orders)], kind="stable")]
    node, used_in = node[mentions], request[mentions % len(orders)]
    use = _mixed(digest([shape[used_in], mentions < len(orders)]))
    is_new = count_later_equals(digest([node, use])) == 0
    number = np.unique(node, return_inverse=True)[1]
    uses = np.zeros(len(node), np.uint64)
    np.add.at(uses, number[is_new], use[is_new])
    last = number[count_later_equals(node) == 0]  # each dead lock once, the most recently used last
    example = np.zeros(len(node), bool)
    example[last[count_later_equals(uses[last]) < KEPT_EXAMPLES]] = True
    keep[used_in] = False
    keep[used_in[example[number]]] = True
    result: Column = keep[request]
    return result


def examples(orders: Table, held: Column, wanted: Column, details: Column) -> Column:
    """Returns which rows to keep so that a few are left of the locks that all play one part.

    A lock for each batch, request or object repeats one small piece of the graph around the same few *hubs*.
    A piece is the requests that other locks than hubs tie together. Pieces are alike if they have one shape,
    with the same hubs, places and `details`, which is a hash of whatever else tells rows apart. Of those,
    some are kept from each of several threads. `held` and `wanted` are the nodes of each row.
    """
    if not len(orders):
        return np.zeros(0, bool)
    request, node = request_numbers(orders), in_order_of_appearance(np.append(held, wanted))
    count, used_in = int(request.max()) + 1, np.tile(request, 2)
    is_hub = np.bincount(distinct(node.astype(np.int64) << 32 | used_in) >> 32) > _HUB_REQUESTS
    ties = ~is_hub[node]
    piece = connected_pieces(used_in[ties], count + node[ties], count + len(is_hub))[:count]
    thread = np.zeros(count, np.int64)
    thread[request] = orders["thread"]

    is_first_thread = (thread == thread[piece])[request]
    label = digest([*_details(orders), orders["held_kind"], orders["kind"], is_first_thread, details])
    hub_colour = np.flatnonzero(is_hub).astype(np.uint64) + np.uint64(1)
    colour = np.zeros(len(is_hub), np.uint64)
    for _ in range(_SHAPE_ROUNDS):  # Each round tells a lock by what lies one request further from it.
        colour[is_hub] = hub_colour
        rows = digest([label, *np.split(colour[node], 2)])
        shape = _summed(request, rows)
        uses = digest([np.tile(rows, 2), shape[used_in], np.arange(len(node)) < len(orders)])
        colour = _summed(node, uses)

    pieces = np.flatnonzero(piece == np.arange(count))
    shape = _summed(piece, shape)[pieces]
    few = count_later_equals(digest([shape, thread[pieces]])) < KEPT_EXAMPLES
    keep = np.zeros(count, bool)
    keep[pieces[few][count_later_equals(shape[few]) < KEPT_EXAMPLES**2]] = True
    result: Column = keep[piece][request]
    return result


def within_limit(orders: Table, limit: int, expendable: Column) -> Column:
    """Returns which rows to keep so that there are at most `limit`.

    The `expendable` go first. Then go the oldest from the places that made the most, so that a flood from
    one place leaves the other places' orders alone.
    """
    if len(orders) <= limit:
        return np.ones(len(orders), bool)
    request = request_numbers(orders)
    rank = count_later_equals(_summed(request, digest([orders["site"], orders["held_site"]])))
    best = np.lexsort((-np.arange(len(rank)), rank, np.bincount(request, expendable) > 0))
    keep = np.zeros(len(rank), bool)
    keep[best[np.bincount(request)[best].cumsum() <= limit]] = True
    result: Column = keep[request]
    return result


def count_later_equals(keys: Column) -> Column:
    """Returns for each key how many equal ones come after it."""
    order = np.argsort(keys, kind="stable")
    keys, result = keys[order], np.empty(len(keys), np.int64)
    result[order] = np.searchsorted(keys, keys, "right") - np.arange(len(keys)) - 1
    return result


def _dead(orders: Table, processes: Column, node: Column) -> Column:
    """Returns whether each `node`, the held ones and then the wanted, has a successor at its address."""
    key, birth, kind, time = (
        np.append(orders[one], orders[other])
        for one, other in (
            ("held", "lock"),
            ("held_birth", "birth"),
            ("held_kind", "kind"),
            ("held_since", "time"),
        )
    )
    born = np.flatnonzero((birth != 0) & (kind != Kind.GIL))
    born = born[np.argsort(time[born], kind="stable")]
    place = digest([np.tile(processes, 2)[born], key[born] & np.uint64(ADDRESS_MASK)])
    dead = np.zeros(len(node), bool)
    dead[born] = ~np.isin(node[born], node[born[count_later_equals(place) == 0]])
    return dead


def _details(orders: Table) -> list[Column]:
    """Returns the columns, besides its locks and its thread, that decide what a row means."""
    columns = [orders[name] for name in ("site", "held_site", "flags", "held_flags")]
    return [*columns, orders["count"] >= REPEATED_COUNT]


def _summed(groups: Column, hashes: Column) -> Column:
    """Returns a hash of each group that doesn't depend on the order of its members."""
    total = np.zeros(int(groups.max()) + 1, np.uint64)
    np.add.at(total, groups, _mixed(hashes))
    return total


def _mixed(hashes: Column) -> Column:
    """Returns hashes that may be added up. Those from `digest` are linear in their last key."""
    result: Column = hashes ^ hashes >> np.uint64(29)
    return result
