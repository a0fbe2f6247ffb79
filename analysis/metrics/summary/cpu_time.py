"""Adds to a Run what only the scheduler shows: threads' whole time, starved holders and blocked loops."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import cache

from ....tracefile.levels import Level
from ... import stacks
from ...model import Run
from ...timeline.arrays import sums
from ...timeline.rows import tuples
from ...wait_model import HolderTime, LoopBlocks, StarvedHolder
from .. import holder_states
from .period import Period


def add_cpu_time(run: Run, period: Period) -> None:
    if period.recording.header.scheduler:
        for add in _add_thread_times, _add_holder_times, _add_loop_blocks:
            add(run, period)


def _add_thread_times(run: Run, period: Period) -> None:
    """Divides each thread's life. What is neither a wait nor a time without a CPU is running."""
    counted, shift, count = period.analysis.wait_places, period.ids.shift_ns, len(period.numbering.threads)
    rows = counted.places[period.locks.signal[counted.places.lock]]
    for_work = period.timeline.waits_for_work(rows.lock, rows.thread, rows.site, rows.assumed)
    idle, other = (sums(rows.thread, rows.total_ns * mask, count).tolist() for mask in (for_work, ~for_work))
    covered = cache(period.timeline.stretches.covered)  # most threads last for the whole period
    has_losses = any(gap.lost for gap in period.recording.gaps)
    for number, process in enumerate(period.numbering.process_of.tolist()):
        thread = run.threads[period.ids.thread(number)]
        if thread.idle_ns is None:
            continue
        thread.idle_ns, thread.other_wait_ns = idle[number], other[number]
        waited = idle[number] + other[number] + (thread.gil_wait_ns or 0) + (thread.lock_wait_ns or 0)
        watched = covered(process, Level.WAITS, thread.start - shift, thread.end - shift)
        thread.ready_ns = min(int(counted.ready_ns[number]), max(0, watched - waited))
        thread.stopped_ns = min(int(counted.stopped_ns[number]), thread.ready_ns)
        owner = run.processes[thread.process]
        owner.stopped_ns = max(owner.stopped_ns, thread.stopped_ns)
        thread.running_ns = max(0, watched - waited - thread.ready_ns)
        if has_losses:  # a wait that began before one ends with it, so only the timer can tell
            thread.running_ns = min(thread.running_ns, int(counted.sampled_ns[number]))
        thread.unwatched_ns = thread.end - thread.start - waited - thread.ready_ns - thread.running_ns


def _add_holder_times(run: Run, period: Period) -> None:
    ids, states = period.ids, period.analysis.blamer.holder_states
    rows = states.tally.rows()
    rows = rows[~period.locks.signal[rows.lock]]
    by_lock: dict[int, Counter[int]] = defaultdict(Counter)
    starved: dict[tuple[int, int, int], Counter[int]] = defaultdict(Counter)
    for lock, thread, state, site, value in tuples(
        ids.locks[rows.lock], rows.thread, rows.state, ids.sites[rows.site], rows.value
    ):
        by_lock[lock][state] += value
        if state in (holder_states.READY, holder_states.STOPPED):
            starved[lock, thread, state][site] += value
    for lock, times in by_lock.items():
        run.locks[lock].holder_time = HolderTime(
            running_ns=times[holder_states.RUNNING],
            ready_ns=times[holder_states.READY] + times[holder_states.STOPPED],
            asleep_ns=times[holder_states.ASLEEP],
            handoff_ready_ns=times[holder_states.HANDOFF_READY],
        )
    for (lock, thread, state), costs in starved.items():
        longest_ns, since = states.longest_ready[thread, state]
        run.starved_holders.append(
            StarvedHolder(
                lock=lock,
                thread=ids.thread(thread),
                site=max(costs, key=lambda site: (site != 0, costs[site])),
                cost_ns=costs.total(),
                stopped=state == holder_states.STOPPED,
                longest_ns=longest_ns,
                time=max(since, 0) + ids.shift_ns,
            )
        )


def _add_loop_blocks(run: Run, period: Period) -> None:
    """Sums the long callbacks by the function of the program's own in which each spent the most time."""
    ids = period.ids
    rows: dict[Hashable, LoopBlocks] = {}
    for callback in period.analysis.loop_watch.blocks:
        by_function: dict[Hashable, Counter[int]] = defaultdict(Counter)
        for (site, _), value in callback.spent.items():
            frame = stacks.callback_frame(run.sites[ids.site(site)].frames)
            by_function[frame and (frame.function, frame.file)][ids.site(site)] += value
        function, sites = max(by_function.items(), key=lambda item: item[1].total())
        thread, length = ids.thread(callback.thread), callback.spent.total()
        empty = LoopBlocks(thread=thread, site=0, count=0, total_ns=0, asleep_ns=0, longest_ns=0, time=0)
        row = rows.setdefault((thread, function), empty)
        row.count, row.total_ns = row.count + 1, row.total_ns + length
        row.asleep_ns += sum(value for (_, asleep), value in callback.spent.items() if asleep)
        if length > row.longest_ns:
            row.longest_ns, row.time, row.site = (
                length,
                callback.time + ids.shift_ns,
                sites.most_common(1)[0][0],
            )
    run.loop_blocks += rows.values()
