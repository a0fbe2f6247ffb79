"""Finds cycles of more than two locks: the shortest through each order, and never all of them.

Cycles can be countless, but orders can't. An order that is on no cycle is taken out of the graph, and so is a
whole part of it once one thread or one gate accounts for that.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from ....tracefile.arrays import Column
from ....tracefile.graphs import NO_CYCLE, cycle_components
from ....tracefile.kinds import Kind
from ...model import Run
from ..finding import SEVERITIES, Severity
from .edges import Gate, Order
from .severity import CycleRater, can_block, shared_gate

_STEPS_OF_JOINT = 3
_STEPS_OF_SPLIT = 10  # for each arc
# A cycle can hang only if some of its sides show each of these.
_SECOND_THREAD, _OUTSIDE_GIL = 1, 2


class OutOfSteps(Exception):
    """A search has used up its Budget."""


class Budget:
    """Limits the work of a search: with enough gates, to find one cycle that none is on is a hard problem."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def spend(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise OutOfSteps


class Arc(NamedTuple):
    """An order, with the nodes of its edge."""

    source: int
    target: int
    order: Order


class _Path(NamedTuple):
    last: Arc
    before: _Path | None
    gates: frozenset[Gate]  # only the watched ones
    shown: int  # _SECOND_THREAD and _OUTSIDE_GIL

    def arcs(self) -> list[Arc]:
        arcs, path = [self.last], self.before
        while path:
            arcs.append(path.last)
            path = path.before
        return arcs[::-1]


_Successors = dict[int, dict[int, Arc]]  # by source, and then by the arc's id()


class LongCycles:
    """Searches for the cycles that may be rated `floor` or worse."""

    def __init__(
        self, run: Run, rater: CycleRater, budget: Budget, floor: Severity, apart: Mapping[int, Set[int]]
    ) -> None:
        """No cycle goes through both a node and one of those that `apart` has for it."""
        self._run, self._rater, self._budget, self._apart = run, rater, budget, apart
        self._floor = SEVERITIES.index(floor)

    def find(
        self, arcs: Sequence[Arc], part: Callable[[Order], Hashable], settled: Set[Hashable]
    ) -> Iterator[list[Arc]]:
        """Yields a cycle through each arc whose `part` is not `settled`. The caller adds to that set."""
        doubts = (self._rater.side_doubt(arc.order) for arc in arcs)
        pending = [[arc for arc, d in zip(arcs, doubts, strict=True) if not d or d.rank >= self._floor]]
        while pending:
            for group in filter(self._may_hang, _tangles(pending.pop())):
                successors = _successors(group)
                split_again_at = self._budget.steps - _STEPS_OF_SPLIT * len(group)
                for start in self._in_order_of_search(group, successors, part):
                    if part(start.order) in settled:
                        continue
                    if cycle := self._through(start, successors):
                        yield cycle
                        continue
                    del successors[start.source][id(start)]
                    if self._budget.steps < split_again_at:
                        pending.append([arc for own in successors.values() for arc in own.values()])
                        break

    def _may_hang(self, arcs: Sequence[Arc]) -> bool:
        """Returns False if all the cycles of these arcs are harmless for one reason."""
        shown, gates = 0, arcs[0].order.gates
        for arc in arcs:
            shown |= self._shows(arc.order, arcs[0].order)
            gates = gates and gates & arc.order.gates
        return shown == _SECOND_THREAD | _OUTSIDE_GIL and all(shared for _, shared in gates)

    def _shows(self, order: Order, first: Order) -> int:
        rater = self._rater
        is_second = rater.actor(order) != rater.actor(first) or (
            self._run.locks[order.held].kind == Kind.GIL and rater.has_company(order)
        )
        return _SECOND_THREAD * is_second | _OUTSIDE_GIL * (not rater.is_under_gil(order))

    def _in_order_of_search(
        self, arcs: Sequence[Arc], successors: _Successors, part: Callable[[Order], Hashable]
    ) -> list[Arc]:
        """The rare go first, since without them the rest may be harmless. Then go those that leave a hub."""
        kinds = [(self._rater.actor(arc.order), part(arc.order)) for arc in arcs]
        counts = Counter(kinds)
        keys = [(counts[kind], -len(successors[arc.source])) for kind, arc in zip(kinds, arcs, strict=True)]
        return [arcs[index] for index in sorted(range(len(arcs)), key=keys.__getitem__)]

    def _through(self, start: Arc, successors: _Successors) -> list[Arc] | None:
        """Returns the shortest cycle that begins with this arc, and no two of whose sides clash.

        To tell paths apart by all their gates would multiply them. So a gate is watched only once it has
        spoiled a cycle. Nodes that must not both be passed get a made-up gate, which has a negative number.
        """
        watched = {node for node, _ in start.order.gates}
        made_up: dict[int, frozenset[Gate]] = defaultdict(frozenset)

        def gates_of(arc: Arc) -> frozenset[Gate]:
            own = frozenset(gate for gate in arc.order.gates if gate[0] in watched)
            return own | made_up[arc.source] if arc.source in made_up else own

        while cycle := self._shortest(start, successors, gates_of):
            if (gate := shared_gate(arc.order.gates for arc in cycle)) is not None:
                watched.add(gate)
            elif nodes := self._clashing_nodes(cycle):
                watched.add(gate := -1 - len(watched))
                for node in nodes:
                    made_up[node] |= {(gate, False)}
            else:
                return cycle
        return None

    def _clashing_nodes(self, cycle: Sequence[Arc]) -> set[int]:
        """Returns a node that the cycle passes twice, or two that must be apart, or none."""
        passed: set[int] = set()
        for node, _, _ in cycle:
            if node in passed:
                return {node}
            if others := passed & self._apart.get(node, set()):
                return {node, min(others)}
            passed.add(node)
        return set()

    def _shortest(
        self, start: Arc, successors: _Successors, gates_of: Callable[[Arc], frozenset[Gate]]
    ) -> list[Arc] | None:
        paths = deque([_Path(start, None, gates_of(start), self._shows(start.order, start.order))])
        not_taken: dict[Hashable, list[Arc]] = {}  # by the paths that are alike, and have reached one node
        while paths:
            path = paths.popleft()
            key = path.last.target, path.gates, path.shown
            arcs = not_taken[key] if key in not_taken else successors[path.last.target].values()
            refused = not_taken[key] = []
            self._budget.spend(1 + _STEPS_OF_JOINT * len(arcs))
            for arc in arcs:
                gates = gates_of(arc)
                if arc.target == start.target or (gates and shared_gate((path.gates, gates)) is not None):
                    continue
                if not self._is_joint(path.last.order, arc.order):
                    refused.append(arc)
                    continue
                shown = path.shown | self._shows(arc.order, start.order)
                longer = _Path(arc, path, path.gates | gates if gates else path.gates, shown)
                if arc.target != start.source:
                    paths.append(longer)
                elif (
                    path.before
                    and shown == _SECOND_THREAD | _OUTSIDE_GIL
                    and self._is_joint(arc.order, start.order)
                ):
                    return longer.arcs()
        return None

    def _is_joint(self, asker: Order, holder: Order) -> bool:
        doubt = self._rater.joint_doubt(asker, holder)
        return can_block(asker, holder) and (doubt is None or doubt.rank >= self._floor)


def any_cycle(arcs: Sequence[Arc]) -> list[Arc]:
    """Returns the shortest cycle through the first arc, however harmless, or none."""
    successors, reached = _successors(arcs), {arcs[0].target}
    paths = deque([_Path(arcs[0], None, frozenset(), 0)])
    while paths:
        if (path := paths.popleft()).last.target == arcs[0].source:
            return path.arcs()
        for arc in successors[path.last.target].values():
            if arc.target not in reached and can_block(path.last.order, arc.order):
                reached.add(arc.target)
                paths.append(_Path(arc, path, frozenset(), 0))
    return []


def _successors(arcs: Sequence[Arc]) -> _Successors:
    successors: _Successors = defaultdict(dict)
    for arc in arcs:
        successors[arc.source][id(arc)] = arc
    return successors


def components(sources: Column, targets: Column) -> list[set[int]]:
    """Returns the sets of nodes that lie on cycles with each other, in any graph."""
    found: dict[int, set[int]] = defaultdict(set)
    for node, number in zip(sources.tolist(), cycle_components(sources, targets).tolist(), strict=True):
        found[number].add(node)
    return [nodes for number, nodes in found.items() if number != NO_CYCLE]


def _tangles(arcs: Sequence[Arc]) -> list[list[Arc]]:
    """Returns the sets of arcs that lie on cycles with each other, and have more than two nodes."""
    sources, targets = (np.array([arc[end] for arc in arcs], np.int64) for end in (0, 1))
    large = [nodes for nodes in components(sources, targets) if len(nodes) > 2]
    number = {node: index for index, nodes in enumerate(large) for node in nodes}
    groups: list[list[Arc]] = [[] for _ in large]
    for arc in arcs:
        if arc.source in number and number[arc.source] == number.get(arc.target):
            groups[number[arc.source]].append(arc)
    return groups
