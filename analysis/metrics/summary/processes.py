"""Adds a period's processes and threads to a Run, and what was watched of them."""

from __future__ import annotations

from dataclasses import replace

from ....tracefile.kinds import Kind
from ....tracefile.levels import Level
from ...model import Run, RunProcess, RunThread
from ...timeline.arrays import NEVER_NS, sums
from ...timeline.stretches import kept_from
from .period import Period


def add_processes(run: Run, period: Period) -> None:
    now, stretches, shift = period.last.now, period.timeline.stretches, period.ids.shift_ns
    for recorded, number in period.numbering.processes.items():
        record = period.recording.processes[recorded]
        start, end = _process_life(period, recorded, period.start)
        run.processes.append(
            RunProcess(
                id=period.ids.process(number),
                pid=record.pid,
                name=record.name,
                host=period.recording.header.host,
                label="",
                trace=len(run.headers),
                id_in_trace=recorded,
                start=start + shift,
                end=end + shift,
                ended=record.end is not None,
                parent=None if record.parent is None else period.process_ids.get(record.parent),
                python=record.python,
                free_threaded=record.free_threaded,
                rank=record.rank,
                switch_interval=record.switch_interval,
                exit=record.exit,
                execed=record.execed,
                problem=record.problem,
                missed_holds=record.missed_holds,
                told_to_end=record.told_to_end and record.told_to_end + period.record_shift_ns,
                killed=record.killed,
                role=record.role,
                throttled_ns=record.throttled_ns,
                cpu_limit=record.cpu_limit,
                stopped_ns=min(record.stopped_ns, end - start),
                covered_ns={level: stretches.covered(number, level, period.start, now) for level in Level},
            )
        )


def _process_life(period: Period, recorded: int, since: int) -> tuple[int, int]:
    """Returns the part of a process's life from `since` to the period's end, in the timeline's time."""
    recording, now = period.recording, period.last.now
    start = min(max(recording.processes[recorded].start - recording.header.start, since), now)
    end = int(period.timeline.stretches.watched_until[period.numbering.processes[recorded]])
    return start, max(start, min(end, now))


def _thread_life(period: Period, number: int, process_life: tuple[int, int]) -> tuple[int, int]:
    """Returns the part of a thread's life that lies within `process_life`, in the Run's time."""
    earliest, latest = process_life
    start = min(max(earliest, int(period.numbering.started_at[number])), latest)
    end = max(start, min(int(period.numbering.exited_at[number]), latest))
    return start + period.ids.shift_ns, end + period.ids.shift_ns


def add_threads(run: Run, period: Period) -> None:
    numbering, totals, blame = period.numbering, period.analysis.totals, period.blame
    count, on_gil = len(numbering.threads), period.locks.kind[blame.lock] == Kind.GIL
    gil_wait = sums(blame.waiter, blame.value * on_gil, count)
    lock_wait = sums(blame.waiter, blame.value * ~on_gil, count)
    slept, signalled = totals.idle.rows(), period.idle_blame
    idle = sums(slept.thread, slept.value, count) + sums(signalled.waiter, signalled.value, count)
    # A thread that nobody names has the name of the program, which says nothing of the thread.
    records, processes = period.recording.threads, period.recording.processes
    programs = {
        (each.process, each.native_name)
        for each in records.values()
        if each.process in processes and each.tid == processes[each.process].pid
    }
    in_period = {id: _process_life(period, id, period.start) for id in numbering.processes}
    in_trace = {id: _process_life(period, id, kept_from(period.recording)) for id in numbering.processes}
    for recorded, number in numbering.threads.items():
        record = records[recorded]
        inherited = (record.process, record.native_name) in programs
        process = run.processes[period.process_ids[record.process]]
        start, end = _thread_life(period, number, in_period[record.process])
        thread = RunThread(
            id=period.ids.thread(number),
            process=process.id,
            tid=record.tid,
            ns_tid=record.ns_tid,
            name=record.name or ("" if inherited else record.native_name) or f"thread {record.tid}",
            python=record.python or bool(numbering.last_gil[number] > 0 or numbering.waited_for_gil[number]),
            start=start,
            end=end,
            whole_life=_thread_life(period, number, in_trace[record.process]),
            exited=bool(numbering.exited_at[number] != NEVER_NS),
        )
        if process.covered_ns[Level.WAITS]:
            thread.lock_wait_ns, thread.idle_ns = int(lock_wait[number]), int(idle[number])
            thread.gil_wait_ns = None if process.problem else int(gil_wait[number])
        if process.covered_ns[Level.GIL] and not process.problem:
            thread.gil_acquisitions = int(totals.threads.gil_acquisitions[number])
            thread.gil_hold_ns = int(totals.threads.gil_hold_ns[number])
            thread.gilstate_ensures = int(totals.threads.gilstate_ensures[number])
        run.threads.append(thread)


def add_coverage(run: Run, period: Period) -> None:
    """Adds what was watched and what was missed, and how the recording ended."""
    recording, processes, shift = period.recording, period.process_ids, period.record_shift_ns
    start = period.start + period.ids.shift_ns
    for window in recording.coverage.values():
        if window.process in processes and window.end + shift >= start:
            begins, ends = max(window.start + shift, start), window.end + shift
            run.coverage.append(replace(window, process=processes[window.process], start=begins, end=ends))
    for gap in recording.gaps:
        run.lost_events += gap.lost
        run.gaps += [
            replace(gap, process=processes[each], start=gap.start + shift, end=gap.end + shift)
            for each in (processes if gap.process is None else [gap.process])
            if each in processes
        ]
    run.headers.append(recording.header)
    run.end_reasons.append(recording.end.reason if recording.end else None)
    run.event_count += recording.event_count
    run.warnings += recording.warnings
    if left_out := period.timeline.events_without_thread:
        run.warnings.append(f"{left_out:,} events were left out, since their threads are not in the trace")
    run.complete &= recording.complete and not left_out
