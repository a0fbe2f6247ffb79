"""Pairs each PyGILState_Ensure with its PyGILState_Release. The calls nest, so the spans do."""

from __future__ import annotations

import numpy as np

from ...tracefile.events import Type
from ...tracefile.levels import Level
from .holds import MOST_OPEN
from .rows import Rows, among, following, repeats, stable_order
from .stream import Step, Timeline

_CALL = "time thread site type"


class GilStates:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.carried = Rows.empty(_CALL)

    def step(self, step: Step, everything: bool) -> Rows:
        """The spans that have ended, or with `everything` all. A Release with no Ensure makes none."""
        cast, windows = self._timeline.cast, self._timeline.windows
        fresh = step.events.only(_CALL)[among(step.events.type, Type.ENSURE, Type.ENSURE_RELEASE)]
        calls = self.carried + fresh
        calls.stretch = windows.find(cast.process[calls.thread], Level.GIL, calls.time)
        calls = calls[calls.stretch >= 0]
        calls = calls[stable_order(calls.thread)]
        opens = calls.type == int(Type.ENSURE)
        depth = np.cumsum(np.where(opens, 1, -1)) - opens
        order = stable_order(calls.thread, depth - depth.min(initial=0))
        calls, opens = calls[order], opens[order]
        closed = np.roll(repeats(calls.thread, calls.stretch, depth[order]), -1)

        limit = np.minimum(windows.end[calls.stretch], cast.exited[calls.thread])
        limit = np.minimum(limit, windows.last[cast.process[calls.thread]])
        calls.start = calls.time
        calls.end = np.where(closed, following(calls.time, 0), np.minimum(limit, step.now))
        calls.end = np.maximum(calls.end, calls.start)
        going = opens & ~closed & (limit >= step.now) & (not everything)
        carried = calls.only(_CALL)[going]
        # Calls that are never released pile up. Past MOST_OPEN, a thread's oldest are forgotten.
        newer = np.searchsorted(carried.thread, carried.thread, "right") - np.arange(len(carried))
        self.carried = carried[newer <= MOST_OPEN]
        return calls.only("thread start end site")[opens & ~going]
