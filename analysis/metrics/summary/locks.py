"""Adds a period's locks to a Run, with their names and figures."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ....tracefile.events import ADDRESS_MASK, SHORT_WAIT_NS
from ....tracefile.kinds import Kind
from ....tracefile.levels import Level
from ...model import Lock, Run
from ...naming import gil_label, lock_label
from ...timeline.arrays import Array, repeats, sums
from ...timeline.rows import LockSums, tuples
from ..totals import bin_middle
from .period import Period


def add_locks(run: Run, period: Period) -> None:
    numbers = np.flatnonzero(period.locks.used)
    added = list(_named_locks(run, period, numbers))
    run.locks += added
    _set_totals(run, period, numbers, added)
    _set_summed_waits(run, period)
    _set_distributions(run, period)
    by_age = np.argsort(period.locks.first_seen[numbers], kind="stable").tolist()
    _describe_gils(run, period, [added[index] for index in by_age if added[index].kind == Kind.GIL])


def _named_locks(run: Run, period: Period, numbers: Array) -> Iterator[Lock]:
    ids, rows, recorded = period.ids, period.locks[numbers], list(period.numbering.processes)
    sites = (
        ids.sites[period.timeline.lock_table.site(numbers)],
        ids.sites[rows.waited_at],
        ids.sites[rows.taken_at],
    )
    for id, process, key, kind, signal, several_threads, group_size, site, waited_at, taken_at in tuples(
        ids.locks[numbers],
        rows.process,
        rows.key,
        rows.kind,
        rows.signal,
        rows.several_threads,
        rows.group_size,
        *sites,
    ):
        kind, symbol = Kind(kind), period.recording.lock_names.get((recorded[process], key & ADDRESS_MASK))
        yield Lock(
            id=id,
            process=period.process_ids[recorded[process]],
            key=key,
            label=lock_label(kind, key, symbol, (run.sites[waited_at], run.sites[taken_at]), group_size),
            kind=kind,
            site=site,
            static=symbol is not None or kind.traits.part_of_interpreter,
            signal=signal,
            several_threads=several_threads,
            group_size=group_size,
        )


def _set_totals(run: Run, period: Period, numbers: Array, locks: list[Lock]) -> None:
    rows, waited = period.locks[numbers], sums(period.blame.lock, period.blame.value, len(period.locks))
    watched = period.analysis.totals.locks_watched_ns(period.last.now)[rows.process]
    mostly_held = (2 * (rows.earlier_hold_ns + rows.hold_ns) > watched) & (watched > 0) & ~rows.signal
    figures = tuples(waited[numbers], rows.acquisitions, rows.hold_ns, mostly_held)
    for lock, (wait_ns, acquisitions, hold_ns, is_mostly_held) in zip(locks, figures, strict=True):
        level = lock.kind.traits.holds_seen_at
        lock.wait_ns, lock.mostly_held = wait_ns, is_mostly_held and level == Level.LOCKS
        if level and run.processes[lock.process].covered_ns[level]:
            lock.acquisitions, lock.hold_ns = acquisitions, None if lock.signal else hold_ns


def _set_summed_waits(run: Run, period: Period) -> None:
    times, counts = (each.rows() for each in (period.short_waits.summed_ns, period.short_waits.summed_count))
    for lock, time_ns, count in tuples(period.ids.locks[times.lock], times.value, counts.value):
        run.locks[lock].summed_ns += time_ns
        run.locks[lock].summed_waits += count


def _set_distributions(run: Run, period: Period) -> None:
    """Sets where each lock was waited for, and how long the waits were."""
    ids, totals = period.ids, period.analysis.totals
    sites, histogram = totals.contended_sites.rows(), totals.histogram.rows()
    for number, own in _by_lock(period, sites):
        pairs = tuples(ids.sites[sites.site[own]], ids.sites[sites.holder_site[own]])
        run.locks[ids.lock(number)].contended_sites = frozenset(pairs)
    for number, own in _by_lock(period, histogram):
        lock, bins = run.locks[ids.lock(number)], histogram[own[np.argsort(histogram.bin[own])]]
        lock.wait_max_ns = int(period.locks.longest_wait_ns[number])
        lock.contended = int(bins.value.sum()) + lock.summed_waits
        middles = bin_middle(bins.bin)
        middles[-1] = lock.wait_max_ns
        short = np.cumsum(bins.value * (middles < SHORT_WAIT_NS))  # these stand for the summed waits
        bins.value = bins.value + np.diff(short * lock.summed_waits // max(short[-1], 1), prepend=0)
        counts = np.cumsum(bins.value)
        ranks = np.searchsorted(100 * counts, [50 * counts[-1], 99 * counts[-1]])
        lock.wait_p50_ns, lock.wait_p99_ns = middles[ranks].tolist()
        lock.wait_histogram = tuple(tuples(middles, bins.value))


def _by_lock(period: Period, rows: LockSums) -> Iterator[tuple[int, Array]]:
    """Yields the number of each lock that is no signal, with the indexes of its rows."""
    order = np.flatnonzero(~period.locks.signal[rows.lock])
    order = order[np.argsort(rows.lock[order], kind="stable")]
    heads = np.flatnonzero(~repeats(rows.lock[order]))
    return zip(rows.lock[order[heads]].tolist(), np.split(order, heads[1:]), strict=False)


def _describe_gils(run: Run, period: Period, gils: list[Lock]) -> None:
    """Numbers each process's GILs, which come oldest first, and gives it the figures of the busiest."""
    wanted = period.analysis.totals.gil_wanted.rows()
    wanted_ns = dict(tuples(period.ids.locks[wanted.lock], period.short_waits.wanted_ns(wanted)[wanted.lock]))
    by_process: dict[int, list[Lock]] = {}
    for gil in gils:
        by_process.setdefault(gil.process, []).append(gil)
        gil.label = gil_label(len(by_process[gil.process]))
    for process in (run.processes[id] for id in period.process_ids.values()):
        if process.problem or not (process.python or process.id in by_process):
            continue
        own = by_process.get(process.id, [])
        busiest = max(own, key=lambda gil: (gil.hold_ns or 0, gil.wait_ns), default=None)
        # Where no event or snapshot shows the GIL, one thread may well have had it throughout.
        if (covered := process.covered_ns[Level.GIL]) and (busiest or process.free_threaded):
            process.gil_utilization = min(1.0, (busiest.hold_ns or 0) / covered) if busiest else 0.0
        if covered := process.covered_ns[Level.WAITS]:
            process.gil_contention = min(1.0, wanted_ns.get(busiest.id, 0) / covered) if busiest else 0.0
