"""Cuts a run's snapshots into moments, and makes a wait graph of each.

A snapshot reads threads one after another while they run on, so it can show a cycle that never existed. A
thread counts as blocked only if two snapshots show that it has not moved, and if that stretch of time
overlaps those of all the others.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from ....tracefile.progress import progress
from ....tracefile.resources import Purpose, Resource
from ...model import Run, RunProcess, RunSnapshot, RunThreadState
from .graph import Graph, Node
from .links import connect


@dataclass(slots=True)
class _Stay:
    """The time that a thread spends at one point."""

    key: Hashable
    first_seen: int
    site: int = 0  # a recorder takes stacks in some snapshots only
    left_by: int | None = None  # the time of the first snapshot that shows it elsewhere


class Moments:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._stays: dict[tuple[int, int], _Stay] = {}  # by thread and the snapshot's time
        self._just_ended: dict[tuple[int, int], frozenset[int]] = {}  # by process and the snapshot's time
        self.graphs: list[Graph] = []  # of the moments in which a thread at work stood still, in order
        self.last: list[Graph] = []  # for each trace, every process as it was last seen
        by_trace: dict[int, list[RunSnapshot]] = defaultdict(list)
        for snapshot in _with_gil_waits_filled_in(run.snapshots):
            by_trace[run.processes[snapshot.process].trace].append(snapshot)
        for snapshots in by_trace.values():
            self._follow(snapshots)
            *earlier, final = _moments(snapshots)
            self.graphs += [self._graph(moment) for moment in earlier if self._matters(moment)]
            latest = {snapshot.process: snapshot for snapshot in snapshots}
            lasting = [s for s in latest.values() if _lasts(run.processes[s.process], final[0].time)]
            self.last.append(self._graph(lasting or final))
            self.graphs.append(self.last[-1])

    def went_on(self, node: Node) -> bool:
        """Returns whether a thread was later seen past its wait, before its job was told to end."""
        left, told = self._stay(node.state, node.snapshot).left_by, node.process.told_to_end
        return node.process.own_exit == 0 or (left is not None and (told is None or left < told))

    def _stay(self, state: RunThreadState, snapshot: RunSnapshot) -> _Stay:
        return self._stays[state.thread, snapshot.time]

    def _follow(self, snapshots: Sequence[RunSnapshot]) -> None:
        current: dict[int, dict[int, _Stay]] = defaultdict(dict)  # by process and thread
        for snapshot in snapshots:
            before, now = current[snapshot.process], {}
            for state in snapshot.threads:
                key, stay = _position(state, snapshot), before.get(state.thread)
                if stay is None or key is None or stay.key != key:
                    # A thread that retries wakes between snapshots, but is still at the same stack.
                    site = stay.site if stay and snapshot.time - state.still_ns <= stay.first_seen else 0
                    stay = _Stay(key, snapshot.time, site)
                stay.site = state.site or stay.site
                now[state.thread] = self._stays[state.thread, snapshot.time] = stay
            for thread, stay in before.items():
                if now.get(thread) is not stay:
                    stay.left_by = snapshot.time
            ended = frozenset(before.keys() - now.keys())
            current[snapshot.process], self._just_ended[snapshot.process, snapshot.time] = now, ended

    def _matters(self, moment: Sequence[RunSnapshot]) -> bool:
        return any(
            (state.still_ns or self._stay(state, snapshot).first_seen < snapshot.time)
            and (_may_be_at_work(state) or snapshot.forked or _has_no_releaser(state))
            for snapshot in moment
            for state in snapshot.threads
        )

    def _graph(self, snapshots: Sequence[RunSnapshot]) -> Graph:
        graph = Graph(self._node(state, snapshot) for snapshot in snapshots for state in snapshot.threads)
        connect(self._run, graph, _best_cut(graph.nodes))
        return graph

    def _node(self, state: RunThreadState, snapshot: RunSnapshot) -> Node:
        run, stay = self._run, self._stay(state, snapshot)
        site = state.site or stay.site or (state.waits_for.site if state.waits_for else 0)
        return Node(
            thread=run.threads[state.thread],
            process=run.processes[snapshot.process],
            state=state,
            snapshot=snapshot,
            site=site,
            frames=run.sites[site].frames,
            first_seen=stay.first_seen,
            just_ended=self._just_ended[snapshot.process, snapshot.time],
        )


def _lasts(process: RunProcess, until: int) -> bool:
    """Returns whether a process was still there at that time, or would have been if left alone."""
    return not process.ended or process.end >= until or process.told_to_end is not None


def _best_cut(nodes: Sequence[Node]) -> int:
    """Returns the latest time at which the most threads are known to have stood still."""
    still = [node for node in nodes if node.first_seen < node.snapshot.time]
    starts, ends = sorted(node.first_seen for node in still), sorted(node.snapshot.time for node in still)
    return max(ends, key=lambda time: (bisect_right(starts, time) - bisect_left(ends, time), time), default=0)


def _with_gil_waits_filled_in(snapshots: Sequence[RunSnapshot]) -> Iterator[RunSnapshot]:
    """Yields the snapshots, with each waiter for a GIL still waiting for as long as that GIL has not moved.

    A waiter wakes at every switch interval. On a busy host it then waits for a CPU, and looks as if it ran.
    """
    latest: dict[int, RunSnapshot] = {}
    for snapshot in snapshots:
        before = latest.get(snapshot.process)
        unmoved = {
            gil.lock for gil in snapshot.gils if before and gil in before.gils and gil.holder is not None
        }
        waiters = {
            state.thread: state
            for state in (before.threads if before and unmoved else ())
            if state.waits_for and state.waits_for.lock in unmoved
        }
        if any(state.state == "running" and state.thread in waiters for state in snapshot.threads):
            states = (waiters.get(s.thread, s) if s.state == "running" else s for s in snapshot.threads)
            snapshot = replace(snapshot, threads=tuple(states))
        latest[snapshot.process] = snapshot
        yield snapshot


def _may_be_at_work(state: RunThreadState) -> bool:
    wait = state.waits_for
    return state.purpose == Purpose.WORKING or (wait is not None and wait.holder == state.thread)


def _has_no_releaser(state: RunThreadState) -> bool:
    return any(need.resource.traits.owed and not need.releasers for need in state.needs)


def _position(state: RunThreadState, snapshot: RunSnapshot) -> Hashable:
    """Returns a value that is the same in two snapshots only if the thread got nowhere, or None."""
    if any(need.resource == Resource.SPIN for need in state.needs):
        return state.site, Resource.SPIN
    if stopping := [need for need in state.needs if need.resource == Resource.WORLD_STOP]:
        return tuple(stopping)  # it polls
    if state.state == "running":
        return None
    return progress(state, snapshot), state.waits_for and state.waits_for.lock


def _moments(snapshots: Sequence[RunSnapshot]) -> list[list[RunSnapshot]]:
    """Splits snapshots into runs in which no process comes twice, so that the last run is the longest."""

    def backwards() -> Iterator[list[RunSnapshot]]:
        moment: dict[int, RunSnapshot] = {}
        for snapshot in reversed(snapshots):
            if snapshot.process in moment:
                yield list(moment.values())[::-1]
                moment = {}
            moment[snapshot.process] = snapshot
        yield list(moment.values())[::-1]

    return list(backwards())[::-1]
