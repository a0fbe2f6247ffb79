"""deadlock: threads wait for each other in a cycle, or for a lock whose holder is gone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...tracefile.events import Kind
from .. import stacks
from ..model import Held, Lock, Run, Waiting
from ..text import counted, listed
from .describe import (
    GUARDS,
    cycle_advice,
    evidence,
    holder_name,
    lock_identity,
    lock_name,
    place,
    thread_names,
    told_apart,
)
from .finding import Edge, Evidence, Finding, make_id
from .hangs import Hang, Shape, blocked, is_join

KIND = "deadlock"


def find(run: Run, hangs: Iterable[Hang]) -> Iterator[Finding]:
    abandoned: set[int] = set()
    for hang in hangs:
        if hang.shape == Shape.CYCLE and (len(hang.waits) > 1 or is_join(run, hang.waits[0])):
            yield _cycle(run, hang)
        elif hang.waits[0].lock not in abandoned:
            abandoned.add(hang.waits[0].lock)
            yield _single(run, hang)


def hold_of(run: Run, hang: Hang, wait: Waiting) -> Held | None:
    """Where the holder took the lock that `wait` is for, if that was seen."""
    holds = [*(hold for state in hang.snapshot.threads for hold in state.holds), *run.open_holds]
    return next((h for h in holds if (h.thread, h.lock) == (wait.holder, wait.lock) and h.site), None)


def _goal(run: Run, wait: Waiting, lock: Lock) -> str:
    return f"the end of {holder_name(run, wait)}" if is_join(run, wait) else lock_name(lock)


def _cycle(run: Run, hang: Hang) -> Finding:
    count = len(hang.waits)
    # The GIL's holder comes first, as in an inversion.
    first = next((i + 1 for i, w in enumerate(hang.waits) if run.locks[w.lock].kind == Kind.GIL), 0)
    waits = [hang.waits[(first + i) % count] for i in range(count)]
    who = thread_names(run, [wait.thread for wait in waits])
    apart = told_apart(run, [waits[side - 1].lock for side in range(count)])
    edges, sides, identities, clauses = [], [], [], []
    shown: list[Evidence] = []
    for side, wait in enumerate(waits):
        behind = waits[side - 1]
        held, wanted = apart[behind.lock], apart[wait.lock]
        site = hang.state(wait.thread).site or wait.site
        rival = hang.state(behind.thread).site or behind.site
        edge = Edge(run.threads[wait.thread].name, _goal(run, behind, held), _goal(run, wait, wanted))
        placeless = held.kind in (Kind.GIL, Kind.IDLE)
        hold = None if placeless else hold_of(run, hang, behind)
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
        make_id(KIND, *sorted(identities)),
        KIND,
        "error",
        (", while ".join(clauses) if count == 2 else "; ".join(clauses[:4]) + "; …" * (count > 4)) + ".",
        cycle_advice(run, sides),
        tuple(lock.name for lock in locks),
        tuple(shown),
        hang.time,
        (hang.snapshot.process,),
        tuple(edges),
        tuple(_notes(run, hang)),
        lock_ids=tuple(lock.id for lock in locks),
    )


def _single(run: Run, hang: Hang) -> Finding:
    wait = hang.waits[0]
    lock, waiter = run.locks[wait.lock], run.threads[wait.thread].name
    name, site = lock_name(lock), hang.state(wait.thread).site or wait.site
    hold = hold_of(run, hang, wait)
    shown = [evidence(run, wait.thread, f"waits for {name}", site, wait.since or hang.time)]
    release = "Release it on every path out of the code that takes it, with a `with` block or a scope guard."
    if hang.shape == Shape.CYCLE:
        summary = f"{waiter} waits for {name}, which it holds itself."
        advice = f"Let go of {name} before {place(run, site)} takes it again, or make it " + (
            "a threading.RLock." if lock.kind == Kind.PY_LOCK else "recursive."
        )
        if lock.kind in GUARDS:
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
        make_id(KIND, lock_identity(run, lock, site)),
        KIND,
        "error",
        summary,
        advice,
        (lock.name,),
        tuple(shown),
        hang.time,
        (hang.snapshot.process,),
        (Edge(waiter, name, name),) if hang.shape == Shape.CYCLE else (),
        tuple(_notes(run, hang)),
        lock_ids=(lock.id,),
    )


def _notes(run: Run, hang: Hang) -> Iterator[str]:
    if inferred := [lock_name(run.locks[wait.lock]) for wait in hang.waits if wait.inferred]:
        yield f"Who holds {listed(inferred)} is inferred from the stacks: such locks don't record it."
    stuck = {wait.thread for wait in hang.waits}
    locks = {wait.lock for wait in hang.waits if not is_join(run, wait)}
    waits, behind = blocked(run, hang.snapshot), []
    while more := [t for t, w in waits.items() if t not in stuck and (w.holder in stuck or w.lock in locks)]:
        stuck.update(more)
        behind += more
    if behind:
        names = listed(run.threads[thread].name for thread in behind)
        yield f"It also blocks {counted(len(behind), 'more thread')}: {names}."
