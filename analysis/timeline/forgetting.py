"""Drops from a live analysis what has ended and that nothing refers to, so that its memory stays flat.

Processes, threads and sites have dense numbers, so those that stay are numbered anew. Every table and
dataclass names its columns alike, which is how the numbers are found.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from ...tracefile import orders
from ...tracefile.recent import RecentRecording
from ...tracefile.records import Gap
from ..metrics.analysis import Analysis
from ..model import NOBODY
from .rows import Array, Rows

_MEANINGS = {
    **dict.fromkeys(("thread", "told", "holder"), "thread"),
    **dict.fromkeys(("site", "held_site", "holder_site", "taken_at", "waited_at"), "site"),
    **dict.fromkeys(("lock", "held"), "lock"),
    "process": "process",
}
# Is given what some numbers stand for, and the numbers. Returns those to put in their place.
_Visitor = Callable[[str, Any], Any]


def forget(analysis: Analysis, recording: RecentRecording) -> None:
    """Forgets in both. Call it right after a reset, when no figure refers to anything."""
    timeline, cast = analysis.timeline, analysis.timeline.cast
    processes, threads = recording.ended()
    dead = np.array([process in processes for process in cast.processes], bool)
    ended = np.array([thread in threads for thread in cast.threads], bool)
    timeline.drop(ended, dead[cast.process])
    analysis.stalls.drop(ended)
    analysis.blamer.drop(dead[cast.process])
    analysis.marks.drop(ended, dead, processes)
    _thin_orders(analysis, recording)

    sizes = {"thread": len(cast.threads), "site": len(cast.sites), "lock": len(timeline.locks)}
    # Each has one more place at its end, which NOBODY indexes.
    used = {meaning: np.zeros(size + 1, bool) for meaning, size in (sizes | {"process": len(dead)}).items()}

    def note(meaning: str, numbers: Any) -> Any:
        used[meaning][numbers] = True
        return numbers

    _visit_all(analysis, note)
    timeline.table.drop(dead, pinned=used["lock"][:-1])
    for column in timeline.locks.taken_at, timeline.locks.waited_at, 0:
        note("site", column)

    kept = {
        "process": ~dead,
        "thread": (~ended | used["thread"][:-1]) & ~dead[cast.process],
        "site": used["site"][:-1],
    }
    new = {
        name: np.append(np.where(keep, np.cumsum(keep) - 1, NOBODY), NOBODY) for name, keep in kept.items()
    }
    _visit_all(analysis, lambda meaning, numbers: new[meaning][numbers] if meaning in new else numbers)
    analysis.blamer.renumber(kept["thread"])
    timeline.renumber(new["process"], new["thread"], new["site"])
    recording.forget(processes, threads - cast.threads.keys(), cast.sites.keys())


def _thin_orders(analysis: Analysis, recording: RecentRecording) -> None:
    timeline = analysis.timeline
    rows, recorded = timeline.orders, timeline.recorded_orders[timeline.orders.row]
    keep = orders.without_repeats(recorded, timeline.cast.process[rows.thread])
    rows, recorded = rows[keep], recorded[keep]
    fits = orders.within_limit(recorded, orders.MAX_ORDERS, np.zeros(len(recorded), bool))
    if not fits.all():
        cause = "there were too many lock orders to remember, and some were dropped"
        recording.add(Gap(None, cause, recording.now, recording.now))
    timeline.orders, timeline.recorded_orders = rows[fits], recorded[fits]
    timeline.orders.row = np.arange(len(timeline.recorded_orders))


def _visit_all(analysis: Analysis, visitor: _Visitor) -> None:
    for rows in *analysis.timeline.carried, *analysis.stalls.carried, *analysis.blamer.carried:
        _visit_rows(rows, visitor)
    analysis.marks.update(lambda item: _visited(item, visitor))


def _visit_rows(rows: Rows, visitor: _Visitor) -> None:
    for name in _MEANINGS.keys() & vars(rows).keys():
        column: Array = getattr(rows, name)
        setattr(rows, name, visitor(_MEANINGS[name], column))


def _visited(item: Any, visitor: _Visitor) -> Any:
    """Returns a copy of one of the model's dataclasses, or of a tuple of them, with the visitor's numbers."""
    if isinstance(item, tuple):
        return tuple(_visited(each, visitor) for each in item)
    if not is_dataclass(item) or isinstance(item, type):
        return item
    changes = {}
    for field in fields(item):
        value = getattr(item, field.name)
        is_number = field.name in _MEANINGS and isinstance(value, int)
        changes[field.name] = (
            int(visitor(_MEANINGS[field.name], value)) if is_number else _visited(value, visitor)
        )
    return replace(item, **changes)
