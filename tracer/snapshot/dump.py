"""Takes the snapshots of `gilscope dump`, of some live processes and all their descendants."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from ...base.errors import TargetError, UnsupportedError
from ...tracefile.recording import Recording
from ...tracefile.records import End, Process
from ...tracefile.resources import DEFAULT_STALL_S
from ..cpython.interpreter import find_interpreter
from ..process import procfs
from ..process.live import LiveProcess, RegisterReader
from ..process.live_space import LiveAddressSpace
from .builder import SnapshotBuilder, SnapshotResult, SnapshotTarget, take_snapshot
from .motion import Stay
from .resources.waiter import JobView
from .tasks.dumping import TaskDump

# A wait counts as stuck once it is seen unchanged twice. This is many switch intervals.
INTERVAL_NS = 200_000_000
_LONGEST_PAUSE_NS = 500_000_000  # between two looks at a thread that is being watched


def dump(
    pids: Iterable[int], read_registers: RegisterReader | None = None, stall: float = DEFAULT_STALL_S
) -> Recording:
    """Returns a Recording with two rounds of snapshots of these processes and their descendants.

    A working thread that runs or polls without moving is watched for up to `stall` seconds. If it stays,
    two more rounds follow. Without `read_registers`, some stacks are cut and no spin is seen.
    """
    roots = list(dict.fromkeys(map(procfs.check_readable, pids)))
    recording = Recording(procfs.new_header(None))
    with ExitStack() as stack:
        targets = _find_targets(roots, read_registers, recording, stack)
        tasks = TaskDump(targets)
        latest = _take_two_rounds(targets, recording)
        if not any(map(_has_lock_cycle, latest.values())) and _stays_put(targets, latest, int(stall * 1e9)):
            _take_two_rounds(targets, recording)
        tasks.write((taken.snapshot for taken in latest.values()), recording, int(stall * 1e9))
    _end_those_that_left(recording)
    if not any(recording.processes[snapshot.process].python for snapshot in recording.snapshots):
        raise TargetError(
            f"{_named(roots)} ended before it could be read.", "Use `gilscope record` to see how."
        )
    recording.add(End(time.monotonic_ns(), "dump"))
    return recording


def _end_those_that_left(recording: Recording) -> None:
    """Notes the end of each process that was listed, but gone before its first snapshot."""
    seen = {snapshot.process for snapshot in recording.snapshots}
    for process in list(recording.processes.values()):
        if process.id not in seen and process.end is None and procfs.is_ending(process.pid):
            recording.add(replace(process, end=time.monotonic_ns(), exit=procfs.zombie_exit(process.pid)))


def _take_two_rounds(targets: list[SnapshotTarget], recording: Recording) -> dict[int, SnapshotResult]:
    """Returns each process's second snapshot, by its id."""
    latest: dict[int, SnapshotResult] = {}
    for target in targets * 2:
        if before := latest.pop(target.process, None):
            time.sleep(max(0, before.snapshot.time + INTERVAL_NS - time.monotonic_ns()) / 1e9)
        if taken := take_snapshot(target, recording):
            latest[target.process] = taken
            for thread in taken.threads:
                recording.add(thread)
            recording.add(taken.describe(recording.processes[target.process]))
    return latest


def _stays_put(targets: list[SnapshotTarget], latest: dict[int, SnapshotResult], stall_ns: int) -> bool:
    """Watches the restless threads that have not moved yet. Returns whether one stays for `stall_ns`."""
    watched = {
        (process, tid): stay.duration_ns
        for process, taken in latest.items()
        for tid, stay in taken.stays.items()
        if stay.is_restless and stay.duration_ns >= INTERVAL_NS // 2
    }
    pause_ns, deadline = INTERVAL_NS // 2, time.monotonic_ns() + stall_ns
    if max(watched.values(), default=stall_ns) >= stall_ns:
        return False  # the snapshots so far say it all
    while watched and max(watched.values()) < stall_ns and time.monotonic_ns() < deadline:
        time.sleep(min(pause_ns, stall_ns - max(watched.values())) / 1e9)
        pause_ns = min(pause_ns * 3 // 2, _LONGEST_PAUSE_NS)
        processes = {process for process, _ in watched}
        stays = {
            (target.process, tid): stay.duration_ns
            for target in targets
            if target.process in processes
            for tid, stay in _look(target).items()
        }
        watched = {key: stays[key] for key, before in watched.items() if stays.get(key, 0) > before}
    return bool(watched)


def _look(target: SnapshotTarget) -> dict[int, Stay]:
    builder = SnapshotBuilder(target, with_names=False)
    deque(builder.read({}), maxlen=0)
    return builder.stays()


def _has_lock_cycle(taken: SnapshotResult) -> bool:
    """Whether some threads wait for one another's locks, which needs no more watching."""
    holders = {
        thread.ns_tid: [wait.holder]
        for thread, state in zip(taken.threads, taken.snapshot.threads, strict=True)
        if (wait := state.waits_for) and wait.holder and not wait.timed
    }
    try:
        TopologicalSorter(holders).prepare()
    except CycleError:
        return True
    return False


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
    if not problems and not any(map(procfs.is_running, roots)):
        raise TargetError(f"{_named(roots)} has ended.", "Use `gilscope record` to see how a job ends.")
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
