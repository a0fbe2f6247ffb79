"""teardown-gil-use: a thread used the GIL after finalization had begun.

Healthy programs end daemon threads that way at every exit, so it is an error only where harm can follow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from ....tracefile.events import Flag, Teardown, Type
from ....tracefile.records import Frame, Owner
from ... import stacks
from ...model import RareEvent, Run, Waiting
from ...naming import lock_phrase
from ..crashes import Crash, crash_evidence, given_up
from ..describe import evidence, holder_name, lock_identity
from ..detector import Context, Detector
from ..finding import Finding, Severity, make_id
from ..waits.graph import Node
from ..waits.hangs import Hang, Shape

KIND = "teardown-gil-use"
_CRASHED = 0  # in place of a Teardown
_WHAT_THREAD_DID: dict[int, str] = {
    _CRASHED: "called into Python",
    Teardown.ENSURE: "called PyGILState_Ensure",
    Teardown.RELEASE: "called PyGILState_Release",
}
_WHAT_PYTHON_DID: dict[int, str] = {
    Teardown.ENDED: "ended it with pthread_exit",
    Teardown.PARKED: "parked it for good",
}
_PYTHON_THREAD_ADVICE = (
    "Stop and join this thread before the interpreter exits: don't make it a daemon, or signal and join it "
    "from an atexit handler, which runs before finalization."
)
_NATIVE_THREAD_ADVICE = (
    "Stop and join this native thread from a handler registered with Python's atexit module, which runs "
    "before finalization. A static destructor or Py_AtExit is too late, and checking Py_IsFinalizing first "
    "still races."
)


def _explains(hang: Hang) -> bool:
    """Returns whether the wait is for a thread that finalization has parked or ended."""
    ended = hang.shape in (Shape.GONE, Shape.ALONE) and hang.snapshot.finalizing
    return hang.steps[0].link.wait is not None and (hang.shape == Shape.PARKED or ended)


def _crashes_by_cause(
    run: Run, uses: dict[int, list[RareEvent]], crashes: Sequence[Crash]
) -> dict[int, Crash]:
    """Returns the crashes that have a thread to blame, by that thread."""
    by_process: dict[int, dict[int, list[RareEvent]]] = defaultdict(dict)
    for thread, events in uses.items():
        by_process[run.threads[thread].process][thread] = events
    blamed = ((_blamed(run, by_process[crash.process], crash), crash) for crash in crashes)
    return {thread: crash for thread, crash in blamed if thread is not None}


def find(run: Run, context: Context) -> Iterator[Finding]:
    hangs = context.claim_hangs(_explains)
    uses = _uses(run, context.crashes)
    crashed = _crashes_by_cause(run, uses, context.crashes)
    explained = {crash.process for crash in crashed.values()}
    context.claim_crashes(lambda crash: crash.process in explained)
    waits = [_wait_of(hang) for hang in hangs] + [w for w in run.open_waits if not w.timed and not w.idle]
    # Another daemon thread that waits behind it harms nobody: the process exits all the same.
    waits = [wait for wait in waits if _holds_up_exit(run, wait)]
    by_lock: dict[int, list[int]] = defaultdict(list)
    by_holder: dict[int | None, list[int]] = defaultdict(list)
    for index, wait in enumerate(waits):
        by_lock[wait.lock].append(index)
        by_holder[wait.holder].append(index)
    still_held = {hold.lock for hold in run.open_holds}
    mains = {node.process.id: node for graph in context.moments.last for node in graph.nodes if node.is_main}
    for thread, events in uses.items():
        held = {hold.lock for event in events for hold in event.held} & still_held
        behind = sorted(chain(by_holder[thread], *(by_lock[lock] for lock in held)))
        victim = next((waits[index] for index in behind if waits[index].thread != thread), None)
        yield _use(run, events, victim, crashed.get(thread), mains.get(run.threads[thread].process))
    for hang in hangs:
        if _wait_of(hang).holder not in uses and _holds_up_exit(run, _wait_of(hang)):
            yield _unseen(run, hang)


def _uses(run: Run, crashes: Sequence[Crash]) -> dict[int, list[RareEvent]]:
    """Returns each thread's uses of the GIL during finalization."""
    uses = defaultdict(list)
    for event in run.rare_events:
        if event.type == Type.TEARDOWN:
            uses[event.thread].append(event)
    for crash in crashes:
        if (signal := crash.delivery) and signal.thread not in uses and _crashed_in_interpreter(run, signal):
            uses[signal.thread].append(replace(signal, type=Type.TEARDOWN, arg=_CRASHED))
    return uses


def _crashed_in_interpreter(run: Run, signal: RareEvent) -> bool:
    """Returns whether a thread crashed on its way to the GIL, after finalization had begun.

    That happens with pybind11, which makes a thread state itself before it asks for the GIL.
    """
    thread = run.threads[signal.thread]
    inner = next((frame for frame in run.sites[signal.site].frames if frame.owner != Owner.SYSTEM), None)
    if not inner or inner.owner != Owner.INTERPRETER or signal.flags & Flag.HOLDS_GIL:
        return False
    return thread.tid != run.processes[thread.process].pid and any(
        event.type == Type.FINALIZE and event.time <= signal.last
        for event in run.rare_events
        if run.threads[event.thread].process == thread.process
    )


def _holds_up_exit(run: Run, wait: Waiting) -> bool:
    thread, process = run.threads[wait.thread], run.process_of(wait.thread)
    return thread.tid == process.pid or wait.holds_gil or process.own_exit is None or process.own_exit < 0


def _cleanup(run: Run, events: Sequence[RareEvent]) -> Frame | None:
    """Returns a frame that has C++ or Rust code to run when pthread_exit unwinds it, if there is one."""
    frames = [
        f for event in events for f in run.sites[event.site].frames if f.cleanup and f.owner == Owner.PROGRAM
    ]
    return stacks.culprit(frames)


def _blamed(run: Run, uses: dict[int, list[RareEvent]], crash: Crash) -> int | None:
    """Returns the thread whose use of the GIL explains the crash, if there is evidence that one does.

    That is the thread that crashed, or the holder of a lock that it had waited for in vain. Or it is one that
    was unwound through the cleanup code of a library in which another thread then crashed.
    """
    before = [thread for thread, events in uses.items() if events[0].time <= crash.time]
    if (delivery := crash.delivery) is None or delivery.thread in before:
        return delivery.thread if delivery else None
    if crash.holder:
        return crash.holder.thread if crash.holder.thread in before else None
    if crash.gave_up and before:
        return _likely_holder(run, uses, before, crash.gave_up.lock)
    crashed_in = {frame.library for frame in run.sites[delivery.site].frames if not stacks.is_plumbing(frame)}
    unwound = (t for t in before if (frame := _cleanup(run, uses[t])) and frame.library in crashed_in)
    return max(unwound, key=lambda thread: uses[thread][-1].last, default=None)


def _likely_holder(run: Run, uses: dict[int, list[RareEvent]], ended: list[int], lock: int | None) -> int:
    """Returns the ended thread that had a lock whose holds were not seen: one that used it, or the first."""
    rows = [row for row in run.blame if row.lock == lock]
    users = {thread for row in rows for thread in (row.waiter, row.holder)}
    return min(ended, key=lambda thread: (thread not in users, uses[thread][0].time))


def _use(
    run: Run,
    events: Sequence[RareEvent],
    victim: Waiting | None,
    crash: Crash | None,
    main: Node | None,
) -> Finding:
    """Returns the finding for one thread's uses. `victim` is a wait for a lock that it held."""
    first = next((event for event in events if run.sites[event.site].frames), events[0])
    thread, frames = run.threads[first.thread], run.sites[first.site].frames
    fate = next((event.arg for event in events if event.arg in _WHAT_PYTHON_DID), 0)
    cleanup = _cleanup(run, events)
    stateless = any(event.flags & Flag.NO_THREAD_STATE for event in events)
    did = _WHAT_THREAD_DID.get(first.arg, "asked for the GIL")
    shown = [evidence(run, thread.id, f"{did} during finalization", first.site, first.time, also=[cleanup])]
    summary = f"{thread.name} {did} in {stacks.place(frames)} after finalization had begun"
    summary += f", so Python {_WHAT_PYTHON_DID[fate]}" if fate else ""
    notes = []
    severity: Severity = "error" if victim or crash or stateless or cleanup else "info"
    is_lost = severity == "info" and not frames
    if is_lost:
        severity = "warning"
        notes.append("Its stack was lost, so C++ or Rust frames, which can abort, can't be ruled out.")
    if cleanup and fate == Teardown.PARKED:
        # Nothing is unwound, so this harms only an older Python or a program that joins the thread.
        severity = "error" if victim or crash or stateless else "warning"
        notes.append(
            "Python before 3.13.8 ends such a thread instead, which can abort in its C++ or Rust frames."
        )
    elif cleanup and first.arg != _CRASHED:
        notes.append(
            f"Ending the thread unwinds {stacks.function(cleanup)}, which has C++ or Rust cleanup. That runs "
            "without the GIL, and aborts the process if it meets a destructor or a noexcept function."
        )
    if stateless:
        notes.append("The thread has no Python thread state, and making one this late can crash.")
    # The main thread has slept through the last snapshots, all of them after this use.
    exit_hangs = main and first.time < main.first_seen < main.snapshot.time and main.process.own_exit != 0
    if victim:
        name = lock_phrase(run.locks[victim.lock])
        summary += f", and {run.threads[victim.thread].name} waits for {name}, which it held"
        shown.append(evidence(run, victim.thread, f"waits for {name}", victim.site, victim.since, 1))
    elif severity != "info" and not crash and main and exit_hangs:
        summary += ", and the exit hangs"
        shown.append(evidence(run, main.thread.id, "is stuck in the exit", main.site, side=1))
        severity = "error"
    if crash and crash.gave_up and crash.gave_up.thread != thread.id:
        name, waiter = given_up(run, crash), run.threads[crash.gave_up.thread].name
        summary += f". {waiter} then waited in vain for {name}, which {thread.name} held, and aborted"
        shown += list(crash_evidence(run, crash, 2))[-2:-1]
        if not crash.holder:
            notes.append(f"That {thread.name} held that lock is inferred: its holds were not watched.")
    elif crash:
        summary += f", and the process died of {crash.signal}"
        shown += list(crash_evidence(run, crash, 2))[-1:] if first.arg != _CRASHED else []
    locks = [run.locks[victim.lock]] if victim else []
    return Finding(
        id=make_id(KIND, stacks.signature(frames), stacks.signature([f for f in frames if f.python])),
        kind=KIND,
        severity=severity,
        job_state="crashed" if crash else "hung" if victim or (exit_hangs and severity == "error") else None,
        summary=f"{summary}.",
        advice=_PYTHON_THREAD_ADVICE if any(map(stacks.in_threading, frames)) else _NATIVE_THREAD_ADVICE,
        locks=("GIL", *(lock.name for lock in locks)),
        evidence=tuple(shown),
        time=first.time,
        processes=(thread.process,),
        notes=tuple(notes),
        unrated="its stack was lost" * is_lost,
        also_kinds=("crash",) * bool(crash),
        lock_ids=tuple(lock.id for lock in locks),
    )


def _wait_of(hang: Hang) -> Waiting:
    wait = hang.steps[0].link.wait
    assert wait  # no other hang is claimed
    return wait


def _unseen(run: Run, hang: Hang) -> Finding:
    """Returns the finding for a hung exit that only snapshots show, as in a dump."""
    wait = _wait_of(hang)
    lock, site = run.locks[wait.lock], hang.site(wait.thread)
    holder = holder_name(run, wait)
    shown = [evidence(run, wait.thread, f"waits for {lock_phrase(lock)}", site, hang.time)]
    if hang.shape == Shape.PARKED and wait.holder is not None:
        shown.append(evidence(run, wait.holder, "holds it, and is parked", hang.site(wait.holder), side=1))
    return Finding(
        id=make_id(KIND, lock_identity(run, lock, site)),
        kind=KIND,
        severity="error",
        job_state="hung",
        summary=f"The exit hangs: {run.threads[wait.thread].name} waits for "
        f"{lock_phrase(lock)}, whose holder, {holder}, "
        f"{'was parked' if hang.shape == Shape.PARKED else 'has ended'} and can't "
        f"release it during finalization.",
        advice=_PYTHON_THREAD_ADVICE,
        locks=("GIL", lock.name),
        evidence=tuple(shown),
        time=hang.time,
        processes=(lock.process,),
        lock_ids=(lock.id,),
    )


DETECTOR = Detector(
    kind=KIND, find=find, explains=("deadlock", "crash", "lock-order-inversion"), means_hang=True
)
