"""lock-order-inversion: locks, the GIL among them, were taken in orders that can deadlock."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, product

from ....tracefile.events import Flag
from ....tracefile.kinds import Kind, trait_array
from ... import stacks
from ...model import Lock, Run
from ...naming import lock_phrase
from ...words import listed
from ..describe import cycle_advice, evidence, lock_identity, numbered_locks, thread_names
from ..detector import Context, Detector
from ..finding import Edge, Evidence, Finding, make_id
from ..lock_order import cycles
from ..lock_order.edges import Component, Order, order_components
from ..lock_order.severity import CycleRater, Rating

KIND = "lock-order-inversion"
MAX_COMBINATIONS = 20_000  # of the ways in which one cycle's edges were made


def find(run: Run, context: Context) -> Iterator[Finding]:
    """Yields the inversions, except those of the very locks on which the job hung."""
    # A hang without a cycle, such as a stuck exit, has no id for the GIL, so its locks are compared by name.
    hung = [set(each.locks) for each in context.explanations if len(each.locks) > 1 and not each.cycle]
    return (finding for finding in _inversions(run, context.explanations) if set(finding.locks) not in hung)


def _inversions(run: Run, deadlocks: Sequence[Finding]) -> Iterator[Finding]:
    search = _CycleSearch(run, deadlocks)
    for component in order_components(run):
        yield from search.explore(component)
    found = {key: value for key, value in search.best.items() if key not in search.absorbed}
    for (key, _), (rating, sides, count) in found.items():
        yield replace(_finding(run, key, rating, sides), count=count)
    yield from _importing_guards(run, search.rater, search.serious)


class _CycleSearch:
    """Keeps the worst cycle of each id in each process: a bug may show on any number of lock objects."""

    def __init__(self, run: Run, deadlocks: Sequence[Finding]) -> None:
        self._run = run
        self._hung = {frozenset(finding.lock_ids) for finding in deadlocks if len(finding.cycle) > 1}
        self._identities: dict[tuple[int, int], str] = {}
        self._flawed: dict[Order, int] = {}
        self.rater = CycleRater(run)
        self.best: dict[tuple[str, int], tuple[Rating, Sequence[Order], int]] = {}
        self.absorbed: set[tuple[str, int]] = set()
        self.serious = {lock for locks in self._hung for lock in locks}  # locks on an error's cycle

    def explore(self, component: Component) -> Iterator[Finding]:
        """Yields only a warning that the search was cut short, where it found no error before that."""
        every = sorted(chain.from_iterable(component.orders.values()), key=lambda order: order.time)
        shared = next((order.time for order in every if order.thread != every[0].thread), 0)
        ways = {edge: self._distinct(orders, shared) for edge, orders in component.orders.items()}
        errors = 0

        def visit(cycle: tuple[int, ...]) -> bool:
            nonlocal errors
            error = self._visit([ways[edge] for edge in zip(cycle, (*cycle[1:], cycle[0]), strict=True)])
            errors += error
            return error

        reached = cycles.search(component.graph, visit)
        if reached is not None and not errors:
            order = next(iter(ways.values()))[0]
            yield Finding(
                id=make_id(KIND, "unsearched"),
                kind=KIND,
                severity="warning",
                summary=f"{len(component.graph):,} locks were taken in so many orders that only cycles "
                f"of up to {reached} locks were checked. None of those is an error.",
                advice="Take these locks in one order everywhere, for example by address.",
                evidence=tuple(
                    _evidence(self._run, order, 0, numbered_locks(self._run, [order.held, order.lock]))
                ),
                time=order.time,
                processes=(self._run.threads[order.thread].process,),
            )

    def _distinct(self, orders: list[Order], shared: int) -> list[Order]:
        """Returns the best order of each group that would be rated alike, the best first.

        `shared` is when a second thread came in. What ran before that, such as a constructor, says less.
        """
        if len(orders) == 1:
            return orders

        def rank(o: Order) -> tuple[int, bool, str, bool, int]:
            """Returns a sort key that puts good stacks first, and is the same in every run."""
            return self._stack_flaws(o), o.one_hold, self._identity(o), o.time < shared, o.time

        best = {self.rater.rating_key(order): order for order in sorted(orders, key=rank, reverse=True)}
        return sorted(best.values(), key=rank)

    def _stack_flaws(self, order: Order) -> int:
        """Returns how poor the order's stacks are: 0 if they are whole and have names."""
        if order not in self._flawed:
            kind, sites = self._run.locks[order.held].kind, self._run.sites
            shown = [sites[site] for site in (order.site, order.held_site)[: 1 if kind == Kind.GIL else 2]]
            taker = (
                None if kind == Kind.GIL or kind.traits.threading_object else stacks.culprit(shown[1].frames)
            )
            nameless = bool(taker and taker.python)  # the native function that took the lock has no symbol
            self._flawed[order] = sum(2 * site.cut if site.frames else 4 for site in shown) + nameless
        return self._flawed[order]

    def _visit(self, ways: list[list[Order]]) -> bool:
        """Rates one cycle by its worst choice of orders, and returns whether longer ones can be skipped."""
        worst: tuple[tuple[int, bool], Rating, Sequence[Order]] | None = None
        for sides in sorted(
            islice(product(*ways), MAX_COMBINATIONS), key=lambda c: sum(map(self._stack_flaws, c))
        ):
            rating = self.rater.rate(sides)
            if rating and (worst is None or (rating.rank, not rating.reason) > worst[0]):
                worst = (rating.rank, not rating.reason), rating, sides
                if rating == Rating("error"):
                    break
        if worst is None:
            return False
        _, rating, chosen = worst
        key = make_id(KIND, *sorted(map(self._identity, chosen))), self._run.threads[chosen[0].thread].process
        locks = frozenset(side.held for side in chosen)
        if locks in self._hung:
            self.absorbed.update((key[0], process.id) for process in self._run.processes)
            return True
        before, shown, count = self.best.get(key, (rating, chosen, 0))
        self.best[key] = (
            (rating, chosen, count + 1) if rating.rank > before.rank else (before, shown, count + 1)
        )
        if rating.severity == "error":
            self.serious |= locks
        return rating.severity == "error"

    def _identity(self, order: Order) -> str:
        lock = self._run.locks[order.held]
        key = order.held if lock.static or lock.kind == Kind.GIL else -1, order.held_site
        if key not in self._identities:
            self._identities[key] = lock_identity(self._run, lock, order.held_site)
        return self._identities[key]


def _finding(run: Run, key: str, rating: Rating, cycle: Sequence[Order]) -> Finding:
    first = min(range(len(cycle)), key=lambda i: (run.locks[cycle[i].held].kind != Kind.GIL, cycle[i].time))
    sides = [*cycle[first:], *cycle[:first]]
    locks = [run.locks[side.held] for side in sides]
    apart = numbered_locks(run, [lock.id for lock in locks])
    names = {id: lock_phrase(lock) for id, lock in apart.items()}
    edges = tuple(Edge(run.threads[s.thread].name, names[s.held], names[s.lock]) for s in sides)
    who = thread_names(run, [side.thread for side in sides])
    askers = [f"{name} asked" if who[i - 1 : i] != [name] else "also" for i, name in enumerate(who)]
    clauses = [f"{a} for {e.wanted} while holding {e.held}" for a, e in zip(askers, edges, strict=True)]
    shown = [item for number, side in enumerate(sides) for item in _evidence(run, side, number, apart)]
    if len(sides) == 2 and (sides[0].thread, sides[0].site) == (sides[1].thread, sides[1].held_site):
        held, wanted = edges[0].held, edges[0].wanted
        clauses = [
            f"{edges[0].thread} took {wanted} while holding {held}",
            f"asked for {held} again under it",
        ]
        shown = [shown[0], replace(shown[-1], side=0)] if locks[0].kind == Kind.GIL else shown
    ending = ", which can deadlock." if rating.severity != "info" else "."
    return Finding(
        id=key,
        kind=KIND,
        severity=rating.severity,
        summary=(", and ".join(clauses) if len(clauses) == 2 else listed(clauses)) + ending,
        advice=cycle_advice(run, [(apart[s.held], apart[s.lock], s.site) for s in sides]),
        locks=tuple(lock.name for lock in locks),
        evidence=tuple(shown),
        time=max(side.time for side in sides),
        processes=(locks[0].process,),
        cycle=edges,
        notes=(rating.reason,) if rating.reason else (),
        lock_ids=tuple(lock.id for lock in locks),
    )


def _evidence(run: Run, order: Order, side: int, locks: Mapping[int, Lock]) -> Iterator[Evidence]:
    held, wanted = lock_phrase(locks[order.held]), lock_phrase(locks[order.lock])
    if run.locks[order.held].kind == Kind.GIL:
        yield evidence(run, order.thread, f"held {held} and asked for {wanted}", order.site, order.time, side)
        return
    taker = stacks.culprit(run.sites[order.held_site].frames)
    yield evidence(run, order.thread, f"took {held}", order.held_site, order.held_since, side)
    yield evidence(run, order.thread, f"then asked for {wanted}", order.site, order.time, side, also=[taker])


def _importing_guards(run: Run, rater: CycleRater, reported: set[int]) -> Iterator[Finding]:
    """Yields a warning for each initializer that kept the GIL but called import, which may let go of it."""
    flags = run.orders["held_flags"] & int(Flag.HOLDS_GIL)
    rows = run.orders[trait_array(lambda traits: traits.initializer)[run.orders["held_kind"]] & (flags != 0)]
    seen = set(reported)
    for row in rows[["thread", "time", "held", "held_site", "held_since", "lock", "site"]].tolist():
        thread, time, held, held_site, since, lock, site = row
        order = Order(thread, time, held, held_site, since, 0, lock, site, 0, 1)
        if held in seen or not _imports(run, rater, order) or not rater.could_be_contended(order):
            continue
        seen.add(held)
        guard = run.locks[held]
        name = lock_phrase(guard)
        gil = replace(guard, kind=Kind.GIL)
        yield Finding(
            id=make_id(KIND, *sorted(["GIL", lock_identity(run, guard, held_site)])),
            kind=KIND,
            severity="warning",
            summary=f"{run.threads[thread].name} took {name} with the GIL and imported a module under "
            "it, which can deadlock if the import lets go of the GIL.",
            advice=cycle_advice(run, [(gil, guard, held_site)]),
            locks=("GIL", guard.name),
            evidence=(
                evidence(run, thread, f"held the GIL and took {name}", held_site, since),
                evidence(run, thread, "then imported", site, time),
            ),
            time=time,
            processes=(guard.process,),
            lock_ids=(held,),
        )


def _imports(run: Run, rater: CycleRater, order: Order) -> bool:
    def calls(site: int) -> int:
        return sum(frame.function.startswith("PyImport_Import") for frame in run.sites[site].frames)

    return rater.importing(order.site) or calls(order.site) > calls(order.held_site)


DETECTOR = Detector(kind=KIND, find=find)
