"""Says what could not be read at the end of a run, and may hide a hang. Such a run is never healthy."""

from __future__ import annotations

from collections.abc import Iterator

from ..model import Run, RunProcess
from ..naming import process_phrase
from ..words import counted, listed, safe
from .waits.tasks import final_snapshots


def unread(run: Run) -> list[str]:
    """Returns safe clauses, such as "at least 5 asyncio tasks were not read, since there are too many"."""
    found: dict[str, dict[str, None]] = {}
    for process, clause in _clauses(run):
        found.setdefault(clause, {})["" if process.is_only_python else process_phrase(process)] = None
    return [safe(f"in {listed(where, 3)}, " * any(where) + clause) for clause, where in found.items()]


def _clauses(run: Run) -> Iterator[tuple[RunProcess, str]]:
    for tasks in final_snapshots(run):
        if tasks.left_out:
            count = counted(tasks.left_out, "asyncio task was", "asyncio tasks were")
            yield run.processes[tasks.process], f"at least {count} beyond the limit of what is read"
        elif tasks.is_late:
            yield run.processes[tasks.process], "the recording ended before the asyncio tasks were read"
    for last in {snapshot.process: snapshot for snapshot in run.snapshots}.values():
        process = run.processes[last.process]
        if last.hides_calls and process.own_exit is None:
            yield process, "the kernel doesn't show what threads wait for, as under gVisor"
        needs = (need for state in last.threads for need in state.needs if need.beyond_limit)
        for need in needs if process.own_exit is None and not process.execed else ():
            yield process, f"a thread waits for {need.resource.traits.goal.format(need.name)}"
    latest = {snapshot.process: snapshot.time for snapshot in run.snapshots}
    for gap in run.gaps:
        if gap.hides_threads and gap.process is not None and latest.get(gap.process, -1) < gap.start:
            yield run.processes[gap.process], "the recording ended before the threads were read"
