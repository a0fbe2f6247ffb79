"""Words a deadlock whose waits are all joins, or for locks with known holders."""

from __future__ import annotations

from collections.abc import Iterable

from ....tracefile.kinds import Kind
from ... import stacks
from ...model import Held, Lock, Run, Waiting
from ...naming import lock_phrase
from ..describe import (
    cycle_advice,
    evidence,
    holder_name,
    lock_identity,
    numbered_locks,
    place,
    thread_names,
)
from ..finding import Edge, Evidence, Finding, make_id
from .hangs import Hang, Shape
from .links import is_join


class Holds:
    """Finds where the holder of a lock took it, if that was seen."""

    def __init__(self, run: Run) -> None:
        self._open = _by_holder(run.open_holds)

    def hold_of(self, hang: Hang, wait: Waiting) -> Held | None:
        holder = hang.graph.by_thread.get(-1 if wait.holder is None else wait.holder)
        key = wait.holder, wait.lock
        return _by_holder(holder.state.holds if holder else ()).get(key) or self._open.get(key)


def _by_holder(holds: Iterable[Held]) -> dict[tuple[int | None, int], Held]:
    return {(hold.thread, hold.lock): hold for hold in reversed(list(holds)) if hold.site}


def describe(run: Run, hang: Hang, holds: Holds, kind: str) -> Finding:
    is_cycle = hang.shape == Shape.CYCLE and (len(hang.waits) > 1 or is_join(run, hang.waits[0]))
    return _cycle(run, hang, holds, kind) if is_cycle else _single(run, hang, holds, kind)


def _goal(run: Run, wait: Waiting, lock: Lock) -> str:
    return f"the end of {holder_name(run, wait)}" if is_join(run, wait) else lock_phrase(lock)


def _cycle(run: Run, hang: Hang, holds: Holds, kind: str) -> Finding:
    count = len(hang.waits)
    # The GIL's holder comes first, as in an inversion.
    oldest = min(range(count), key=lambda index: hang.waits[index].thread)
    first = next((i + 1 for i, w in enumerate(hang.waits) if run.locks[w.lock].kind == Kind.GIL), oldest)
    waits = [hang.waits[(first + i) % count] for i in range(count)]
    who = thread_names(run, [wait.thread for wait in waits])
    apart = numbered_locks(run, [waits[side - 1].lock for side in range(count)])
    edges, sides, identities, clauses = [], [], [], []
    shown: list[Evidence] = []
    for side, wait in enumerate(waits):
        behind = waits[side - 1]
        held, wanted = apart[behind.lock], apart[wait.lock]
        site = hang.site(wait.thread)
        rival = hang.site(behind.thread)
        edge = Edge(run.threads[wait.thread].name, _goal(run, behind, held), _goal(run, wait, wanted))
        placeless = held.kind in (Kind.GIL, Kind.IDLE)
        hold = None if placeless else holds.hold_of(hang, behind)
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
        id=make_id(kind, *sorted(identities)),
        kind=kind,
        severity="error",
        summary=(", while ".join(clauses) if count == 2 else "; ".join(clauses[:4]) + "; …" * (count > 4))
        + ".",
        advice=cycle_advice(run, sides),
        locks=tuple(lock.name for lock in locks),
        evidence=tuple(shown),
        time=hang.time,
        processes=(hang.snapshot.process,),
        cycle=tuple(edges),
        lock_ids=tuple(lock.id for lock in locks),
    )


def _single(run: Run, hang: Hang, holds: Holds, kind: str) -> Finding:
    wait = hang.waits[0]
    lock, waiter = run.locks[wait.lock], run.threads[wait.thread].name
    name, site = lock_phrase(lock), hang.site(wait.thread)
    hold = holds.hold_of(hang, wait)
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
        id=make_id(kind, lock_identity(run, lock, site)),
        kind=kind,
        severity="error",
        summary=summary,
        advice=advice,
        locks=(lock.name,),
        evidence=tuple(shown),
        time=hang.time,
        processes=(hang.snapshot.process,),
        cycle=(Edge(waiter, name, name),) if hang.shape == Shape.CYCLE else (),
        lock_ids=(lock.id,),
    )
