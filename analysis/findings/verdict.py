"""The verdict: one or two sentences that say what is stuck or slow, behind whom, and where."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...tracefile.levels import Level
from .. import stacks
from ..model import Run, RunProcess
from ..naming import process_phrase
from ..words import counted, duration, listed, percent
from .finding import Finding, JobState
from .gil_limit import limited_by_gil
from .unread import unread
from .waiting import explain, limiting_waits
from .waits.chains import chain_from
from .waits.graph import Node
from .waits.moments import Moments
from .waits.wording import clause

_OPENINGS: dict[JobState, str] = {
    "hung": "The job is hung",
    "crashed": "The job crashed",
    "stalled": "The job has stalled",
}
_LIMITING_SHARE = 0.5  # of the time, that one finding must have cost
_STARVED_SHARE = 0.75  # of the time in which threads could have run
_MIN_STARVED_NS = 2_000_000_000
_STOPPED_SHARE = 0.25  # of the time. With more, its waits say little about the job.
_MIN_STOPPED_NS = 1_000_000_000
_NEWBORN_NS = 500_000_000
_WORTH_TELLING_NS = 150_000_000  # of a wait that is under way


@dataclass(frozen=True, slots=True)
class Verdict:
    state: JobState
    summary: str  # may hold names from the target: see words.safe


def judge(run: Run, findings: Sequence[Finding], moments: Moments) -> Verdict:
    """`findings` are the worst first, and include the suppressed ones: their jobs are stuck all the same."""
    for state, opening in _OPENINGS.items():
        if finding := next((each for each in findings if each.job_state == state), None):
            return Verdict(state, f"{opening}. {_answer(finding)} {_stop(run)}".strip())
    if reason := _why_unknown(run):
        return Verdict("unknown", f"Too little was seen to say: {reason}.")
    if at_work := [n for n in _python_nodes(moments) if n.snapshot.frozen and not n.idle]:
        return Verdict(
            "unknown",
            "No deadlock shows in this core file, and a core can't say how long a wait had lasted. "
            f"When it was written, {_chain_clause(run, _longest_chain(at_work))}",
        )
    if limit := _stop(run) or _limit(run, findings):
        return Verdict("limited", limit)
    serious = [finding for finding in findings if finding.severity != "info"]
    more = _answer(serious[0]) if serious else _under_way(run, moments)
    return Verdict(
        "healthy", f"No hang or stall was seen{', but there is a finding' * bool(serious)}. {more}".strip()
    )


def _answer(finding: Finding) -> str:
    """Returns a finding's summary, with the lines of the user's own code if it doesn't name them."""
    frames = (stacks.user_frame(side.stack) for side in finding.evidence)
    own = (frame for frame in frames if frame and frame.python and not stacks.in_stdlib(frame))
    places = dict.fromkeys(map(stacks.label, own))
    if not places or any(place in finding.summary for place in places):
        return finding.summary
    return f"{finding.summary} That is in {listed(places, 3)}."


def _limit(run: Run, findings: Sequence[Finding]) -> str:
    """Says what the job mostly waits for, or returns "" if nothing holds it up."""
    waited = [finding for finding in findings if finding.job_state == "limited"]
    enough_ns = _LIMITING_SHARE * (run.duration_ns - run.start)
    costly = [f for f in waited if f.cost_ns is None or f.cost_ns >= enough_ns]  # a dump has no costs
    on_gil = [finding for finding in waited if finding.limited_by == "the GIL"]
    if other := next(
        (finding for finding in costly if finding not in on_gil and finding.severity != "info"), None
    ):
        return f"The job is held up by {other.limited_by}. {_answer(other)}"
    limited = [process for process in run.processes if limited_by_gil(process) == "yes"]
    # The GIL of a process that others wait for says less than their waits do.
    if (waits := limiting_waits(run)) and run.processes[waits.main.process] not in limited:
        return f"The job mostly waits. {explain(run, waits)}"
    if costly and not (limited and on_gil):
        return f"The job is held up by {costly[0].limited_by}. {_answer(costly[0])}"
    return " ".join([_gil_limit(run, limited), *map(_answer, on_gil[:1])]) if limited else _cpu_limit(run)


def _stop(run: Run) -> str:
    """Says for how long the job was stopped, or returns "" if that doesn't matter."""
    pythons = [process for process in run.processes if process.python]
    enough_ns = max(_MIN_STOPPED_NS, _STOPPED_SHARE * (run.duration_ns - run.start))
    if not (stopped := [process for process in pythons if process.stopped_ns >= enough_ns]):
        return ""
    longest = max(stopped, key=lambda process: process.stopped_ns)
    is_whole = all(p in stopped or p.end - p.start < longest.stopped_ns for p in pythons)
    return (
        f"{'The job' if is_whole else f'In this job, {process_phrase(longest)}'} was stopped for "
        f"{duration(longest.stopped_ns)}, as by Ctrl-Z, SIGSTOP or a debugger. Waits may include that time."
    )


def _cpu_limit(run: Run) -> str:
    ready_ns = sum((thread.ready_ns or 0) - thread.stopped_ns for thread in run.threads)
    wanted_ns = ready_ns + sum(thread.running_ns or 0 for thread in run.threads)
    enough_ns = max(
        _MIN_STARVED_NS, _LIMITING_SHARE * (run.duration_ns - run.start), _STARVED_SHARE * wanted_ns
    )
    if ready_ns < enough_ns:
        return ""
    return (
        f"The job is held up by a lack of CPUs. Its threads had none for {percent(ready_ns / wanted_ns)} of "
        "the time in which they could have run."
    )


def _gil_limit(run: Run, limited: Sequence[RunProcess]) -> str:
    worst = max(limited, key=lambda process: process.gil_contention or 0)
    where = f" in {process_phrase(worst)}" if sum(bool(p.python) for p in run.processes) > 1 else ""
    return (
        f"The GIL limits the job{where}: a thread waited for it {percent(worst.gil_contention or 0)} of "
        "the time."
    )


def _why_unknown(run: Run) -> str:
    watched = [p for p in run.processes if p.python and not p.problem]
    if not watched:
        return "no Python interpreter could be read"
    seen = {snapshot.process for snapshot in run.snapshots}
    if not any(process.covered_ns[Level.WAITS] or process.id in seen for process in watched):
        return "no process was watched for any time"
    if not run.complete:
        return "the trace is incomplete"
    if missed := unread(run):
        return missed[0]
    unseen = [p for p in watched if not p.ended and p.id not in seen]
    # A child that began while the last snapshots were taken has had no time to hang.
    if unseen := [p for p in unseen if not (seen and p.parent is not None and p.end - p.start < _NEWBORN_NS)]:
        return (
            f"there is no snapshot of {counted(len(unseen), 'process', 'processes')}, so a hang can't be "
            "ruled out"
        )
    return ""


def _under_way(run: Run, moments: Moments) -> str:
    """Tells of the longest wait or call that was under way at the end. It may be the user's problem."""
    nodes = _python_nodes(moments)
    if lasting := [node for node in nodes if not node.idle and node.age_ns >= _WORTH_TELLING_NS]:
        chain = _longest_chain(lasting)
        return f"For {duration(chain[0].age_ns)} so far, {_chain_clause(run, chain)}"
    if nodes and all(node.idle for node in nodes):
        main = max(nodes, key=lambda node: node.is_main)
        return f"Every thread is idle: {clause(run, main)}."
    return ""


def _python_nodes(moments: Moments) -> list[Node]:
    """Returns the Python threads at the end, of the processes that had not ended by themselves."""
    nodes = (node for graph in moments.last for node in graph.nodes if node.runs_python)
    return [node for node in nodes if node.process.own_exit is None and not node.process.execed]


def _longest_chain(nodes: Sequence[Node]) -> Sequence[Node]:
    return max(map(chain_from, nodes[:100]), key=lambda chain: (len(chain), chain[0].age_ns))


def _chain_clause(run: Run, chain: Sequence[Node]) -> str:
    return clause(run, chain[0]) + (f"; behind it, {clause(run, chain[-1])}." if len(chain) > 1 else ".")
