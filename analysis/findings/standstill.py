"""Says which processes ended at a standstill, so that a report lists their threads."""

from __future__ import annotations

from collections.abc import Iterable

from ..model import Run
from .finding import Finding
from .waits.graph import Node
from .waits.moments import Moments

_STANDSTILL_NS = 1_000_000_000


def threads_to_list(run: Run, findings: Iterable[Finding], moments: Moments) -> list[Node]:
    """Returns every thread of a dump, and of a recording whose job hung or stood still at its end.

    `findings` must include the suppressed ones, whose processes hung too.
    """
    stuck = {p for f in findings if f.job_state in ("hung", "stalled") for p in f.processes}
    listed = []
    for graph in moments.last:
        nodes = [node for node in graph.nodes if node.process.own_exit != 0 and not node.process.execed]
        is_dump = any(run.headers[node.process.trace].level is None for node in graph.nodes[:1])
        waited = (
            node for node in nodes if node.runs_python and not node.idle and node.age_ns >= _STANDSTILL_NS
        )
        if is_dump or any(node.process.id in stuck for node in nodes) or any(waited):
            listed += graph.nodes if is_dump else nodes
    return listed
