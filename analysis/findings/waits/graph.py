"""The nodes and links of a wait graph, and the fixed point that says which threads can go on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ....tracefile.records import Frame, Need
from ....tracefile.resources import Purpose
from ...model import RunProcess, RunSnapshot, RunThread, RunThreadState, Waiting


@dataclass(eq=False, slots=True, kw_only=True)
class Node:
    """One thread, as one snapshot shows it."""

    thread: RunThread
    process: RunProcess
    state: RunThreadState
    snapshot: RunSnapshot
    site: int  # from this snapshot, or from an earlier one since which the thread has not moved
    frames: tuple[Frame, ...]
    first_seen: int  # the time of the earliest snapshot since which it has not moved
    just_ended: frozenset[int] = (
        frozenset()
    )  # threads that the snapshot before this one had, and this one lacks
    links: list[Link] = field(default_factory=list)  # any one of them would end its wait
    runs_python: bool = field(init=False)
    idle: bool = False
    blocked: bool = False
    stuck: bool = False
    trapped: bool = False  # it is stuck even if every inference about its releasers is wrong
    gil_holder: Node | None = None  # a blocked thread whose GIL it needs before it can do anything
    helps: bool = True  # False if it may well wake, but is unlikely to end another thread's wait

    def __post_init__(self) -> None:
        self.runs_python = any(frame.python for frame in self.frames) if self.frames else self.thread.python

    @property
    def age_ns(self) -> int:
        """For how long it has been where it is, at least."""
        state, now = self.state, self.snapshot.time
        recorded = state.waits_for.since if state.waits_for else None
        since = self.first_seen if recorded is None else min(recorded, self.first_seen)
        return max(now - since, state.asleep_ns, state.still_ns)

    def has_lasted(self, time_ns: int) -> bool:
        """Whether it has been there too long to be just passing. In a core file, nothing passes."""
        return self.snapshot.frozen or self.age_ns >= time_ns

    @property
    def is_main(self) -> bool:
        return self.thread.tid == self.process.pid

    @property
    def waits_for_gil(self) -> bool:
        wait = self.state.waits_for
        return wait is not None and any(gil.lock == wait.lock for gil in self.snapshot.gils)

    @property
    def keeps_house(self) -> bool:
        return self.state.purpose == Purpose.HOUSEKEEPING


@dataclass(eq=False, slots=True)
class Group:
    """Threads of which any one could end a wait. Many links share one, so that the graph stays linear."""

    members: list[Node]
    likeliest: list[Node] = field(default_factory=list)  # chains.py fills this in when it first needs it


Target = Node | Group


@dataclass(eq=False, slots=True, kw_only=True)
class Link:
    """One thing that a thread waits for: a lock or a thread's end in `wait`, or else a resource in `need`."""

    wait: Waiting | None = None
    need: Need | None = None
    releasers: list[Target] = field(default_factory=list)
    likely: list[Target] = field(default_factory=list)  # those releasers that a report would name
    unlikely: list[Target] = field(default_factory=list)  # who could end it too, but is inferred not to
    outside: bool = False  # something that we don't watch could end it too
    any_thread: bool = False  # it is for a lock that any thread may release, not only its holder
    by_handler: bool = False  # a signal's handler could end it, but is inferred not to
    owed: bool = False  # a releaser has taken or promised it
    open: bool = False  # nothing says which thread should end it
    inferred: bool = False


class Graph:
    """The threads of a job at one moment."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = list(nodes)
        self.by_thread = {node.thread.id: node for node in self.nodes}
        self.by_process: dict[int, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self.by_process[node.process.id].append(node)
        self._waiters: dict[Target, list[Target]] | None = None

    def find_stuck(self) -> None:
        """Sets `stuck`. A thread can go on if it is not blocked, or if any of its releasers can."""
        free = self._going_on(
            [node for node in self.nodes if not node.blocked],
            lambda link: link.releasers,
            lambda member: member if member.helps else None,
        )
        for node in self.nodes:
            node.stuck = node not in free

    def find_trapped(self) -> None:
        """Sets `trapped`. Whoever could end a wait counts here, however unlikely it is to do so."""
        free = self._going_on(
            [n for n in self.nodes if not n.blocked or any(link.by_handler for link in n.links)],
            lambda link: [*link.releasers, *link.unlikely],
            lambda member: member if member.blocked else member.gil_holder or member,
        )
        for node in self.nodes:
            node.trapped = node not in free

    def _going_on(
        self,
        starts: list[Node],
        releasers: Callable[[Link], list[Target]],
        acts_after: Callable[[Node], Node | None],
    ) -> set[Target]:
        """Returns the starts and all that they set free.

        `acts_after` gives the thread that must go on before a group's member acts, or None if it never does.
        """
        freed: dict[Target, list[Target]] = defaultdict(list)
        for node in self.nodes:
            for target in (target for link in node.links for target in releasers(link)):
                freed[target].append(node)
        for group in [target for target in freed if isinstance(target, Group)]:
            for first in filter(None, map(acts_after, group.members)):
                freed[first].append(group)
        return set(_reach(starts, freed))

    def stuck_behind(self, nodes: Collection[Node]) -> list[Node]:
        """Returns the other stuck threads whose waits lead to these, the nearest first."""
        if self._waiters is None:
            self._waiters = defaultdict(list)
            for source, targets in self.stuck_successors().items():
                for target in targets:
                    self._waiters[target].append(source)
        own = set(nodes)
        return [
            found for found in _reach(nodes, self._waiters) if isinstance(found, Node) and found not in own
        ]

    def stuck_successors(self) -> dict[Target, list[Target]]:
        """Returns the likely releasers of each stuck thread, and the stuck members of each such group."""
        successors: dict[Target, list[Target]] = {}
        for node in self.nodes:
            if node.stuck:
                successors[node] = [target for link in node.links for target in link.likely]
                for group in successors[node]:
                    if isinstance(group, Group) and group not in successors:
                        successors[group] = [member for member in group.members if member.stuck]
        return successors


def members(targets: Iterable[Target]) -> Iterator[Node]:
    """Yields the threads that these targets stand for."""
    for target in targets:
        yield from target.members if isinstance(target, Group) else (target,)


def _reach(starts: Iterable[Target], successors: dict[Target, list[Target]]) -> list[Target]:
    """Returns the starts and all that they lead to, breadth first."""
    found = list(starts)
    seen = set(found)
    for target in found:
        for successor in successors.get(target, ()):
            if successor not in seen:
                seen.add(successor)
                found.append(successor)
    return found
