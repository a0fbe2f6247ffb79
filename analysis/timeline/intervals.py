"""A second pass over a recording's events that gives its holds and waits as INTERVAL rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...tracefile.events import Type
from ...tracefile.kinds import Kind
from ...tracefile.recording import Table
from ..model import INTERVAL, NOBODY, State
from .arrays import Array, has, repeats, search, stable_order
from .gilstate import GilStatePairer
from .renumbering import Renumbering
from .rows import Rows
from .stream import Step, Timeline, rebatched
from .tables import ASSUMED, SpansWithSites, WaitPieces, ready_spans

# These give the state of a hold and of a wait, by the kind of lock.
_HOLDING, _WAITING = np.full(256, State.HOLD_LOCK, np.uint8), np.full(256, State.WAIT_LOCK, np.uint8)
_HOLDING[Kind.GIL], _WAITING[Kind.GIL] = State.HOLD_GIL, State.WAIT_GIL
_HOLDING[Kind.WORLD] = State.WORLD_STOPPED


@dataclass(kw_only=True)
class _Intervals(SpansWithSites):
    is_wait: Array
    holder: Array  # of a wait, or else NOBODY
    assumed: Array


@dataclass(kw_only=True)
class _Samples(Rows):
    thread: Array
    time: Array
    site: Array


def replay(
    first: Timeline, ids: Renumbering, merged_sites: Array, kept_from: int, start: int, end: int
) -> Iterator[Table]:
    """Yields the intervals that overlap the time from `start` to `end`, which are in the Run's time.

    `first` is the timeline that the Run was made from, and `ids` translates its numbers to the Run's.
    `merged_sites` gives the site that stands for each of its sampled sites.
    """
    start, end = start - ids.shift_ns, end - ids.shift_ns
    timeline = Timeline(first.recording)
    timeline.numbering.sites = dict(first.numbering.sites)
    timeline.refresh(first.recorded_orders)
    samples = _Samples.empty()
    gilstates = GilStatePairer(timeline)
    for step, include_open in _steps(timeline, first.now):
        spans = gilstates.step(step, include_open)
        if len(spans := spans[(spans.end >= max(start, kept_from)) & (spans.start <= end)]):
            spans.start = np.maximum(spans.start, kept_from)
            yield _table(spans, ids, State.GILSTATE, NOBODY, NOBODY)
        ready = _without_cpu(step, kept_from)
        if len(ready := ready[(ready.end >= max(start, kept_from)) & (ready.start <= end)]):
            yield _table(ready, ids, State.READY, NOBODY, NOBODY)
        samples = _with_samples(samples, timeline, step)
        uncontended = step.uncontended[(step.uncontended.end >= start) & (step.uncontended.start <= end)]
        uncontended.site = timeline.numbering.number_sites(uncontended.site)
        # Such a site's stack was lost, and the first pass never met it.
        uncontended.site[uncontended.site >= len(merged_sites)] = 0
        rows = _holds_and_waits(step, uncontended, include_open)
        if len(rows := rows[(rows.end >= max(start, kept_from)) & (rows.start <= end)]):
            own, rows.lock = rows.lock, timeline.lock_table.numbers_in(first.lock_table, rows.lock)
            kind, signal = (
                timeline.locks.kind[own],
                first.locks.signal[rows.lock] | timeline.locks.signal[own],
            )
            rows.start = np.maximum(rows.start, kept_from)
            _give_samples(
                rows, np.flatnonzero(~rows.is_wait & (kind == int(Kind.GIL))), samples, merged_sites
            )
            state = np.where(rows.is_wait, _WAITING.take(kind), _HOLDING.take(kind))
            idle = timeline.waits_for_work(own, rows.thread, rows.site, rows.assumed)
            state[signal] = np.where(idle | ~timeline.locks.signal[own], State.IDLE, State.WAIT_OTHER)[signal]
            rows.holder = np.where(signal, NOBODY, rows.holder)
            shown = rows.is_wait | ~signal
            rows = rows[shown]
            yield _table(rows, ids, state[shown], ids.locks[rows.lock], ids.threads[rows.holder])
        starts = (
            step.open_holds.start,
            step.open_waits.since,
            step.open_sleeps.since,
            gilstates.unfinished.time,
        )
        if step.now > end and all((times > end).all() for times in starts):
            return
        if timeline.lock_table.needs_grouping:
            timeline.group_locks([])


def _steps(timeline: Timeline, until: int) -> Iterator[tuple[Step, bool]]:
    """Yields each step, and whether it is the last."""
    for batch in rebatched(timeline.recording.events()):
        yield timeline.step(batch), False
    yield timeline.step(until=until), True


def _holds_and_waits(step: Step, uncontended: SpansWithSites, include_open: bool) -> _Intervals:
    """Returns a row for each hold, and one for each whole request."""
    holds = step.holds + step.open_holds if include_open else step.holds
    pieces = WaitPieces.joined(step.waits, step.sleeps, *(step.open_waits, step.open_sleeps) * include_open)
    waits = SpansWithSites.of(pieces)
    waits.start = pieces.since
    spans = SpansWithSites.joined(holds, uncontended, waits[pieces.last])
    hold_count = len(holds) + len(uncontended)
    holder = np.append(np.full(hold_count, NOBODY), pieces.holder[pieces.last])
    assumed = np.append(np.zeros(hold_count, bool), has(pieces.flags[pieces.last], ASSUMED))
    return _Intervals(
        **vars(spans), is_wait=np.arange(len(spans)) >= hold_count, holder=holder, assumed=assumed
    )


def _without_cpu(step: Step, earliest: int) -> SpansWithSites:
    """Returns the spans of a step's READY events."""
    ready = ready_spans(step.events)
    none = np.zeros(len(ready), np.int64)
    return SpansWithSites(
        lock=none, thread=ready.thread, start=ready.start.clip(earliest), end=ready.end, site=none
    )


def _with_samples(earlier: _Samples, timeline: Timeline, step: Step) -> _Samples:
    """Returns each thread's last sample so far and this step's samples, by thread."""
    numbering = timeline.numbering
    events = step.events[(step.events.type == int(Type.SAMPLE)) & (step.events.site != 0)]
    fresh = _Samples(
        thread=numbering.by_native_ids(numbering.process_of[events.thread], events.arg),
        time=events.time,
        site=events.site,
    )
    samples = earlier[~np.roll(repeats(earlier.thread), -1)] + fresh[fresh.thread >= 0]
    return samples[stable_order(samples.thread)]


def _give_samples(rows: _Intervals, holds: Array, samples: _Samples, merged_sites: Array) -> None:
    """Gives each of the rows at `holds` the site of the last sample during it, if there is one."""
    if not len(samples):
        return
    last = samples[search(samples.thread, samples.time, rows.thread[holds], rows.end[holds], "right") - 1]
    hit = (
        (last.thread == rows.thread[holds])
        & (rows.start[holds] <= last.time)
        & (last.time <= rows.end[holds])
    )
    rows.site = rows.site.copy()
    rows.site[holds[hit]] = merged_sites[last.site[hit]]


def _table(
    rows: SpansWithSites, ids: Renumbering, state: Array | int, lock: Array | int, holder: Array | int
) -> Table:
    table = np.empty(len(rows), INTERVAL)
    table["start"], table["end"] = rows.start + ids.shift_ns, rows.end + ids.shift_ns
    table["thread"], table["lock"], table["site"] = ids.threads[rows.thread], lock, ids.sites[rows.site]
    table["holder"], table["state"] = holder, state
    return table
