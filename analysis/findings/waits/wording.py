"""Puts a wait graph's threads, and what they wait for, into words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ....tracefile.records import Frame
from ....tracefile.resources import Resource
from ... import stacks
from ...model import Run
from ...naming import lock_phrase, process_phrase, thread_phrase
from ...words import counted, listed
from ..describe import evidence, holder_name
from ..finding import Evidence
from .chains import main_link
from .graph import Link, Node, members
from .links import is_join


def who(run: Run, node: Node) -> str:
    return thread_phrase(run, node.thread)


def goal(run: Run, link: Link) -> str:
    """Completes "waits for": a lock, a thread's end, or a resource."""
    if need := link.need:
        children = list(members(link.likely)) if need.resource == Resource.CHILD else []
        is_one_child = len({child.process.id for child in children}) == len(need.releasers) == 1
        return need.resource.traits.goal.format(
            process_phrase(children[0].process) if is_one_child else need.name
        )
    assert link.wait
    if is_join(run, link.wait):
        return f"the end of {holder_name(run, link.wait)}"
    return lock_phrase(run.locks[link.wait.lock])


def doing(run: Run, node: Node, link: Link | None = None) -> str:
    """Says what a thread does, as in "waits for data on pipe 4711", by one of its links or the main one."""
    link, state = link or main_link(node), node.state
    resource = link.need.resource if link and link.need else None
    if state.state == "stopped":
        return "is stopped, by a signal or a debugger"
    if resource == Resource.TIME:
        return "sleeps and tries again" if state.still_ns > state.asleep_ns and not node.idle else "sleeps"
    if link:
        return f"{'spins on' if resource == Resource.SPIN else 'waits for'} {goal(run, link)}"
    if state.state == "waiting" and state.waits_for:  # an older trace doesn't say who could end such a wait
        return f"waits for {lock_phrase(run.locks[state.waits_for.lock])}"
    if state.state == "running":
        return "runs one call" if state.still_ns else "runs"
    return f"is in the system call {state.syscall}" if state.syscall else "waits"


def clause(run: Run, node: Node, action: str | None = None) -> str:
    """Says who does what where, as in "worker, in get_user (app.py:16), waits for an item from a queue"."""
    frame = own_frame(node)
    where = (
        f", in {stacks.label(frame)}," if frame and (not frame.python or not stacks.in_stdlib(frame)) else ""
    )
    return f"{who(run, node)}{where} {action or doing(run, node)}"


def own_frame(node: Node) -> Frame | None:
    """Returns the frame that a user can change, less those that a forked worker has from its parent."""
    frame = stacks.user_frame(stacks.own_frames(node.frames))
    return frame if frame and not stacks.is_plumbing(frame) else None


def function_of(node: Node) -> str:
    """Names the function of a thread's stack that a user can change."""
    frame = own_frame(node)
    if frame and frame.python and not stacks.in_stdlib(frame):
        return stacks.label(frame)
    return (
        stacks.to_change(stacks.own_frames(node.frames))
        if node.process.python
        else process_phrase(node.process)
    )


def identity(node: Node) -> str:
    """Returns what a wait has in common with itself in another run, for a finding's id."""
    link, frame = main_link(node), own_frame(node)
    what = link.need.resource.name if link and link.need else "lock" if link else "call"
    return f"{what} {stacks.signature([frame] if frame and not frame.inlined else node.frames)}"


def shown(run: Run, node: Node, role: str, side: int = 0) -> Evidence:
    """Returns a thread's stack as evidence, with the user's own frame marked."""
    since = max(0, node.snapshot.time - node.age_ns)
    return evidence(run, node.thread.id, role, node.site, since, side, also=[own_frame(node)])


def victims_note(run: Run, victims: Sequence[Node]) -> Iterable[str]:
    if working := [node for node in victims if not node.idle]:
        yield (
            f"It also blocks {counted(len(working), 'more thread')}: {listed(who(run, n) for n in working)}."
        )
