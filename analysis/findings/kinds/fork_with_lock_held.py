"""fork-with-lock-held: only the forking thread lives on in the child, so others' locks stay locked there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ....tracefile.events import ADDRESS_MASK, Flag, Type
from ....tracefile.kinds import Kind
from ... import stacks
from ...model import Held, RareEvent, Run, RunThreadState, Waiting
from ...naming import lock_phrase
from ..describe import evidence, lock_identity
from ..detector import Context, Detector
from ..finding import Evidence, Finding, Severity, make_id
from ..waits.hangs import Hang, Shape

KIND = "fork-with-lock-held"
_ADVICE = (
    'Start the child without fork (subprocess, or multiprocessing\'s "spawn" or "forkserver"), or fork '
    "before other threads start. If the lock is yours, take it around the fork with os.register_at_fork or "
    "pthread_atfork."
)
# The standard library's own hooks make these anew in every child.
_RENEWED_BY_STDLIB = {"threading._active_limbo_lock", "threading._shutdown_locks_lock", "Handler.lock"}


def _explains(run: Run, hang: Hang, forked: set[int]) -> bool:
    """Returns whether the hang is a forked child's wait for a lock that came with its parent's memory.

    `forked` are the processes whose fork was seen.
    """
    child = run.processes[hang.snapshot.process]
    if child.parent is None or not hang.waits or hang.shape not in (Shape.GONE, Shape.ALONE):
        return False
    wait = hang.waits[0]
    if wait.holder is not None and run.threads[wait.holder].process == child.id:
        return False
    parent = run.processes[child.parent]
    # An older dump doesn't say whether it forked. A child that has not execed still has its parent's name.
    return parent.pid != child.pid and (
        hang.snapshot.forked or child.id in forked or parent.name == child.name
    )


def find(run: Run, context: Context) -> Iterator[Finding]:
    forked = {child for event in run.rare_events for child in event.children}
    hangs = context.claim_hangs(lambda hang: _explains(run, hang, forked))
    stuck = {_address(run, h.waits[0].lock): (h.waits[0], h.site(h.waits[0].thread)) for h in hangs}
    waits = [*_waits_of_the_killed(run), *(w for w in run.open_waits if not w.timed and not w.idle)]
    waiting = {_address(run, wait.lock): (wait, wait.site) for wait in waits} | stuck
    renewed = {_address(run, m.lock) for m in run.rare_events if m.type == Type.REINIT and m.lock is not None}
    renewed_by_hooks = {(run.processes[child].parent, address) for child, address in renewed}
    forks: dict[int, RareEvent] = {}
    for event in run.rare_events:
        if event.type != Type.FORK or event.flags & Flag.VFORK:
            continue
        forks |= dict.fromkeys(event.children, event)
        for held in event.others:
            if run.locks[held.lock].signal or run.locks[held.lock].kind == Kind.GIL:
                continue
            places = [(child, _address(run, held.lock)[1]) for child in event.children]
            exposed = [place for place in places if place not in renewed]
            victims = [waiting[place] for place in exposed if place in waiting]
            for place in exposed:
                stuck.pop(place, None)
            harmless = bool(places) and all(run.processes[child].execed for child, _ in exposed)
            # A child may end before it can be read, but a parent's hooks run in each.
            harmless |= (run.locks[held.lock].process, _address(run, held.lock)[1]) in renewed_by_hooks
            harmless |= _is_renewed_by_stdlib(run, held)
            yield _seen(run, event, held, victims[0] if victims else None, harmless=harmless)
    unexplained = defaultdict(list)
    for (child, _), victim in stuck.items():
        unexplained[child].append(victim)
    for child, victims in unexplained.items():
        yield _unseen(run, forks.get(child), *victims[0])


def _is_renewed_by_stdlib(run: Run, held: Held) -> bool:
    site = run.sites[held.site]
    return site.variable in _RENEWED_BY_STDLIB and any(
        map(stacks.in_stdlib, [f for f in site.frames if f.python][:1])
    )


def _waits_of_the_killed(run: Run) -> Iterator[Waiting]:
    """Yields the waits of killed processes for locks that no other thread of theirs ever used.

    The signal that ends a hung child also ends its wait, so that wait is not among the open ones.
    """
    for row in run.blame:
        lock = run.locks[row.lock]
        killed = (run.processes[lock.process].own_exit or 0) < 0
        if killed and row.holder is None and not lock.several_threads and not lock.signal:
            yield Waiting(row.waiter, lock.id, lock.site)


def _address(run: Run, lock: int) -> tuple[int, int]:
    """Returns the lock's process and bare address. A forked child has its copy at the same address."""
    return run.locks[lock].process, run.locks[lock].key & ADDRESS_MASK


def _seen(
    run: Run, fork: RareEvent, held: Held, victim: tuple[Waiting, int] | None, *, harmless: bool
) -> Finding:
    """Returns the finding for a hold that was seen at the fork. `victim` is the child's wait and its site."""
    lock = run.locks[held.lock]
    name = lock_phrase(lock)
    summary = f"{run.threads[fork.thread].name} forked while {run.threads[held.thread].name} held {name}"
    shown = [
        evidence(run, held.thread, f"took {name}", held.site, held.since),
        evidence(run, fork.thread, "forked meanwhile", fork.site, fork.time, 1),
    ]
    severity: Severity
    if victim:
        severity, ending = (
            "error",
            f"and the child (pid {run.process_of(victim[0].thread).pid}) waits for it in vain",
        )
        shown.append(_child(run, *victim))
    elif harmless:
        severity, ending = "info", "but the child made that lock anew or called exec"
    else:
        severity, ending = "warning", "so the child hangs if it ever takes that lock"
    return Finding(
        id=make_id(KIND, lock_identity(run, lock, held.site)),
        kind=KIND,
        severity=severity,
        job_state="hung" if victim else None,
        summary=f"{summary}, {ending}.",
        advice=_ADVICE,
        locks=(lock.name,),
        evidence=tuple(shown),
        time=fork.time,
        processes=(lock.process,),
        count=fork.count,
        lock_ids=(lock.id, victim[0].lock) if victim else (lock.id,),
    )


def _unseen(run: Run, fork: RareEvent | None, wait: Waiting, site: int) -> Finding:
    """Returns the finding for a child's hang where the parent's hold was not seen."""
    lock, child = run.locks[wait.lock], run.process_of(wait.thread)
    shown = [evidence(run, fork.thread, "forked", fork.site, fork.time, 1)] if fork else []
    note = "The hold itself was not seen. Most likely another thread of the parent had the lock at the fork."
    if suspect := _suspect(run, wait, site):
        role = "is in the same function in the parent, so it may have been the holder"
        shown.append(evidence(run, suspect.thread, role, suspect.site))
    for thread in run.threads:
        if (thread.process, thread.ns_tid) == (child.parent, wait.holder_tid):
            note = f"The lock names the parent's thread {thread.name} as its holder."
    return Finding(
        id=make_id(KIND, lock_identity(run, lock, site)),
        kind=KIND,
        severity="error",
        job_state="hung",
        summary=f"The forked child (pid {child.pid}) waits for {lock_phrase(lock)}, "
        "which nothing there can release.",
        advice=_ADVICE,
        locks=(lock.name,),
        evidence=(*shown, _child(run, wait, site)),
        time=fork.time if fork else wait.since,
        processes=(child.id,),
        notes=(note,),
        lock_ids=(lock.id,),
    )


def _suspect(run: Run, wait: Waiting, site: int) -> RunThreadState | None:
    """Returns the one thread of the parent that is still inside the C function in which the child waits."""
    parent = run.process_of(wait.thread).parent
    last = next((snapshot for snapshot in reversed(run.snapshots) if snapshot.process == parent), None)
    called = stacks.callee(run.sites[site].frames)
    if last is None or called is None or run.locks[wait.lock].kind.traits.threading_object:
        return None
    inside = [
        state
        for state in last.threads
        if state.state != "idle" and any(f.function == called.function for f in run.sites[state.site].frames)
    ]
    return inside[0] if len(inside) == 1 else None


def _child(run: Run, wait: Waiting, site: int) -> Evidence:
    return evidence(run, wait.thread, "waits for it in the child", site or wait.site, wait.since, 2)


DETECTOR = Detector(kind=KIND, find=find, explains=("deadlock", "teardown-gil-use"), means_hang=True)
