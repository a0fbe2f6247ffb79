"""Follows a long wait from thread to thread, to the one that they are all waiting for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import nlargest

from ....tracefile.resources import Resource
from .graph import Graph, Link, Node, Target, members
from .links import NATIVE

_MAX_LENGTH = 32
# A thread that waits for these has handed its work to others, and is fine for as long as they get on.
_HANDED_OVER = (Resource.CHILD, Resource.FUTURE, Resource.QUEUE_DONE, Resource.PIPE_DATA)


@dataclass(frozen=True, slots=True)
class Stall:
    """Threads that have waited too long behind one root. The root may be the only one."""

    chain: tuple[Node, ...]  # from the thread that has waited longest to the root
    others: tuple[Node, ...]  # further threads whose chains end there
    graph: Graph

    @property
    def root(self) -> Node:
        return self.chain[-1]


def find_stalls(graph: Graph, stall_ns: int) -> list[Stall]:
    """Returns the stalls of one moment, the longest first."""
    following: dict[Node, Node | None] = {}
    chains: dict[Node, list[tuple[Node, ...]]] = defaultdict(list)
    for node in graph.nodes:
        if node.runs_python and not node.idle and node.age_ns >= stall_ns:
            chain = chain_from(node, following)
            if _is_stall(chain, stall_ns):
                # In a cycle with a timeout, each thread's chain ends at another. That is still one stall.
                again = following.get(chain[-1])
                cycle = chain[chain.index(again) :] if again in chain else chain[-1:]
                chains[min(cycle, key=lambda each: each.thread.id)].append(chain)
    stalls = []
    for found in chains.values():
        longest = max(
            found, key=lambda chain: (len(chain) > 1, not _has_handed_over(chain[0]), chain[0].age_ns)
        )
        stalls.append(Stall(longest, tuple(chain[0] for chain in found if chain[0] not in longest), graph))
    return sorted(stalls, key=lambda stall: -stall.chain[0].age_ns)


def chain_from(node: Node, following: dict[Node, Node | None] | None = None) -> tuple[Node, ...]:
    """Returns a thread, the one that it waits for, and so on. `following` remembers earlier steps."""
    following = {} if following is None else following
    chain = [node]
    while len(chain) < _MAX_LENGTH:
        if chain[-1] not in following:
            following[chain[-1]] = _likeliest(chain[-1])
        if (after := following[chain[-1]]) is None or after in chain:
            break
        chain.append(after)
    return tuple(chain)


def main_link(node: Node) -> Link | None:
    """Returns the link that says most about a wait, of the several that a poll has."""
    return max(node.links, key=lambda link: (link.owed, bool(link.likely)), default=None)


def _likeliest(node: Node) -> Node | None:
    """Returns the thread that this one waits for, if anything says which. An idle one waits for nobody."""
    if node.idle and not _waits_for_workers(node):
        return None
    named = (link for link in node.links if not link.open or _has_named_releaser(link))
    others = (other for link in named for target in link.likely for other in _best_two(target))
    return max((other for other in others if other is not node), key=_promise, default=None)


def _best_two(target: Target) -> list[Node]:
    """Returns a group's likeliest releaser, and the next in case that one is the waiter itself."""
    if isinstance(target, Node):
        return [target]
    target.likeliest = target.likeliest or nlargest(2, target.members, key=_promise)
    return target.likeliest


def _has_named_releaser(link: Link) -> bool:
    return link.need is not None and link.need.resource not in NATIVE and bool(link.need.releasers)


def _waits_for_workers(node: Node) -> bool:
    """Returns whether an idle thread only collects what other processes are working on, as a pool's does."""
    return any(
        other.process is not node.process and other.is_main and not other.idle
        for link in node.links
        for other in members(link.likely)
        if other.process.parent == node.process.id
    )


def _promise(node: Node) -> tuple[bool, bool, bool, int]:
    """Ranks the releasers of one wait. One that gets on with its work is the likeliest to end it."""
    return not node.idle, node.runs_python, node.is_main, -node.age_ns


def _has_handed_over(node: Node) -> bool:
    link = main_link(node)
    if link is None:
        return False
    return link.need.resource in _HANDED_OVER if link.need else not link.owed


def _is_stall(chain: tuple[Node, ...], stall_ns: int) -> bool:
    head, root = chain[0], chain[-1]
    link = main_link(head)
    if link and link.need and link.need.resource == Resource.TIME:
        return head.state.still_ns >= stall_ns  # one long sleep is deliberate, but a retry loop is not
    if not _has_handed_over(head) or link is None:
        return head.state.state != "stopped"
    if head is root and link.need and link.need.resource == Resource.CHILD:
        return False  # the child has just ended or wasn't read, so nothing says that it was stuck
    if head is root:
        return not link.open or not _any_gets_on(members(link.releasers), stall_ns)
    return link.owed if root.idle else root.age_ns >= stall_ns


def _any_gets_on(nodes: Iterable[Node], stall_ns: int) -> bool:
    return any(not node.idle and node.age_ns < stall_ns for node in nodes)
