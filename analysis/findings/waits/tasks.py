"""Puts asyncio's tasks, and what they wait for, into words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ....tracefile.records import Frame, TaskSnapshot, TaskState
from ....tracefile.resources import Resource
from ....tracefile.task_graph import find_cycles
from ... import stacks
from ...model import Run, RunProcess
from ...naming import process_phrase
from ...words import listed
from ..finding import Evidence

_MAX_NAMES = 3


def final_snapshots(run: Run) -> list[TaskSnapshot]:
    """Returns how each process's tasks were at the end. A deadlock outlasts the signal that ended it."""
    final: dict[int, TaskSnapshot] = {}
    for snapshot in run.task_snapshots:
        before, told = final.get(snapshot.process), run.processes[snapshot.process].told_to_end
        is_ending = before is not None and told is not None and snapshot.time >= told
        if not (is_ending and before and find_cycles(before.tasks)) or find_cycles(snapshot.tasks):
            final[snapshot.process] = snapshot
    return [
        snapshot for snapshot in final.values() if _shows_the_end(run.processes[snapshot.process], snapshot)
    ]


def _shows_the_end(process: RunProcess, last: TaskSnapshot) -> bool:
    """A process that ends by itself gets no last snapshot, so only a deadlock is known to have lasted."""
    if not process.ended or process.told_to_end is not None:
        return True
    return process.exit != 0 and not process.execed and bool(find_cycles(last.tasks))


def task_names(tasks: Sequence[TaskState]) -> str:
    """Names tasks as a sentence does: "task reader", or "Task-2, Task-3 and 7 more"."""
    text = bare_names(tasks)
    return (
        text if text.startswith("Task-") else f"task{'s' * (sum(each.count for each in tasks) != 1)} {text}"
    )


def bare_names(tasks: Sequence[TaskState]) -> str:
    """Lists the first few names of these tasks, and says how many more there are."""
    count = sum(task.count for task in tasks)
    names = [name for task in tasks for name in task.names][: _MAX_NAMES - (count > _MAX_NAMES)]
    more = [f"{count - len(names):,} more"] * (count > len(names))
    return listed([*names, *more])


def is_held(task: TaskState) -> bool:
    """Returns whether a task waits for a lock or a slot."""
    return task.resource is not None and task.resource.traits.held_by_task


class TaskWords:
    """Words the tasks of one snapshot."""

    def __init__(self, run: Run, snapshot: TaskSnapshot) -> None:
        self._run, self.snapshot = run, snapshot
        self._by_id = {task.id: task for task in snapshot.tasks}

    def releasers(self, task: TaskState) -> list[TaskState]:
        return [self._by_id[id] for id in task.releasers if id in self._by_id]

    def frames(self, task: TaskState) -> tuple[Frame, ...]:
        return self._run.sites[task.site].frames

    def own_frame(self, task: TaskState) -> Frame | None:
        """Returns the innermost frame of a task that a user can change."""
        frame = stacks.user_frame(self.frames(task))
        return frame if frame and not stacks.in_stdlib(frame) else None

    def place(self, task: TaskState) -> str:
        frame = self.own_frame(task)
        return stacks.label(frame) if frame else task_names([task])

    def identity(self, task: TaskState) -> str:
        """Returns what a task's wait has in common with itself in another run, for a finding's id."""
        frame, what = self.own_frame(task), task.resource.name if task.resource is not None else "call"
        return f"task {what} {stacks.signature([frame] if frame else self.frames(task))}"

    def doing(self, task: TaskState, releasers: Sequence[TaskState] | None = None) -> str:
        """Says what one task does. `releasers` are those to name, if not all."""
        if task.resource is None:
            return "runs" if task.running else "is ready to run"
        if task.resource is Resource.TIME:
            return "sleeps"
        releasers = self.releasers(task) if releasers is None else releasers
        is_own = list(releasers) == [task]
        if task.resource is Resource.TASK:
            one_of = "one of " * (task.any_releaser and sum(each.count for each in releasers) > 1)
            text = f"waits for the end of {one_of}{task_names(releasers) if releasers else 'other tasks'}"
        else:
            text = f"waits for {_goal(task)}"
        if is_held(task) and not releasers:
            text += ", whose holder was not found"
        elif is_held(task) and is_own:
            text += ", which it holds itself" if task.count == 1 else ", all of whose slots these tasks hold"
        elif is_held(task):
            text += f", held by {task_names(releasers)}"
        return text + ", with a timeout" * task.timed

    def clause(self, task: TaskState, action: str) -> str:
        """Says who does what where, as in "task Task-2, in transfer (app.py:16), sleeps"."""
        process, frame = self._run.processes[self.snapshot.process], self.own_frame(task)
        who = "each of " * (task.count > 1) + task_names([task])
        who += "" if process.is_only_python else f" of {process_phrase(process)}"
        return f"{who}, in {stacks.label(frame)}, {action}" if frame else f"{who} {action}"

    def evidence(self, task: TaskState, role: str, side: int) -> Evidence:
        """Returns a task's await chain as evidence. The task's name stands where a thread's would."""
        process, frames, frame = (
            self._run.processes[self.snapshot.process],
            self.frames(task),
            self.own_frame(task),
        )
        tid = self._run.threads[task.thread].tid
        return Evidence(
            process=process.id,
            thread_id=task.thread,
            tid=None if process.title and tid == process.pid else tid,  # or the title would replace its name
            thread=task_names([task]),
            role=role if task.count == 1 else f"each {_in_plural(role)}",
            stack=frames,
            time=self.since([task]),
            side=side,
            marked=(frames.index(frame),) if frame else (),
        )

    def since(self, tasks: Iterable[TaskState]) -> int:
        """Returns the time by which all these tasks were where they are."""
        return max(0, self.snapshot.time - min(max(task.still_ns, task.waited_ns) for task in tasks))


def _in_plural(action: str) -> str:
    verb, space, rest = action.partition(" ")
    return ("are" if verb == "is" else verb.removesuffix("s")) + space + rest


def _goal(task: TaskState) -> str:
    assert task.resource is not None
    if task.resource is Resource.QUEUE_DONE or task.resource is Resource.EVENT:
        return task.resource.traits.goal.format(task.on + "," * ("," in task.on))
    return task.resource.traits.goal.format(task.on)
