"""Where asyncio's tasks are, at the end of a dump or of a standstill."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from dataclasses import replace
from typing import Any

from ....tracefile.records import TaskState
from ....tracefile.resources import Resource
from ... import stacks
from ...findings import Evidence
from ...findings.waits.tasks import TaskWords, bare_names, final_snapshots, is_held, task_names
from ...model import Run
from ...report import Report
from ...words import counted, duration, listed
from .verdict import LASTING_NS
from .writer import SectionWriter

MAX_GROUPS = 12  # of a process's tasks, shown with their stacks
_MAX_IDLE_PLACES = 6
_FEW_PLACES = 4


def write_tasks(writer: SectionWriter, run: Run, processes: Set[int], shown: Iterable[Evidence]) -> None:
    """Writes the tasks of these processes that are at work, and sums the rest. It leaves out `shown`."""
    above = {(item.process, item.thread, item.stack) for item in shown}
    for snapshot in final_snapshots(run):
        if snapshot.process not in processes:
            continue
        words, process = TaskWords(run, snapshot), run.processes[snapshot.process]
        tasks = [t for t in snapshot.tasks if (process.id, task_names([t]), words.frames(t)) not in above]
        if not tasks:
            continue
        title = "The other asyncio tasks" if len(tasks) < len(snapshot.tasks) else "asyncio tasks"
        writer.heading(title + ("" if process.is_only_python else f" of {process.label}"))
        idle = set() if writer.full_stacks else _idle(words)
        groups: dict[Hashable, list[TaskState]] = defaultdict(list)
        for task in tasks:
            if task.id not in idle:
                groups[task.thread, words.frames(task), task.resource, task.on].append(task)
        holders = {id for task in snapshot.tasks if is_held(task) for id in task.releasers}
        ranked = sorted(groups.values(), key=lambda group: _importance(group, holders))
        room = len(ranked) if writer.full_stacks else MAX_GROUPS
        for group in ranked[:room]:
            _write_group(writer, run, words, group)
        if rest := [task for group in ranked[room:] for task in group]:
            writer.prose(_line(words, rest, "more task is at work", "more tasks are at work"), "dim")
        if resting := [task for task in tasks if task.id in idle]:
            writer.prose(_line(words, resting, "task is idle", "tasks are idle"), "dim")
        if snapshot.unlisted:
            count = counted(snapshot.unlisted, "more task is", "more tasks are")
            writer.prose(f"{count} not listed, since they differ too much. None is in a deadlock.", "dim")


def _idle(words: TaskWords) -> set[int]:
    """Returns the ids of the tasks that wait for work, or only for such tasks, and that hold up no other."""
    tasks = words.snapshot.tasks
    holders = {id for task in tasks if is_held(task) and not task.for_work for id in task.releasers}
    idle = {task.id for task in tasks if task.for_work} - holders
    parents = [task for task in tasks if task.resource is Resource.TASK and task.id not in holders]
    while more := {task.id for task in parents if task.id not in idle and idle.issuperset(task.releasers)}:
        idle |= more
    # With few tasks there is room for all, and the shape of a stack may be wrong about which are idle.
    return idle if len({(task.site, task.resource) for task in tasks}) > _FEW_PLACES else set()


def _importance(group: Sequence[TaskState], holders: Set[int]) -> tuple[bool, bool, bool, bool, int]:
    """Orders groups: the running task, those that hold what others need, those others, and then the rest."""
    first, holds = group[0], any(task.id in holders for task in group)
    return (
        not first.running,
        not holds,
        not is_held(first),
        first.for_work,
        -sum(task.count for task in group),
    )


def _write_group(writer: SectionWriter, run: Run, words: TaskWords, group: Sequence[TaskState]) -> None:
    first = max(group, key=lambda task: task.waited_ns)
    count, names = (
        sum(task.count for task in group),
        bare_names([first, *(t for t in group if t is not first)]),
    )
    facts = f"on {run.threads[first.thread].name}"
    if first.waited_ns >= LASTING_NS:
        facts += f", {'the first ' * (count > 1)}for at least {duration(first.waited_ns)}"
    # Tasks that await the end of others have their own each, though those are alike.
    are_same = len({task.releasers for task in group}) == 1 and first.resource is not Resource.TASK
    subject = "" if count == 1 else "each " if are_same else "the first "
    writer.gap()
    writer.prose(
        f" ({facts}): {subject}{words.doing(first)}",
        lead=(names if count == 1 else f"{counted(count, 'task')}, {names}", "bold"),
    )
    if frames := words.frames(first):
        writer.stack(frames, limit=8)
    writer.gap()


def _line(words: TaskWords, tasks: Iterable[TaskState], singular: str, plural: str) -> str:
    """Sums tasks by the function that they are in."""
    counts = Counter[str]()
    for task in tasks:
        frame = stacks.user_frame(words.frames(task))
        counts[stacks.label(replace(frame, line=None)) if frame else "native code"] += task.count
    places = listed((f"{count:,} in {place}" for place, count in counts.most_common()), _MAX_IDLE_PLACES)
    return f"{counted(counts.total(), singular, plural)}: {places}. --full-stacks shows their stacks."


def tasks_left_out(report: Report) -> int:
    """Returns how many tasks there were beyond those that `task_rows` has, at least."""
    return sum(snapshot.left_out + snapshot.unlisted for snapshot in final_snapshots(report.run))


def task_rows(report: Report, stack: Callable[[int], object]) -> list[dict[str, Any]]:
    """Returns the JSON's `tasks`. `stack` gives the JSON of a site."""
    run, rows = report.run, list[dict[str, Any]]()
    for snapshot in final_snapshots(run):
        indexes = {task.id: index for index, task in enumerate(snapshot.tasks, len(rows))}
        for task in snapshot.tasks:
            awaits = task.resource is not None and {
                "resource": task.resource.name.lower(),
                "name": task.on,
                "idle": task.for_work,
                "tasks": [indexes[id] for id in task.releasers if id in indexes],
                "inferred": task.inferred,
                "waited_ns": task.waited_ns or None,
            }
            rows.append(
                {
                    "process": snapshot.process,
                    "thread": run.threads[task.thread].name,
                    "tid": run.threads[task.thread].tid,
                    "name": task.names[0] if task.names else "",
                    "names": list(task.names),
                    "count": task.count,
                    "state": "waiting" if awaits else "running" if task.running else "ready",
                    "awaits": awaits or None,
                    "stack": stack(task.site),
                }
            )
    return rows
