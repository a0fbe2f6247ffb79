"""cpu-starved: the holder of a lock was ready to run, but had no CPU or was stopped, while others waited."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...model import Run, RunProcess
from ...naming import lock_phrase, thread_phrase
from ...wait_model import StarvedHolder
from ...words import counted, duration, listed
from ..describe import evidence
from ..detector import Context, Detector
from ..finding import Finding, make_id

KIND = "cpu-starved"
MIN_LONGEST_NS = 20_000_000  # any busy machine keeps a thread off the CPU for a few milliseconds
MIN_COST_NS = 100_000_000
MIN_SHARE = 0.2  # of all the waiting for that lock


def find(run: Run, context: Context) -> Iterator[Finding]:
    """Yields one finding for the whole job, since it is the host that is at fault."""
    rows = [row for row in run.starved_holders if _starves(run, row)]
    if (
        sum(row.cost_ns for row in rows) >= MIN_COST_NS
        and max(row.longest_ns for row in rows) >= MIN_LONGEST_NS
    ):
        yield _finding(run, rows)


def _starves(run: Run, row: StarvedHolder) -> bool:
    lock = run.locks[row.lock]
    return lock.holder_time is not None and lock.holder_time.ready_ns >= MIN_SHARE * lock.wait_ns


def _finding(run: Run, all_rows: Sequence[StarvedHolder]) -> Finding:
    """Tells of stops or of the lack of a CPU, whichever kept a holder from running for longest at once."""
    stopped = max(all_rows, key=lambda row: row.longest_ns).stopped
    rows = [row for row in all_rows if row.stopped == stopped]
    worst, cost_ns = rows[0], sum(row.cost_ns for row in rows)
    other_ns = sum(row.cost_ns for row in all_rows) - cost_ns
    process, lock = run.process_of(worst.thread), run.locks[worst.lock]
    throttled = not stopped and _is_throttled(run, process)
    state = "was stopped" if stopped else "was ready to run but had no CPU"
    others = len({row.thread for row in rows}) - 1
    summary = (
        f"{thread_phrase(run, run.threads[worst.thread])} held {lock_phrase(lock)} while it {state}, "
        f"for up to {duration(worst.longest_ns)} at a time. "
        f"{'With ' + counted(others, 'more such holder') + ', that' if others else 'That'} "
        f"cost other threads {duration(cost_ns)}."
    )
    if stopped:
        advice = "See what stops the process: a signal, a debugger, a profiler or the cgroup freezer."
    elif throttled:
        limit, length = f"{process.cpu_limit:g}", duration(process.throttled_ns)
        summary += f" Its cgroup may use {limit} CPUs, and was throttled for {length}."
        advice = "Raise the CPU limit of its container (cpu.max), or run fewer threads and processes in it."
    else:
        advice = (
            "Give the job more CPUs, or run less beside it. Check its CPU affinity and nice values, and how "
            "many threads its libraries start (OMP_NUM_THREADS)."
        )
    names = dict.fromkeys(run.locks[row.lock].name for row in rows)
    notes = [f"The locks were {listed(names)}."] * (len(names) > 1)
    if other_ns >= MIN_COST_NS:
        notes.append(
            f"Holders that {'had no CPU' if stopped else 'were stopped'} cost another {duration(other_ns)}."
        )
    return Finding(
        id=make_id(KIND),
        kind=KIND,
        severity="info",
        job_state="limited",
        limited_by="a stopped thread" if stopped else "a lack of CPUs",
        summary=summary,
        advice=advice,
        locks=tuple(names),
        evidence=(
            evidence(run, worst.thread, f"held {lock_phrase(lock)}, and {state}", worst.site, worst.time),
        ),
        notes=tuple(notes),
        time=worst.time,
        processes=tuple(dict.fromkeys(run.threads[row.thread].process for row in rows)),
        cost_ns=cost_ns,
        lock_ids=tuple(dict.fromkeys(row.lock for row in rows)),
    )


def _is_throttled(run: Run, process: RunProcess) -> bool:
    """Returns whether throttling accounts for half of the time that its worst-off thread had no CPU."""
    ready_ns = max(thread.ready_ns or 0 for thread in run.threads if thread.process == process.id)
    return process.throttled_ns > 0 and 2 * process.throttled_ns >= ready_ns


DETECTOR = Detector(kind=KIND, find=find)
