"""Pairs each PyGILState_Ensure with its PyGILState_Release. The calls nest, so the spans do."""

from __future__ import annotations

import numpy as np

from ...tracefile.events import Type
from ...tracefile.levels import Level
from .arrays import among, following, repeats, stable_order
from .holds import MAX_OPEN_HOLDS
from .stream import Step, Timeline
from .tables import EventsWithSites, SpansWithSites


class GilStatePairer:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.unfinished = EventsWithSites.empty()

    def step(self, step: Step, include_open: bool) -> SpansWithSites:
        """Returns the spans that have ended, or all. They have no lock. A lone Release makes none."""
        numbering, stretches = self._timeline.numbering, self._timeline.stretches
        fresh = EventsWithSites.of(step.events)[among(step.events.type, Type.ENSURE, Type.ENSURE_RELEASE)]
        calls = self.unfinished + fresh
        stretch = stretches.find(numbering.process_of[calls.thread], Level.GIL, calls.time)
        order = np.flatnonzero(stretch >= 0)
        order = order[stable_order(calls.thread[order])]
        calls, stretch = calls[order], stretch[order]
        opens = calls.type == int(Type.ENSURE)
        depth = np.cumsum(np.where(opens, 1, -1)) - opens
        order = stable_order(calls.thread, depth - depth.min(initial=0))
        calls, stretch, opens = calls[order], stretch[order], opens[order]
        closed = np.roll(repeats(calls.thread, stretch, depth[order]), -1)

        limit = np.minimum(stretches.end[stretch], numbering.exited_at[calls.thread])
        limit = np.minimum(limit, stretches.watched_until[numbering.process_of[calls.thread]])
        end = np.maximum(np.where(closed, following(calls.time, 0), np.minimum(limit, step.now)), calls.time)
        goes_on = opens & ~closed & (limit >= step.now) & (not include_open)
        unfinished = calls[goes_on]
        # Calls that are never released pile up. Past MAX_OPEN_HOLDS, a thread's oldest are forgotten.
        newer = np.searchsorted(unfinished.thread, unfinished.thread, "right") - np.arange(len(unfinished))
        self.unfinished = unfinished[newer <= MAX_OPEN_HOLDS]
        spans = SpansWithSites(
            lock=calls.lock, thread=calls.thread, start=calls.time, end=end, site=calls.site
        )
        return spans[opens & ~goes_on]
