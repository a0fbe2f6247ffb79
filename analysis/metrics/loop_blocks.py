"""Finds the callbacks that keep an event loop from running for long.

A loop runs each callback in a contextvars.Context, so the samples and the sleeps between two changes of
Context are those of one callback. Time without a CPU and waits for the GIL are not its fault, so don't count.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from ...tracefile.events import IO_EVENTS, Flag, Type
from ...tracefile.kinds import Kind
from ...tracefile.records import Frame, Site
from ..timeline.arrays import Array, has, number_distinct, repeats, sums, time_order
from ..timeline.renumbering import Renumbering
from ..timeline.rows import Rows, tuples
from ..timeline.stream import Step, Timeline
from ..timeline.tables import WaitPieces
from .history import History

MIN_BLOCK_NS = 100_000_000
_MAX_BLOCKS = 10_000  # in one period. Past this many, the shorter half is dropped.


@dataclass(slots=True)
class Callback:
    """One run of a callback or one step of a task, as far as it has been seen."""

    thread: int
    time: int  # when it was first seen
    spent: Counter[tuple[int, bool]] = field(default_factory=Counter)  # by site, and whether it slept there


@dataclass(kw_only=True)
class _Sightings(Rows):
    thread: Array
    time: Array
    site: Array
    is_new: Array  # the Context has changed since the thread's last one
    asleep: Array
    value: Array  # how many nanoseconds it stands for


class LoopWatch:
    """Keeps the long callbacks of the period that began last, and each loop's present one."""

    def __init__(self, timeline: Timeline, history: History) -> None:
        self._timeline, self._history = timeline, history
        self._present: dict[int, Callback] = {}  # by thread
        self._native_loops: set[tuple[Frame, ...]] = set()  # the Python frames below each loop written in C
        self._verdicts: dict[int, bool] = {}  # whether a site is in a callback, by the recording's id
        self._known_sites = 0
        self.begin_period()

    def begin_period(self) -> None:
        self.blocks: list[Callback] = []

    def drop(self, threads: Array) -> None:
        """Forgets the threads in this mask."""
        self._present = {thread: each for thread, each in self._present.items() if not threads[thread]}
        self._verdicts = {
            id: each for id, each in self._verdicts.items() if id in self._timeline.recording.sites
        }

    def renumber(self, new: Renumbering) -> None:
        present = [
            Callback(
                new.thread(thread),
                each.time,
                Counter({(new.site(s), z): n for (s, z), n in each.spent.items()}),
            )
            for thread, each in self._present.items()
        ]
        self._present = {each.thread: each for each in present}

    def add(self, step: Step, include_open: bool) -> None:
        if not self._timeline.recording.header.scheduler:
            return
        events = step.events[step.events.type == int(Type.RUNNING)]
        samples = _Sightings(
            thread=events.thread,
            time=events.time,
            site=events.site,
            is_new=has(events.flags, Flag.NEW_CONTEXT),
            asleep=np.zeros(len(events), bool),
            value=events.arg.astype(np.int64),
        )
        self._follow(samples + self._sleeps(step.waits + step.sleeps))
        if include_open:  # what goes on is reported as it stands, and is counted again once it has ended
            unfinished = self._present
            self._present = {
                thread: replace(each, spent=each.spent.copy()) for thread, each in unfinished.items()
            }
            self._follow(self._sleeps(step.open_waits + step.open_sleeps))
            for thread in list(self._present):
                self._end(thread)
            self._present = unfinished

    def _sleeps(self, waits: WaitPieces) -> _Sightings:
        waits = waits[self._timeline.locks.kind[waits.lock] != int(Kind.GIL)]
        return _Sightings(
            thread=waits.thread,
            time=waits.start,
            site=waits.site,
            is_new=has(waits.flags, Flag.NEW_CONTEXT),
            asleep=np.ones(len(waits), bool),
            value=waits.end - waits.start,
        )

    def _follow(self, seen: _Sightings) -> None:
        inside = self._in_callback(seen.site)
        has_loop = np.isin(seen.thread, [*np.unique(seen.thread[inside]).tolist(), *self._present])
        order = np.flatnonzero(has_loop)[time_order(seen.thread[has_loop], seen.time[has_loop])]
        seen, inside = seen[order], inside[order]
        if not len(seen):
            return
        seen.value = seen.value - seen.asleep * self._history.ready_within(
            seen.thread, seen.time, seen.time + seen.value
        )
        # A stack that is missing may be the callback's, but one of the loop's own ends it.
        begins = seen.is_new | (~inside & (seen.site != 0))
        is_first = ~repeats(seen.thread)
        heads = np.flatnonzero(begins | is_first)
        stops, total = np.append(heads[1:], len(seen)), np.add.reduceat(seen.value * inside, heads)
        is_last = np.append(is_first[heads[1:]], True)
        matters = (total >= MIN_BLOCK_NS) | is_first[heads] | is_last
        for head, stop in tuples(heads[matters], stops[matters]):
            thread = int(seen.thread[head])
            if begins[head]:
                self._end(thread)
                if seen.is_new[head] and inside[head]:
                    self._present[thread] = Callback(thread, int(seen.time[head]))
            if callback := self._present.get(thread):
                own = seen[head + np.flatnonzero(inside[head:stop])]
                number, first = number_distinct(own.site, own.asleep)
                keys = tuples(own.site[first], own.asleep[first] != 0)
                callback.spent.update(
                    dict(zip(keys, sums(number, own.value, len(first)).tolist(), strict=True))
                )

    def _end(self, thread: int) -> None:
        if (callback := self._present.pop(thread, None)) and callback.spent.total() >= MIN_BLOCK_NS:
            self.blocks.append(callback)
            if len(self.blocks) > _MAX_BLOCKS:
                self.blocks = sorted(self.blocks, key=lambda each: each.spent.total())[_MAX_BLOCKS // 2 :]

    def _in_callback(self, sites: Array) -> Array:
        """Returns whether each of these sites, by its number, lies in a callback of an event loop."""
        known, ids = self._timeline.recording.sites, list(self._timeline.numbering.sites)
        if len(known) != self._known_sites:
            self._known_sites = len(known)
            loops = {_python(site) for site in known.values() if site.need and site.need.name == IO_EVENTS}
            if loops != self._native_loops:
                self._native_loops, self._verdicts = loops, {}
        number, first = number_distinct(sites)
        distinct = [ids[site] for site in sites[first].tolist()]
        for id in distinct:
            if id not in self._verdicts and id in known:
                self._verdicts[id] = self._is_callback(_python(known[id]))
        return np.array([self._verdicts.get(id, False) for id in distinct], bool)[number]

    def _is_callback(self, frames: tuple[Frame, ...]) -> bool:
        if any(f.function.endswith("_run") and (f.file or "").endswith("/asyncio/events.py") for f in frames):
            return True
        # A loop that is written in C has no frame. Its callbacks lie on top of the frames that it sleeps in.
        return any(
            0 < len(base) < len(frames) and frames[-len(base) :] == base for base in self._native_loops
        )


def _python(site: Site) -> tuple[Frame, ...]:
    return tuple(frame for frame in site.frames if frame.python)
