"""A second pass over a recording's events that gives its holds and waits as INTERVAL rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...tracefile.events import Type
from ...tracefile.kinds import Kind
from ...tracefile.recording import Table
from ..model import INTERVAL, NOBODY, State
from .gilstate import GilStates
from .rows import Array, Rows, repeats, search, stable_order
from .stream import Step, Timeline, rebatched

# States by Kind.
_HOLDING, _WAITING = np.full(256, State.HOLD_LOCK, np.uint8), np.full(256, State.WAIT_LOCK, np.uint8)
_HOLDING[Kind.GIL], _WAITING[Kind.GIL] = State.HOLD_GIL, State.WAIT_GIL
_HOLDING[Kind.WORLD] = State.WORLD_STOPPED


@dataclass(frozen=True, slots=True)
class Numbering:
    """From a timeline's numbers and times to a Run's."""

    shift: int
    processes: int  # the id of its first process
    threads: int
    locks: Array  # by slot
    sites: Array


def replay(
    first: Timeline, ids: Numbering, merged: dict[int, int], kept_from: int, start: int, end: int
) -> Iterator[Table]:
    """`first` is the timeline that the Run was made from, and `start` and `end` are in the Run's time."""
    start, end = start - ids.shift, end - ids.shift
    timeline = Timeline(first.recording)
    timeline.cast.sites = dict(first.cast.sites)
    timeline.refresh(first.recorded_orders)
    stands_for = np.arange(len(ids.sites))
    stands_for[list(merged)] = list(merged.values())
    samples = Rows.empty("thread time site")
    gilstates = GilStates(timeline)
    for step, everything in _steps(timeline, first.now):
        spans = gilstates.step(step, everything)
        if len(spans := spans[(spans.end >= max(start, kept_from)) & (spans.start <= end)]):
            spans.start = np.maximum(spans.start, kept_from)
            yield _table(spans, ids, State.GILSTATE, NOBODY, NOBODY)
        samples = _with_samples(samples, timeline, step)
        holds = step.holds + step.open_holds if everything else step.holds
        waits = step.waits + step.open_waits if everything else step.waits
        waits = waits.only("lock thread since end site holder")[waits.last]
        waits.start = waits.since
        quiet = step.quiet[(step.quiet.end >= start) & (step.quiet.start <= end)]
        quiet.site = timeline.cast.number_sites(quiet.site)
        quiet.site[quiet.site >= len(ids.sites)] = 0  # its stack was lost, and the first pass never met it
        holds = holds.only("lock thread start end site") + quiet
        holds.holder = np.full(len(holds), NOBODY)
        rows = holds + waits
        rows.waiting = np.arange(len(rows)) >= len(holds)
        rows = rows[(rows.end >= max(start, kept_from)) & (rows.start <= end)]
        if len(rows):
            rows.lock, slots = timeline.table.heirs_in(first.table, rows.lock), rows.lock
            rows.kind = timeline.locks.kind[slots]
            rows.signal = first.locks.signal[rows.lock] | timeline.locks.signal[slots]
            rows.start = np.maximum(rows.start, kept_from)
            _give_samples(rows, samples, stands_for)
            rows = rows[rows.waiting | ~rows.signal]
            holder = np.where((rows.holder < 0) | rows.signal, NOBODY, rows.holder + ids.threads)
            yield _table(rows, ids, _states(rows), ids.locks[rows.lock], holder)
        starts = step.open_holds.start, step.open_waits.since, gilstates.carried.time
        if step.now > end and all((times > end).all() for times in starts):
            return
        if timeline.table.crowded:
            timeline.fold([])


def _steps(timeline: Timeline, until: int) -> Iterator[tuple[Step, bool]]:
    for batch in rebatched(timeline.recording.events()):
        yield timeline.step(batch), False
    yield timeline.step(until=until), True


def _with_samples(earlier: Rows, timeline: Timeline, step: Step) -> Rows:
    """Each thread's last sample so far, and this step's, by thread."""
    cast = timeline.cast
    fresh = step.events[(step.events.type == int(Type.SAMPLE)) & (step.events.site != 0)]
    fresh.thread = cast.by_native_ids(cast.process[fresh.thread], fresh.arg)
    samples = earlier[~np.roll(repeats(earlier.thread), -1)] + fresh[fresh.thread >= 0]
    return samples[stable_order(samples.thread)]


def _give_samples(rows: Rows, samples: Rows, stands_for: Array) -> None:
    if not len(samples):
        return
    holds = np.flatnonzero(~rows.waiting & (rows.kind == int(Kind.GIL)))
    last = samples[search(samples.thread, samples.time, rows.thread[holds], rows.end[holds], "right") - 1]
    hit = (
        (last.thread == rows.thread[holds])
        & (rows.start[holds] <= last.time)
        & (last.time <= rows.end[holds])
    )
    rows.site = rows.site.copy()
    rows.site[holds[hit]] = stands_for[last.site[hit]]


def _states(rows: Rows) -> Array:
    states: Array = np.where(rows.waiting, _WAITING.take(rows.kind), _HOLDING.take(rows.kind))
    states[rows.signal] = State.IDLE
    return states


def _table(rows: Rows, ids: Numbering, state: Array | int, lock: Array | int, holder: Array | int) -> Table:
    table = np.empty(len(rows), INTERVAL)
    table["start"], table["end"] = rows.start + ids.shift, rows.end + ids.shift
    table["thread"] = rows.thread + ids.threads
    table["lock"], table["site"] = lock, ids.sites[rows.site]
    table["holder"], table["state"] = holder, state
    return table
