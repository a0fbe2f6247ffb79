"""Says which processes ended at a standstill, and what is known of why where no finding explains it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...tracefile.kinds import Kind
from ..model import Run, RunSnapshot, RunThreadState
from ..words import listed
from .finding import Finding
from .hangs import snapshots_by_process, stands_still
from .registry import is_hang


@dataclass(frozen=True, slots=True)
class Standstill:
    """The processes whose threads are worth listing: those that hung or stood still, and all of a dump's."""

    snapshots: dict[int, RunSnapshot]  # the last of each, by process
    remark: str  # what can be said of the cause; empty if a finding says it


def find_standstill(run: Run, findings: Iterable[Finding]) -> Standstill:
    """Returns how the run ended. `findings` must include the suppressed ones, whose processes hung too."""
    history = snapshots_by_process(run)
    hung = {process for finding in findings if is_hang(finding) for process in finding.processes}
    last = {}
    for number, snapshots in sorted(history.items()):
        process = run.processes[number]
        is_dump = run.headers[process.trace].level is None
        unfinished = process.own_exit != 0 and not process.execed
        if is_dump or (unfinished and (number in hung or stands_still(run, snapshots))):
            last[number] = snapshots[-1]
    return Standstill(last, _remark(run, list(last.values()), history) if last and not hung else "")


def _remark(run: Run, last: Sequence[RunSnapshot], history: dict[int, list[RunSnapshot]]) -> str:
    """Returns what the last snapshots rule out, and where to look next."""
    states = [state for snapshot in last for state in snapshot.threads]
    waits = [s.waits_for for s in states if s.state == "waiting" and s.waits_for]
    unread = [
        w for w in waits if w.holder_tid is None and w.holder is None and run.locks[w.lock].kind != Kind.GIL
    ]
    if unread:
        names = listed(dict.fromkeys(run.threads[wait.thread].name for wait in unread), 3)
        text = f"A lock cycle can't be ruled out: the holder can't be read for the wait of {names}."
    elif any(len(history[snapshot.process]) < 2 for snapshot in last):
        text = "It takes two snapshots to show a lock cycle, and there is only one."
    else:
        text = "This is no lock cycle."
    running = [state for state in states if state.state == "running"]
    if running:
        names = listed(dict.fromkeys(run.threads[state.thread].name for state in running), 3)
        return f"{text} On the CPU: {names}. If nothing gets done, look there for an endless loop or a spin."
    if any(state.state == "stopped" for state in states):
        return f"{text} Some threads are stopped, by a signal or a debugger."
    if workers := [run.threads[state.thread].name for state in states if _awaits_pool(run, state)]:
        return (
            f"{text} A pool's task waits for a future, on {listed(workers, 3)}. That never ends if the "
            "future needs a worker of the same pool, and all of them wait."
        )
    if waits:
        return f"{text} Follow each wait below to the lock's holder, and see what that one is doing."
    return (
        f"{text} Every thread is idle or in a system call. If the job is stuck, it waits for something that "
        "doesn't come, such as a peer in a collective, data on a socket, a child or an event."
    )


def _awaits_pool(run: Run, state: RunThreadState) -> bool:
    """Returns whether the thread is a pool's worker that waits for a future."""
    frames = (f for f in run.sites[state.site].frames if "/concurrent/futures/" in (f.file or ""))
    names = {frame.function.rpartition(".")[2] for frame in frames}
    return state.state == "idle" and "_worker" in names and bool(names & {"result", "wait", "as_completed"})
