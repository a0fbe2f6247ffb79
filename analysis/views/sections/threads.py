"""Where every thread is, from the last snapshot: the body of a dump, and of a trace that ends hung."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from ....tracefile.kinds import Kind
from ... import stacks
from ...findings import is_hang
from ...model import Run, RunProcess, RunSnapshot, RunThreadState
from ...naming import lock_phrase
from ...report import Report
from ...words import counted, duration, listed
from .watched import several_processes
from .writer import SectionWriter

MAX_GROUPS = 25  # of threads with equal stacks, shown with their stacks
_STATE_WORDS = {"parked": "parked by Python at exit", "idle": "idle until it is notified"}
_STATES = ("waiting", "running", "syscall", "stopped", "parked", "idle")  # the most telling first


def write_threads(writer: SectionWriter, report: Report) -> None:
    run = report.run
    last = {node.process.id: node.snapshot for node in report.threads_to_list()}
    shown = {
        (e.thread_id, e.stack) for finding in report.findings if is_hang(finding) for e in finding.evidence
    }
    groups: dict[Hashable, list[RunThreadState]] = defaultdict(list)
    above = False
    for snapshot in last.values():
        for state in snapshot.threads:
            frames = run.sites[state.site].frames
            if (state.thread, frames) in shown:
                above = True
                continue
            shape = tuple((f.function or f.library, f.file, f.line if f.python else 0) for f in frames)
            groups[shape, _doing(run, snapshot, state)].append(state)
    if not groups:
        return
    dump = all(header.level is None for header in run.headers)
    writer.heading(("The other threads" if above else "Threads") + ("" if dump else " at the end"))
    for number, group in enumerate(sorted(groups.values(), key=lambda group: _importance(run, group))):
        state = group[0]
        site = run.sites[state.site]
        text = f" ({_where(run, group)}): {_doing(run, last[run.threads[state.thread].process], state)}"
        lead = _who(run, group), "bold"
        if site.frames and (number < MAX_GROUPS or writer.full_stacks):
            writer.prose(text, lead=lead)
            writer.stack(site.frames, cut=site.cut, limit=5 if _is_background(run, group) else 10)
            writer.gap()
        else:
            writer.prose(text + f", in {stacks.place(site.frames)}" * bool(site.frames), lead=lead)


def _doing(run: Run, snapshot: RunSnapshot, state: RunThreadState) -> str:
    wait = state.waits_for
    if state.state == "waiting" and wait:
        lock = run.locks[wait.lock]
        text = f"waits for {lock_phrase(lock)}" + " with a timeout" * wait.timed
        if wait.holder is not None:
            holder = "itself" if wait.holder == state.thread else run.threads[wait.holder].name
            text += f", held by {holder}" + " (inferred from stacks)" * wait.inferred
        elif wait.holder_tid is not None:
            text += ", whose holder is gone"
        elif lock.kind != Kind.GIL:
            text += ", whose holder can't be read"
    elif wait and wait.holder is not None:
        text = f"waits for {run.threads[wait.holder].name} to end" + ", with a timeout" * wait.timed
    elif state.state == "syscall":
        text = f"in the system call {state.syscall}" if state.syscall else "in a system call"
    else:
        text = _STATE_WORDS.get(state.state, state.state)
    held = [hold.lock for hold in state.holds] + [g.lock for g in snapshot.gils if g.holder == state.thread]
    names = dict.fromkeys(lock_phrase(run.locks[lock]) for lock in held if not run.locks[lock].signal)
    return f"{text}; holds {listed(names)}" if names else text


def _is_background(run: Run, group: Sequence[RunThreadState]) -> bool:
    """Returns whether the threads are idle and none is a main thread, whose wait is its process's."""
    main = any(run.threads[state.thread].tid == run.process_of(state.thread).pid for state in group)
    return not main and group[0].state in ("idle", "syscall")


def _importance(run: Run, group: Sequence[RunThreadState]) -> tuple[bool, bool, bool, int, int]:
    state = group[0]
    python = any(frame.python for frame in run.sites[state.site].frames)
    order = _STATES.index(state.state) if state.state in _STATES else len(_STATES)
    return (
        _is_background(run, group),
        not python,
        run.process_of(state.thread).rank is None,
        order,
        len(group),
    )


def _who(run: Run, group: Sequence[RunThreadState]) -> str:
    names = listed(dict.fromkeys(run.threads[state.thread].name for state in group), 3)
    return names if len(group) == 1 else f"{counted(len(group), 'thread')}, {names}"


def _where(run: Run, group: Sequence[RunThreadState]) -> str:
    processes: list[RunProcess] = list(
        {run.threads[s.thread].process: run.process_of(s.thread) for s in group}.values()
    )
    parts = [f"tid{'s' * (len(group) > 1)} {listed((str(run.threads[s.thread].tid) for s in group), 3)}"]
    if several_processes(run):
        own_tid = len(group) == 1 and run.threads[group[0].thread].tid != processes[0].pid
        labels = (process.label.replace(" (", ", ").rstrip(")") for process in processes)
        ranks = [str(process.rank) for process in processes if process.rank is not None]
        everywhere = f"ranks {listed(ranks, 8)}" if len(ranks) == len(processes) > 1 else listed(labels, 3)
        parts = [*parts[:own_tid], everywhere]
    wait = group[0].waits_for
    if len(group) == 1 and wait and wait.since is not None and run.locks[wait.lock].kind != Kind.GIL:
        parts.append(f"for {duration(processes[0].end - wait.since)}")
    return ", ".join(parts)
