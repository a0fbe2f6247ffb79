"""fork-lost-threads: a forked child waits for threads that only its parent has. Fork copies just one."""

from __future__ import annotations

from collections.abc import Iterator

from ....tracefile.events import Type
from ....tracefile.resources import Scope
from ...model import Run
from ...words import counted, listed
from ..describe import evidence
from ..detector import Context, Detector
from ..finding import Finding, make_id
from ..waits.graph import Graph, Node, members
from ..waits.hangs import MIN_INFERRED_NS, doubt
from ..waits.links import NATIVE, libraries, waiting_libraries
from ..waits.wording import clause, doing, function_of, identity, shown, victims_note

KIND = "fork-lost-threads"


def find(run: Run, context: Context) -> Iterator[Finding]:
    latest = {
        node.thread.id: (node, graph, lost)
        for graph in context.moments.graphs
        for node in graph.nodes
        if node.snapshot.forked and (lost := _lost_threads(node, graph)) is not None
    }
    for node, graph, lost in latest.values():
        if not context.moments.went_on(node):
            context.claim_hangs(lambda hang, node=node: node.thread in [n.thread for n in hang.nodes])  # type: ignore[misc]
            yield _finding(run, node, graph, lost)


def _lost_threads(node: Node, graph: Graph) -> list[Node] | None:
    """Returns the parent's threads that this one waits for, as far as seen. None means that it is no bug."""
    need = node.links[0].need if len(node.links) == 1 else None
    if not need or not node.blocked or not node.runs_python or not node.has_lasted(MIN_INFERRED_NS):
        return None
    own = [other for other in graph.by_process[node.process.id] if other is not node]
    parents = graph.by_process.get(-1 if node.process.parent is None else node.process.parent, [])
    if need.resource in NATIVE:
        names = waiting_libraries(node)
        if not names or any(not other.frames or names & libraries(other.frames) for other in own):
            return None
        lost = [other for other in parents if not other.runs_python and names & libraries(other.frames)]
        return lost if lost or (node.stuck and not node.idle) else None
    if need.scope == Scope.OUTSIDE or not node.stuck or node.idle:
        return None
    if need.scope == Scope.NOBODY and (need.releasers or not need.resource.traits.owed):
        return None
    helpers = [other for other in members(node.links[0].releasers) if other is not node and other.runs_python]
    lost = [other for other in parents if other.runs_python and not other.is_main]
    in_process = need.scope != Scope.NOBODY or not need.resource.traits.brings_work
    return lost if in_process and not helpers and (lost or not parents) else None


def _finding(run: Run, node: Node, graph: Graph, lost: list[Node]) -> Finding:
    names = listed(sorted(waiting_libraries(node) & libraries(f for other in lost for f in other.frames)))
    sides = [shown(run, node, doing(run, node))]
    if lost:
        whose = f" of {names}" if names else f" ({listed((other.thread.name for other in lost), 3)})"
        cause = f"The parent has {counted(len(lost), 'thread')}{whose} that fork did not copy."
        sides.append(shown(run, lost[0], "exists only in the parent", 1))
        note = "That those threads should end this wait is inferred: the child has none that could."
    else:
        cause = "No thread there can end that wait, since fork copies only the thread that calls it."
        note = "This is inferred: the threads that the parent had at the fork were not seen."
    for fork in run.rare_events:
        if fork.type == Type.FORK and node.process.id in fork.children:
            sides.append(evidence(run, fork.thread, "forked", fork.site, fork.time, 2))
    return Finding(
        id=make_id(KIND, identity(node)),
        kind=KIND,
        severity="error",
        summary=f"The forked child {clause(run, node)}. {cause}",
        advice=(
            'Start the child with multiprocessing\'s "spawn" or "forkserver" method, not with fork. Or make '
            f"sure that the parent starts no such threads before it forks, so that {function_of(node)} "
            "starts its own."
        ),
        evidence=tuple(sides),
        time=node.first_seen,
        processes=(node.process.id,),
        notes=(note, *victims_note(run, graph.stuck_behind([node]))),
        job_state="hung",
        proven=False,
        doubtful_for_ns=doubt([node]),
    )


DETECTOR = Detector(kind=KIND, find=find, explains=("deadlock",), means_hang=True)
