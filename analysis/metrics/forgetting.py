"""Drops from a live analysis what has ended and that nothing refers to, so that its memory stays flat.

Processes, threads and sites have dense numbers, so those that stay are numbered anew. That takes two passes
of `Analysis.renumber`: the first changes nothing and only notes which numbers are in use.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...tracefile import orders
from ...tracefile.recent import RecentRecording
from ...tracefile.records import Gap
from ..model import NOBODY
from ..timeline.arrays import Array
from ..timeline.renumbering import Renumbering
from .analysis import Analysis


class _UseNoter:
    """A Lookup that leaves each number as it is, and notes that it is in use."""

    def __init__(self, count: int) -> None:
        self._used = np.zeros(count + 1, bool)  # NOBODY indexes the last
        self.used = self._used[:-1]

    def __getitem__(self, numbers: Any) -> Any:
        self._used[numbers] = True
        return numbers


def forget(analysis: Analysis, recording: RecentRecording) -> None:
    """Forgets in both the analysis and the recording. Call it right after a period has begun."""
    timeline, numbering, locks = analysis.timeline, analysis.timeline.numbering, analysis.timeline.locks
    process_ids, thread_ids = recording.ended()
    dead_processes = np.array([process in process_ids for process in numbering.processes], bool)
    ended_threads = np.array([thread in thread_ids for thread in numbering.threads], bool)
    in_dead_process = dead_processes[numbering.process_of]
    timeline.drop(ended_threads, in_dead_process)
    analysis.stalls.drop(ended_threads)
    analysis.loop_watch.drop(ended_threads)
    analysis.blamer.drop(in_dead_process)
    analysis.rare_events.drop(ended_threads, dead_processes, process_ids)
    _thin_orders(analysis, recording)
    analysis.unseen_holds.drop(in_dead_process)

    threads, sites = _UseNoter(len(numbering.threads)), _UseNoter(len(numbering.sites))
    named_locks = _UseNoter(len(locks))
    noting = Renumbering(
        processes=_UseNoter(len(dead_processes)), threads=threads, locks=named_locks, sites=sites
    )
    analysis.renumber(noting)
    timeline.lock_table.drop(dead_processes, pinned=named_locks.used)
    analysis.totals.renumber_sites(noting)
    sites.used[0] = sites.used[locks.taken_at] = sites.used[locks.waited_at] = True

    kept_threads = (~ended_threads | threads.used) & ~in_dead_process
    new = Renumbering(
        processes=_numbers_for(~dead_processes),
        threads=_numbers_for(kept_threads),
        locks=np.arange(len(locks)),
        sites=_numbers_for(sites.used),
    )
    timeline.forget(new)
    analysis.renumber(new)
    analysis.totals.renumber_sites(new)
    analysis.blamer.keep_threads(kept_threads)
    recording.forget(process_ids, thread_ids - numbering.threads.keys(), numbering.sites.keys())


def _numbers_for(kept: Array) -> Array:
    """Returns dense new numbers for those in the mask, and NOBODY for the rest and for NOBODY itself."""
    return np.append(np.where(kept, np.cumsum(kept) - 1, NOBODY), NOBODY)


def _thin_orders(analysis: Analysis, recording: RecentRecording) -> None:
    """Drops the order rows that repeat others, and then the oldest if there are still too many."""
    timeline = analysis.timeline
    rows, recorded = timeline.orders, timeline.recorded_orders[timeline.orders.row]
    processes = timeline.numbering.process_of[rows.thread]
    keep = orders.without_repeats(recorded, processes)
    # A row that was made under an unseen hold proves less, so it can't stand for one that was not.
    if not (sure := ~analysis.unseen_holds.cover(rows.thread, rows.time)).all():
        keep[sure] |= orders.without_repeats(recorded[sure], processes[sure])
    rows, recorded = rows[keep], recorded[keep]
    fits = orders.within_limit(recorded, orders.MAX_ORDERS, np.zeros(len(recorded), bool))
    if not fits.all():
        cause = "there were too many lock orders to remember, and some were dropped"
        recording.add(Gap(None, cause, recording.now, recording.now))
    timeline.orders, timeline.recorded_orders = rows[fits], recorded[fits]
    timeline.orders.row = np.arange(len(timeline.recorded_orders))
