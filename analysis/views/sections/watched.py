"""What was watched and what was missed, so that a report without findings says how much that means."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from ....tracefile.kinds import Kind
from ....tracefile.levels import Level
from ....tracefile.records import Owner
from ...findings.unread import unread
from ...model import Run
from ...naming import python_processes
from ...words import counted, duration, listed, percent

_SEEN_AT = {
    Level.WAITS: "blocking waits, deadlocks and teardown",
    Level.GIL: "GIL holds",
    Level.LOCKS: "lock holds and their order",
}
_MAX_LISTED = 5


def several_processes(run: Run) -> bool:
    """Returns whether processes need telling apart. A shell or a launcher that execs Python doesn't count."""
    return len(python_processes(run.processes)) > 1


def subject(run: Run) -> str:
    """Returns who was watched, in a few words."""
    python = [process for process in python_processes(run.processes) if process.python] or run.processes
    ids = {process.id for process in python}
    versions = listed(sorted({p.python + "t" * p.free_threaded for p in python if p.python}))
    details = [f"Python {versions}"] if versions else []
    details.append(counted(sum(thread.process in ids for thread in run.threads), "thread"))
    if len(python) == 1:
        return f"{python[0].name} (pid {python[0].pid}, {', '.join(details)})"
    hosts = {header.host for header in run.headers}
    where = f" on {len(hosts)} hosts" if len(hosts) > 1 else ""
    return f"{counted(len(python), 'process', 'processes')}{where} ({', '.join(details)})"


def coverage(run: Run) -> Iterator[str]:
    """Yields sentences on what was watched, and for how long."""
    if all(header.is_core for header in run.headers):
        yield (
            "One moment, from a core file. It doesn't show how long each wait had lasted, other processes, "
            "or where pipes and sockets led. `gilscope dump -p PID` sees those."
        )
        return
    if all(header.level is None for header in run.headers):
        looks = max(Counter(snapshot.process for snapshot in run.snapshots).values(), default=0)
        yield (
            f"{counted(looks, 'snapshot')} over {duration(run.duration_ns)}. A dump "
            f"sees only what waits now; "
            "`gilscope record` also sees lock order and where each lock was taken."
        )
        return
    processes = [process for process in run.processes if process.python] or run.processes
    spans: dict[int, list[int]] = {process.id: [] for process in processes}
    for window in run.coverage:
        spans.get(window.process, []).extend((max(window.start, run.start), max(window.end, run.start)))
    lengths = [max(times) - min(times) for times in spans.values() if times]
    seen, missed, unordered = [], [], _libraries_with_own_locks(run)
    has_exceptions = bool(unordered) or any(p.missed_holds or p.problem for p in run.processes)
    for level, what in _SEEN_AT.items():
        covered = sum(process.covered_ns[level] for process in processes)
        if not covered:
            missed.append(what)
        else:
            share = covered / max(sum(lengths), covered)
            when = "throughout" if share >= 0.98 else f"{percent(share)} of the time"
            seen.append(f"{what} {when}" + ", except as below" * (level is Level.LOCKS and has_exceptions))
    yield f"Over {duration(run.watched_ns)}: {'; '.join(seen) or 'nothing'}."
    if missed:
        yield f"Not watched: {'; '.join(missed)}. `record --level locks` sees them all."
    if any(header.is_preloaded for header in run.headers):
        yield f"The preload engine doesn't see {'; '.join(_unseen_by_preload(run))}. The eBPF engines do."
    if summed := sum(lock.summed_waits for lock in run.locks):
        yield (
            f"To keep to --max-overhead, {counted(summed, 'short wait')} for the GIL were only summed, so "
            "timelines lack them. Where they were made, and behind whom, is estimated from those recorded."
        )
    if run.start > 0:
        yield f"The events of the first {duration(run.start)} were not kept."
    if unordered:
        yield (
            f"Threads waited on hand-made locks, such as Rust's or absl's, in {listed(unordered, 6)}. "
            "Holds of such locks can't be seen, so they were not checked for order."
        )
    # A gap that is not one process's own is there once for each.
    gaps = {(gap.cause, gap.start, gap.end) for gap in run.gaps}
    missing: Counter[str] = Counter()
    for cause, start, end in sorted(gaps):
        missing[cause] += max(0, min(end, run.duration_ns) - start)
    causes = Counter(cause for cause, _, _ in gaps)
    for cause, length in missing.most_common(_MAX_LISTED):
        yield f"{counted(causes[cause], 'gap')}, {duration(length)} in all: {cause.rstrip('.')}."
    if len(causes) > _MAX_LISTED:
        yield f"There are gaps of {len(causes) - _MAX_LISTED:,} more causes."


def _unseen_by_preload(run: Run) -> Iterator[str]:
    yield "sleeps and waits for I/O or a CPU, except in snapshots"
    yield "who woke a thread"
    yield "where threads ran"
    yield "spin locks"
    yield "the locks inside glibc, and inside a C++ runtime that a library keeps to itself"
    if any(process.free_threaded for process in run.processes):
        yield "stop-the-world pauses, suspended critical sections and imports that turn the GIL on"
    if any(p.python and int(p.python.split(".")[1]) >= 15 for p in run.processes):
        yield "holds of the interpreter's own locks, such as a buffered file's"


def _libraries_with_own_locks(run: Run) -> list[str]:
    """Returns where threads waited on locks whose holds no level records, with the longest waits first."""
    waited: Counter[str] = Counter()
    for lock in run.locks:
        if lock.kind == Kind.FUTEX and lock.contended and not lock.signal:
            natives = [*takewhile(lambda frame: not frame.python, run.sites[lock.site].frames)]
            # A library that makes the system call itself does so through libc's syscall().
            user = next((frame for frame in natives if frame.function != "syscall"), None)
            if user is None or user.owner == Owner.PROGRAM:
                waited[(user and user.library) or "code whose stack was not seen"] += lock.wait_ns
    return [library for library, _ in waited.most_common()]


def caveats(run: Run) -> Iterator[str]:
    """Yields the reasons why a finding may be missing."""
    if not run.complete:
        yield "The trace is incomplete: it was cut short or damaged."
    yield from run.warnings[:_MAX_LISTED]
    yield from (f"A hang may have been missed: {clause}." for clause in unread(run)[:_MAX_LISTED])
    if all(header.is_core for header in run.headers):  # whose gaps say what it lacks
        yield from (f"{gap.cause}." for gap in run.gaps[:_MAX_LISTED])
    if run.lost_events:
        lost = counted(run.lost_events, "event was", "events were")
        yield f"{lost} lost. Nothing is inferred across those gaps."
    problems: dict[str, list[str]] = {}
    for process in run.processes:
        if process.problem:
            problems.setdefault(process.problem, []).append(process.label)
    for problem, labels in problems.items():
        yield f"Not probed: {listed(labels, 3)}. {' '.join(problem.splitlines())}"
    if unbalanced := [process.label for process in run.processes if process.missed_holds]:
        yield (
            f"Holds of Python's locks were missed in {listed(unbalanced, 3)}, whose acquires and releases "
            "did not balance. So an inversion may be missing or false. Please report this build of Python."
        )
