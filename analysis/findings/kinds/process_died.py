"""process-died: a process was killed, and another still waits for its lock or its result."""

from __future__ import annotations

from collections.abc import Iterator

from ....tracefile.resources import Resource
from ...model import Run, RunProcess
from ...naming import process_phrase
from ...words import signal_name
from ..detector import Context, Detector
from ..finding import Finding, make_id
from ..waits.chains import chain_from, main_link
from ..waits.graph import Graph, Node, members
from ..waits.hangs import MIN_INFERRED_NS, doubt
from ..waits.wording import clause, doing, function_of, identity, shown, victims_note

KIND = "process-died"
_RESULTS = (Resource.FUTURE, Resource.PIPE_DATA, Resource.SOCKET_DATA, Resource.SHARED_SIGNAL)


def find(run: Run, context: Context) -> Iterator[Finding]:
    killed = [process for process in run.processes if (process.own_exit or 0) < 0 and not process.killed]
    latest: dict[int, tuple[Node, Graph, RunProcess]] = {}  # by the process that died
    for graph in context.moments.graphs if killed else ():
        for node in sorted(graph.nodes, key=_lost_its_holder):
            has_lasted = node.has_lasted(MIN_INFERRED_NS) or (node.stuck and _lost_its_holder(node))
            dead = _awaited(node, killed) if has_lasted else None
            if dead and not context.moments.went_on(node):
                latest[dead.id] = node, graph, dead
    for node, graph, dead in latest.values():
        need = node.links[0].need
        context.claim_hangs(lambda hang, need=need: any(step.link.need == need for step in hang.steps))  # type: ignore[misc]
        yield _finding(run, node, graph, dead)


def _lost_its_holder(node: Node) -> bool:
    link = node.links[0] if len(node.links) == 1 else None
    is_shared_lock = link is not None and link.need is not None and link.need.resource == Resource.SHARED_LOCK
    return is_shared_lock and link is not None and not link.releasers and not link.outside


def _awaited(node: Node, killed: list[RunProcess]) -> RunProcess | None:
    """Returns the killed process that this thread most likely waits for."""
    process, link = node.process, main_link(node)
    earlier = [dead for dead in killed if dead.trace == process.trace and dead.end <= node.snapshot.time]
    if _lost_its_holder(node):
        family = [d for d in earlier if d.parent in (process.id, process.parent) or d.id == process.parent]
        return max(family, key=lambda dead: dead.end, default=None)
    if not link or not link.need or link.need.resource not in _RESULTS or not node.stuck:
        return None
    # Nobody is at work on it: all that could give it are idle, or are this process's own threads.
    at_work = [
        n for n in (*chain_from(node)[1:], *members(link.likely)) if not n.idle and n.process is not process
    ]
    if at_work or (node.idle and not node.is_main):
        return None
    return max(
        (dead for dead in earlier if dead.parent == process.id), key=lambda dead: dead.end, default=None
    )


def _finding(run: Run, node: Node, graph: Graph, dead: RunProcess) -> Finding:
    death = f"{process_phrase(dead)} died of {signal_name(-(dead.exit or 0))}"
    if _lost_its_holder(node):
        cause = f"No living process holds that lock, and {death}."
        note = (
            "That it had the lock is inferred: a semaphore doesn't record its holder, and is not freed "
            "with it."
        )
    else:
        cause = f"No living process is at work on that, and its child {death}."
        note = "That this child was to give it is inferred."
    asker = _asker(node, graph, dead)
    killer = " SIGKILL often comes from the kernel when memory runs out: see dmesg." * (dead.exit == -9)
    return Finding(
        id=make_id(KIND, identity(node)),
        kind=KIND,
        severity="error",
        summary=f"{clause(run, node)}. {cause}",
        advice=(
            f"Find out what killed that process.{killer} Then make such a death an error and not a hang: "
            "concurrent.futures.ProcessPoolExecutor raises BrokenProcessPool where multiprocessing.Pool "
            f"waits for ever. Or give the wait in {function_of(asker)} a timeout."
        ),
        evidence=tuple(shown(run, each, doing(run, each)) for each in dict.fromkeys([node, asker])),
        time=dead.end,
        processes=(node.process.id,),
        notes=(note, *victims_note(run, graph.stuck_behind([node]))),
        job_state="hung",
        proven=False,
        doubtful_for_ns=doubt([node]),
    )


def _asker(node: Node, graph: Graph, dead: RunProcess) -> Node:
    """Returns the thread whose work is held up: an idle worker's own code is not the user's."""
    parents = [other for other in graph.by_process.get(dead.parent or 0, ()) if _wants_result(other)]
    return next((other for other in (node, *graph.stuck_behind([node]), *parents) if not other.idle), node)


def _wants_result(node: Node) -> bool:
    link = main_link(node)
    return link is not None and link.need is not None and link.need.resource in _RESULTS and node.blocked


DETECTOR = Detector(kind=KIND, find=find, explains=("deadlock", "fork-lost-threads"), means_hang=True)
