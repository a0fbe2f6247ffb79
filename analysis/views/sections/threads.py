"""Where every thread is, from the wait graph: the body of a dump, and of a trace that ends stuck."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from ....tracefile.kinds import Kind
from ....tracefile.resources import Resource
from ... import stacks
from ...findings import Evidence
from ...findings.waits import wording
from ...findings.waits.chains import main_link
from ...findings.waits.graph import Group, Link, Node, Target
from ...findings.waits.links import is_join
from ...model import Run, Waiting
from ...naming import lock_phrase, process_phrase, thread_ids, thread_title
from ...report import Report
from ...words import counted, duration, listed
from .tasks import write_tasks
from .verdict import LASTING_NS
from .writer import SectionWriter

MAX_GROUPS = 25  # of threads with equal stacks, shown with their stacks
_RECENT_NS = 500_000_000  # A process that ends by itself gets no last snapshot.
_STATE_WORDS = {"parked": "is parked by Python at exit", "idle": "waits until it is notified"}
_STATES = ("waiting", "running", "syscall", "stopped", "parked", "idle")  # the most telling first
# By resource, how to name those who could end a wait. {} stands for them.
_RELEASERS = {
    Resource.PIPE_DATA: "which {} could write",
    Resource.SOCKET_DATA: "which {} could write",
    Resource.PIPE_ROOM: "and which {} could read",
    Resource.SOCKET_ROOM: "and which {} could read",
    Resource.FILE_LOCK: "held by {}",
    Resource.SHARED_LOCK: "held by {}",
    Resource.FUTURE: "which {} could deliver",
    Resource.CHILD: "",  # the goal names the child
}


def write_threads(writer: SectionWriter, report: Report, shown: Iterable[Evidence] = ()) -> None:
    """Writes the threads and tasks that are stuck or at work, and sums the rest. It leaves out `shown`."""
    everyone, shown = report.threads_to_list(), list(shown)
    _write_threads(writer, report.run, everyone, shown)
    write_tasks(writer, report.run, {node.process.id for node in everyone}, shown)


def _write_threads(writer: SectionWriter, run: Run, everyone: list[Node], shown: list[Evidence]) -> None:
    above = {(item.thread_id, item.stack) for item in shown}
    threads_above = {thread for thread, _ in above}
    nodes = [
        node
        for node in everyone
        if node.thread.id not in threads_above or (node.thread.id, node.frames) not in above
    ]
    if not nodes:
        return
    is_dump = all(header.level is None for header in run.headers)
    title = "The other threads" if len(nodes) < len(everyone) else "Threads"
    oldest = min(nodes, key=lambda node: node.snapshot.time - node.process.end)
    age_ns = min(oldest.process.end, run.watched[1]) - oldest.snapshot.time
    when = " at the end" if age_ns < _RECENT_NS else f" as last seen, up to {duration(age_ns)} before the end"
    writer.heading(title + ("" if is_dump else when))
    relevant = _relevant_processes(everyone)
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    idle, bystanders = [], []
    for node in nodes:
        if node.process.id not in relevant and not writer.full_stacks:
            bystanders.append(node)
        elif node.idle and not (writer.full_stacks or (is_dump and node.is_main)):
            idle.append(node)
        else:
            groups[_likeness(run, node)].append(node)
    for number, group in enumerate(sorted(groups.values(), key=_importance)):
        has_room = number < MAX_GROUPS or writer.full_stacks or (group[0].stuck and not group[0].idle)
        _write_group(writer, run, group, with_stack=has_room)
    if idle:
        writer.prose(_idle_line(idle), "dim")
    if others := {node.process.id: process_phrase(node.process) for node in bystanders}:
        writer.prose(f"Also in the job, without Python: {listed(others.values())}.", "dim")


def _relevant_processes(nodes: Sequence[Node]) -> set[int]:
    """Returns the processes that run Python, and those that a thread at work there waits for in the end."""
    pythons = [node for node in nodes if node.process.python or node.process.problem] or nodes
    found: list[Target] = [node for node in pythons if not node.idle]
    seen = set(found)
    for target in found:
        following = (
            target.members if isinstance(target, Group) else [t for k in target.links for t in k.likely]
        )
        found += [other for other in following if other not in seen]
        seen.update(following)
    return {node.process.id for node in (*pythons, *found) if isinstance(node, Node)}


def _likeness(run: Run, node: Node) -> Hashable:
    """Returns what threads must share to be shown as one. Each may wait on a pipe or socket of its own."""
    shape = tuple((f.function or f.library, f.file, f.line if f.python else 0) for f in node.frames)
    link = main_link(node)
    wait = link.need.resource if link and link.need else _doing(run, node)
    program = None if node.frames else node.process.name
    return shape, program, wait, _holds(run, node), node.idle, node.stuck


def _particulars(node: Node) -> Hashable:
    """Returns what may differ within a group: which resource a thread waits for, and who is named for it."""
    link = main_link(node)
    return link and link.need and (link.need.name, link.need.releasers[:3], node.state.timed)


def _write_group(writer: SectionWriter, run: Run, group: Sequence[Node], *, with_stack: bool) -> None:
    node = group[0]
    differ = len({_particulars(other) for other in group}) > 1
    subject = "the first " if differ else "each " * (len(group) > 1)
    text = f" ({_ids_and_age(group)}): {subject}{_doing(run, node)}{_holds(run, node)}"
    lead = _who(group), "bold"
    if node.frames and with_stack:
        writer.gap()
        writer.prose(text, lead=lead)
        writer.stack(node.frames, cut=run.sites[node.site].cut, limit=5 if node.idle else 10)
        writer.gap()
    else:
        writer.prose(text + f", in {stacks.place(node.frames)}" * bool(node.frames), lead=lead)


def _doing(run: Run, node: Node) -> str:
    link, state = main_link(node), node.state
    if link is None and state.state in _STATE_WORDS:
        return _STATE_WORDS[state.state]
    text = wording.doing(run, node)
    sleeps = link is not None and link.need is not None and link.need.resource == Resource.TIME
    if link and not sleeps and (state.timed or (state.waits_for and state.waits_for.timed)):
        text += ", with a timeout"
    if link and link.need:
        return text + _releasers(run, node, link)
    wait = state.waits_for
    return text + _holder(run, node, wait) if wait and state.state == "waiting" else text


def _holder(run: Run, node: Node, wait: Waiting) -> str:
    if is_join(run, wait):
        return ""
    if wait.holder is not None:
        holder = "itself" if wait.holder == node.thread.id else run.threads[wait.holder].name
        return f", held by {holder}" + " (inferred from stacks)" * wait.inferred
    if wait.holder_tid is not None:
        return ", whose holder is gone"
    return "" if run.locks[wait.lock].kind == Kind.GIL else ", whose holder can't be read"


def _releasers(run: Run, node: Node, link: Link) -> str:
    """Names who could end a wait for a resource, unless that is just any other thread."""
    assert link.need
    names = [
        _releaser(run, node, target)
        for target in link.likely
        if target is not node and (isinstance(target, Node) or (target.members and not link.open))
    ]
    words = _RELEASERS.get(link.need.resource, "and {} could end that wait")
    return f", {words.format(listed(names, 3))}" + " (inferred)" * link.inferred if names and words else ""


def _releaser(run: Run, waiter: Node, target: Target) -> str:
    if isinstance(target, Group):
        return process_phrase(target.members[0].process)
    return target.thread.name if target.process is waiter.process else wording.who(run, target)


def _holds(run: Run, node: Node) -> str:
    held = [hold.lock for hold in node.state.holds]
    held += [gil.lock for gil in node.snapshot.gils if gil.holder == node.thread.id]
    names = dict.fromkeys(lock_phrase(run.locks[lock]) for lock in held if not run.locks[lock].signal)
    return f"; holds {listed(names)}" if names else ""


def _importance(group: Sequence[Node]) -> tuple[bool, bool, bool, bool, int, int]:
    """Orders groups: the victims of a hang, then Python threads at work, then native ones, then the idle."""
    node = group[0]
    order = _STATES.index(node.state.state) if node.state.state in _STATES else len(_STATES)
    return node.idle, not node.runs_python, not node.stuck, node.process.rank is None, order, len(group)


def _title(node: Node) -> str:
    return thread_title(node.process, node.thread.name, node.thread.tid)


def _who(group: Sequence[Node]) -> str:
    names = listed(dict.fromkeys(map(_title, group)), 3)
    return names if len(group) == 1 else f"{counted(len(group), 'thread')}, {names}"


def _ids_and_age(group: Sequence[Node]) -> str:
    first = group[0]
    processes = {node.process.id: node.process for node in group}
    if len(group) == 1:
        text = thread_ids(first.process, first.thread.tid)
    elif len(processes) == 1:
        text = f"tids {listed((str(node.thread.tid) for node in group), 3)}"
        text += "" if first.process.is_only_python else f", {first.process.pid_label}"
    else:
        text = listed((process.pid_label for process in processes.values()), 3)
    age_ns = min(node.age_ns for node in group)
    return f"{text}, for at least {duration(age_ns)}" if age_ns >= LASTING_NS else text


def _idle_line(nodes: Sequence[Node]) -> str:
    """Sums the threads that merely wait for work. Those with a Python name come first."""
    titles = Counter(map(_title, sorted(nodes, key=lambda node: not node.runs_python)))
    names = listed(title + f" ({number:,} times)" * (number > 1) for title, number in titles.items())
    return f"{counted(len(nodes), 'thread is', 'threads are')} idle: {names}. --full-stacks shows where."
