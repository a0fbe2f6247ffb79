"""Splits a graph into its parts, in time that grows with its edges. It knows nothing of locks.

A graph is two columns: the source and the target of each edge.
"""

from __future__ import annotations

import numpy as np

from .arrays import Column

NO_CYCLE = -1
_MAX_TRIM_ROUNDS = 16


def cycle_components(sources: Column, targets: Column) -> Column:
    """Returns the number of each edge's strongly connected component, or NO_CYCLE if it is on no cycle.

    Nodes may be any integers. An edge from a node to itself is no cycle.
    """
    result = np.full(len(sources), NO_CYCLE, np.int32)
    number = in_order_of_appearance(np.column_stack((sources, targets)).ravel())
    index = _trimmed(number[::2], number[1::2])
    if len(index):
        number = in_order_of_appearance(number.reshape(-1, 2)[index].ravel())
        component = _tarjan(number[::2], number[1::2])[number]
        result[index] = np.where(component[::2] == component[1::2], component[::2], NO_CYCLE)
    return result


def connected_pieces(sources: Column, targets: Column, size: int) -> Column:
    """Returns for each of the nodes from 0 to `size` the lowest that it is connected to, either way."""
    lowest = np.arange(size)
    while len(sources):
        np.minimum.at(lowest, np.maximum(sources, targets), np.minimum(sources, targets))
        while ((lower := lowest[lowest]) != lowest).any():
            lowest = lower
        sources, targets = lowest[sources], lowest[targets]
        sources, targets = sources[sources != targets], targets[sources != targets]
    return lowest


def in_order_of_appearance(keys: Column) -> Column:
    """Numbers the distinct keys from 0, in half the memory that np.unique takes."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    keys = keys[order]
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    del keys
    number = np.empty(len(order), np.int32)
    rank = np.argsort(np.argsort(order[is_first])).astype(np.int32)
    number[order] = rank[np.cumsum(is_first, dtype=np.int32) - 1]
    return number


def _trimmed(sources: Column, targets: Column) -> Column:
    """Returns the indexes of the edges that numpy can't rule out. That mostly leaves Python little to do."""
    size = int(max(sources.max(initial=0), targets.max(initial=0))) + 1
    index = np.flatnonzero(sources != targets)
    sources, targets = sources[index], targets[index]
    for _ in range(_MAX_TRIM_ROUNDS):
        inner = np.zeros(size, bool)
        inner[sources] = True
        keep = inner[targets]
        inner[:], inner[targets] = False, True
        keep &= inner[sources]
        # A cycle has to step back over every node that it steps forward over. A long chain never does.
        back = keep & (sources > targets)
        spanned = np.bincount(targets[back] + 1, minlength=size + 1)
        spanned -= np.bincount(sources[back] + 1, minlength=size + 1)
        stretch = np.cumsum(np.cumsum(spanned, out=spanned) == 0, out=spanned)
        keep &= stretch[sources] == stretch[targets]
        if keep.all():
            break
        index, sources, targets = index[keep], sources[keep], targets[keep]
    return index


def _tarjan(sources: Column, targets: Column) -> Column:
    """Returns each node's strongly connected component, without recursion, since a path can be long."""
    size = int(max(sources.max(), targets.max())) + 1
    successors = targets[np.argsort(sources)].tolist()
    ends = np.cumsum(np.bincount(sources, minlength=size)).tolist()
    next_edge = [0, *ends[:-1]]
    number, low, component, count = [0] * size, [0] * size, [NO_CYCLE] * size, 0
    pending: list[int] = []
    for root in range(size):
        path = [] if number[root] else [root]
        while path:
            node = path[-1]
            if not number[node]:
                number[node] = low[node] = count = count + 1
                pending.append(node)
            for edge in range(next_edge[node], ends[node]):
                successor = successors[edge]
                if not number[successor]:
                    next_edge[node] = edge  # it is read again on the way back
                    path.append(successor)
                    break
                if component[successor] == NO_CYCLE and low[successor] < low[node]:
                    low[node] = low[successor]
            else:
                path.pop()
                while low[node] == number[node] and component[node] == NO_CYCLE:
                    component[pending.pop()] = node
    return np.array(component, np.int32)
