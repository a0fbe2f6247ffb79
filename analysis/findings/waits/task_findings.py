"""Finds the deadlocks and the stalls among asyncio's tasks. tracefile/task_graph.py says which are stuck."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import replace

from ....tracefile.records import Frame, TaskState
from ....tracefile.resources import Resource
from ....tracefile.task_graph import Cycle, find_cycles
from ... import stacks
from ...model import Run
from ...words import counted, duration, listed
from ..finding import Edge, Finding, make_id
from .tasks import TaskWords, bare_names, final_snapshots, is_held, task_names

_MAX_CLAUSES = 4
_MAX_CHAIN = 32
_HOLDER_IS_INFERRED = "Who holds a lock is inferred from the tasks' code: an asyncio.Lock doesn't record it."


def deadlocks(run: Run, kind: str) -> Iterator[Finding]:
    """Yields a finding for each cycle of tasks that was still there at the end."""
    for snapshot in final_snapshots(run):
        words = TaskWords(run, snapshot)
        for cycle in find_cycles(snapshot.tasks):
            yield _deadlock(words, cycle, kind)


def _deadlock(words: TaskWords, cycle: Cycle, kind: str) -> Finding:
    first = min(
        cycle.tasks, key=lambda task: (is_held(task), len(task.names[0]) if task.names else 0, task.names)
    )
    at = cycle.tasks.index(first)
    tasks = cycle.tasks[at:] + cycle.tasks[:at]
    steps = list(zip(tasks, [*tasks[1:], first], strict=True))
    actions = [words.doing(task, None if task.any_releaser else [following]) for task, following in steps]
    clauses = [words.clause(task, action) for task, action in zip(tasks, actions, strict=True)]
    summary = (", while " if len(clauses) == 2 else "; ").join(clauses[:_MAX_CLAUSES])
    summary += "; …" * (len(clauses) > _MAX_CLAUSES)
    goals = [
        task.on if is_held(task) else f"the end of {task_names([following])}" for task, following in steps
    ]
    notes = list(_certainty(tasks, words.snapshot.cancellers))
    snapshot = words.snapshot
    is_proven = not (snapshot.cancellers or any(task.inferred for task in tasks))
    is_alone = not snapshot.cancellers and len(tasks) + len(cycle.victims) == len(snapshot.tasks)
    if cycle.victims:
        count = counted(sum(task.count for task in cycle.victims), "more task")
        notes.append(f"It also blocks {count}: {bare_names(cycle.victims)}.")
    return Finding(
        id=make_id(kind, *sorted({words.identity(task) for task in tasks})),
        kind=kind,
        severity="error",
        summary=f"{summary[0].upper()}{summary[1:]}.",
        advice=_advice(words, tasks),
        locks=tuple(task.on for task in tasks if is_held(task)),
        evidence=tuple(words.evidence(task, actions[side], side) for side, task in enumerate(tasks)),
        time=words.since(tasks),
        processes=(words.snapshot.process,),
        cycle=tuple(Edge(task_names([task]), goals[at - 1], goals[at]) for at, task in enumerate(tasks)),
        notes=tuple(notes),
        job_state="hung",
        proven=is_proven,
        doubtful_for_ns=None if is_proven or is_alone else min(task.still_ns for task in tasks),
    )


def _certainty(tasks: Sequence[TaskState], cancellers: Sequence[Frame]) -> Iterator[str]:
    inferred = [task for task in tasks if task.inferred]
    if cancellers:
        names = listed(map(stacks.label, cancellers), 3)
        yield (
            f"This is not proven: cancelling one of these tasks would end it, and code that can still run "
            f"has a call of `cancel`: {names}."
        )
    elif not inferred:
        moved = "was ready to run" if tasks[0].frozen else "moved between two readings"
        yield (
            "This is proven: who can end each wait was read from the tasks, no wait has a timeout, and none "
            f"of these tasks {moved}. It lasts until one of them is cancelled."
        )
    if any(task.resource is Resource.TASK_LOCK for task in inferred):
        yield _HOLDER_IS_INFERRED
    if any(task.resource is Resource.TASK for task in inferred):
        yield "Which tasks an `async with` block waits for is inferred: its manager has them in a set."
    if any(task.resource is Resource.SLOT for task in inferred):
        yield "That no other task has a slot is inferred: a Semaphore doesn't record who has them."


def _advice(words: TaskWords, tasks: Sequence[TaskState]) -> str:
    wanting = [task for task in tasks if is_held(task)]
    places = listed(dict.fromkeys(map(words.place, wanting or tasks)))
    if not wanting:
        return (
            f"Don't let tasks await each other, as in {places}. Await them all from the task that made them."
        )
    if all(task.resource is Resource.SLOT for task in wanting) and len(wanting) == 1:
        return (
            f"Don't keep a slot while {places} needs another of the same semaphore. Give it back first, "
            "or use a second semaphore for the inner work. More slots only make the hang rarer."
        )
    if len(tasks) == 1:
        return (
            f"An asyncio.Lock can't be taken twice, even by one task. Take it in the outer function, and "
            f"have that call a version of {places} that doesn't lock."
        )
    if len(wanting) == 1:
        holder = tasks[(tasks.index(wanting[0]) + 1) % len(tasks)]
        return f"Release the lock before {words.place(holder)} awaits other tasks, since {places} needs it."
    return f"Take these locks in one order everywhere. Start with {places}."


def stalls(run: Run, kind: str, stall_ns: int, explained: Set[int]) -> Iterator[Finding]:
    """Yields a finding for each place where a task waited long for a lock or a slot.

    The tasks of the `explained` threads are left out, since another finding says why those don't go on.
    """
    longest: dict[Hashable, tuple[TaskWords, list[TaskState]]] = {}
    for snapshot in run.task_snapshots:
        words = TaskWords(run, snapshot)
        for task in snapshot.tasks:
            if (
                is_held(task)
                and task.waited_ns >= stall_ns
                and not task.for_work
                and task.thread not in explained
            ):
                chain = _chain(words, task)
                key = snapshot.process, _cause(words, chain)
                if key not in longest or task.waited_ns > longest[key][1][0].waited_ns:
                    longest[key] = words, chain
    for words, chain in longest.values():
        yield _stall(words, chain, kind, ended=_has_ended(run, words, chain[0]))


def _has_ended(run: Run, words: TaskWords, task: TaskState) -> bool:
    """Returns whether a task was later seen past its wait, before its job was told to end."""
    process, time = run.processes[words.snapshot.process], words.snapshot.time
    until = run.duration_ns if process.told_to_end is None else process.told_to_end
    return process.own_exit == 0 or any(
        not any(other.site == task.site and other.waited_ns >= task.waited_ns for other in later.tasks)
        for later in run.task_snapshots
        if later.process == process.id and time < later.time < until
    )


def _chain(words: TaskWords, task: TaskState) -> list[TaskState]:
    """Returns a task, the one that it waits for, and so on."""
    chain = [task]
    while len(chain) < _MAX_CHAIN and (others := [t for t in words.releasers(chain[-1]) if t not in chain]):
        chain.append(max(others, key=lambda other: (other.count, other.still_ns)))
    return chain


def _cause(words: TaskWords, chain: Sequence[TaskState]) -> str:
    """Returns the identity of the last wait for a lock in a chain. Its holder may move meanwhile."""
    return words.identity(next(task for task in reversed(chain) if is_held(task)))


def _stall(words: TaskWords, chain: Sequence[TaskState], kind: str, *, ended: bool) -> Finding:
    told = [*chain[:-1][: _MAX_CLAUSES - 1], chain[-1]]
    others = told[0].count - 1  # the time is the first one's
    told[0] = replace(told[0], names=told[0].names[:1], count=1)
    head, holder = told[0], told[1] if len(told) > 1 else None
    clauses = [words.clause(task, words.doing(task)) for task in told]
    notes = []
    if holder and head.inferred and head.resource is Resource.TASK_LOCK:
        notes.append(_HOLDER_IS_INFERRED)
    if others:
        notes.append(f"{counted(others, 'more task waits', 'more tasks wait')} there.")
    if holder and any(task in chain for task in words.releasers(chain[-1])):
        advice = (
            f"These tasks wait for each other. Don't keep a lock or a slot while {words.place(chain[-1])} "
            "waits for another, or take them in one order everywhere."
        )
    elif holder:
        advice = (
            f"See why {words.place(told[-1])} takes so long, and give it a timeout. If you can, release what "
            f"{words.place(head)} needs before that await."
        )
    elif words.releasers(head):
        advice = f"Don't keep in {words.place(head)} what the same task is to wait for. Release it first."
    else:
        advice = (
            f"Find who took what {words.place(head)} waits for. It may never have been released: take it "
            "with `async with`, which releases it on every path."
        )
    return Finding(
        id=make_id(kind, _cause(words, chain)),
        kind=kind,
        severity="warning",
        summary=f"For at least {duration(head.waited_ns)}, {'; behind it, '.join(clauses)}.",
        advice=advice,
        locks=tuple(task.on for task in told if is_held(task)),
        evidence=tuple(
            words.evidence(task, words.doing(task), side) for side, task in enumerate(reversed(told))
        ),
        time=max(0, words.snapshot.time - head.waited_ns),
        processes=(words.snapshot.process,),
        notes=(*notes, *["The wait ended later."] * ended),
        job_state="stalled",
        cost_ns=head.waited_ns,
    )
