"""Keeps the LABEL events, and makes spans of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...tracefile.arrays import join, last_of_each
from ...tracefile.events import EVENT, Type
from ...tracefile.recording import Table

_KEPT_EVENTS = 4096  # from one period to the next, besides each thread's last
_MAX_DEPTH = 255


class Labels:
    """The events keep the recording's ids and times, so they need no renumbering."""

    def __init__(self) -> None:
        self._parts: list[Table] = [np.empty(0, EVENT)]

    def add(self, batch: Table) -> None:
        rows = np.flatnonzero(batch["type"] == int(Type.LABEL))
        if len(rows):
            self._parts.append(batch[rows])

    def begin_period(self) -> None:
        events = join(self._parts)
        lasts = last_of_each(events["thread"])
        still_open = lasts[events["site"][lasts] != 0][-_KEPT_EVENTS:]
        self._parts = [events[np.union1d(still_open, np.arange(len(events))[-_KEPT_EVENTS:])]]

    def spans(self) -> Iterator[tuple[int, int, int, int, int | None]]:
        """Yields each span's thread, site, depth from 1, start and end. An open one ends at None."""
        events = join(self._parts)
        open_in: dict[int, list[tuple[int, int, int]]] = defaultdict(list)  # each has a depth, site and start
        for thread, site, depth, time in events[["thread", "site", "arg", "time"]].tolist():
            stack, depth = open_in[thread], min(depth, _MAX_DEPTH)
            while stack and stack[-1][0] >= depth and stack[-1][:2] != (depth, site):
                ended_depth, ended_site, start = stack.pop()
                yield thread, ended_site, ended_depth, start, time
            if depth and not (stack and stack[-1][0] == depth):
                stack.append((depth, site, time))
        for thread, stack in open_in.items():
            for depth, site, start in stack:
                yield thread, site, depth, start, None
