"""Adds asyncio's tasks to a Run: their snapshots, and the places where samples found them waiting."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeVar

from ....tracefile.records import TaskHolder, TaskState, TaskWait, TaskWaits
from ... import stacks
from ...model import Run
from ...wait_model import Ender, WaitPlace
from .period import Period

_MAX_NAMES = 8  # of tasks, in one row
_Row = TypeVar("_Row", TaskState, TaskWait, TaskHolder)
_Value = TypeVar("_Value")
_Waiting = TypeVar("_Waiting", TaskWait, TaskHolder)


def add_tasks(run: Run, period: Period) -> None:
    recording, shift_ns = period.recording, period.record_shift_ns
    for snapshot in recording.task_snapshots:
        if (process := period.process_ids.get(snapshot.process)) is not None:
            tasks = tuple(_translated(period, snapshot.tasks))
            run.task_snapshots.append(
                replace(snapshot, process=process, time=snapshot.time + shift_ns, tasks=tasks)
            )

    @cache
    def line(site: int) -> Hashable:
        return stacks.user_frame(run.sites[site].frames)

    places: dict[Hashable, list[tuple[TaskWaits, TaskWait]]] = defaultdict(list)
    for record in recording.task_waits:
        for wait in _translated(period, record.waits):
            key = run.threads[wait.thread].process, line(wait.site), wait.resource, wait.on, wait.for_work
            places[key].append((record, wait))
    for found in places.values():
        waits = [wait for _, wait in found]
        first, holders = waits[0], defaultdict(list)
        process = run.threads[first.thread].process
        for holder in _translated(period, (holder for wait in waits for holder in wait.holders)):
            holders[line(holder.site), holder.asleep].append(holder)
        total_ns = sum(wait.total_ns for wait in waits)
        run.waits.append(
            WaitPlace(
                process=process,
                threads=tuple(_ranked(waits, lambda wait: [wait.thread])),
                tasks=tuple(_ranked(waits, lambda wait: wait.names)[:_MAX_NAMES]),
                on=first.on,
                resource=first.resource,
                for_work=first.for_work,
                count=sum(wait.count for wait in waits),
                total_ns=total_ns,
                max_ns=min(total_ns, max(wait.max_ns for wait in waits)),
                first=max(0, min(record.start for record, _ in found) + shift_ns),
                last=max(record.end for record, _ in found) + shift_ns,
                site=_ranked(waits, lambda wait: [wait.site])[0],
                sampled=True,
                ended_by=sorted(
                    (_ender(process, each) for each in holders.values()), key=lambda e: -e.total_ns
                ),
            )
        )


def _translated(period: Period, rows: Iterable[_Row]) -> Iterator[_Row]:
    """Yields the rows with the Run's ids of their threads and sites, less those of unknown threads."""
    numbering, ids = period.numbering, period.ids
    for row in rows:
        if (thread := numbering.threads.get(row.thread)) is not None:
            yield replace(row, thread=ids.thread(thread), site=ids.site(numbering.sites.get(row.site, 0)))


def _ender(process: int, holders: Sequence[TaskHolder]) -> Ender:
    return Ender(
        process=process,
        threads=tuple(_ranked(holders, lambda holder: [holder.thread])),
        tasks=tuple(_ranked(holders, lambda holder: holder.names)[:_MAX_NAMES]),
        total_ns=sum(holder.total_ns for holder in holders),
        site=_ranked(holders, lambda holder: [holder.site])[0],
        asleep=holders[0].asleep,
    )


def _ranked(rows: Sequence[_Waiting], values: Callable[[_Waiting], Iterable[_Value]]) -> list[_Value]:
    """Returns the values that the rows have, with those of the most waiting first."""
    totals = Counter[_Value]()
    for row in rows:
        for value in values(row):
            totals[value] += row.total_ns
    return [value for value, _ in totals.most_common()]
