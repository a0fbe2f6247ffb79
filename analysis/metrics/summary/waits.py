"""Adds a period's waits to a Run, one row for each place in the program's own code."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from ....tracefile.kinds import Kind
from ....tracefile.records import Need
from ... import stacks
from ...model import Lock, Run
from ...naming import lock_phrase
from ...timeline.rows import tuples
from ...wait_model import Ender, WaitPlace
from .period import Period

MAX_PLACES = 1000  # Past this many, the smallest of each process are summed into rows without a stack.
MAX_ENDERS = 8  # of each place
OTHER_PLACES = "other things, summed"
_SOME_SIGNAL = "a condition, an event, a queue or a join"


@dataclass
class _Sums:
    """A place, with the totals from which its order and its stack are chosen."""

    place: WaitPlace
    summed_ns: int = 0  # the part of its waiting that the probes only summed
    threads: Counter[int] = field(default_factory=Counter)
    sites: Counter[int] = field(default_factory=Counter)
    enders: dict[tuple[int, bool, Hashable], Counter[tuple[int, int]]] = field(
        default_factory=lambda: defaultdict(Counter)
    )


def add_waits(run: Run, period: Period) -> None:
    counted, ids = period.analysis.wait_places, period.ids
    rows = counted.places + period.short_waits.places(period.last.now)
    is_summed = np.arange(len(rows)) >= len(counted.places)
    for_work = period.timeline.waits_for_work(rows.lock, rows.thread, rows.site, rows.assumed)
    places: dict[Hashable, _Sums] = {}
    by_stack: dict[tuple[int, int, int], _Sums] = {}  # by process, and by the timeline's lock and site

    @cache
    def line_of(site: int) -> Hashable:
        frame = stacks.own_frame(run.sites[site].frames)
        return frame and (frame.function, frame.file, frame.line)

    columns = rows.lock, rows.thread, rows.site, rows.assumed, rows.count, rows.total_ns, rows.max_ns
    for lock, thread, site, assumed, count, total_ns, max_ns, first, last, is_idle, summed in tuples(
        *columns, rows.first + ids.shift_ns, rows.last + ids.shift_ns, for_work, is_summed
    ):
        process, stack = run.threads[ids.thread(thread)].process, ids.site(site)
        own = run.locks[ids.lock(lock)] if lock else None
        need = period.timeline.assumed_need(thread) if assumed else run.sites[stack].need
        need = None if own and not own.signal else need
        on = _goal(own, need, is_from_snapshot=bool(assumed))
        if (key := (process, on, is_idle, line_of(stack))) not in places:
            places[key] = _Sums(
                WaitPlace(
                    process=process,
                    threads=(),
                    on=on,
                    resource=need.resource if need else None,
                    lock=own.id if own and not own.signal else None,
                    for_work=is_idle,
                    count=0,
                    total_ns=0,
                    max_ns=0,
                    first=first,
                    last=last,
                    site=0,
                )
            )
        sums = by_stack[process, lock, site] = places[key]
        _count(sums.place, count, total_ns, max_ns, first, last)
        sums.threads[ids.thread(thread)] += total_ns
        sums.sites[stack] += total_ns
        sums.summed_ns += total_ns * summed
    _add_enders(run, period, by_stack)
    run.waits += _at_most(sorted(map(_finish, places.values()), key=lambda place: -place.total_ns))


def _goal(lock: Lock | None, need: Need | None, *, is_from_snapshot: bool) -> str:
    """Returns what a wait is for, to complete "waits for"."""
    if need:
        return need.resource.traits.goal.format(need.name) if is_from_snapshot else need.name
    if lock is None:
        return "something, since before the recording" if is_from_snapshot else "a system call"
    return _SOME_SIGNAL if lock.kind == Kind.IDLE else lock_phrase(lock)


def _count(place: WaitPlace, count: int, total_ns: int, max_ns: int, first: int, last: int) -> None:
    place.count, place.total_ns, place.max_ns = (
        place.count + count,
        place.total_ns + total_ns,
        max(place.max_ns, max_ns),
    )
    place.first, place.last = min(place.first, first), max(place.last, last)


def _add_enders(run: Run, period: Period, by_stack: dict[tuple[int, int, int], _Sums]) -> None:
    """Sums who was waited for by their process and by the function of their own code that they were in."""
    ids, counted = period.ids, period.analysis.wait_places
    rows, wakers = counted.enders.rows(), counted.wakers.rows()

    @cache
    def function_of(site: int) -> Hashable:
        frame = stacks.own_frame(run.sites[site].frames)
        return frame and (frame.function, frame.file)

    waiters = ids.processes[rows.process], rows.lock, rows.site
    for process, lock, site, ender, at, asleep, value in tuples(
        *waiters, ids.threads[rows.ender], ids.sites[rows.ender_site], rows.asleep != 0, rows.value
    ):
        enders = by_stack[process, lock, site].enders
        enders[run.threads[ender].process, asleep, function_of(at)][ender, at] += value
    for lock, site, thread, waker, count in tuples(
        wakers.lock, wakers.site, ids.threads[wakers.thread], ids.threads[wakers.waker], wakers.value
    ):
        woken = by_stack[run.threads[thread].process, lock, site].place.woken
        woken[thread, waker] = woken.get((thread, waker), 0) + count


def _finish(sums: _Sums) -> WaitPlace:
    place = sums.place
    place.first, place.last = sorted((place.first, place.last))  # if none of its waits was recorded
    place.threads, place.site = _ranked(sums.threads), _ranked(sums.sites)[0]
    place.sampled = sums.summed_ns > 0
    scale = 1 + sums.summed_ns / max(place.total_ns - sums.summed_ns, 1)
    for (process, asleep, _), costs in sums.enders.items():
        threads, sites = Counter[int](), Counter[int]()
        for (thread, site), value in costs.items():
            threads[thread] += value
            sites[site] += value
        ender = Ender(
            process=process,
            threads=_ranked(threads),
            total_ns=int(costs.total() * scale),
            site=_ranked(sites)[0],
            asleep=asleep,
        )
        place.ended_by.append(ender)
    place.ended_by = sorted(place.ended_by, key=lambda ender: -ender.total_ns)[:MAX_ENDERS]
    return place


def _ranked(totals: Counter[int]) -> tuple[int, ...]:
    return tuple(key for key, _ in totals.most_common())


def _at_most(places: list[WaitPlace]) -> list[WaitPlace]:
    """Returns the greatest places, and for each process the sums of the rest."""
    rest: dict[tuple[int, bool], WaitPlace] = {}
    for place in places[MAX_PLACES:]:
        if (summed := rest.setdefault((place.process, place.for_work), place)) is place:
            place.on, place.resource, place.lock, place.site = OTHER_PLACES, None, None, 0
            place.ended_by, place.woken = [], {}
        else:
            _count(summed, place.count, place.total_ns, place.max_ns, place.first, place.last)
            summed.threads += place.threads
    for place in rest.values():
        place.threads = tuple(dict.fromkeys(place.threads))
    return [*places[:MAX_PLACES], *rest.values()]
