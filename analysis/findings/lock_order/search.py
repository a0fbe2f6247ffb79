"""Chooses the worst orders for each cycle of a Run, within one budget of work.

Cycles of two locks come first. Longer ones can be countless, so only those that may be above info are all
searched for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, product

import numpy as np

from ....tracefile.kinds import Kind
from ... import stacks
from ...model import Run
from ..describe import lock_identity
from . import cycles
from .classes import LockClass
from .edges import Component, Order, OrderGraph
from .severity import CycleRater, Rating

MAX_STEPS = 1_500_000  # A step takes about a microsecond.
_STEPS_OF_RATING, _STEPS_OF_JOINT = 20, 3
_STEPS_FOR_INFO = 20_000  # in each component, on longer cycles that can be no more than that
_CHOICES_FOR_INFO = 64
_MISSING_STACK = 8  # how great a flaw that is. A cut one counts 2.

_Edge = tuple[int, int]
_Ways = dict[_Edge, list[Order]]


@dataclass(frozen=True, slots=True)
class Cycle:
    """One cycle of locks, with the orders that make it worst."""

    sides: Sequence[Order]
    rating: Rating


class CycleSearch:
    def __init__(self, run: Run, rater: CycleRater) -> None:
        self._run, self._rater, self._budget = run, rater, cycles.Budget(MAX_STEPS)
        self._identities: dict[tuple[int, int], str] = {}
        self._flaws: dict[tuple[int, int, Kind], int] = {}
        self.found: list[Cycle] = []
        self.cut_short_at: Order | None = None  # an order of the first component that was not finished
        graph = OrderGraph(run)
        parts = [self._ways(component) for component in graph.components()]
        parts.sort(key=lambda ways: not any(self._asks_for_gil(orders[0]) for orders in ways.values()))
        current: _Ways = {}
        try:
            counts = []
            for current in parts:
                counts.append(self._search_pairs(current))
            self._search_classes(graph)
            for current, count in zip(parts, counts, strict=True):
                self._search_longer(current, count)
        except cycles.OutOfSteps:
            self.cut_short_at = next(chain.from_iterable(current.values()), None)

    def identity(self, order: Order) -> str:
        """Returns what stands for the held lock in a finding's id."""
        lock = self._run.locks[order.held]
        key = order.held if lock.static or lock.kind == Kind.GIL else -1, order.held_site
        if key not in self._identities:
            self._identities[key] = lock_identity(self._run, lock, order.held_site)
        return self._identities[key]

    def cause(self, order: Order) -> tuple[int, str, str] | None:
        """Returns the code that asks for the GIL, if this order does. Cycles that share it have one fix."""
        frames = self._run.sites[order.site].frames
        asker = stacks.culprit(frames)
        if not self._asks_for_gil(order) or asker is None or asker.python:
            return None
        native = [frame for frame in frames if not frame.inlined and not stacks.is_plumbing(frame)]
        callers = " ".join(f.function or f"{f.library}+{f.offset}" for f in native[:2] if not f.python)
        return self._run.threads[order.thread].process, asker.library or "", callers

    def _asks_for_gil(self, order: Order) -> bool:
        return self._run.locks[order.lock].kind == Kind.GIL

    def _ways(self, component: Component) -> _Ways:
        every = sorted(chain.from_iterable(component.orders.values()), key=lambda order: order.time)
        shared = next((order.time for order in every if order.thread != every[0].thread), 0)
        return {edge: self._distinct(orders, shared) for edge, orders in component.orders.items()}

    def _distinct(self, orders: list[Order], shared: int) -> list[Order]:
        """Returns the best order of each group that would be rated alike, the best first.

        `shared` is when a second thread came in. What ran before that, such as a constructor, says less.
        """
        if len(orders) == 1:
            return orders

        def rank(o: Order) -> tuple[int, bool, str, bool, int]:
            """Returns a sort key that puts good stacks first, and is the same in every run."""
            return self._stack_flaws(o), o.one_hold, self.identity(o), o.time < shared, o.time

        best = {self._rater.rating_key(order): order for order in sorted(orders, key=rank, reverse=True)}
        return sorted(best.values(), key=rank)

    def _stack_flaws(self, order: Order) -> int:
        """Returns how poor the order's stacks are: 0 if they are whole and have names."""
        kind, sites = self._run.locks[order.held].kind, self._run.sites
        if (key := (order.site, order.held_site, kind)) not in self._flaws:
            shown = [sites[site] for site in (order.site, order.held_site)[: 1 if kind == Kind.GIL else 2]]
            taker = (
                None if kind == Kind.GIL or kind.traits.threading_object else stacks.culprit(shown[1].frames)
            )
            nameless = bool(taker and taker.python)  # the native function that took the lock has no symbol
            self._flaws[key] = (
                sum(2 * site.cut if site.frames else _MISSING_STACK for site in shown) + nameless
            )
        return self._flaws[key]

    def _search_pairs(self, ways: _Ways) -> int:
        """Finds the cycles of two locks, and returns how many there are."""
        before = len(self.found)
        pairs = [(a, b) for a, b in ways if a < b and (b, a) in ways]
        pairs.sort(
            key=lambda edge: (
                not (self._asks_for_gil(ways[edge][0]) or self._asks_for_gil(ways[edge[::-1]][0]))
            )
        )
        for edge in pairs:
            self._visit([ways[edge], ways[edge[::-1]]])
        return len(self.found) - before

    def _search_classes(self, graph: OrderGraph) -> None:
        """Finds the cycles of the GIL with a class of mutex, whose two sides had different objects."""
        classes, explained = self._rater.classes, self._serious_causes()
        holders: dict[LockClass, list[Order]] = defaultdict(list)
        for order in graph.gil_under_mutex():
            if self.cause(order) not in explained and (key := classes.of(order.held, order.held_site)):
                holders[key].append(order)
        askers: dict[LockClass, list[Order]] = defaultdict(list)
        for order in graph.mutex_under_gil() if holders else ():
            if (key := classes.of(order.lock, order.site)) in holders:
                askers[key].append(order)
        for key, orders in askers.items():
            held = {order.held for order in holders[key]}
            others = [order for order in orders if order.lock not in held]
            if others and not classes.has_several_mutexes(key):
                self._visit([others, holders[key]], only_serious=True)

    def _serious_causes(self) -> set[tuple[int, str, str]]:
        serious = (cycle for cycle in self.found if cycle.rating.severity != "info")
        return {cause for cycle in serious for side in cycle.sides if (cause := self.cause(side))}

    def _search_longer(self, ways: _Ways, pairs: int) -> None:
        """Finds the cycles of more locks. Those of info are looked for only where nothing else was found."""
        explained, before = self._serious_causes(), len(self.found)
        errors = {
            frozenset(side.held for side in cycle.sides)
            for cycle in self.found
            if cycle.rating.severity == "error" and len(cycle.sides) == 2
        }
        serious = self._without_dead_ends(
            {
                edge: [
                    o
                    for o in orders
                    if not _is_info(self._rater.side_doubt(o)) and self.cause(o) not in explained
                ]
                for edge, orders in ways.items()
            }
        )

        def visit(among: _Ways, cycle: tuple[int, ...]) -> bool:
            sides = [among[edge] for edge in zip(cycle, (*cycle[1:], cycle[0]), strict=True)]
            if len(cycle) == 2:
                return frozenset(orders[0].held for orders in sides) in errors
            return self._visit(sides, only_serious=among is serious)

        for graph in _components(serious):
            for _ in cycles.search(graph, lambda cycle: visit(serious, cycle), self._budget):
                pass
        if pairs or len(self.found) > before:
            return
        whole, self._budget = self._budget, cycles.Budget(_STEPS_FOR_INFO)
        try:
            for graph in _components(ways):
                any(
                    len(self.found) > before
                    for _ in cycles.search(graph, lambda c: visit(ways, c), self._budget)
                )
        except cycles.OutOfSteps:
            pass
        whole.steps, self._budget = whole.steps - (_STEPS_FOR_INFO - self._budget.steps), whole

    def _without_dead_ends(self, ways: _Ways) -> _Ways:
        """Returns the orders whose wanted lock some other order holds, in a joint that may be above info."""
        holders: dict[int, list[Order]] = defaultdict(list)
        for (source, _), orders in ways.items():
            holders[source] += orders
        kept = {
            (source, target): [o for o in orders if any(self._is_joint(o, h) for h in holders[target])]
            for (source, target), orders in ways.items()
        }
        return {edge: orders for edge, orders in kept.items() if orders}

    def _is_joint(self, asker: Order, holder: Order, *, with_gil_alone: bool = False) -> bool:
        self._budget.spend(_STEPS_OF_JOINT)
        return not self._rater.share_gate(asker, holder) and not _is_info(
            self._rater.joint_doubt(asker, holder, with_gil_alone=with_gil_alone)
        )

    def _visit(self, ways: list[list[Order]], *, only_serious: bool = False) -> bool:
        """Rates one cycle by its worst choice of orders, and returns whether that is an error."""
        worst: Cycle | None = None
        for sides in self._serious_choices(ways):
            self._budget.spend(_STEPS_OF_RATING * len(sides) // 2)
            rating = self._rater.rate(sides)
            if rating and (worst is None or self.badness(Cycle(sides, rating)) > self.badness(worst)):
                worst = Cycle(sides, rating)
                if rating == Rating("error") and not any(map(self._stack_flaws, sides)):
                    break
        if worst is None and not only_serious:
            worst = self._first_cycle(ways)
        if worst and not (only_serious and worst.rating.severity == "info"):
            self.found.append(worst)
        return worst is not None and worst.rating.severity == "error"

    def badness(self, cycle: Cycle) -> tuple[int, bool, bool, int]:
        """Returns a key that is greatest for the cycle to show: the worst, surest, and easiest to follow."""
        several_threads = len({side.thread for side in cycle.sides}) > 1
        flaws = sum(map(self._stack_flaws, cycle.sides))
        return cycle.rating.rank, not cycle.rating.reason, several_threads and flaws < _MISSING_STACK, -flaws

    def _serious_choices(self, ways: list[list[Order]]) -> Iterator[tuple[Order, ...]]:
        """Yields each choice of one order for each edge, without those that some pair of them makes info."""
        is_pair = len(ways) == 2
        ways = [[order for order in orders if not _is_info(self._rater.side_doubt(order))] for orders in ways]
        with_gil = is_pair and any(self._asks_for_gil(orders[0]) for orders in ways if orders)
        chosen: list[Order] = []
        pending = [iter(ways[0])]
        while pending:  # no recursion, since a cycle can be long
            del chosen[len(pending) - 1 :]
            if (order := next(pending[-1], None)) is None:
                pending.pop()
            elif chosen and not self._is_joint(chosen[-1], order, with_gil_alone=with_gil):
                continue
            elif any(self._rater.share_gate(other, order) for other in chosen[:-1]):
                self._budget.spend(len(chosen))
            elif len(pending) < len(ways):
                chosen.append(order)
                pending.append(iter(ways[len(pending)]))
            elif self._is_joint(order, chosen[0], with_gil_alone=with_gil):
                yield (*chosen, order)

    def _first_cycle(self, ways: list[list[Order]]) -> Cycle | None:
        """Returns the best-looking choice of orders that can block each other at all, from the first few."""
        for sides in islice(product(*ways), _CHOICES_FOR_INFO):
            self._budget.spend(_STEPS_OF_RATING * len(sides) // 2)
            if rating := self._rater.rate(sides):
                return Cycle(sides, rating)
        return None


def _is_info(doubt: Rating | None) -> bool:
    return doubt is not None and doubt.severity == "info"


def _components(ways: _Ways) -> list[dict[int, list[int]]]:
    """Returns the parts of these edges that have a cycle of more than two locks, or may have."""
    sources, targets = np.array(list(ways), np.int64).reshape(-1, 2).T
    numbers, dense = np.unique(np.append(sources, targets), return_inverse=True)
    graphs = cycles.components(*np.split(dense, 2)) if len(numbers) > 2 else []
    names = numbers.tolist()
    return [
        {names[node]: [names[other] for other in others] for node, others in graph.items()}
        for graph in graphs
        if len(graph) > 2
    ]
