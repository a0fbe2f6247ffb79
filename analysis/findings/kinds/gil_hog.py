"""gil-hog: one hold of the GIL kept other threads waiting far past the switch interval, or still does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ....tracefile.levels import Level
from ....tracefile.records import Frame, Owner
from ... import stacks
from ...model import BlockedWithGil, LongHold, Run, RunGilState, RunProcess, RunSnapshot
from ...naming import lock_phrase
from ...words import counted, duration, listed
from ..describe import evidence, place, python_identity
from ..detector import Context, Detector
from ..finding import Finding, make_id

KIND = "gil-hog"
MIN_SWITCH_INTERVALS = 10
MIN_HOLD_NS = 50_000_000  # of running or sleeping: time without a CPU is not counted


def find(run: Run, context: Context) -> Iterator[Finding]:
    """Yields the long holds, except those that a hang or a wait for a lock explains."""
    stuck = context.explained_threads()
    traced_until: dict[int, int] = {}
    blocks: dict[int, list[BlockedWithGil]] = defaultdict(list)
    for block in run.blocked_with_gil:
        blocks[block.thread].append(block)
    history: dict[int, list[RunSnapshot]] = defaultdict(list)
    for snapshot in run.snapshots:
        history[snapshot.process].append(snapshot)
    for hold in run.long_holds:
        end = run.duration_ns if hold.ongoing else hold.time + hold.longest_ns
        hangs = hold.thread in stuck and (hold.ongoing or _seen_waiting(run, hold, end))
        if hold.longest_ns < _threshold_ns(hold) or hangs:
            continue
        traced_until[hold.thread] = max(end, traced_until.get(hold.thread, 0))
        if not _was_blocked(blocks[hold.thread], hold):
            yield _from_events(run, hold)
    for _, snapshots in sorted(history.items()):
        for finding in _from_snapshots(run, snapshots, stuck):
            if traced_until.get(finding.threads[0], -1) < (finding.time or 0):
                yield finding


def _place(run: Run, site: int) -> str:
    """Returns where a holder was, by the call that the user's own code made."""
    frames = run.sites[site].frames
    called, caller = stacks.call_made(frames), stacks.user_frame(frames)
    return f"{called}, called from {stacks.label(caller)}" if called and caller else place(run, site)


def _threshold_ns(where: RunProcess | LongHold) -> int:
    return max(MIN_SWITCH_INTERVALS * where.switch_interval, MIN_HOLD_NS)


def _seen_waiting(run: Run, hold: LongHold, end: int) -> bool:
    """Returns whether a snapshot during the hold shows the holder waiting. A kill may have ended it since."""
    during = (snapshot for snapshot in run.snapshots if hold.time <= snapshot.time <= end)
    return any(s.thread == hold.thread and s.waits_for for snapshot in during for s in snapshot.threads)


def _was_blocked(blocks: Sequence[BlockedWithGil], hold: LongHold) -> bool:
    """Returns whether the holder spent most of its longest hold asleep on a lock."""
    return any(
        2 * (min(b.time + b.longest_ns, hold.time + hold.longest_ns) - max(b.time, hold.time))
        > hold.longest_ns
        for b in blocks
        if b.cost_ns
    )


def _from_events(run: Run, hold: LongHold) -> Finding:
    thread = run.threads[hold.thread]
    names = sorted({run.threads[waiter].name for waiter in hold.waiters})
    waiters = listed([*names[:2], "others"] if hold.more_waiters else names, 3)
    length = ("up to " if hold.count > 1 else "") + duration(hold.longest_ns)
    often = f", {counted(hold.count, 'time')}" if hold.count > 1 else ""
    summary = (
        f"{thread.name} kept {waiters} waiting for the GIL for {length}{often}, in {_place(run, hold.site)}"
    )
    summary += ", where it mostly slept" * (2 * hold.asleep_ns > hold.cost_ns)
    summary += ", and had not let go at the end." if hold.ongoing else "."
    return _finding(run, hold.thread, hold.lock, hold.site, summary, hold.time, hold.count, hold.cost_ns)


def _from_snapshots(run: Run, snapshots: Sequence[RunSnapshot], explained: set[int]) -> Iterator[Finding]:
    """Yields a finding for each hold that the last snapshots all show, with a waiter throughout."""
    for gil in snapshots[-1].gils if snapshots else ():
        if gil.holder is None or gil.holder in explained:
            continue
        # A waiter forces a change of holder within a switch interval, so none came in between.
        times, waiters = [], set()
        for snapshot in (snapshot for snapshot in snapshots if gil in snapshot.gils):
            waiting = {s.thread for s in snapshot.threads if s.waits_for and s.waits_for.lock == gil.lock}
            if waiting - {gil.holder}:
                times.append(snapshot.time)
                waiters |= waiting - {gil.holder}
        # A recorder takes stacks in some snapshots only.
        states = [
            t for s in reversed(snapshots) if gil in s.gils for t in s.threads if t.thread == gil.holder
        ]
        state = max(states, key=lambda state: bool(state.site), default=None)
        if not times or times[-1] - times[0] < _threshold_ns(run.process_of(gil.holder)):
            continue
        if _saw_holds(run, snapshots[-1].process, times[0], times[-1]):
            continue
        if state is None or state.state == "stopped" or _had_no_cpu(run, snapshots, gil):
            continue
        wait = state.waits_for
        doing = f" while it waits for {lock_phrase(run.locks[wait.lock])}" if wait and not wait.idle else ""
        names = listed(sorted({run.threads[waiter].name for waiter in waiters}), 3)
        summary = (
            f"{run.threads[gil.holder].name} keeps the GIL{doing} in {_place(run, state.site)}, and has kept "
            f"{names} waiting for at least {duration(times[-1] - times[0])}."
        )
        yield _finding(run, gil.holder, gil.lock, state.site, summary, times[0], 1, None)


def _saw_holds(run: Run, process: int, start: int, end: int) -> bool:
    """Returns whether events have each hold in this time. Snapshots miss a drop if no waiter gets a CPU."""
    windows = (w for w in run.coverage if w.process == process and w.level >= Level.GIL)
    return run.start <= start and any(w.start <= start and end <= w.end for w in windows)


def _had_no_cpu(run: Run, snapshots: Sequence[RunSnapshot], gil: RunGilState) -> bool:
    """Returns whether a holder that is ready to run has used too little CPU time to be at fault."""
    states = [s.states[gil.holder] for s in snapshots if gil in s.gils and gil.holder in s.states]
    used_ns = states[-1].cpu_time - states[0].cpu_time
    is_measured = all(state.state == "running" and state.cpu_time for state in states)
    return is_measured and used_ns < _threshold_ns(run.processes[snapshots[-1].process])


def _finding(
    run: Run, thread: int, lock: int, site: int, summary: str, time: int, count: int, cost: int | None
) -> Finding:
    frames = run.sites[site].frames
    return Finding(
        id=make_id(KIND, python_identity(frames)),
        kind=KIND,
        severity="warning",
        job_state="limited",
        summary=summary,
        advice=_advice(run, frames),
        locks=(run.locks[lock].name,),
        evidence=(evidence(run, thread, "held the GIL", site, time, also=[stacks.python_caller(frames)]),),
        time=time,
        processes=(run.threads[thread].process,),
        count=count,
        cost_ns=cost,
        lock_ids=(lock,),
    )


def _advice(run: Run, frames: Sequence[Frame]) -> str:
    inner = [frame for frame in frames if frame.python or frame.owner == Owner.PROGRAM][:1]
    if any(frame.function.lstrip("_").startswith(("gc_collect", "PyGC_Collect")) for frame in frames):
        return (
            "The garbage collector keeps the GIL while it walks every tracked object. Call gc.freeze() once "
            "long-lived data is loaded, or raise gc.set_threshold()."
        )
    if inner and not inner[0].python and stacks.in_ctypes(inner[0]):
        return "Release the GIL around this call. With ctypes, load the library as a CDLL, not a PyDLL."
    called = stacks.callee(frames)
    if made := stacks.call_made(frames) if called else None:
        return (
            f"Python changes threads only between bytecodes, and {made} makes one long call into C. Give it "
            "less at a time, or move it to another process (ProcessPoolExecutor)."
        )
    if inner and not inner[0].python:
        return (
            f"Give {stacks.to_change([called] if called else frames)} less at a time, or call it in "
            "another process. If it is your own code, release the GIL around the part that touches no "
            "Python object (Py_BEGIN_ALLOW_THREADS, gil_scoped_release, `with nogil`)."
        )
    if called:
        what = "makes one long call into C"
    elif any(header.is_preloaded for header in run.headers):
        what = "did not get to its next one, perhaps in a call into C, which the preload engine can't see"
    else:
        what = "did not get to its next one, though no C call was seen"
    return (
        f"Python changes threads only between bytecodes, and {stacks.to_change(frames)} {what}. Give it "
        "less at a time, or move it to another process (ProcessPoolExecutor). A shorter switch interval "
        "won't help."
    )


DETECTOR = Detector(kind=KIND, find=find, explained_by_hangs=True)
