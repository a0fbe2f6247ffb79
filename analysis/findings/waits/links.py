"""Gives each thread of a graph its links: what it waits for, and who could end that wait."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import dropwhile, takewhile

from ....tracefile.kinds import Kind
from ....tracefile.records import Frame, Need, Owner
from ....tracefile.resources import Purpose, Resource, Scope
from ... import stacks
from ...model import Run, Waiting
from .graph import Graph, Group, Link, Node, Target

_MAX_DIRECT_RELEASERS = 128  # The workers of a larger pool are a Group, so that the graph stays linear.
NATIVE = (Resource.NATIVE, Resource.SPIN)
# SIGHUP, SIGUSR1, SIGUSR2 and SIGALRM. A program that handles one expects it in the course of its work.
WORK_SIGNALS = sum(1 << number - 1 for number in (1, 10, 12, 14))
SIGTERM = 1 << 15 - 1


def connect(run: Run, graph: Graph, cut: int) -> None:
    """Links the nodes, and finds the stuck ones. Only a thread that was still at `cut` is blocked."""
    linker = _Linker(run, graph)
    for node in graph.nodes:
        node.links = linker.links_of(node)
        state = node.state
        still = node.first_seen <= cut <= node.snapshot.time and node.first_seen < node.snapshot.time
        # A GIL's waiter has a timeout only so that it can ask the holder to let go.
        timed = (
            state.timed or (state.waits_for is not None and state.waits_for.timed)
        ) and not node.waits_for_gil
        waits = bool(node.links) and not timed and not any(link.outside for link in node.links)
        node.blocked = state.state == "parked" or ((still or node.snapshot.frozen) and waits)
        node.idle = state.purpose != Purpose.WORKING
    for nodes in graph.by_process.values():
        _find_turn_takers(nodes)
        _find_unhelpful(nodes)
    graph.find_trapped()
    for node in graph.nodes:
        linker.allow_for_signal(node)
    graph.find_stuck()


def is_join(run: Run, wait: Waiting) -> bool:
    """Returns whether the wait is for a thread's end. That is an idle wait with a holder."""
    return run.locks[wait.lock].kind == Kind.IDLE and wait.holder is not None


def libraries(frames: Iterable[Frame]) -> frozenset[str]:
    """Returns the native libraries among these frames, other than the interpreter's and the system's."""
    return frozenset(
        frame.library
        for frame in frames
        if frame.library and not frame.python and frame.owner == Owner.PROGRAM and not stacks.in_ctypes(frame)
    )


def waiting_libraries(node: Node) -> frozenset[str]:
    """Returns the libraries between a thread's wait and its innermost Python frame."""
    return libraries(takewhile(lambda frame: not frame.python, node.frames))


def is_called_back(node: Node) -> bool:
    """Returns whether the library in which a thread waits has also called the Python code that waits."""
    outer = dropwhile(lambda frame: not frame.python, node.frames)
    return not waiting_libraries(node).isdisjoint(libraries(outer))


def holds_gil(node: Node) -> bool:
    return any(gil.holder == node.thread.id for gil in node.snapshot.gils)


class _Linker:
    def __init__(self, run: Run, graph: Graph) -> None:
        self._run, self._graph = run, graph
        self._by_tid = {node.thread.tid: node for node in graph.nodes}
        self._by_pid = {nodes[0].process.pid: nodes for nodes in graph.by_process.values()}
        self._pools: dict[int, Group | None] = {}  # by the id of a Need
        self._groups: dict[Hashable, Group] = {}
        self._lock_waiters: dict[int | None, list[Node]] = defaultdict(list)  # by the holder's thread
        self._joined: set[int | None] = set()  # the threads whose end others wait for
        for node in graph.nodes:
            if (wait := node.state.waits_for) and node.state.state == "waiting":
                self._lock_waiters[wait.holder].append(node)
            elif wait and is_join(run, wait):
                self._joined.add(wait.holder)

    def links_of(self, node: Node) -> list[Link]:
        state, wait = node.state, node.state.waits_for
        if state.state == "stopped":
            return []
        if state.needs:
            return [self._need(node, need) for need in state.needs]
        # This goes by the snapshot's state and not by Waiting.idle, since a thread that waits for itself
        # makes its lock look like a signal.
        is_lock = wait and state.state == "waiting" and self._run.locks[wait.lock].kind.traits.has_holder
        return [self._lock(node, wait)] if wait and (is_lock or is_join(self._run, wait)) else []

    def _lock(self, node: Node, wait: Waiting) -> Link:
        kind, joins = self._run.locks[wait.lock].kind, is_join(self._run, wait)
        link = Link(wait=wait, owed=not joins, inferred=wait.inferred)
        holder = None if wait.holder is None else self._graph.by_thread.get(wait.holder)
        if holder and holder.process is node.process:
            link.releasers = link.likely = [holder]
            link.outside = kind == Kind.GIL and holder is node  # it was read just as it got the GIL
        elif wait.holder is not None or wait.holder_tid is not None:  # the holder has ended
            link.outside = joins
        elif kind == Kind.GIL:
            link.outside = True
        elif len(node.snapshot.threads) > 1:
            link.releasers = link.likely = [self._threads(node, python=kind.traits.cpython)]
            link.open = link.inferred = True
        if kind.traits.anyone_may_release and not joins and not _is_left_to_holder(wait):
            link.any_thread = True
            link.by_handler = bool(node.snapshot.caught_signals & (WORK_SIGNALS | SIGTERM))
        if (link.any_thread or (link.inferred and not kind.traits.cpython)) and not _ends_interpreter(node):
            link.unlikely = [self._threads(node, python=not kind.traits.threading_object)]
        return link

    def allow_for_signal(self, node: Node) -> None:
        """Makes a wait no hang's if its lock may be a signal, which a thread that runs on is yet to give."""
        link = node.links[0] if node.links else None
        if not link or not link.wait or not link.any_thread or self._looks_like_mutex(node, link.wait):
            return
        wait = link.wait
        took_it = wait.holder == node.thread.id
        if node.trapped and took_it and (node.is_main or node.thread.id in self._joined):
            node.idle = False  # No work can come, and the program can't end.
        if took_it and not wait.waiter_releases and (node.idle or not node.trapped):  # so an Event waits
            link.releasers = link.likely = [self._threads(node, python=True)]
            link.owed, link.open, link.inferred = False, True, True
        if not node.trapped:
            link.outside, node.blocked = True, False

    def _looks_like_mutex(self, node: Node, wait: Waiting) -> bool:
        """Whether a lock that any thread may release is inferred to be used for excluding threads."""
        holder = None if wait.holder is None else self._graph.by_thread.get(wait.holder)
        if wait.holder_releases is None:  # nothing says how it is used, but C code signals by taking it twice
            return holder is not node or self._run.locks[wait.lock].kind.traits.threading_object
        if holder is None:  # a forked child's copy stays locked
            return bool(wait.waiter_releases) and (node.snapshot.forked or wait.holder_tid is None)
        has_queue = any(other is not node for other in self._lock_waiters.get(node.thread.id, ()))
        return holder is not node and holder.state.state == "waiting" and has_queue

    def _need(self, node: Node, need: Need) -> Link:
        link = Link(need=need, owed=need.resource.traits.owed, inferred=need.inferred)
        link.outside = need.scope == Scope.OUTSIDE
        is_large_pool = need.resource is Resource.FUTURE and len(need.releasers) > _MAX_DIRECT_RELEASERS
        if is_large_pool and (workers := self._workers(need)):
            link.releasers, link.likely = [workers], [workers]
        for releaser in () if link.releasers else need.releasers:
            target: Target | None = self._by_tid.get(releaser.tid)
            if not releaser.tid and (nodes := self._by_pid.get(releaser.pid)):
                target = self._threads(nodes[0], python=False)
            if target is None:  # it was not read, so it may do anything
                link.outside = True
            else:
                link.releasers.append(target)
                if need.resource == Resource.CHILD:  # a process ends when its main thread does
                    target = self._by_tid.get(releaser.pid, target)
                link.likely += [target] if releaser.likely else []
        if need.scope in (Scope.PYTHON_THREADS, Scope.THREADS):
            link.open = link.inferred = True
            if need.resource in NATIVE:
                self._link_native(node, link)
            else:
                link.releasers.append(self._threads(node, python=need.scope == Scope.PYTHON_THREADS))
                link.likely = link.likely or link.releasers[-1:]
                link.unlikely = [self._threads(node, python=False)]  # an idle native one may call back
                link.outside = not link.owed and bool(node.snapshot.caught_signals & WORK_SIGNALS)
        return link

    def _workers(self, need: Need) -> Group | None:
        """Returns a large pool's workers, unless one was not read. Its waiters share one Need."""
        if id(need) not in self._pools:
            found = [self._by_tid[each.tid] for each in need.releasers if each.tid in self._by_tid]
            self._pools[id(need)] = Group(found) if len(found) == len(need.releasers) else None
        return self._pools[id(need)]

    def _link_native(self, node: Node, link: Link) -> None:
        """A library's own lock or pool is released from inside that library, by whichever thread."""
        names = waiting_libraries(node)
        inside = self._group(node, names, lambda other: not other.frames or _is_in(other, names))
        rivals: list[Target] = [
            other for other in self._lock_waiters.get(node.thread.id, ()) if _is_in(other, names)
        ]
        if rivals:  # they can't leave the library until this thread lets go of a lock, such as the GIL
            link.releasers, link.likely = [inside], rivals
            link.unlikely = [self._threads(node, python=True)]
        elif is_called_back(node):
            link.releasers, link.likely, link.owed = [inside], [node], True
            link.unlikely = [self._threads(node, python=True)]
        else:  # another thread may yet call into the library
            everyone = self._threads(node, python=False)
            link.releasers = link.likely = [inside, everyone]
            link.outside = not node.frames

    def _threads(self, node: Node, *, python: bool) -> Group:
        """Returns the threads of this one's process: all of them, or those that may run Python."""
        return self._group(node, python, lambda other: not python or _may_run_python(other))

    def _group(self, node: Node, key: Hashable, belongs: Callable[[Node], bool]) -> Group:
        if (node.process.id, key) not in self._groups:
            found = [other for other in self._graph.by_process[node.process.id] if belongs(other)]
            self._groups[node.process.id, key] = Group(found)
        return self._groups[node.process.id, key]


def _is_left_to_holder(wait: Waiting) -> bool:
    """Whether the holder's own code is going to release a lock, so that no other thread may.

    A thread may also ask again for a lock that it holds, to sleep until another thread releases it once.
    """
    return bool(wait.holder_releases and (wait.holder != wait.thread or wait.waiter_releases))


def _ends_interpreter(node: Node) -> bool:
    """Whether a thread finalizes the interpreter. No other gets the GIL again."""
    return node.snapshot.finalizing and node.is_main


def _is_in(node: Node, names: frozenset[str]) -> bool:
    return not names.isdisjoint(libraries(node.frames))


def _may_run_python(node: Node) -> bool:
    """A native thread that is at work may call back into Python at any time."""
    return node.runs_python or node.state.purpose == Purpose.WORKING


def _find_turn_takers(nodes: Sequence[Node]) -> None:
    """Marks as idle the workers that queue for a lock whose holder waits for work in the same function."""
    for node in nodes:
        holder = (
            node.links[0].likely[0] if node.links and node.links[0].owed and node.links[0].likely else None
        )
        if isinstance(holder, Node) and holder.idle and not holds_gil(holder):
            ours, theirs = stacks.python_caller(node.frames), stacks.python_caller(holder.frames)
            if ours and theirs and (ours.function, ours.file) == (theirs.function, theirs.file):
                node.idle = True


def _find_unhelpful(nodes: Sequence[Node]) -> None:
    """Marks the threads that can always go on, and so would excuse every hang of their process."""
    holder = next((node for node in nodes if node.blocked and holds_gil(node)), None)
    for node in nodes:
        if node.runs_python:
            # Whatever wakes it, it needs the GIL before it can do anything, unless it is inside a library.
            if node.frames and node.state.state != "running" and not libraries(node.frames):
                node.gil_holder = holder
            node.helps = node.blocked or not (node.keeps_house or node.gil_holder)
        else:
            node.helps = not node.idle or not node.process.python
