"""Finds the cycles whose sides were in different processes, as when two tests run in two workers.

The processes' orders are rewritten as if one process had made them all, and then searched as any others are.
Only twins give edges. Wherever it is open whether two other things are one, the harmless answer is taken.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ....tracefile.events import Flag
from ....tracefile.graphs import NO_CYCLE, cycle_components
from ....tracefile.orders import edge_rows, is_remark
from ....tracefile.recording import Table
from ...model import Run
from ...naming import lock_phrase
from ...words import listed
from ..describe import lock_identity
from .edges import without_signals
from .search import Cycle, CycleSearch
from .severity import CycleRater, Rating
from .twins import Basis, Twins, find_twins, programs, united, uses

_WHY_ONE = {
    Basis.STATIC: "one static variable",
    Basis.GLOBAL: "kept in one global variable",
    Basis.INHERITED: "inherited at a fork",
    Basis.SAME_ADDRESS: "at one address, by one name, after a fork",
}


class JoinedOrders:
    """The orders of all of a program's processes. The first of some twins stands for the rest."""

    def __init__(
        self, run: Run, rows: Table, twins: Sequence[Twins], program_of: Mapping[int, Hashable]
    ) -> None:
        self._basis = {each.locks[0]: each.basis for each in twins}
        stand_in = np.full(len(run.locks), -1)
        for each in twins:
            stand_in[each.locks] = each.locks[0]
        rows = rows[stand_in[rows["lock"]] >= 0]
        matched = [lock for each in twins if each.locks[1:] for lock in each.locks]
        unmatched = rows[~np.isin(rows["held"], matched) & ~is_remark(rows)]
        # These requests were made under a lock that another process may have under another name.
        self._under_own_lock = set(unmatched[["thread", "time"]].tolist())
        is_own = stand_in[rows["held"]] < 0  # such a lock can only be a gate
        for alike in _alike(run, rows[is_own], program_of):
            stand_in[alike] = alike[0]
        rows["lock"], rows["held"] = stand_in[rows["lock"]], stand_in[rows["held"]]
        rows["birth"] = rows["held_birth"] = 0
        rows["flags"] |= int(Flag.PROVEN)
        rows["held_flags"] = np.where(
            is_own, rows["held_flags"] & int(Flag.SHARED), rows["held_flags"] | int(Flag.PROVEN)
        )

        same_threads, locks = _same_threads(run, rows), list(run.locks)
        users = defaultdict(set)
        for lock, thread in uses(rows, ("lock", "thread"), ("held", "thread")):
            users[lock].add(same_threads[thread])
        for (first, *others), _ in twins:
            several = len(users[first]) > 1 or any(locks[id].several_threads for id in (first, *others))
            locks[first] = replace(locks[first], several_threads=several)
        self.run = replace(run, orders=rows, locks=locks)
        self.search = CycleSearch(self.run, CycleRater(self.run, same_threads))

    def cycles(self) -> list[Cycle]:
        """Returns those that are above info, and that no one process had."""
        threads = self.run.threads
        return [
            replace(cycle, rating=self._rating(cycle))
            for cycle in self.search.found
            if cycle.rating.severity != "info" and len({threads[s.thread].process for s in cycle.sides}) > 1
        ]

    def _rating(self, cycle: Cycle) -> Rating:
        if cycle.rating.severity != "error":
            return cycle.rating
        if any(self._basis[side.held] == Basis.SAME_ADDRESS for side in cycle.sides):
            return Rating(
                "warning", "The parent wasn't seen to have that lock, so each may have made its own."
            )
        gated = [side for side in cycle.sides if len(side.gates) > (self._basis[side.held] != Basis.GIL)]
        if gated[1:] and any((side.thread, side.time) in self._under_own_lock for side in gated):
            return Rating("warning", "Two sides held further locks. In one process, those may be one gate.")
        return cycle.rating

    def inference(self, cycle: Cycle) -> str:
        """Returns the sentences that say what a cycle across processes rests on."""
        names = defaultdict(list)
        for side in cycle.sides:
            if (basis := self._basis[side.held]) != Basis.GIL:
                names[basis].append(lock_phrase(self.run.locks[side.held]))
        reasons = "; ".join(
            f"{listed(sorted(own))} {'are each' if own[1:] else 'is'} {_WHY_ONE[basis]}"
            for basis, own in names.items()
        )
        return (
            "The sides were seen in different processes of one program, so they could not block each other "
            f"there. It is inferred that one process can run them all, on the same locks: {reasons}."
        )


def join_processes(run: Run) -> JoinedOrders | None:
    """Returns the joined orders, or None if no program had several processes that took locks."""
    if not (program_of := programs(run)):
        return None
    rows = without_signals(run)
    rows = rows[np.array([thread.process in program_of for thread in run.threads], bool)[rows["thread"]]]
    twins = find_twins(run, rows, program_of)
    return JoinedOrders(run, rows, twins, program_of) if twins else None


def _alike(run: Run, rows: Table, program_of: Mapping[int, Hashable]) -> list[list[int]]:
    """Returns the held locks of these rows, in sets that go by one name."""
    names: dict[Hashable, str] = {}
    by_name = defaultdict(list)
    for id, site in uses(rows, ("held", "held_site")):
        lock = run.locks[id]
        if (key := (id if lock.static else -1, site)) not in names:
            names[key] = lock_identity(run, lock, site)
        by_name[program_of[lock.process], lock.kind, names[key]].append(id)
    return united(by_name.values())


def _same_threads(run: Run, rows: Table) -> dict[int, int]:
    """Maps each thread to the first of those that would be one thread in one process.

    So would all main threads. So would two that have one name, and made the same edge of a cycle.
    """
    parts: dict[Hashable, list[int]] = defaultdict(list)
    for id in np.unique(rows["thread"]).tolist():
        parts["main" if run.threads[id].tid == run.process_of(id).pid else id].append(id)
    plain, both = edge_rows(rows)
    sources, targets = (
        np.append(rows["held"][plain], rows["lock"][both]),
        np.append(rows["lock"][plain], rows["held"][both]),
    )
    edges = np.column_stack((sources, targets, rows["thread"][np.append(plain, both)]))
    makers: dict[Hashable, list[int]] = defaultdict(list)
    for source, target, id in np.unique(
        edges[cycle_components(sources, targets) != NO_CYCLE], axis=0
    ).tolist():
        makers[source, target, re.sub(r"\d+", "", run.threads[id].name)].append(id)
    alone = (own for own in makers.values() if len({run.threads[id].process for id in own}) == len(own))
    return {id: same[0] for same in united([*parts.values(), *alone]) for id in same}
