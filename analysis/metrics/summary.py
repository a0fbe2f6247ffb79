"""Adds a settled Analysis to a Run: new ids, the run's clock, names, and None for what wasn't measured."""

from __future__ import annotations

from dataclasses import replace
from itertools import starmap
from typing import TypeVar

import numpy as np

from ...tracefile.events import ADDRESS_MASK
from ...tracefile.kinds import Kind
from ...tracefile.levels import Level
from ..model import (
    NOBODY,
    RUN_ORDER,
    Basis,
    Blame,
    BlockedWithGil,
    Cause,
    Convoy,
    Held,
    Lock,
    LongHold,
    RareEvent,
    Run,
    RunGilState,
    RunProcess,
    RunThread,
    RunThreadState,
    Waiting,
)
from ..naming import common_stacks, gil_label, lock_label, merge_stacks
from ..timeline import crowds
from ..timeline.intervals import Numbering
from ..timeline.rows import NEVER, Array, Rows, Tally, has, repeats, sums
from ..timeline.stream import Step
from ..timeline.windows import HOLD_LEVEL
from .analysis import Analysis
from .blame import DURING, ESTIMATED, HANDOFF
from .estimates import with_guesses
from .totals import bin_middle

_Row = TypeVar(
    "_Row", Held, Waiting, RareEvent, RunThreadState, RunGilState, LongHold, BlockedWithGil, Convoy
)


class Summary:
    """`ids` and `merged` are what a later pass needs to speak of the same things."""

    def __init__(self, run: Run, analysis: Analysis, last: Step, shift: int) -> None:
        self._run, self._analysis, self._last = run, analysis, last
        self._recording, self._timeline = analysis.recording, analysis.timeline
        self._cast, self._locks = analysis.timeline.cast, analysis.timeline.locks
        self._clock = shift - self._recording.header.start  # from the records' times to the run's
        self._start = min(analysis.figures.start, last.now)
        used = self._locks.used
        locks = np.where(used, len(run.locks) + np.cumsum(used) - 1, NOBODY)
        self.ids = Numbering(shift, len(run.processes), len(run.threads), locks, self._add_sites())

        blame = analysis.blamer.tally.rows()
        signal = self._locks.signal[blame.lock]
        self._blame, self._idle = blame[~signal], blame[signal]
        self.merged = self._merged_sites()
        self._add_processes()
        self._add_threads()
        self._add_locks()
        self._add_blame()
        self._add_records()
        self._add_orders()
        self._add_details()

    def _add_sites(self) -> Array:
        sites, known = self._run.sites, self._recording.sites
        for site in known:
            self._cast.site(site)
        ids = np.zeros(len(self._cast.sites), np.int64)
        for site, number in self._cast.sites.items():
            if site and site in known:
                ids[number] = len(sites)
                sites.append(replace(known[site], id=len(sites)))
        return ids

    def _merged_sites(self) -> dict[int, int]:
        sampled = self._blame[has(self._blame.basis, DURING)]
        totals = sums(sampled.site, sampled.value, len(self.ids.sites))
        weights = {site: int(totals[site]) for site in dict.fromkeys(sampled.site.tolist())}
        merged = merge_stacks(
            {n: self._run.sites[self.ids.sites[n]] for n in weights if self.ids.sites[n]}, weights
        )
        return merged | {number: 0 for number in weights if number not in merged}

    def _add_processes(self) -> None:
        ids, now, windows = self.ids, self._last.now, self._timeline.windows
        for recorded, number in self._cast.processes.items():
            record = self._recording.processes[recorded]
            parent = self._cast.processes.get(record.parent) if record.parent is not None else None
            start = min(max(record.start + self._clock, self._start + ids.shift), now + ids.shift)
            self._run.processes.append(
                RunProcess(
                    id=ids.processes + number,
                    pid=record.pid,
                    name=record.name,
                    host=self._recording.header.host,
                    label="",
                    trace=len(self._run.headers),
                    start=start,
                    end=max(start, min(int(windows.last[number]), now) + ids.shift),
                    ended=record.end is not None,
                    parent=None if parent is None else ids.processes + parent,
                    python=record.python,
                    free_threaded=record.free_threaded,
                    rank=record.rank,
                    switch_interval=record.switch_interval,
                    exit=record.exit,
                    execed=record.execed,
                    problem=record.problem,
                    told_to_end=record.told_to_end and record.told_to_end + self._clock,
                    killed=record.killed,
                    covered_ns={level: windows.covered(number, level, self._start, now) for level in Level},
                )
            )

    def _add_threads(self) -> None:
        cast, figures, blame, count = self._cast, self._analysis.figures, self._blame, len(self._cast.threads)
        on_gil = self._locks.kind[blame.lock] == Kind.GIL
        gil_wait = sums(blame.waiter, blame.value * on_gil, count)
        lock_wait = sums(blame.waiter, blame.value * ~on_gil, count)
        slept = figures.idle.rows()
        idle = sums(slept.thread, slept.value, count) + sums(self._idle.waiter, self._idle.value, count)
        # A thread that nobody names has the name of the program, which says nothing of the thread.
        records, processes = self._recording.threads, self._recording.processes
        programs = {
            (each.process, each.native_name)
            for each in records.values()
            if each.process in processes and each.tid == processes[each.process].pid
        }
        for recorded, number in cast.threads.items():
            record = records[recorded]
            inherited = (record.process, record.native_name) in programs
            process = self._run.processes[self.ids.processes + cast.process[number]]
            start = min(max(process.start, int(cast.born[number]) + self.ids.shift), process.end)
            exited = bool(cast.exited[number] != NEVER)
            thread = RunThread(
                id=self.ids.threads + number,
                process=process.id,
                tid=record.tid,
                ns_tid=record.ns_tid,
                name=record.name or ("" if inherited else record.native_name) or f"thread {record.tid}",
                python=record.python or bool(cast.gil[number] > 0 or gil_wait[number]),
                start=start,
                end=max(start, min(int(cast.exited[number]) + self.ids.shift, process.end)),
                exited=exited,
            )
            if process.covered_ns[Level.WAITS]:
                thread.lock_wait_ns, thread.idle_ns = int(lock_wait[number]), int(idle[number])
                thread.gil_wait_ns = None if process.problem else int(gil_wait[number])
            if process.covered_ns[Level.GIL] and not process.problem:
                for name, column in vars(figures.threads).items():
                    setattr(thread, name, int(column[number]))
            self._run.threads.append(thread)

    def _add_locks(self) -> None:
        run, ids, table, figures = self._run, self.ids, self._timeline.table, self._analysis.figures
        slots = np.flatnonzero(self._locks.used)
        locks = self._locks[slots]
        locks.waited = sums(self._blame.lock, self._blame.value, len(self._locks))[slots]
        locks.site, locks.id, locks.level = (
            ids.sites[table.site(slots)],
            ids.locks[slots],
            HOLD_LEVEL[locks.kind],
        )
        locks.waited_at, locks.taken_at = ids.sites[locks.waited_at], ids.sites[locks.taken_at]
        recorded = list(self._cast.processes)
        for (
            id,
            number,
            key,
            kind,
            site,
            waited_at,
            taken_at,
            signal,
            several,
            folded,
            level,
            count,
            held,
            wait,
        ) in locks.tuples(
            "id process key kind site waited_at taken_at signal several folded level acquisitions held waited"
        ):
            process = run.processes[ids.processes + number]
            symbol = self._recording.lock_names.get((recorded[number], key & ADDRESS_MASK))
            label = lock_label(Kind(kind), key, symbol, (run.sites[waited_at], run.sites[taken_at]), folded)
            static = symbol is not None or kind in (Kind.GIL, Kind.WORLD)
            lock = Lock(
                id, process.id, key, label, Kind(kind), site, static, signal, several, folded, wait_ns=wait
            )
            if level and process.covered_ns[Level(level)]:
                lock.acquisitions, lock.hold_ns = count, None if signal else held
            run.locks.append(lock)
        by_age = [run.locks[id] for id in locks.id[np.argsort(locks.born, kind="stable")].tolist()]
        self._describe_gils([lock for lock in by_age if lock.kind == Kind.GIL])
        for slot, rows in self._by_lock(figures.sites):
            pairs = zip(ids.sites[rows.site].tolist(), ids.sites[rows.holder_site].tolist(), strict=True)
            run.locks[ids.locks[slot]].contended_sites = frozenset(pairs)
        for slot, rows in self._by_lock(figures.histogram):
            lock, rows = run.locks[ids.locks[slot]], rows[np.argsort(rows.bin)]
            lock.wait_max_ns, lock.contended = int(self._locks.longest[slot]), int(rows.value.sum())
            middles = bin_middle(rows.bin)
            middles[-1] = lock.wait_max_ns
            ranks = np.searchsorted(100 * np.cumsum(rows.value), [50 * lock.contended, 99 * lock.contended])
            lock.wait_p50_ns, lock.wait_p99_ns = middles[ranks].tolist()
            lock.wait_histogram = tuple(zip(middles.tolist(), rows.value.tolist(), strict=True))

    def _by_lock(self, tally: Tally) -> list[tuple[int, Rows]]:
        rows = tally.rows()
        rows = rows[~self._locks.signal[rows.lock]]
        order = np.argsort(rows.lock, kind="stable")
        heads = np.flatnonzero(~repeats(rows.lock[order]))
        slots = rows.lock[order[heads]]
        return [
            (slot, rows[own]) for slot, own in zip(slots.tolist(), np.split(order, heads[1:]), strict=False)
        ]

    def _describe_gils(self, gils: list[Lock]) -> None:
        wanted = self._analysis.figures.wanted.rows()
        waited = dict(zip(self.ids.locks[wanted.lock].tolist(), wanted.value.tolist(), strict=True))
        by_process: dict[int, list[Lock]] = {}
        for gil in gils:
            by_process.setdefault(gil.process, []).append(gil)
            gil.label = gil_label(len(by_process[gil.process]))
        for process in self._run.processes[self.ids.processes :]:
            if process.problem or not (process.python or process.id in by_process):
                continue
            own = by_process.get(process.id, [])
            busiest = max(own, key=lambda gil: (gil.hold_ns or 0, gil.wait_ns), default=None)
            if covered := process.covered_ns[Level.GIL]:
                process.gil_utilization = min(1.0, (busiest.hold_ns or 0) / covered) if busiest else 0.0
            if covered := process.covered_ns[Level.WAITS]:
                process.gil_contention = min(1.0, waited.get(busiest.id, 0) / covered) if busiest else 0.0

    def _add_blame(self) -> None:
        ids, rows = self.ids, self._blame.only("lock waiter holder site basis value")
        stands_for = np.arange(len(ids.sites))
        stands_for[list(self.merged)] = list(self.merged.values())
        rows.site = ids.sites[np.where(has(rows.basis, DURING), stands_for[rows.site], rows.site)]
        rows.basis = np.where(rows.site, rows.basis, rows.basis & ~DURING)
        rows = with_guesses(rows)
        totals = Tally("lock waiter holder site basis")
        totals.add(
            lock=ids.locks[rows.lock],
            waiter=rows.waiter + ids.threads,
            holder=rows.holder,
            site=rows.site,
            basis=rows.basis & (DURING | ESTIMATED | crowds.MIXED),
            value=rows.value,
        )
        rows = totals.rows()
        if len(rows) > crowds.MAX_ROWS or (rows.holder == crowds.SEVERAL).any():
            rows = crowds.summed(self._with_common_stacks(rows))
        rows = rows[np.argsort(-rows.value, kind="stable")]
        causes = np.array([Cause.UNKNOWN, Cause.HELD, Cause.HANDOFF], object)
        bases = np.array([Basis.NONE, Basis.TAKEN, Basis.DURING], object)
        rows.cause = causes[crowds.is_held(rows.holder) + 2 * (rows.holder == HANDOFF)]
        rows.estimated, rows.mixed = has(rows.basis, ESTIMATED), has(rows.basis, crowds.MIXED)
        rows.basis = bases[(rows.site != 0).astype(np.int64) + has(rows.basis, DURING)]
        rows.holder = np.where(rows.holder >= 0, rows.holder + ids.threads, np.array(None))
        self._run.blame += starmap(
            Blame, rows.tuples("lock waiter cause holder site basis value estimated mixed")
        )

    def _with_common_stacks(self, rows: Rows) -> Rows:
        """Returns the blame with one new site for all the stacks of each place in the program."""
        sites = self._run.sites
        stands_for = np.arange(len(sites))
        for members, site in common_stacks({n: sites[n] for n in np.unique(rows.site).tolist() if n}):
            stands_for[members] = len(sites)
            sites.append(replace(site, id=len(sites)))
        rows.basis = rows.basis | (stands_for[rows.site] != rows.site) * crowds.MIXED
        rows.site = stands_for[rows.site]
        return rows

    def _add_records(self) -> None:
        run, recording, start = self._run, self._recording, self._start + self.ids.shift
        processes = {
            recorded: self.ids.processes + number for recorded, number in self._cast.processes.items()
        }
        for window in recording.coverage.values():
            if window.process in processes and window.end + self._clock >= start:
                begins, ends = max(window.start + self._clock, start), window.end + self._clock
                run.coverage.append(
                    replace(window, process=processes[window.process], start=begins, end=ends)
                )
        for gap in recording.gaps:
            run.lost_events += gap.lost
            run.gaps += [
                replace(
                    gap, process=processes[each], start=gap.start + self._clock, end=gap.end + self._clock
                )
                for each in (processes if gap.process is None else [gap.process])
                if each in processes
            ]
        run.headers.append(recording.header)
        run.end_reasons.append(recording.end.reason if recording.end else None)
        run.event_count += recording.event_count
        run.warnings += recording.warnings
        if orphans := self._timeline.orphans:
            run.warnings.append(f"{orphans:,} events were left out, since their threads are not in the trace")
        run.complete &= recording.complete and not orphans

    def _add_orders(self) -> None:
        rows, ids = self._timeline.orders, self.ids
        recorded = self._timeline.recorded_orders[rows.row]
        edges = np.empty(len(rows), RUN_ORDER)
        for name in RUN_ORDER.names or ():
            if name in ("lock", "held"):
                edges[name] = ids.locks[getattr(rows, name)]
            elif name in ("site", "held_site"):
                edges[name] = ids.sites[getattr(rows, name)]
            elif name in ("time", "held_since"):
                edges[name] = getattr(rows, name) + ids.shift
            else:
                edges[name] = rows.thread + ids.threads if name == "thread" else recorded[name]
        self._run.orders = np.concatenate((self._run.orders, edges))

    def _add_details(self) -> None:
        run, ids, marks, stalls = self._run, self.ids, self._analysis.marks, self._analysis.stalls
        for mark in marks.marks.values():
            mark = self._renumbered(mark)
            mark.held, mark.others = self._holds(mark.held), self._holds(mark.others)
            known = [child for child in mark.children if child in self._cast.processes]
            mark.children = [ids.processes + self._cast.processes[child] for child in known]
            run.rare_events.append(mark)
        run.open_holds += self._holds(tuple(marks.open_holds(self._last)))
        run.open_waits += map(self._waiting, marks.open_waits(self._last))
        for snapshot in marks.snapshots:
            threads = tuple(
                replace(
                    self._renumbered(state),
                    waits_for=state.waits_for and self._waiting(state.waits_for),
                    holds=self._holds(state.holds),
                )
                for state in snapshot.threads
            )
            gils = tuple(map(self._renumbered, snapshot.gils))
            process, time = ids.processes + snapshot.process, snapshot.time + ids.shift
            run.snapshots.append(replace(snapshot, process=process, time=time, threads=threads, gils=gils))
        for holds in stalls.long_holds(self._last, self.merged):
            waiters = {ids.threads + waiter for waiter in holds.waiters}
            run.long_holds.append(replace(self._renumbered(holds), waiters=waiters))
        run.blocked_with_gil += [self._renumbered(row) for row in stalls.blocked.values()]
        run.convoys += [self._renumbered(row) for row in stalls.convoys.values()]

    def _holds(self, holds: tuple[Held, ...]) -> tuple[Held, ...]:
        return tuple(self._renumbered(held) for held in holds if not self._locks.signal[held.lock])

    def _waiting(self, wait: Waiting) -> Waiting:
        return replace(self._renumbered(wait), idle=wait.idle or bool(self._locks.signal[wait.lock]))

    def _renumbered(self, row: _Row) -> _Row:
        """A copy in the Run's ids and time. The model's dataclasses name their fields alike."""
        ids, changes = self.ids, {}
        for name in row.__slots__:
            if (value := getattr(row, name)) is None:
                continue
            if name in ("thread", "waiter", "holder"):
                changes[name] = value + ids.threads
            elif name in ("time", "last", "since"):
                changes[name] = value + ids.shift
            elif name in ("site", "holder_site"):
                changes[name] = int(ids.sites[value])
            elif name == "lock":
                changes[name] = int(ids.locks[value])
        return replace(row, **changes)
