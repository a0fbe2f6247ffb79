"""Takes the two snapshots of `gilscope dump`, of some live processes and all their descendants."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

from ...base.errors import TargetError, UnsupportedError
from ...tracefile.recording import Recording
from ...tracefile.records import End, Process
from ..cpython.interpreter import find_interpreter
from ..process import procfs
from ..process.live import LiveProcess, RegisterReader
from ..process.live_space import LiveAddressSpace
from .builder import SnapshotTarget, take_snapshot
from .resources.waiter import JobView

# A wait counts as stuck once it is seen unchanged twice. This is many switch intervals.
INTERVAL_NS = 200_000_000


def dump(pids: Iterable[int], read_registers: RegisterReader | None = None) -> Recording:
    """Returns a Recording with two snapshots of each of these processes and their descendants.

    Without `read_registers`, some stacks are cut.
    """
    roots = list(dict.fromkeys(map(procfs.check_readable, pids)))
    recording = Recording(procfs.new_header(None))
    with ExitStack() as stack:
        targets = _find_targets(roots, read_registers, recording, stack)
        taken_at: dict[int, int] = {}
        for target in targets * 2:
            if target.process in taken_at:
                time.sleep(max(0, taken_at[target.process] + INTERVAL_NS - time.monotonic_ns()) / 1e9)
            taken = take_snapshot(target, recording)
            taken_at[target.process] = taken.snapshot.time if taken else 0
            for thread in taken.threads if taken else ():
                recording.add(thread)
            if taken:
                recording.add(taken.describe(recording.processes[target.process]))
    if not any(recording.processes[snapshot.process].python for snapshot in recording.snapshots):
        raise TargetError(
            f"{_named(roots)} ended before it could be read.", "Use `gilscope record` to see how."
        )
    recording.add(End(time.monotonic_ns(), "dump"))
    return recording


def _find_targets(
    roots: list[int], read_registers: RegisterReader | None, recording: Recording, stack: ExitStack
) -> list[SnapshotTarget]:
    """Adds a Process for each process. A Python that can't be read is an error only if no other can."""
    ids: dict[int, int] = {}
    targets: dict[int, SnapshotTarget] = {}
    job = JobView(lambda: targets)
    problems: list[TargetError] = []
    thread_ids = itertools.count(1)
    for pid in dict.fromkeys(pid for root in roots for pid in (root, *procfs.descendants(root))):
        space = stack.enter_context(LiveAddressSpace(pid))
        interpreter, problem, readable, status = None, None, False, None
        try:
            procfs.check_readable(pid)
            status = procfs.zombie_exit(pid)  # which reads as 0 without permission
            space.refresh()
            interpreter, readable = find_interpreter(space), True
        except TargetError as error:
            if isinstance(error, UnsupportedError) or procfs.is_named_python(pid):
                problem = error
        if (parent := procfs.parent(pid)) is None:
            continue  # it has ended meanwhile
        running = procfs.is_running(pid)
        if problem and running:
            problems.append(problem)
        ids[pid] = len(ids) + 1
        recording.add(
            Process(
                id=ids[pid],
                pid=pid,
                name=procfs.process_name(pid),
                start=recording.header.start,
                parent=ids.get(parent),
                python=interpreter.version_text if interpreter else None,
                free_threaded=interpreter is not None and interpreter.free_threaded,
                rank=procfs.rank(pid) if interpreter or problem else None,
                end=None if running else recording.header.start,
                exit=status,
                problem=problem.cause if problem and running else None,
            )
        )
        if readable and running:
            targets[pid] = SnapshotTarget(
                process=ids[pid],
                view=LiveProcess(pid, space, read_registers),
                interpreter=interpreter,
                thread_id=_numbering(thread_ids),
                job=job,
            )
    if any(target.interpreter for target in targets.values()):
        return list(targets.values())
    raise (
        problems[0]
        if problems
        else TargetError(
            f"{_named(roots)} runs no Python, and no descendant does.",
            "Look for the PID with: pgrep -af python",
        )
    )


def _numbering(unused: Iterator[int]) -> Callable[[int, int], int]:
    given: dict[int, int] = {}

    def thread_id(tid: int, _ns_tid: int) -> int:
        if tid not in given:
            given[tid] = next(unused)
        return given[tid]

    return thread_id


def _named(pids: list[int]) -> str:
    return f"Process {pids[0]}" if len(pids) == 1 else f"Each of the processes {', '.join(map(str, pids))}"
