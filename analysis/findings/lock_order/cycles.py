"""Finds the cycles in a directed graph of any size, shortest first. It knows nothing of locks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt

Graph = Mapping[int, Sequence[int]]
Ints = npt.NDArray[np.int64]

_MAX_TRIMS = 16


class OutOfSteps(Exception):
    """A search has used up its Budget."""


class Budget:
    """Limits the work of a search, since the number of cycles can be exponential."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def spend(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise OutOfSteps


def components(sources: Ints, targets: Ints) -> list[dict[int, list[int]]]:
    """Returns the strongly connected components that have a cycle, each as the successors of its nodes."""
    size = int(max(sources.max(initial=0), targets.max(initial=0))) + 1
    sources, targets = np.divmod(np.unique((sources * size + targets)[sources != targets]), size)
    # Nearly every lock is only ever taken last or first. Dropping those here leaves Python little to do.
    for _ in range(_MAX_TRIMS):
        inner = (np.bincount(sources, minlength=size) > 0) & (np.bincount(targets, minlength=size) > 0)
        keep = inner[sources] & inner[targets]
        if keep.all():
            break
        sources, targets = sources[keep], targets[keep]
    graph: dict[int, list[int]] = defaultdict(list)
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        graph[source].append(target)
    return [
        {node: [target for target in graph[node] if target in members] for node in sorted(members)}
        for members in _tarjan(dict(graph))
        if len(members) > 1
    ]


def _tarjan(graph: Graph) -> Iterator[set[int]]:
    """Yields the strongly connected components, without recursion, since a chain of locks can be long."""
    number: dict[int, int] = {}
    low: dict[int, int] = {}  # only of the nodes that have no component yet
    pending: list[int] = []
    for root in graph:
        path = [] if root in number else [(root, iter(graph[root]))]
        while path:
            node, successors = path[-1]
            if node not in number:
                number[node] = low[node] = len(number)
                pending.append(node)
            for successor in successors:
                if successor not in number:
                    path.append((successor, iter(graph.get(successor, ()))))
                    break
                if successor in low:
                    low[node] = min(low[node], number[successor])
            else:
                path.pop()
                if path:
                    low[path[-1][0]] = min(low[path[-1][0]], low[node])
                if low[node] == number[node]:
                    members: set[int] = set()
                    while node not in members:
                        members.add(pending[-1])
                        del low[pending.pop()]
                    yield members


def search(graph: Graph, visit: Callable[[tuple[int, ...]], bool], budget: Budget) -> Iterator[int]:
    """Calls `visit` with each simple cycle, shortest first, and yields each length once it is done.

    Where `visit` returns True, longer cycles through all of those nodes are skipped.
    """
    # A cycle is found from its first node in this order only. Hubs go first, so that the GIL, which is
    # next to everything, is out of the way of all other starts.
    order = {node: i for i, node in enumerate(sorted(graph, key=lambda node: -len(graph[node])))}
    successors = {node: set(targets) for node, targets in graph.items()}
    settled: set[frozenset[int]] = set()
    longer: dict[int, list[frozenset[int]]] = defaultdict(list)

    def is_settled(path: tuple[int, ...], node: int) -> bool:
        return any(frozenset((node, other)) in settled for other in path) or any(
            nodes.issubset((*path, node)) for nodes in longer.get(node, ())
        )

    paths: list[tuple[int, ...]] = [(a, b) for a in graph for b in graph[a] if order[b] > order[a]]
    while paths:
        closed = {frozenset(path) for path in paths if path[0] in successors[path[-1]] and visit(path)}
        settled |= closed
        for nodes in closed:
            for node in nodes if len(nodes) > 2 else ():
                longer[node].append(nodes)
        yield len(paths[0])
        extended = []
        for path in paths:
            if frozenset(path) in closed:
                continue
            for node in graph[path[-1]]:
                if order[node] <= order[path[0]] or node in path:
                    continue
                budget.spend(len(path) // 8 + 1)
                if not is_settled(path, node):
                    extended.append((*path, node))
        paths = extended
