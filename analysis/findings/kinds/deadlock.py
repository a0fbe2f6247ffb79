"""deadlock: threads or tasks wait without a timeout for what only they could give."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....tracefile.resources import Resource
from ...model import Run
from ...words import listed
from ..detector import Context, Detector
from ..finding import Finding
from ..waits import lock_deadlocks, other_deadlocks, task_findings
from ..waits.hangs import Hang, Shape, doubt
from ..waits.wording import goal, victims_note, who

KIND = "deadlock"


def find(run: Run, context: Context) -> Iterator[Finding]:
    """Yields a finding for each hang that no other kind has explained."""
    holds = lock_deadlocks.Holds(run)
    bugs: dict[object, list[Hang]] = {}
    for hang in context.hangs:
        first = hang.steps[0].link
        # However many threads wait for one abandoned lock, that is one bug.
        thing = first.wait.lock if first.wait else first.need
        bugs.setdefault(thing if hang.shape != Shape.CYCLE else id(hang), []).append(hang)
    for hang, *alike in bugs.values():
        if hang.waits:
            finding = lock_deadlocks.describe(run, hang, holds, KIND)
        else:
            finding = other_deadlocks.describe(run, hang, holds, KIND)
        others = [node for other in alike for node in other.nodes]
        victims = [*others, *hang.graph.stuck_behind([*hang.nodes, *others])]
        notes = *_certainty(run, hang), *finding.notes, *victims_note(run, victims)
        yield replace(
            finding, notes=notes, job_state="hung", proven=hang.is_proven, doubtful_for_ns=doubt(hang.nodes)
        )
    yield from task_findings.deadlocks(run, KIND)


def _certainty(run: Run, hang: Hang) -> Iterator[str]:
    """Yields sentences that say whether the deadlock is proven or inferred, and from what."""
    if hang.is_proven:
        moved = "was being woken" if hang.snapshot.frozen else "moved between two snapshots"
        yield (
            "This is proven: who can end each wait was read or recorded, no wait has a timeout, and none of "
            f"these threads {moved}."
        )
        return
    links = [step.link for step in hang.steps if step.link.inferred]
    loose = [s.link for s in hang.steps if s.link.any_thread and not s.link.open and not s.node.trapped]
    if loose:
        yield (
            f"This is inferred: any thread may release {listed(dict.fromkeys(goal(run, k) for k in loose))}, "
            "and another thread or a signal's handler can still run."
        )
    if held := [goal(run, link) for link in links if link.wait and not link.open]:
        names = listed(held) if len(set(held)) == len(held) else "each lock"
        yield f"Who holds {names} is inferred from the stacks: such locks don't record it."
    for step, following in zip(hang.steps, (*hang.steps[1:], hang.steps[0]), strict=True):
        need, waiter = step.link.need, who(run, step.node)
        if not step.link.inferred or (step.link.wait and not step.link.open):
            continue
        if need and need.resource in (Resource.NATIVE, Resource.SPIN) and following.node is not step.node:
            yield (
                f"This is inferred: nothing records who should wake {waiter}, but {who(run, following.node)} "
                "is in the same library, and no other thread there is at work."
            )
        else:
            yield (
                f"This is inferred: nothing records who should wake {waiter}, but no thread that could can "
                "go on."
            )
    if hang.snapshot.frozen and any(link.open and not link.owed for link in links):
        yield "A core file doesn't show which signals a process handles. A handler could end that wait too."
    if ignored := [node for node in hang.ignored() if node.keeps_house]:
        names = listed((who(run, node) for node in ignored), 3)
        yield (
            f"It is inferred that {names} won't help: that is one timed sleep in a loop, which has woken "
            "nobody."
        )
    elif not links and not loose:
        yield "It is inferred that the other threads won't help: they are idle native ones, or need the GIL."


DETECTOR = Detector(kind=KIND, find=find, explains=("lock-order-inversion",), means_hang=True)
