"""A run as pandas DataFrames, for the Python API and for Parquet. docs/exports.md explains the columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np
import pandas as pd

from ....base.errors import GilscopeError
from ....tracefile.levels import Level
from ... import stacks
from ...findings.finding import Finding
from ...model import INTERVAL, Run, State
from ...wait_model import WaitPlace
from ...words import safe

MAX_INTERVAL_EVENTS = 20_000_000  # about half as many rows, which take 3 GB while they are sorted

_TEXT, _INT, _MAYBE, _NAME = "string", "int64", "Int64", "category"
_WHERE = {"process": _INT, "host": _TEXT, "rank": _MAYBE, "pid": _INT}
COLUMNS = {
    "intervals": {
        **_WHERE,
        "host": _NAME,
        "tid": _INT,
        "thread": _NAME,
        "state": _NAME,
        "time": "datetime64[ns, UTC]",
        **dict.fromkeys(("start_ns", "end_ns", "duration_ns"), _INT),
        "lock_id": _MAYBE,
        "lock": _NAME,
        "holder_tid": _MAYBE,
        "holder": _NAME,
        "place": _NAME,
    },
    "threads": {
        **_WHERE,
        "tid": _INT,
        "thread": _TEXT,
        **dict.fromkeys(("start_ns", "end_ns"), _INT),
        **dict.fromkeys(("gil_acquisitions", "gil_hold_ns", "gil_wait_ns", "gilstate_ensures"), _MAYBE),
        **dict.fromkeys(("lock_wait_ns", "idle_ns"), _MAYBE),
        **dict.fromkeys(("watched_ns", "gil_watched_ns"), _INT),
        **dict.fromkeys(("other_wait_ns", "ready_ns", "running_ns", "unwatched_ns"), _MAYBE),
    },
    "waits": {
        **_WHERE,
        **dict.fromkeys(("threads", "tasks", "on"), _TEXT),
        **dict.fromkeys(("for_work", "sampled"), "bool"),
        **dict.fromkeys(("count", "total_ns", "max_ns"), _INT),
        **dict.fromkeys(("place", "stack", "ended_by", "ended_by_place"), _TEXT),
        "ended_by_ns": _MAYBE,
    },
    "locks": {
        **_WHERE,
        "lock_id": _INT,
        **dict.fromkeys(("lock", "kind"), _TEXT),
        **dict.fromkeys(("acquisitions", "hold_ns"), _MAYBE),
        **dict.fromkeys(("contended", "wait_ns"), _INT),
        **dict.fromkeys(("wait_p50_ns", "wait_p99_ns", "wait_max_ns"), _MAYBE),
    },
    "blame": {
        **_WHERE,
        "lock_id": _INT,
        "lock": _TEXT,
        "waiter_tid": _INT,
        **dict.fromkeys(("waiter", "cause"), _TEXT),
        "holder_tid": _MAYBE,
        **dict.fromkeys(("holder", "place", "holder_stack"), _TEXT),
        "wait_ns": _INT,
        **dict.fromkeys(("estimated", "summed"), "bool"),
    },
    "labels": {
        **_WHERE,
        "tid": _INT,
        **dict.fromkeys(("thread", "label"), _TEXT),
        **dict.fromkeys(("depth", "start_ns", "end_ns", "duration_ns"), _INT),
    },
    "findings": {
        **_WHERE,
        **dict.fromkeys(("id", "kind", "severity", "summary", "advice"), _TEXT),
    },
}


def _frame(table: str, rows: Iterable[Sequence[object]]) -> pd.DataFrame:
    # Through `object`, since pandas would make floats of a column of integers with a None.
    clean = [[safe(value) if isinstance(value, str) else value for value in row] for row in rows]
    return pd.DataFrame(clean, columns=list(COLUMNS[table]), dtype=object).astype(COLUMNS[table])


def _where(run: Run, process: int) -> tuple[int, str, int | None, int]:
    found = run.processes[process]
    return process, found.host, found.rank, found.pid


def _place(run: Run, site: int) -> str | None:
    return stacks.place(run.sites[site].frames) if run.sites[site].frames else None


def _stack(run: Run, site: int) -> str | None:
    return "; ".join(map(stacks.label, run.sites[site].frames)) or None


def threads(run: Run) -> pd.DataFrame:
    return _frame(
        "threads",
        (
            (
                *_where(run, t.process),
                *(t.tid, t.name, t.start, t.end),
                *(
                    t.gil_acquisitions,
                    t.gil_hold_ns,
                    t.gil_wait_ns,
                    t.gilstate_ensures,
                    t.lock_wait_ns,
                    t.idle_ns,
                ),
                *(run.processes[t.process].covered_ns[level] for level in (Level.WAITS, Level.GIL)),
                *(t.other_wait_ns, t.ready_ns, t.running_ns, t.unwatched_ns),
            )
            for t in run.threads
        ),
    )


def waits(run: Run) -> pd.DataFrame:
    def names(threads: Iterable[int]) -> str:
        return ", ".join(dict.fromkeys(run.threads[thread].name for thread in threads))

    def ended_by(place: WaitPlace) -> tuple[object, ...]:
        main = next(iter(place.ended_by), None)
        if main is None:
            return None, None, None
        return ", ".join(main.tasks) or names(main.threads), _place(run, main.site), main.total_ns

    return _frame(
        "waits",
        (
            (
                *_where(run, row.process),
                *(names(row.threads), ", ".join(row.tasks), row.on, row.for_work, row.sampled),
                *(row.count, row.total_ns, row.max_ns, _place(run, row.site), _stack(run, row.site)),
                *ended_by(row),
            )
            for row in run.waits
        ),
    )


def locks(run: Run) -> pd.DataFrame:
    return _frame(
        "locks",
        (
            (
                *_where(run, lock.process),
                *(lock.id, lock.name, lock.kind.name.lower(), lock.acquisitions, lock.hold_ns),
                *(lock.contended, lock.wait_ns, lock.wait_p50_ns, lock.wait_p99_ns, lock.wait_max_ns),
            )
            for lock in run.locks
        ),
    )


def blame(run: Run) -> pd.DataFrame:
    def tid(thread: int | None) -> int | None:
        return None if thread is None else run.threads[thread].tid

    @cache
    def stack(site: int) -> tuple[str | None, str | None]:
        return _place(run, site), _stack(run, site)

    return _frame(
        "blame",
        (
            (
                *_where(run, run.locks[row.lock].process),
                *(row.lock, run.locks[row.lock].name, tid(row.waiter), run.threads[row.waiter].name),
                *(row.cause.value, tid(row.holder), run.holder_name(row), *stack(row.site)),
                *(row.wait_ns, row.estimated, row.summed),
            )
            for row in run.blame
        ),
    )


def labels(run: Run) -> pd.DataFrame:
    return _frame(
        "labels",
        (
            (
                *_where(run, run.threads[thread].process),
                *(run.threads[thread].tid, run.threads[thread].name, run.sites[site].text),
                *(depth, start, end, end - start),
            )
            for start, end, thread, site, depth in run.labels.tolist()
        ),
    )


def findings(run: Run, found: Sequence[Finding]) -> pd.DataFrame:
    return _frame(
        "findings",
        (
            (*_where(run, process), f.id, f.kind, f.severity, f.summary, f.advice)
            for f in found
            for process in f.processes
        ),
    )


def all_intervals(run: Run) -> pd.DataFrame:
    """Returns the intervals as one table, in order of start. Refuses at once if that would be too large."""
    remedy = 'Write it with trace.export("parquet", folder), which needs little memory, and query that.'
    if run.event_count > MAX_INTERVAL_EVENTS:
        raise GilscopeError(
            f"The table of intervals is held in memory only for up to {MAX_INTERVAL_EVENTS:,} events, and "
            f"this trace has {run.event_count:,}.",
            remedy,
        )
    try:
        return pd.concat(intervals(run)).sort_values("start_ns", kind="stable", ignore_index=True)
    except MemoryError:
        raise GilscopeError("There is not enough memory for the table of intervals.", remedy) from None


def intervals(run: Run) -> Iterator[pd.DataFrame]:
    """Yields the table of intervals in batches, and always at least one.

    Every lookup table here ends with a null, so that NOBODY, which is -1, gives null.
    """

    def names(values: Iterable[str | None]) -> pd.Categorical:
        return pd.Categorical([*(value and safe(value) for value in values), None])

    def numbers(values: Iterable[int | None]) -> pd.api.extensions.ExtensionArray:
        return pd.array([*values, None], dtype="Int64")

    process_of = np.array([thread.process for thread in run.threads], np.int64)
    hosts, ranks = names(p.host for p in run.processes), numbers(p.rank for p in run.processes)
    pids, tids = numbers(p.pid for p in run.processes), numbers(t.tid for t in run.threads)
    thread_names, lock_names = names(t.name for t in run.threads), names(lock.name for lock in run.locks)
    lock_ids, places = numbers(range(len(run.locks))), names(_place(run, s) for s in range(len(run.sites)))
    states = names([None, *(state.name.lower() for state in State)])
    for batch in chain([np.empty(0, INTERVAL)], run.intervals()):
        thread, lock, holder = batch["thread"], batch["lock"], batch["holder"]
        process = process_of[thread]
        columns = (
            *(process, hosts[process], ranks[process], pids[process], tids[thread], thread_names[thread]),
            *(states[batch["state"]], pd.to_datetime(batch["start"] + run.wall_start, unit="ns", utc=True)),
            *(batch["start"], batch["end"], batch["end"] - batch["start"], lock_ids[lock], lock_names[lock]),
            *(tids[holder], thread_names[holder], places[batch["site"]]),
        )
        yield pd.DataFrame(dict(zip(COLUMNS["intervals"], columns, strict=True))).astype(COLUMNS["intervals"])
