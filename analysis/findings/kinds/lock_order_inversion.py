"""lock-order-inversion: locks, the GIL among them, were taken in orders that can deadlock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from ....tracefile.kinds import Kind
from ... import stacks
from ...model import Lock, Run
from ...naming import lock_phrase, named_after, thread_phrase
from ...words import counted, listed
from ..describe import cycle_advice, evidence, lock_identity, numbered, thread_names
from ..detector import Context, Detector
from ..finding import Edge, Evidence, Finding, make_id
from ..lock_order.edges import Order
from ..lock_order.initializers import risky_initializers
from ..lock_order.joined import JoinedOrders, join_processes
from ..lock_order.search import Cycle, CycleSearch
from ..lock_order.severity import CycleRater

KIND = "lock-order-inversion"


def find(run: Run, context: Context) -> Iterator[Finding]:
    """Yields the inversions, except those of the very locks on which the job hung."""
    past = run.past_hangs
    for hang in context.explanations:
        if len(hang.cycle) > 1:
            past.cycles.add(frozenset(map(run.lasting_key, hang.lock_ids)))
        elif len(hang.locks) > 1 and not hang.cycle:  # as in a stuck exit, which has no id for the GIL
            past.named_locks.add(frozenset(hang.locks))
    return (finding for finding in _inversions(run) if frozenset(finding.locks) not in past.named_locks)


def _inversions(run: Run) -> Iterator[Finding]:
    rater = CycleRater(run)
    search = CycleSearch(run, rater)
    hung = run.past_hangs.cycles
    run.past_hangs.inversions.update(
        _id(search, cycle) for cycle in search.found if _locks(run, cycle) in hung
    )
    own = [finding for finding, _ in _by_cause(run, search, search.found)]
    yield from own
    serious = (_locks(run, cycle) for cycle in search.found if cycle.rating.severity != "info")
    for order in risky_initializers(run, rater, set[Hashable]().union(*hung, *serious)):
        yield _risky_initializer(run, order)
    if joined := join_processes(run):
        yield from _across_processes(joined, own)
    stopped_at = search.cut_short_at or (joined.search.cut_short_at if joined else None)
    if stopped_at or run.orders_left_out:
        yield _unsearched(run, stopped_at)


def _id(search: CycleSearch, cycle: Cycle) -> str:
    return make_id(KIND, *search.names(cycle))


def _by_cause(run: Run, search: CycleSearch, cycles: Sequence[Cycle]) -> Iterator[tuple[Finding, Cycle]]:
    """Yields one finding for all the cycles that have one fix, with the cycle that it shows."""
    by_id: dict[tuple[str, int], list[Cycle]] = defaultdict(list)  # a bug may show on any number of objects
    for cycle in cycles:
        by_id[_id(search, cycle), run.locks[cycle.sides[0].held].process].append(cycle)
    worst = {key: max(same, key=search.badness) for key, same in by_id.items()}
    by_cause: dict[Hashable, list[tuple[str, int]]] = defaultdict(list)
    for key, cycle in worst.items():
        by_cause[next(filter(None, map(search.cause, cycle.sides)), key)].append(key)
    for keys in by_cause.values():
        if not any(id in run.past_hangs.inversions for id, _ in keys):
            keys.sort(key=lambda key: (-worst[key].rating.rank, len(worst[key].sides), key))
            finding = _finding(run, keys[0][0], worst[keys[0]])
            yield _with_others(finding, len(by_id[keys[0]]), [id for id, _ in keys[1:]]), worst[keys[0]]


def _across_processes(joined: JoinedOrders, own: Sequence[Finding]) -> Iterator[Finding]:
    """Yields the inversions that are worse than any one process shows them to be."""
    ranks = {
        id: each.rank for each in sorted(own, key=lambda f: f.rank) for id in (each.id, *each.merged_ids)
    }
    for finding, cycle in _by_cause(joined.run, joined.search, joined.cycles()):
        if all(finding.rank > ranks.get(id, -1) for id in (finding.id, *finding.merged_ids)):
            yield replace(finding, notes=(joined.inference(cycle), *finding.notes))


def _locks(run: Run, cycle: Cycle) -> frozenset[Hashable]:
    return frozenset(run.lasting_key(side.held) for side in cycle.sides)


def _with_others(finding: Finding, count: int, others: Sequence[str]) -> Finding:
    """Returns the finding as one that also stands for the other cycles with its cause."""
    notes = finding.notes
    if others:
        notes += (f"That request for the GIL is on {counted(len(others), 'more cycle')}, with other locks.",)
    return replace(finding, count=count, merged_ids=tuple(others), notes=notes)


def _unsearched(run: Run, order: Order | None) -> Finding:
    """Says that the analysis has reached a limit. `order` is where the search stopped, if it did."""
    left_out = f"The analysis left out {run.orders_left_out:,} rows of the lock order that are on cycles."
    finding = Finding(
        id=make_id(KIND, "unsearched"),
        kind=KIND,
        severity="warning",
        summary="Locks were taken in so many orders that not all their cycles were checked.",
        advice="Take these locks in one order everywhere, for example by address. Or record a shorter run.",
        notes=("That is a limit of gilscope's analysis.", *[left_out] * bool(run.orders_left_out)),
        unrated="the search for cycles reached its limit",
    )
    if order is None:
        return finding
    locks = numbered({id: run.locks[id] for id in (order.held, order.lock)})
    shown, process = tuple(_evidence(run, order, 0, locks)), run.threads[order.thread].process
    return replace(finding, evidence=shown, time=order.time, processes=(process,))


def _finding(run: Run, key: str, found: Cycle) -> Finding:
    cycle, rating = found.sides, found.rating
    first = min(range(len(cycle)), key=lambda i: (run.locks[cycle[i].held].kind != Kind.GIL, cycle[i].time))
    sides = [*cycle[first:], *cycle[:first]]
    joints = list(zip((sides[-1], *sides), sides, strict=False))
    locks = [named_after(run.locks[b.held], [run.sites[b.held_site], run.sites[a.site]]) for a, b in joints]
    apart = numbered({lock.id: lock for lock in locks})
    # Where the sides had two objects of one class, both go by the name of the one that was held.
    apart |= {asker.lock: apart[side.held] for asker, side in joints}
    names = {id: lock_phrase(lock) for id, lock in apart.items()}
    edges = tuple(Edge(run.threads[s.thread].name, names[s.held], names[s.lock]) for s in sides)
    processes = tuple(sorted({run.threads[side.thread].process for side in sides}))
    who = thread_names(run, [side.thread for side in sides])
    if processes[1:]:
        who = [thread_phrase(run, run.threads[side.thread]) for side in sides]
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
    ending = f", which can deadlock{' in one process' * bool(processes[1:])}." if rating.rank else "."
    return Finding(
        id=key,
        kind=KIND,
        severity=rating.severity,
        summary=(", and ".join(clauses) if len(clauses) == 2 else listed(clauses)) + ending,
        advice=cycle_advice(run, [(apart[s.held], apart[s.lock], s.site) for s in sides]),
        locks=tuple(lock.name for lock in locks),
        evidence=tuple(shown),
        time=max(side.time for side in sides),
        processes=processes,
        cycle=edges,
        notes=(rating.reason,) if rating.reason else (),
        lock_ids=tuple(lock.id for lock in locks),
        unrated="a stack was lost" * rating.unrated,
    )


def _evidence(run: Run, order: Order, side: int, locks: Mapping[int, Lock]) -> Iterator[Evidence]:
    held, wanted = lock_phrase(locks[order.held]), lock_phrase(locks[order.lock])
    if run.locks[order.held].kind == Kind.GIL:
        yield evidence(run, order.thread, f"held {held} and asked for {wanted}", order.site, order.time, side)
        return
    taker = stacks.culprit(run.sites[order.held_site].frames)
    yield evidence(run, order.thread, f"took {held}", order.held_site, order.held_since, side)
    yield evidence(run, order.thread, f"then asked for {wanted}", order.site, order.time, side, also=[taker])


def _risky_initializer(run: Run, order: Order) -> Finding:
    guard, thread = run.locks[order.held], order.thread
    name = lock_phrase(guard)
    did, what = ("imported a module", "the import") if order.site else ("ran Python code", "that code")
    shown = [evidence(run, thread, f"held the GIL and took {name}", order.held_site, order.held_since)]
    shown += [evidence(run, thread, "then imported", order.site, order.time)] * bool(order.site)
    return Finding(
        id=make_id(KIND, *sorted(["GIL", lock_identity(run, guard, order.held_site)])),
        kind=KIND,
        severity="warning",
        summary=f"{run.threads[thread].name} took {name} with the GIL and {did} under it, which can "
        f"deadlock if {what} lets go of the GIL.",
        advice=cycle_advice(run, [(replace(guard, kind=Kind.GIL), guard, order.held_site)]),
        locks=("GIL", guard.name),
        evidence=tuple(shown),
        time=order.time,
        processes=(guard.process,),
        lock_ids=(order.held,),
    )


DETECTOR = Detector(kind=KIND, find=find)
