"""Draws who waits for whom in a job that is stuck, where that reaches from one process to another.

Each thread is a row in its process's box. An arrow leads from a waiter to each thread that could end its
wait.
"""

from __future__ import annotations

from itertools import groupby

from ...findings.waits.graph import Group, Node
from ...findings.waits.wording import doing, own_frame
from ...report import Report
from ...stacks import label
from ...words import clip, safe
from ..sections.verdict import STUCK
from .markup import Markup, tag

_MAX_THREADS = 30
_BOX_PX, _ROW_PX, _TITLE_PX, _ARC_PX = 620, 46, 26, 22


def wait_graph(report: Report) -> list[Markup]:
    stuck = [finding for finding in report.findings if finding.job_state in STUCK]
    causes = {thread for finding in stuck for thread in finding.threads}
    graphs = [graph for graph in report.moments.graphs if any(n.thread.id in causes for n in graph.nodes)]
    graph = max(
        reversed(graphs), key=lambda each: sum(n.thread.id in causes for n in each.nodes), default=None
    )
    if graph is None:
        return []
    awaited = {node: _awaited(node) for node in graph.nodes}
    nodes = [node for node in graph.nodes if node.thread.id in causes]
    for node in nodes:  # which grows, by those that these wait for and those that wait for these
        behind = (other for other in graph.nodes if not other.idle and node in awaited[other])
        nodes += [other for other in dict.fromkeys((*awaited[node], *behind)) if other not in nodes]
        if len(nodes) > _MAX_THREADS:
            break
    is_cut, nodes = (
        len(nodes) > _MAX_THREADS,
        sorted(nodes[:_MAX_THREADS], key=lambda n: (n.process.id, n.thread.id)),
    )
    if len({node.process.id for node in nodes}) < 2:
        return []
    parts, middles, bottom = _boxes(report, nodes, causes)
    pairs = [(node, other) for node in nodes for other in awaited[node] if other in middles]
    pairs.sort(key=lambda pair: abs(middles[pair[0]] - middles[pair[1]]))
    for number, (node, other) in enumerate(pairs):
        is_cause = {node.thread.id, other.thread.id} <= causes
        parts += _arrow(
            middles[node] + 7, middles[other] - 7, min(number, 12) + 2, "cause" if is_cause else "other"
        )
    width = _BOX_PX + _ARC_PX * (min(len(pairs), 13) + 2)
    note = (
        "An arrow leads from a thread to one that could end its wait. Red threads are those of the findings."
    )
    return [
        tag("h2", "Who waits for whom"),
        tag("p.faint", note, f" Only {_MAX_THREADS} threads are drawn." * is_cut),
        tag("div.wide", tag("svg.graph", *parts, width=width, height=bottom, role="img")),
    ]


def _awaited(node: Node) -> list[Node]:
    """Returns the threads that one waits for. For any thread of another process, its first stands in."""
    found = []
    for target in (target for link in node.links for target in link.likely):
        if not isinstance(target, Group):
            found.append(target)
        elif target.members and target.members[0].process is not node.process:
            found.append(min(target.members, key=lambda member: (member.idle, not member.is_main)))
    return list(dict.fromkeys(found))


def _boxes(report: Report, nodes: list[Node], causes: set[int]) -> tuple[list[Markup], dict[Node, int], int]:
    """Returns the drawing of the processes, the middle of each thread's row, and the height of it all."""
    parts, middles, y = [], {}, 1
    for _, group in groupby(nodes, lambda node: node.process.id):
        own = list(group)
        height, title = _TITLE_PX + _ROW_PX * len(own) + 4, f"{own[0].process.label}: {own[0].process.name}"
        parts.append(tag("rect.process", x=1, y=y, width=_BOX_PX + 4, height=height, rx=6))
        parts.append(tag("text.title", clip(safe(title), 84), x=10, y=y + 17))
        for index, node in enumerate(own):
            top, frame, action = y + _TITLE_PX + _ROW_PX * index, own_frame(node), doing(report.run, node)
            name = node.thread.name + (f", in {label(frame)}" if frame else "")
            style = "cause" if node.thread.id in causes else "other"
            parts.append(tag(f"rect.{style}", x=9, y=top, width=_BOX_PX - 9, height=_ROW_PX - 4, rx=4))
            parts.append(tag("text.name", tag("title", name), clip(safe(name), 76), x=17, y=top + 17))
            parts.append(tag("text", tag("title", action), clip(safe(action), 86), x=17, y=top + 34))
            middles[node] = top + _ROW_PX // 2 - 2
        y += height + 8
    return parts, middles, y


def _arrow(start: int, end: int, reach: int, style: str) -> list[Markup]:
    x, far = _BOX_PX, _BOX_PX + _ARC_PX * reach
    return [
        tag(
            f"path.line.{style}",
            d=f"M{x} {start}H{far - 20}C{far} {start} {far} {end} {far - 20} {end}H{x + 8}",
        ),
        tag(f"path.head.{style}", d=f"M{x} {end}l11 -5v10z"),
    ]
