"""Finds the holds and waits that each finding is about, for "Show on the timeline"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....tracefile.recording import Table
from ...findings import Finding, is_hang
from ...model import INTERVAL, State
from ..lanes.bins import lengths
from .findings import MAX_EVIDENCE

_SLACK_NS = 1_000_000  # A hold begins a little after the request that a finding names.
_WAITS = State.WAIT_GIL, State.WAIT_LOCK, State.WAIT_OTHER, State.IDLE
_HOLDS = State.HOLD_GIL, State.HOLD_LOCK


class Focus:
    """Give `add` the intervals of all the lanes."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        self._findings = findings
        self._sides = [
            (number, item.thread_id, item.time)
            for number, finding in enumerate(findings)
            for item in finding.evidence[:MAX_EVIDENCE]
            if item.thread_id is not None and item.time is not None
        ]
        self._best: dict[int, tuple[tuple[int, int], Table]] = {}  # by the index of a side, with its rank

    def add(self, intervals: Table) -> None:
        start, end = intervals["start"].copy(), intervals["end"].copy()
        for index, (number, thread, time) in enumerate(self._sides):
            found = intervals[(start <= time + _SLACK_NS) & (end > time)]
            found = found[np.isin(found["state"], (*_WAITS, *_HOLDS))]
            finding = self._findings[number]
            is_own, is_on_lock = found["thread"] == thread, np.isin(found["lock"], finding.lock_ids)
            # Where holds weren't watched, only the waits of others show one.
            is_behind = (found["holder"] == thread) & is_on_lock
            is_stuck = is_own & np.isin(found["state"], _WAITS) & (finding.job_state in ("hung", "stalled"))
            is_theirs = is_own & is_on_lock
            has_stack = is_theirs & (found["state"] != State.HOLD_GIL)
            tier = (
                8 * is_stuck + 4 * is_theirs + 2 * has_stack + (is_behind | (is_own & (not finding.lock_ids)))
            )
            if tier.any():
                best = np.lexsort((lengths(found), tier))[-1]
                rank = int(tier[best]), int(lengths(found)[best])
                if index not in self._best or rank > self._best[index][0]:
                    self._best[index] = rank, found[best : best + 1]

    def intervals(self) -> Table:
        """Returns all that were found, which the page must keep."""
        return np.concatenate([np.empty(0, INTERVAL), *(row for _, row in self._best.values())])

    def of_findings(self) -> list[dict[str, Any] | None]:
        """Returns for each finding the stretch to show, and the interval to select in it if there is one."""
        return [self._of_finding(number, finding) for number, finding in enumerate(self._findings)]

    def _of_finding(self, number: int, finding: Finding) -> dict[str, Any] | None:
        if finding.time is None:
            return None
        own = [
            self._best[at] for at, side in enumerate(self._sides) if side[0] == number and at in self._best
        ]
        if not own:
            return {"start": finding.time, "end": finding.time, "time": finding.time, "spot": None}
        top = max(rank[0] for rank, _ in own)
        rows = np.concatenate([row for _, row in own])
        leading = np.concatenate([row for rank, row in own if rank[0] == top])
        last = leading[leading["start"].argmax()]  # which closed the cycle
        return {
            "start": int(rows["start"].min()),
            "end": int(rows["end"].max()),
            "time": int(last["start"]) if is_hang(finding) and last["state"] in _WAITS else finding.time,
            "spot": [int(last[name]) for name in ("thread", "start", "state", "lock")],
        }
