"""Finds the causes among the threads that can't go on: cycles of waits, and waits that nobody can end.

Being stuck is not enough. Every thread of an idle server may be, until a signal comes. So a cycle needs a
link that someone owes, or else threads that are in the middle of their work.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ....tracefile.resources import Resource
from ...model import Run, RunSnapshot, RunThreadState, Waiting
from ..lock_order.cycles import components
from .graph import Graph, Group, Link, Node, Target, members
from .links import NATIVE, SIGTERM, WORK_SIGNALS
from .moments import Moments

# An inferred hang must have lasted this long, and longer if it rests on ignoring a housekeeping thread.
MIN_INFERRED_NS = 500_000_000
MIN_PAST_HOUSEKEEPERS_NS = 2_000_000_000
_MAX_SEEDS = 64  # links from which a cycle is sought, in one tangle of threads
# A task can also get lost on its way, which leaves its workers idle. That is no cycle.
_TASKS = (Resource.FUTURE, Resource.QUEUE_DONE, Resource.QUEUE_ROOM)


class Shape(Enum):
    """Why a wait can never end."""

    CYCLE = auto()  # threads wait for each other, or one waits for itself
    GONE = auto()  # the holder has ended
    PARKED = auto()  # the interpreter has parked the holder for good
    ALONE = auto()  # the holder is unknown, but there is no other thread that it could be


@dataclass(frozen=True, slots=True)
class Step:
    """One thread of a hang, and the link that holds it there."""

    node: Node
    link: Link


@dataclass(frozen=True, slots=True)
class Hang:
    """Waits that can never end: one, or those of a cycle."""

    shape: Shape
    steps: tuple[Step, ...]  # in a cycle, each waits for the next one's thread
    graph: Graph

    @property
    def nodes(self) -> list[Node]:
        return [step.node for step in self.steps]

    @property
    def waits(self) -> tuple[Waiting, ...]:
        """Its waits, if all are joins or for locks with a known holder. Otherwise there are none."""
        known = tuple(step.link.wait for step in self.steps if step.link.wait and not step.link.open)
        return known if len(known) == len(self.steps) else ()

    @property
    def snapshot(self) -> RunSnapshot:
        return self.steps[0].node.snapshot

    @property
    def age_ns(self) -> int:
        """For how long all its threads have been in it, at least. A GIL's waiter says little of that."""
        return min(node.age_ns for node in self.nodes)

    @property
    def time(self) -> int:
        """When it formed, as far as that is known: when the last of its threads went to sleep."""
        recorded = [wait.since for wait in self.waits if wait.since is not None]
        if len(recorded) == len(self.steps):
            return max(recorded)
        return max(0, *(node.snapshot.time - node.age_ns for node in _sleepers(self.nodes)))

    def state(self, thread: int) -> RunThreadState:
        return self.graph.by_thread[thread].state

    def site(self, thread: int) -> int:
        return self.graph.by_thread[thread].site

    def ignored(self) -> list[Node]:
        """Returns the threads that can go on, and that could in theory end one of its waits."""
        groups = {
            target for step in self.steps for target in step.link.releasers if isinstance(target, Group)
        }
        found = {node for node in members(groups) if not node.stuck}
        return sorted(found, key=lambda node: node.thread.id)

    @property
    def is_final(self) -> bool:
        """Whether nothing that could end one of its waits can go on, however unlikely it is to end it."""
        return all(node.trapped for node in self.nodes)

    @property
    def is_proven(self) -> bool:
        return self.is_final and not any(step.link.inferred for step in self.steps) and not self.ignored()


def doubt(nodes: Sequence[Node]) -> int | None:
    """Returns for how long these threads have hung if something may yet free them, and else None."""
    if all(node.trapped for node in nodes):
        return None
    return min(node.age_ns for node in _sleepers(nodes))


def _sleepers(nodes: Sequence[Node]) -> Sequence[Node]:
    """Returns the threads whose age tells how long a hang has lasted. A GIL's waiter wakes all the time."""
    return [node for node in nodes if not node.waits_for_gil] or nodes


def find_hangs(run: Run, moments: Moments) -> list[Hang]:
    """Returns each hang as it was last seen, unless its threads went on after all."""
    hangs: dict[Hashable, Hang] = {}
    for graph in moments.graphs:
        for hang in causes(graph):
            if _has_lasted(hang):
                key = frozenset((s.node.thread.id, s.link.wait and s.link.wait.lock) for s in hang.steps)
                hangs[key] = hang
    lasting = [h for h in hangs.values() if _is_certain(run, h) or not any(map(moments.went_on, h.nodes))]
    return _without_remains(lasting)


def _without_remains(hangs: list[Hang]) -> list[Hang]:
    """Leaves out a hang whose threads have not moved since they were all in one larger cycle of processes."""
    cycles = [hang for hang in hangs if len({node.process.id for node in hang.nodes}) > 1]
    cycles.sort(key=lambda cycle: len(cycle.steps))
    cycle_of = {(node.thread.id, node.first_seen): cycle for cycle in cycles for node in cycle.nodes}

    def is_remains(hang: Hang) -> bool:
        whole, *others = (cycle_of.get((node.thread.id, node.first_seen)) for node in hang.nodes)
        return whole is not None and len(whole.steps) > len(hang.steps) and all(o is whole for o in others)

    return [hang for hang in hangs if not is_remains(hang)]


def causes(graph: Graph) -> list[Hang]:
    """Returns the hangs of one moment, less those that only wait for another."""
    found: list[tuple[Hang, set[Node]]] = [(hang, set(hang.nodes)) for hang in _dead_ends(graph)]
    successors = graph.stuck_successors()
    for tangle in _tangles(successors):
        if steps := _best_cycle(tangle, successors, graph):
            found.append((Hang(Shape.CYCLE, steps, graph), {n for n in tangle if isinstance(n, Node)}))
    if len(found) == 1 or all(hang.waits for hang, _ in found):  # such waits lead nowhere else
        return [hang for hang, _ in found]
    victims = {node for hang, own in found for node in graph.stuck_behind(hang.nodes) if node not in own}
    return [hang for hang, _ in found if victims.isdisjoint(hang.nodes)]


def _dead_ends(graph: Graph) -> Iterator[Hang]:
    for node in graph.nodes:
        if not node.stuck or len(node.links) != 1:
            continue
        link = node.links[0]
        wait, holder = link.wait, link.releasers[0] if len(link.releasers) == 1 else None
        shape = None
        if link.owed and not link.releasers:
            unknown = wait is not None and wait.holder is None and wait.holder_tid is None
            shape = Shape.ALONE if unknown else Shape.GONE
        elif link.owed and isinstance(holder, Node) and holder.state.state == "parked":
            shape = Shape.PARKED
        elif link.owed and link.open and (wait or not node.idle) and _all_others_are_parked(node, link):
            shape = Shape.ALONE if wait else None
        elif link.need and link.need.resource in NATIVE and not link.owed and node.runs_python:
            shape = Shape.ALONE if not node.idle and len(node.snapshot.threads) == 1 else None
        if shape and not _may_be_dying(node, link):
            yield Hang(shape, (Step(node, link),), graph)


def _may_be_dying(node: Node, link: Link) -> bool:
    """Returns whether the thread that could end a wait has only just ended.

    A process that is killed while it is read loses its threads one by one, so that takes a second snapshot.
    """
    if link.wait and link.wait.holder is not None:
        return link.wait.holder in node.just_ended
    return bool(node.just_ended) and len(node.snapshot.threads) == 1


def _all_others_are_parked(node: Node, link: Link) -> bool:
    """Returns whether the interpreter is exiting, and has stopped every thread that could end this wait."""
    others = (other for other in members(link.releasers) if other is not node)
    return node.snapshot.finalizing and all(other.state.state == "parked" for other in others)


def _tangles(successors: dict[Target, list[Target]]) -> Iterator[set[Target]]:
    """Yields the sets of threads and groups in which each leads to every other, or one to itself."""
    targets = list(successors)
    number = {target: index for index, target in enumerate(targets)}
    pairs = [(number[a], number[b]) for a, following in successors.items() for b in following if b in number]
    edges = np.array(pairs, np.int64).reshape(-1, 2)
    tangled: set[Target] = set()
    for component in components(edges[:, 0], edges[:, 1]) if pairs else ():
        tangle = {targets[index] for index in component}
        tangled |= tangle
        yield tangle
    yield from ({target} for target in targets if target in successors[target] and target not in tangled)


def _best_cycle(
    tangle: set[Target], successors: dict[Target, list[Target]], graph: Graph
) -> tuple[Step, ...]:
    """Returns the shortest cycle that shows a bug, with a lock on it if there is such a one."""
    nodes = sorted((target for target in tangle if isinstance(target, Node)), key=lambda node: node.thread.id)
    seeds = [Step(node, link) for node in nodes for link in node.links if not tangle.isdisjoint(link.likely)]
    locks = [s for s in seeds if s.link.owed and not s.node.idle and not _is_for_task(s.link)]
    tasks = [s for s in seeds if not s.node.idle and _is_for_task(s.link)]
    named = [s for s in seeds if not s.link.owed and not s.link.open]

    def shortest(starts: Sequence[Step], allows: Callable[[Step], bool]) -> list[tuple[Step, ...]]:
        # A thread that others wait for comes first, since a long queue behind one lock would crowd it out.
        awaited = {target for seed in seeds for target in seed.link.likely}
        starts = sorted(starts, key=lambda seed: seed.node not in awaited)[:_MAX_SEEDS]
        cycles = (_way_back(start, tangle, successors, allows) for start in starts if allows(start))
        return sorted(filter(None, cycles), key=len)

    for cycle in shortest(locks, lambda step: True) or shortest(tasks, lambda step: not step.node.idle):
        return cycle
    unowed = [*shortest(named, lambda step: not step.link.open), *shortest(named, lambda s: not s.node.idle)]
    return next((cycle for cycle in unowed if _is_bug_without_debt(cycle, graph)), ())


def _is_for_task(link: Link) -> bool:
    return link.need is not None and link.need.resource in _TASKS


def _way_back(
    start: Step, tangle: set[Target], successors: dict[Target, list[Target]], allows: Callable[[Step], bool]
) -> tuple[Step, ...]:
    """Returns the shortest cycle that begins with this step, or nothing."""
    paths: list[tuple[Step, ...]] = [(start,)]
    seen: set[Target] = set()
    for path in paths:
        last = path[-1]
        for target in last.link.likely:
            if target not in tangle or (target in seen and len(path) > 2):
                continue
            seen.add(target)
            found = list(members(successors[target])) if isinstance(target, Group) else [target]
            # "Some thread of this process" means the waiter itself only if there is no other.
            if start.node in found and (last is not start or (found == [start.node] and not start.link.open)):
                return path
            if target is start.node:
                return path
            for node in found:
                if node in tangle and node is not start.node and (node is target or node not in seen):
                    seen.add(node)
                    steps = (Step(node, link) for link in node.links)
                    paths += [
                        (*path, step) for step in steps if allows(step) and step.node not in _nodes(path)
                    ]
    return ()


def _nodes(path: Sequence[Step]) -> list[Node]:
    return [step.node for step in path]


def _is_bug_without_debt(cycle: Sequence[Step], graph: Graph) -> bool:
    """Judges a cycle of joins, children, data and signals, none of which anyone has promised."""
    nodes = _nodes(cycle)
    if any(step.node.idle or step.link.open for step in cycle) and any(
        node.snapshot.caught_signals & (WORK_SIGNALS | SIGTERM) for node in nodes if node.process.python
    ):
        return False  # a handler may be meant to bring the work, or to end it all
    everyone = {other for node in nodes for other in graph.by_process[node.process.id]}
    return any(not node.idle and (node.runs_python or node.links[0].wait) for node in nodes) or (
        len(nodes) > 1 and everyone == set(nodes)
    )


def _has_lasted(hang: Hang) -> bool:
    if (hang.waits and hang.is_final) or hang.is_proven:
        return True
    sleepers = _sleepers(hang.nodes)
    age = min(node.age_ns for node in sleepers)
    housekeepers = [node for node in hang.ignored() if node.keeps_house and not _is_behind_gil(node, hang)]
    if housekeepers and (
        age < MIN_PAST_HOUSEKEEPERS_NS or any(n.state.asleep_ns >= age for n in housekeepers)
    ):
        return False  # each must have gone round since, without waking anyone
    return all(node.has_lasted(MIN_INFERRED_NS) for node in sleepers) or any(
        link.need and link.need.resource == Resource.SPIN for link in _links(hang)
    )


def _links(hang: Hang) -> list[Link]:
    return [step.link for step in hang.steps]


def _is_behind_gil(node: Node, hang: Hang) -> bool:
    holders = {gil.holder for gil in node.snapshot.gils}
    return node.runs_python and any(other.thread.id in holders for other in hang.nodes)


def _is_certain(run: Run, hang: Hang) -> bool:
    """Returns whether it was a hang even if its threads went on later, as after Ctrl-C."""
    return bool(hang.waits) and hang.is_final and not any(run.locks[wait.lock].signal for wait in hang.waits)
