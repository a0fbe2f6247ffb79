"""Words a deadlock that has more than locks with known holders: a pipe, a future, a child or the like."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ....tracefile.kinds import Kind
from ....tracefile.resources import Resource
from ... import stacks
from ...model import Run
from ...words import listed
from ..describe import evidence
from ..finding import Edge, Evidence, Finding, make_id
from .graph import Link, Node, members
from .hangs import Hang, Shape, Step
from .links import NATIVE, is_join, libraries, waiting_libraries
from .lock_deadlocks import Holds
from .wording import clause, doing, function_of, goal, identity, shown, who

_MAX_CLAUSES = 4
_HELD = (Resource.FILE_LOCK, Resource.SHARED_LOCK)
# Such a frame is outermost where the function that took the lock was inlined into a binding's trampoline.
_LOCK_METHOD = re.compile(r"(?i)(mutex|lock|cond_?var|once)\w*(<.*>)?>?::")
_RELEASE_GIL = "(Py_BEGIN_ALLOW_THREADS, pybind11's gil_scoped_release, or PyO3's Python::detach)"
# By the resource of a wait on the cycle, the first that applies. {} is the user's function with that wait.
_ADVICE = {
    Resource.EVENT_LOOP: "{} blocks the thread that runs the loop. Await the coroutine there, or start it "
    "with create_task. Wait for a result only from another thread, as with asyncio.to_thread.",
    Resource.FILE_LOCK: "Take these file locks in one order in every process, and each only once. Start "
    "with {}.",
    Resource.FUTURE: "Don't wait in {} for a task of the pool that runs it. Give the inner tasks a pool of "
    "their own, or call them directly.",
    Resource.QUEUE_ROOM: "Nothing takes items from this queue any more. See why its consumer stopped, and "
    "give the put in {} a timeout.",
    Resource.QUEUE_DONE: "Call task_done once for each item, also after an exception, and don't let the "
    "workers wait for {}.",
    Resource.WORLD_STOP: "A thread that blocks in native code must first detach from the interpreter "
    f"{_RELEASE_GIL}, or the world can't be stopped for {{}}.",
}


def describe(run: Run, hang: Hang, holds: Holds, kind: str) -> Finding:
    steps, hidden = _told(run, hang)
    clauses, edges = [], []
    sides: list[Evidence] = []
    for side, (behind, step) in enumerate(steps):
        node, held = step.node, goal(run, behind.link)
        is_holder = hang.shape == Shape.CYCLE and behind is not step and _is_held(run, behind.link)
        if is_holder and behind.link.wait and (hold := holds.hold_of(hang, behind.link.wait)):
            sides.append(evidence(run, node.thread.id, f"took {held}", hold.site, hold.since, side))
        action = f"holds {held} and " * is_holder + doing(run, node, step.link)
        if not is_holder and _is_inside_library(behind, node):
            action = f"is inside that library too and {action}"
        sides.append(shown(run, node, action, side))
        clauses.append(clause(run, node, action))
        edges.append(Edge(node.thread.name, held, goal(run, step.link)))
    if len(clauses) == 1:
        summary = f"{clauses[0]}{_why_alone(hang)}"
    elif len(clauses) == 2:
        summary = ", while ".join(clauses)
    else:
        summary = "; ".join(clauses[:_MAX_CLAUSES]) + "; …" * (len(clauses) > _MAX_CLAUSES)
    waits = [s.link.wait for s in hang.steps if s.link.wait and not is_join(run, s.link.wait)]
    waits += [s.node.state.waits_for for s in hang.steps if s.link.need and s.node.state.waits_for]
    locks = [run.locks[wait.lock] for wait in waits if run.locks[wait.lock].kind != Kind.IDLE]
    named = [s.link.need.name for s in hang.steps if s.link.need and s.link.need.resource in _HELD]
    return Finding(
        id=make_id(kind, *sorted({identity(step.node) for _, step in steps})),
        kind=kind,
        severity="error",
        summary=f"{summary}.",
        advice=_advice(run, hang),
        locks=(*(lock.name for lock in locks), *named),
        evidence=tuple(sides),
        time=hang.time,
        processes=tuple(dict.fromkeys(node.process.id for node in hang.nodes)),
        cycle=tuple(edges) if hang.shape == Shape.CYCLE else (),
        notes=tuple(_notes(run, hang, hidden)),
        lock_ids=tuple(lock.id for lock in locks),
    )


def _told(run: Run, hang: Hang) -> tuple[list[tuple[Step, Step]], list[Step]]:
    """Returns the steps to tell, each after the one that waits for it, and the idle go-betweens left out."""
    pairs = [(hang.steps[index - 1], step) for index, step in enumerate(hang.steps)]
    has_debt = any(step.link.owed for step in hang.steps)
    hidden = [
        step
        for behind, step in pairs
        if step.node.idle
        and has_debt
        and len(pairs) > 2
        and (not behind.link.owed or _is_result(behind.link))
    ]
    told = [pair for pair in pairs if pair[1] not in hidden]
    # A lock's holder comes first. Otherwise the parent does, since that is the process that the user started.
    first = max(
        told, key=lambda pair: (_is_held(run, pair[0].link), -pair[1].node.process.id, pair[1].node.is_main)
    )
    return told[told.index(first) :] + told[: told.index(first)], hidden


def _is_inside_library(waiter: Step, node: Node) -> bool:
    """Returns whether a thread is the likely other side of a native wait, by being in its library."""
    is_native = waiter.link.need is not None and waiter.link.need.resource in NATIVE
    return (
        is_native
        and node is not waiter.node
        and bool(waiting_libraries(waiter.node) & libraries(node.frames))
    )


def _is_result(link: Link) -> bool:
    return link.need is not None and link.need.resource == Resource.FUTURE


def _is_held(run: Run, link: Link) -> bool:
    """Returns whether the link is for a lock that the next thread is known to hold."""
    if link.wait:
        return not link.open and not is_join(run, link.wait)
    return link.need is not None and link.need.resource in _HELD


def _why_alone(hang: Hang) -> str:
    """Completes the sentence of a hang that has one thread."""
    node, link = hang.steps[0].node, hang.steps[0].link
    if _was_ended_at_exit(hang):
        return ". The interpreter is exiting, and has ended the thread that had to release it"
    if hang.shape == Shape.GONE:
        return (
            ", whose holder is gone"
            if link.need and link.need.resource in _HELD
            else ". Nobody can give that"
        )
    if hang.shape != Shape.CYCLE:
        return ". The process has no other thread that could end that wait"
    if link.need and link.need.resource in NATIVE:
        names = listed(sorted(waiting_libraries(node)))
        return f". It does so in a callback from {names}, which can't go on until that callback returns"
    if any(other is not node for other in members(link.releasers)):
        return ". Every thread that could end that wait is stuck too"
    return ". Only this very thread could end that wait"


def _was_ended_at_exit(hang: Hang) -> bool:
    return hang.shape in (Shape.GONE, Shape.PARKED) and hang.snapshot.finalizing


def _notes(run: Run, hang: Hang, hidden: Sequence[Step]) -> Iterator[str]:
    if hidden:
        yield f"The cycle also passes through idle threads: {listed(who(run, step.node) for step in hidden)}."
    for link in (step.link for step in hang.steps if _is_result(step.link) and not step.link.open):
        workers = list(members(link.releasers))
        if all(any(map(_is_result, worker.links)) for worker in workers):
            names = listed(who(run, worker) for worker in workers)
            yield f"Every worker of that pool waits for a result, so none is left to run a task: {names}."
            return


def _advice(run: Run, hang: Hang) -> str:
    steps = hang.steps
    if _was_ended_at_exit(hang):
        return "Stop and join every daemon thread before the program ends, as from an atexit handler."
    if hang.shape != Shape.CYCLE:
        return (
            f"Nothing that runs can end the wait in {function_of(steps[0].node)}. Release a lock on every "
            "path out of the code that takes it, don't take it twice, and don't kill a process that may "
            "hold it."
        )
    for index, step in enumerate(steps):
        behind = steps[index - 1]
        if behind.link.wait and behind is not step and _is_held(run, behind.link):
            if run.locks[behind.link.wait.lock].kind == Kind.GIL:
                return _gil_advice(step)
            if not _is_held(run, step.link):
                return (
                    f"Don't hold {goal(run, behind.link)} while {function_of(step.node)} waits for "
                    f"{goal(run, step.link)}. Do that after the lock is released: for an import lock, in a "
                    "function that is called once the module has been imported."
                    if "import lock" in goal(run, behind.link)
                    else f"Release {goal(run, behind.link)} before {function_of(step.node)} waits for "
                    f"{goal(run, step.link)}, since {function_of(behind.node)} needs that lock first."
                )
    by_resource = {step.link.need.resource: index for index, step in enumerate(steps) if step.link.need}
    for resource in (Resource.PIPE_ROOM, Resource.SOCKET_ROOM):
        if resource in by_resource:
            reader = steps[(by_resource[resource] + 1) % len(steps)]
            return (
                f"Read what is written before {function_of(reader.node)} waits for {goal(run, reader.link)}, "
                "or read it in another thread. Empty a multiprocessing queue before joining its writer, and "
                "use communicate() for a subprocess's pipes."
            )
    for resource, advice in _ADVICE.items():
        if resource in by_resource:
            return advice.format(function_of(steps[by_resource[resource]].node))
    if len(steps) == 1 and steps[0].link.owed and by_resource.keys() & set(NATIVE):
        return (
            f"Don't call into the library from its own callback and wait, as {function_of(steps[0].node)} "
            "does. Hand that call to another thread, and return."
        )
    places = listed(dict.fromkeys(function_of(step.node) for step in steps if step.node.runs_python))
    return (
        f"Each side waits for the other to act first. Before the wait in {places}, send what the other side "
        "needs, flush it, or close your end of its input. A timeout turns such a hang into an error."
    )


def _gil_advice(holder: Step) -> str:
    called = stacks.callee(holder.node.frames)
    native = "The native code "
    if called and not stacks.is_trampoline(called) and not _LOCK_METHOD.search(called.function):
        native = f"{stacks.function(called)} "
    elif (caller := stacks.python_caller(holder.node.frames)) and (names := waiting_libraries(holder.node)):
        native += f"in {listed(sorted(names))} that {stacks.label(caller)} calls "
    return (
        f"{native}must release the GIL before it waits {_RELEASE_GIL}. If that code isn't yours, keep "
        f"the call in {function_of(holder.node)} from overlapping other calls into it with one "
        "threading.Lock, or give each thread its own object."
    )
