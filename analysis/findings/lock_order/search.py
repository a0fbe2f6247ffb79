"""Finds the cycles of a Run, each with the orders that make it worst.

Every cycle of two locks is rated. A longer one is looked for only through an order whose *part*, which is the
names of its two locks, is on no cycle so far. So one bug is searched for once, on however many objects.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, product

from ....tracefile.kinds import Kind
from ....tracefile.orders import KEPT_EXAMPLES
from ....tracefile.records import Frame
from ... import stacks
from ...model import Run
from ..describe import lock_identity
from ..finding import Severity
from .classes import LockClass
from .cycles import Arc, Budget, LongCycles, OutOfSteps, any_cycle
from .edges import Order, OrderGraph, Ways
from .severity import CycleRater, Rating, shared_gate

BASE_STEPS, STEPS_FOR_EACH_ORDER = 1_500_000, 100  # A step takes about a microsecond.
_STEPS_OF_RATING, _STEPS_OF_CHOICE = 20, 2
_CHOICES_FOR_INFO = 64
_MISSING_STACK = 8  # how great a flaw that is. A cut one counts 2.

_Cause = tuple[int, str, str]


@dataclass(frozen=True, slots=True)
class Cycle:
    """One cycle of locks, with the orders that make it worst."""

    sides: Sequence[Order]
    rating: Rating
    is_one_of_many: bool = False  # it is the first that was found among more locks, so its length is chance


class CycleSearch:
    def __init__(self, run: Run, rater: CycleRater) -> None:
        self._run, self._rater = run, rater
        self._identities: dict[tuple[int, int], str] = {}
        self._flaws: dict[tuple[int, int, Kind], int] = {}
        self._askers: dict[int, tuple[str, str] | None] = {}
        self._explained: set[_Cause] = set()  # the causes of the cycles that are above info
        self._error_pairs: dict[int, set[int]] = defaultdict(set)  # by each of the two nodes
        self._settled: dict[Severity, set[Hashable]] = {"error": set(), "warning": set()}  # parts
        self.found: list[Cycle] = []
        self.cut_short_at: Order | None = None  # an order of the first component that was not finished
        graph = OrderGraph(run)
        components = list(map(self._thinned, graph.components()))
        components.sort(key=lambda ways: not any(self._asks_for_gil(orders[0]) for orders in ways.values()))
        count = sum(len(orders) for ways in components for orders in ways.values())
        self._budget = Budget(BASE_STEPS + STEPS_FOR_EACH_ORDER * count)
        current: Ways = {}
        try:
            counts = []
            for current in components:
                counts.append(self._search_pairs(current))
            self._search_classes(graph)
            for current, count in zip(components, counts, strict=True):
                self._search_longer(current, count)
        except OutOfSteps:
            self.cut_short_at = next(chain.from_iterable(current.values()), None)

    def names(self, cycle: Cycle) -> list[str]:
        """Returns what stands for a cycle in a finding's id, which must be the same in the next run."""
        names = sorted(map(self.identity, cycle.sides))
        return [
            name for i, name in enumerate(names) if not cycle.is_one_of_many or i < 2 or name != names[i - 2]
        ]

    def identity(self, order: Order) -> str:
        """Returns what stands for the held lock in a finding's id."""
        return self._identity(order.held, order.held_site)

    def _identity(self, id: int, site: int) -> str:
        lock = self._run.locks[id]
        key = id if lock.static or lock.kind == Kind.GIL else -1, site
        if key not in self._identities:
            self._identities[key] = lock_identity(self._run, lock, site)
        return self._identities[key]

    def _part(self, order: Order) -> Hashable:
        process = self._run.locks[order.held].process
        return process, self.identity(order), self._identity(order.lock, order.site)

    def cause(self, order: Order) -> _Cause | None:
        """Returns the code that asks for the GIL, if this order does. Cycles that share it have one fix."""
        if not self._asks_for_gil(order):
            return None
        if order.site not in self._askers:
            self._askers[order.site] = _native_asker(self._run.sites[order.site].frames)
        asker = self._askers[order.site]
        return asker and (self._run.locks[order.lock].process, *asker)

    def _asks_for_gil(self, order: Order) -> bool:
        return self._run.locks[order.lock].kind == Kind.GIL

    def _thinned(self, ways: Ways) -> Ways:
        first = min(chain.from_iterable(ways.values()), key=lambda order: order.time)
        others = (o.time for o in chain.from_iterable(ways.values()) if o.thread != first.thread)
        shared = min(others, default=0)
        ways.update({edge: self._distinct(orders, shared) for edge, orders in ways.items() if orders[1:]})
        return ways

    def _distinct(self, orders: list[Order], shared: int) -> list[Order]:
        """Returns the orders of one edge that no better ones can stand for, the best first.

        `shared` is when a second thread came in. What ran before that, such as a constructor, says less.
        """

        def rank(o: Order) -> tuple[int, bool, str, bool, int]:
            """Returns a sort key that puts good stacks first, and is the same in every run."""
            return self._stack_flaws(o), o.one_hold, self.identity(o), o.time < shared, o.time

        best: list[Order] = []
        kept: dict[Hashable, list[frozenset[Hashable]]] = defaultdict(list)
        for order in sorted(orders, key=rank):
            alike, claims = kept[self._rater.rating_key(order)], order.gates | {self._rater.actor(order)}
            if not _is_stood_for(claims, alike):
                alike.append(claims)
                best.append(order)
        is_repeat = all(order.is_repeat for order in orders)
        return [order._replace(is_repeat=is_repeat) for order in best]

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

    def _search_pairs(self, ways: Ways) -> int:
        """Finds the cycles of two locks, and returns how many there are."""
        before = len(self.found)
        pairs = [(a, b) for a, b in ways if a < b and (b, a) in ways]
        pairs.sort(
            key=lambda edge: (
                not (self._asks_for_gil(ways[edge][0]) or self._asks_for_gil(ways[edge[::-1]][0]))
            )
        )
        for a, b in pairs:
            if cycle := self._worst_pair(ways[a, b], ways[b, a]) or self._first_pair(ways[a, b], ways[b, a]):
                self._add(cycle)
                if cycle.rating.severity == "error":
                    self._error_pairs[a].add(b)
                    self._error_pairs[b].add(a)
        return len(self.found) - before

    def _search_classes(self, graph: OrderGraph) -> None:
        """Finds the cycles of the GIL with a class of mutex, whose two sides had different objects."""
        classes, explained = self._rater.classes, self._explained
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
                cycle = self._worst_pair(others, holders[key])
                if cycle and cycle.rating.severity != "info":
                    self._add(cycle)

    def _search_longer(self, ways: Ways, pairs: int) -> None:
        """Finds the cycles of more locks. One of info is looked for only where nothing else was found."""
        if len(ways) < 3:
            return
        arcs = [
            Arc(source, target, order)
            for (source, target), orders in ways.items()
            if target not in self._error_pairs.get(source, ())
            for order in orders
            if not order.is_repeat and self.cause(order) not in self._explained
        ]
        found: list[tuple[frozenset[int], Cycle]] = []
        size = len({source for source, _ in ways})
        try:
            for floor, settled in self._settled.items():
                if all(self._part(arc.order) in settled for arc in arcs):
                    break
                search = LongCycles(self._run, self._rater, self._budget, floor, self._error_pairs)
                for path in search.find(arcs, self._part, settled):
                    sides = [arc.order for arc in path]
                    self._settle(sides, floor)
                    if (rating := self._rater.rate(sides)) and rating.severity != "info":
                        nodes = frozenset(arc.source for arc in path)
                        found.append((nodes, Cycle(sides, rating, size > len(nodes))))
        finally:
            errors = [nodes for nodes, cycle in found if cycle.rating.severity == "error"]
            for nodes, cycle in found:
                if not any(smaller < nodes for smaller in errors):
                    self._add(cycle)
        if arcs and not (pairs or found):
            sides = [arc.order for arc in any_cycle(arcs)]
            if sides and (rating := self._rater.rate(sides)) and rating.severity == "info":
                self._add(Cycle(sides, rating))

    def _add(self, cycle: Cycle) -> None:
        self.found.append(cycle)
        if cycle.rating.severity != "info":
            self._explained.update(filter(None, map(self.cause, cycle.sides)))
            self._settle(cycle.sides, cycle.rating.severity)

    def _settle(self, sides: Sequence[Order], severity: Severity) -> None:
        for each in severity, "warning":
            self._settled[each].update(map(self._part, sides))

    def _worst_pair(self, there: list[Order], back: list[Order]) -> Cycle | None:
        """Returns the worst choice of two orders, of those that no one rule makes info."""
        rater, worst = self._rater, None
        there, back = ([o for o in orders if not _is_info(rater.side_doubt(o))] for orders in (there, back))
        with_gil = any(map(self._asks_for_gil, there[:1] + back[:1]))
        for sides in product(there, back):
            self._budget.spend(_STEPS_OF_CHOICE)
            if shared_gate(side.gates for side in sides) is not None or any(
                _is_info(rater.joint_doubt(*joint, with_gil_alone=with_gil)) for joint in (sides, sides[::-1])
            ):
                continue
            self._budget.spend(_STEPS_OF_RATING)
            rating = rater.rate(sides)
            if rating and (worst is None or self.badness(Cycle(sides, rating)) > self.badness(worst)):
                worst = Cycle(sides, rating)
                if rating == Rating("error") and not any(map(self._stack_flaws, sides)):
                    break
        return worst

    def _first_pair(self, there: list[Order], back: list[Order]) -> Cycle | None:
        """Returns the best-looking choice of orders that can block each other at all, from the first few."""
        for sides in islice(product(there, back), _CHOICES_FOR_INFO):
            if rating := self._rater.rate(sides):
                return Cycle(sides, rating)
        return None

    def badness(self, cycle: Cycle) -> tuple[int, bool, bool, int]:
        """Returns a key that is greatest for the cycle to show: the worst, surest, and easiest to follow."""
        several_threads = len({side.thread for side in cycle.sides}) > 1
        flaws = sum(map(self._stack_flaws, cycle.sides))
        return cycle.rating.rank, not cycle.rating.reason, several_threads and flaws < _MISSING_STACK, -flaws


def _is_info(doubt: Rating | None) -> bool:
    return doubt is not None and doubt.severity == "info"


def _is_stood_for(claims: frozenset[Hashable], others: Sequence[frozenset[Hashable]]) -> bool:
    """Returns whether other orders fit the cycles that one does, given the thread and the gates of each.

    One fits if it claims nothing more. So does one of several whose further claims all differ.
    """
    further: set[Hashable] = set()
    count = 0
    for other in others:
        if other <= claims:
            return True
        if further.isdisjoint(more := other - claims):
            further |= more
            count += 1
    return count >= KEPT_EXAMPLES


def _native_asker(frames: Sequence[Frame]) -> tuple[str, str] | None:
    """Returns the library and the two functions that ask for the GIL on a stack, unless Python code does."""
    asker = stacks.culprit(frames)
    if asker is None or asker.python:
        return None
    native = [frame for frame in frames if not frame.inlined and not stacks.is_plumbing(frame)]
    callers = " ".join(f.function or f"{f.library}+{f.offset}" for f in native[:2] if not f.python)
    return asker.library or "", callers
