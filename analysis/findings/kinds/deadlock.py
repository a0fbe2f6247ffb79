"""deadlock: threads wait for each other in a cycle, or for a lock whose holder is gone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ....tracefile.kinds import Kind
from ... import stacks
from ...model import Held, Lock, Run, RunSnapshot, Waiting
from ...naming import lock_phrase
from ...words import counted, listed
from ..describe import (
    cycle_advice,
    evidence,
    holder_name,
    lock_identity,
    numbered_locks,
    place,
    thread_names,
)
from ..detector import Context, Detector
from ..finding import Edge, Evidence, Finding, make_id
from ..hangs import Hang, Shape, blocked, is_join

KIND = "deadlock"


class _SnapshotIndex:
    """One snapshot, indexed once for all the hangs that it shows."""

    def __init__(
        self, run: Run, snapshot: RunSnapshot, open_holds: Mapping[tuple[int | None, int], Held]
    ) -> None:
        self._holds = _by_holder(hold for state in snapshot.threads for hold in state.holds)
        self._open_holds = open_holds
        self._by_holder: dict[int | None, list[int]] = defaultdict(list)
        self._by_lock: dict[int, list[int]] = defaultdict(list)
        self._places: dict[int, int] = {}
        for thread, wait in blocked(run, snapshot).items():
            self._places[thread] = len(self._places)
            self._by_holder[wait.holder].append(thread)
            self._by_lock[wait.lock].append(thread)

    def hold_of(self, wait: Waiting) -> Held | None:
        """Returns where the holder took the lock that `wait` is for, if that was seen."""
        key = wait.holder, wait.lock
        return self._holds.get(key) or self._open_holds.get(key)

    def behind(self, threads: set[int], locks: set[int]) -> list[int]:
        """Returns the other threads that wait for these threads or locks, the nearest first."""
        found: list[int] = []
        stuck, last = set(threads), set(threads)
        more = {thread for lock in locks for thread in self._by_lock[lock]}
        while last := more.union(*(self._by_holder[thread] for thread in last)) - stuck:
            found += sorted(last, key=self._places.__getitem__)
            stuck |= last
            more = set()
        return found


def _by_holder(holds: Iterable[Held]) -> dict[tuple[int | None, int], Held]:
    return {(hold.thread, hold.lock): hold for hold in reversed(list(holds)) if hold.site}


def find(run: Run, context: Context) -> Iterator[Finding]:
    """Yields a finding for each hang that no other kind has explained."""
    abandoned: set[int] = set()
    open_holds = _by_holder(run.open_holds)
    indexes: dict[int, _SnapshotIndex] = {}
    for hang in context.hangs:
        if id(hang.snapshot) not in indexes:
            indexes[id(hang.snapshot)] = _SnapshotIndex(run, hang.snapshot, open_holds)
        index = indexes[id(hang.snapshot)]
        if hang.shape == Shape.CYCLE and (len(hang.waits) > 1 or is_join(run, hang.waits[0])):
            yield _cycle(run, hang, index)
        elif hang.waits[0].lock not in abandoned:
            abandoned.add(hang.waits[0].lock)
            yield _single(run, hang, index)


def _goal(run: Run, wait: Waiting, lock: Lock) -> str:
    return f"the end of {holder_name(run, wait)}" if is_join(run, wait) else lock_phrase(lock)


def _cycle(run: Run, hang: Hang, index: _SnapshotIndex) -> Finding:
    count = len(hang.waits)
    # The GIL's holder comes first, as in an inversion.
    first = next((i + 1 for i, w in enumerate(hang.waits) if run.locks[w.lock].kind == Kind.GIL), 0)
    waits = [hang.waits[(first + i) % count] for i in range(count)]
    who = thread_names(run, [wait.thread for wait in waits])
    apart = numbered_locks(run, [waits[side - 1].lock for side in range(count)])
    edges, sides, identities, clauses = [], [], [], []
    shown: list[Evidence] = []
    for side, wait in enumerate(waits):
        behind = waits[side - 1]
        held, wanted = apart[behind.lock], apart[wait.lock]
        site = hang.state(wait.thread).site or wait.site
        rival = hang.state(behind.thread).site or behind.site
        edge = Edge(run.threads[wait.thread].name, _goal(run, behind, held), _goal(run, wait, wanted))
        placeless = held.kind in (Kind.GIL, Kind.IDLE)
        hold = None if placeless else index.hold_of(behind)
        if hold:
            shown.append(evidence(run, wait.thread, f"took {edge.held}", hold.site, hold.since, side))
        doing = f"holds {edge.held} and " * (not is_join(run, behind)) + f"waits for {edge.wanted}"
        role = f"now waits for {edge.wanted}" if hold else doing
        clauses.append(f"{who[side]} {doing}")
        # Where the hold wasn't seen, the function that the rival waits in has probably taken it here too.
        taker = None if placeless else stacks.culprit(run.sites[hold.site if hold else rival].frames)
        shown.append(evidence(run, wait.thread, role, site, wait.since or hang.time, side, also=[taker]))
        edges.append(edge)
        sides.append((held, wanted, site))
        identities.append(lock_identity(run, run.locks[wait.lock], site))
    locks = [run.locks[held.id] for held, _, _ in sides if held.kind != Kind.IDLE]
    return Finding(
        id=make_id(KIND, *sorted(identities)),
        kind=KIND,
        severity="error",
        summary=(", while ".join(clauses) if count == 2 else "; ".join(clauses[:4]) + "; …" * (count > 4))
        + ".",
        advice=cycle_advice(run, sides),
        locks=tuple(lock.name for lock in locks),
        evidence=tuple(shown),
        time=hang.time,
        processes=(hang.snapshot.process,),
        cycle=tuple(edges),
        notes=tuple(_notes(run, hang, index)),
        lock_ids=tuple(lock.id for lock in locks),
    )


def _single(run: Run, hang: Hang, index: _SnapshotIndex) -> Finding:
    wait = hang.waits[0]
    lock, waiter = run.locks[wait.lock], run.threads[wait.thread].name
    name, site = lock_phrase(lock), hang.state(wait.thread).site or wait.site
    hold = index.hold_of(wait)
    shown = [evidence(run, wait.thread, f"waits for {name}", site, wait.since or hang.time)]
    release = "Release it on every path out of the code that takes it, with a `with` block or a scope guard."
    if hang.shape == Shape.CYCLE:
        summary = f"{waiter} waits for {name}, which it holds itself."
        advice = f"Let go of {name} before {place(run, site)} takes it again, or make it " + (
            "a threading.RLock." if lock.kind == Kind.PY_LOCK else "recursive."
        )
        if lock.kind.traits.initializer:
            advice = "The initializer calls back into the code that it initializes. Break that recursion."
    elif hang.shape == Shape.ALONE:
        summary = f"{waiter} waits for {name}, and the process has no other thread that could release it."
        advice = f"Either this thread took it before, or one that has ended did. {release}"
    else:
        holder = f", {holder_name(run, wait)}," if wait.holder is not None or wait.holder_tid else ""
        summary = f"{waiter} waits for {name}, whose holder{holder} has ended."
        advice = (
            release if lock.kind != Kind.GIL else "Pair each PyGILState_Ensure with a PyGILState_Release."
        )
    if hold:
        role = f"took {name}" + ("" if hold.thread == wait.thread else " and ended without releasing it")
        shown.insert(
            0, evidence(run, hold.thread, role, hold.site, hold.since, int(hold.thread != wait.thread))
        )
    return Finding(
        id=make_id(KIND, lock_identity(run, lock, site)),
        kind=KIND,
        severity="error",
        summary=summary,
        advice=advice,
        locks=(lock.name,),
        evidence=tuple(shown),
        time=hang.time,
        processes=(hang.snapshot.process,),
        cycle=(Edge(waiter, name, name),) if hang.shape == Shape.CYCLE else (),
        notes=tuple(_notes(run, hang, index)),
        lock_ids=(lock.id,),
    )


def _notes(run: Run, hang: Hang, index: _SnapshotIndex) -> Iterator[str]:
    if inferred := [lock_phrase(run.locks[wait.lock]) for wait in hang.waits if wait.inferred]:
        yield f"Who holds {listed(inferred)} is inferred from the stacks: such locks don't record it."
    stuck = {wait.thread for wait in hang.waits}
    locks = {wait.lock for wait in hang.waits if not is_join(run, wait)}
    if behind := index.behind(stuck, locks):
        names = listed(run.threads[thread].name for thread in behind)
        yield f"It also blocks {counted(len(behind), 'more thread')}: {names}."


DETECTOR = Detector(kind=KIND, find=find, explains=("lock-order-inversion",), means_hang=True)
