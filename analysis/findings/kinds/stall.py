"""stall: nothing shows a deadlock, but a thread has waited inside its work, or run one call, for too long."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from ....tracefile.resources import Resource, Scope
from ... import stacks
from ...model import Run, Waiting
from ...naming import lock_phrase, process_phrase
from ...words import counted, duration, listed
from ..describe import holder_name
from ..detector import Context, Detector
from ..finding import Finding, make_id
from ..waits import task_findings
from ..waits.chains import Stall, find_stalls, main_link
from ..waits.graph import Node
from ..waits.links import NATIVE, libraries, waiting_libraries
from ..waits.wording import clause, doing, function_of, identity, shown, victims_note, who

KIND = "stall"
_MAX_LINKS = 4  # of a chain, in a sentence
# The names that MPI gave these operations, which every library of collectives has kept.
_COLLECTIVE = re.compile(r"(?i)all_?(reduce|gather|to_?all)|reduce_?scatter|barrier|broadcast|bcast")


def find(run: Run, context: Context) -> Iterator[Finding]:
    explained = context.explained_threads()
    latest: dict[tuple[int, int], Stall] = {}
    for graph in context.moments.graphs:
        causes = [node for node in graph.nodes if node.thread.id in explained]
        victims = {*causes, *graph.stuck_behind(causes)} if causes else set()
        for stall in find_stalls(graph, context.stall_ns):
            if victims.isdisjoint(stall.chain):
                key = stall.root.thread.id, stall.root.site
                if key not in latest or _age(stall) >= _age(latest[key]):
                    latest[key] = stall
    peers: dict[frozenset[str], list[Stall]] = defaultdict(list)
    alone = []
    # Some snapshots have no stacks. They tell nothing new of a thread that others show as a root.
    with_stack = {thread for thread, site in latest if site}
    for stall in (stall for (thread, site), stall in latest.items() if site or thread not in with_stack):
        link = main_link(stall.root)
        is_native = link is not None and link.need is not None and link.need.resource in NATIVE
        if (is_native or stall.root.process.rank is not None) and not context.moments.went_on(stall.root):
            ranked = stall.root.process.rank is not None
            peers[frozenset() if ranked else waiting_libraries(stall.root)].append(stall)
        else:
            alone.append(stall)
    for group in peers.values():
        if finding := _out_of_step(run, group):
            yield finding
        else:
            alone += group
    alike: dict[Hashable, list[Stall]] = defaultdict(list)  # thousands of threads may wait at one place
    for stall in alone:
        alike[stall.root.process.id, identity(stall.root)].append(stall)
    for group in alike.values():
        longest = max(group, key=_age)
        rest = (node for stall in group if stall is not longest for node in (stall.chain[0], *stall.others))
        stall = replace(longest, others=(*longest.others, *rest))
        yield replace(_chain(run, stall, ended=context.moments.went_on(stall.chain[0])), count=len(group))
    yield from task_findings.stalls(run, KIND, context.stall_ns, explained)


def _age(stall: Stall) -> int:
    return stall.chain[0].age_ns


def _chain(run: Run, stall: Stall, *, ended: bool) -> Finding:
    head, root = stall.chain[0], stall.root
    told = [head, *[node for node in stall.chain[1:-1] if not node.idle][: _MAX_LINKS - 2], root]
    told = list(dict.fromkeys(told))
    summary = f"For at least {duration(head.age_ns)}, {clause(run, head)}"
    for node in told[1:]:
        summary += f"; behind it, {clause(run, node)}"
    waits = [node.state.waits_for for node in told if node.state.state == "waiting" and node.state.waits_for]
    locks = [run.locks[wait.lock] for wait in waits]
    return Finding(
        id=make_id(KIND, identity(root)),
        kind=KIND,
        severity="warning",
        summary=f"{summary}.",
        advice=_advice(root, is_awaited=len(told) > 1),
        locks=tuple(lock.name for lock in locks),
        evidence=tuple(shown(run, node, doing(run, node), side) for side, node in enumerate(reversed(told))),
        time=max(0, head.snapshot.time - head.age_ns),
        processes=tuple(dict.fromkeys(node.process.id for node in reversed(told))),
        notes=(*_notes(run, stall, ended), *_others_note(run, stall)),
        job_state="stalled",
        cost_ns=sum(node.age_ns for node in (head, *stall.others)),
        lock_ids=tuple(lock.id for lock in locks),
    )


def _notes(run: Run, stall: Stall, ended: bool) -> Iterator[str]:
    root, link = stall.root, main_link(stall.root)
    if root.state.still_ns > root.state.asleep_ns:
        yield f"That {who(run, root)} gets nowhere is inferred: every snapshot found it at the same point."
    if root.idle and len(stall.chain) > 1:
        yield f"{who(run, root)} is idle, so what is waited for may have been lost."
    elif (
        link
        and link.open
        and not any(_is_at_work(node, root) for node in stall.graph.by_process[root.process.id])
    ):
        yield "No other thread of its process is at work, so none is likely to end that wait."
    for node in stall.chain:
        if (lock := main_link(node)) and lock.wait and lock.any_thread and lock.outside:
            yield _left_to_others(run, node, lock.wait)
            break
    if root.state.timed and link and link.need and link.need.resource != Resource.TIME:
        yield "That wait has a timeout."
    if ended:
        yield "The wait ended later."


def _left_to_others(run: Run, node: Node, wait: Waiting) -> str:
    """Says why a wait for a lock whose holder may never release it is not called a deadlock."""
    name, states = lock_phrase(run.locks[wait.lock]), node.snapshot.states
    if wait.holder_tid is None:
        taken = f"Who took {name} was not seen"
    elif wait.holder == node.thread.id:
        taken = f"{who(run, node)} took {name} itself, earlier"
    elif wait.holder in states:
        taken = f"{holder_name(run, wait)} took {name}, outside any block that would release it"
    else:
        taken = f"{holder_name(run, wait)} took {name}, and ended without releasing it"
    return f"{taken}. Any thread may release it, and others can still run, so this may not be a deadlock."


def _others_note(run: Run, stall: Stall) -> Iterator[str]:
    if others := stall.others:
        names = listed(who(run, node) for node in others)
        yield f"{counted(len(others), 'more thread waits', 'more threads wait')} there or behind it: {names}."


def _is_at_work(node: Node, root: Node) -> bool:
    return node is not root and not node.idle and not node.stuck and node.age_ns < root.age_ns // 2


def _advice(root: Node, *, is_awaited: bool) -> str:
    link, place = main_link(root), function_of(root)
    need = link.need if link else None
    if root.state.state == "stopped":
        return (
            f"Continue the stopped process (kill -CONT {root.process.pid}), or detach the debugger from it."
        )
    if not root.process.python:
        return f"See why {place} takes so long, and give the wait for it a timeout."
    if root.idle:
        return "See why the work never reached this thread, or why its result was never sent. Add a timeout."
    if root.state.state == "running" and not link:
        return (
            f"Look at what {place} is computing. If that is one call, such as a regular expression that "
            "backtracks, give it less or other input, or run it in a process that you can end."
        )
    if need and need.resource == Resource.TIME:
        if is_awaited and not root.state.still_ns > root.state.asleep_ns:
            return f"Don't sleep in {place} while others wait for it."
        return f"See why {place} never succeeds. Limit its attempts, and log the error of each."
    if need and need.scope == Scope.OUTSIDE:
        return f"The answer has to come from outside this job. Check that side, and give {place} a timeout."
    return (
        f"Find who should end the wait in {place}, and why it doesn't. If it waits for a pool, something "
        "that was taken from it may never have been given back."
    )


def _out_of_step(run: Run, stalls: Sequence[Stall]) -> Finding | None:
    """Returns one finding for processes that wait for each other, if they are not all at one place."""
    by_process = {stall.root.process.id: stall for stall in sorted(stalls, key=lambda s: s.root.is_main)}
    places: dict[Hashable, list[Stall]] = defaultdict(list)
    for stall in by_process.values():
        places[tuple((f.function, f.line) for f in stall.root.frames if f.python)].append(stall)
    if len(places) < 2 or not any(
        _collective(stall) or stall.root.process.rank is not None for stall in stalls
    ):
        return None
    groups = sorted(places.values(), key=lambda group: (-len(group), group[0].root.process.rank or 0))
    clauses, sides = [], []
    for side, group in enumerate(groups[:_MAX_LINKS]):
        root, operation = group[0].root, _collective(group[0])
        names = listed((process_phrase(stall.root.process) for stall in group), 3)
        verb = "is" if len(group) == 1 else "are"
        within = f"{operation[0]}, called from " if operation else ""
        clauses.append(f"{names} {verb} in {within}{function_of(root)}")
        sides.append(shown(run, root, doing(run, root), side))
        if operation and operation[1] is not root:
            sides.append(shown(run, operation[1], f"runs {operation[0]} for it", side))
    age = min(stall.root.age_ns for stall in by_process.values())
    odd = groups[-1][0].root
    heads = [stall.chain[0] for stall in stalls if stall.chain[0] is not stall.root]
    finding = _chain(run, groups[-1][0], ended=False)
    return replace(
        finding,
        id=make_id(KIND, *sorted(identity(group[0].root) for group in groups)),
        summary=f"The ranks have been out of step for at least {duration(age)}: {', while '.join(clauses)}.",
        advice=(
            f"Every rank must make the same collective calls in the same order. See why {function_of(odd)} "
            f"runs on {process_phrase(odd.process)}, and not on the others: look for a condition on the "
            "rank, a batch that only some ranks have, or an exception that was caught."
        ),
        evidence=tuple(sides),
        processes=tuple(by_process),
        notes=("That they wait for each other is inferred from their stacks.", *victims_note(run, heads)),
    )


def _collective(stall: Stall) -> tuple[str, Node] | None:
    """Returns the collective that a root waits for, and the thread whose stack shows it."""
    root, names = stall.root, waiting_libraries(stall.root)
    helpers = (
        n
        for n in stall.graph.by_process[root.process.id]
        if not n.runs_python and names & libraries(n.frames)
    )
    for node in (root, *helpers):
        for frame in reversed(node.frames):
            if frame is not stacks.user_frame(node.frames) and (
                match := _COLLECTIVE.search(stacks.function(frame))
            ):
                return re.sub(r"^(all|reduce)_?", r"\1_", match[0].lower()), node
    return None


DETECTOR = Detector(kind=KIND, find=find, explained_by_hangs=True)
