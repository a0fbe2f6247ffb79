"""exit-blocked: the interpreter is exiting, and waits for a thread that is idle."""

from __future__ import annotations

from collections.abc import Iterator

from ....tracefile.resources import Resource
from ... import stacks
from ...model import Run
from ..detector import Context, Detector
from ..finding import Finding, make_id
from ..waits.graph import Graph, Node, members
from ..waits.hangs import MIN_INFERRED_NS
from ..waits.wording import clause, doing, function_of, identity, shown, who

KIND = "exit-blocked"


def find(run: Run, context: Context) -> Iterator[Finding]:
    latest = {
        node.thread.id: (node, idler)
        for graph in context.moments.graphs
        for node in graph.nodes
        if node.is_main and (idler := _idler(node, graph))
    }
    hung = context.explained_threads()
    for main, idler in latest.values():
        if not context.moments.went_on(main) and idler.thread.id not in hung:
            yield _finding(run, main, idler)


def _idler(main: Node, graph: Graph) -> Node | None:
    """Returns the idle thread that an exit waits for, unless the process still has work or can get more."""
    exiting = any(stacks.in_threading(frame) and frame.function == "_shutdown" for frame in main.frames)
    if not exiting or not main.blocked or not main.has_lasted(MIN_INFERRED_NS) or not main.links[0].wait:
        return None
    joined = [other for other in members(main.links[0].likely) if other is not main]
    # A script may start a server's threads and then end, on purpose.
    lasting = [n for n in graph.by_process[main.process.id] if n is not main and n.runs_python]
    if not all(node.idle and (node.state.daemon or not _listens(node)) for node in lasting):
        return None
    return next((node for node in joined if node.idle and not node.state.daemon), None)


def _listens(node: Node) -> bool:
    """Returns whether work can come to the thread from outside the job."""
    return any(
        link.outside and link.need and link.need.resource != Resource.TIME and not link.open
        for link in node.links
    )


def _finding(run: Run, main: Node, idler: Node) -> Finding:
    name = who(run, idler)
    return Finding(
        id=make_id(KIND, identity(idler)),
        kind=KIND,
        severity="warning",
        summary=(
            "The program has finished, but its exit waits for an idle thread that is no daemon: "
            f"{clause(run, idler)}."
        ),
        advice=(
            f"Tell the thread that runs {function_of(idler)} to stop before the program ends: close or "
            "shut down "
            "the object that started it, best with a `with` block. An atexit handler runs too late for that. "
            "If it has nothing to save, start it with daemon=True."
        ),
        evidence=(shown(run, idler, doing(run, idler)), shown(run, main, f"waits at exit for {name}", 1)),
        time=main.first_seen,
        processes=(main.process.id,),
        notes=("That it is idle is inferred from the shape of its stack.",),
        job_state="hung",
        proven=False,
    )


DETECTOR = Detector(kind=KIND, find=find, explains=("stall",), explained_by_hangs=True)
