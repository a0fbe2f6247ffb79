"""Says how a job was told to end, how each of its processes died, and whether gilscope sent the signal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ....tracefile.records import KillReason
from ...model import Run, RunProcess
from ...naming import parent_of, process_phrase
from ...words import counted, duration, listed, signal_name
from .writer import SectionWriter

_MAX_WAYS = 8  # in which processes ended, each with a sentence of its own
_WHY_KILLED = {
    KillReason.GRACE: "when the time of --grace was up",
    KillReason.INTERRUPTED: "at Ctrl-C, without waiting any longer",
    KillReason.DEADLOCKED: "without waiting, since no Python handler can run while the GIL is deadlocked",
    KillReason.REFUSED: "before it had run any Python",
    KillReason.HUNG: "since a test could not go on otherwise",
}


def write_ending(writer: SectionWriter, run: Run) -> None:
    if told := list(sentences(run, everything=writer.full_stacks)):
        writer.heading("How it ended")
        for sentence in told:
            writer.prose(sentence)


def sentences(run: Run, *, everything: bool = False) -> Iterator[str]:
    """Yields what ended of itself, then how the job was told to end, and then what gilscope killed."""
    ended = [p for p in run.processes if p.exit and not p.execed and not p.killed and not _is_noise(run, p)]
    yield from _summed(run, [process for process in ended if process.told_to_end is None], everything)
    for trace, reason in enumerate(run.end_reasons):
        told = [p for p in run.processes if p.trace == trace and p.told_to_end is not None and not p.execed]
        if not told:
            continue
        first = next((process for process in told if process.python), told[0])
        when = first.told_to_end or 0
        text = f"At {duration(when)}, {_how_told(reason)}."
        if first.exit is not None and not first.killed:
            later = duration(max(0, first.end - when))
            text += f" {later} later, {process_phrase(first)} {_how_ended(run, first)}."
        yield text
        others = [p for p in ended if p.trace == trace and p.told_to_end is not None and p is not first]
        yield from _summed(run, others, everything)
    for why, words in _WHY_KILLED.items():
        if killed := [process for process in run.processes if process.killed == why]:
            yield f"gilscope killed {_named(killed)} with SIGKILL, {words}."


def _is_noise(run: Run, process: RunProcess) -> bool:
    """Returns whether a helper of a shell script ended as they often do: as `grep` fails, or `yes | head`."""
    parent, status = parent_of(run.processes, process), process.exit or 0
    is_helper = not process.python and parent is not None and not parent.python
    return is_helper and (status > 0 or signal_name(-status) == "SIGPIPE")


def _summed(run: Run, processes: Sequence[RunProcess], everything: bool) -> Iterator[str]:
    """Yields one sentence for all the processes that ended in the same way, with deaths by signal first."""
    ways: dict[str, list[RunProcess]] = defaultdict(list)
    for process in sorted(processes, key=lambda process: ((process.exit or 0) > 0, process.end)):
        ways[_how_ended(run, process)].append(process)
    limit = len(ways) if everything else _MAX_WAYS
    for how, group in list(ways.items())[:limit]:
        when = f"At {duration(group[0].end)}" if len(group) == 1 else f"From {duration(group[0].end)} on"
        yield f"{when}, {_named(group)} {how}."
    if rest := sum(map(len, list(ways.values())[limit:])):
        yield f"{counted(rest, 'more process', 'more processes')} ended badly in other ways: see --json."


def _how_told(reason: str | None) -> str:
    if reason is None:
        return "the job was told to end"
    if reason.startswith("SIG"):
        return f"{reason} told the job to end"
    return f"gilscope told the job to end, because of {'--duration' if reason == 'duration' else '--stop-on'}"


def _how_ended(run: Run, process: RunProcess) -> str:
    status = process.exit or 0
    if status >= 0:
        return f"exited with status {status}"
    name = signal_name(-status)
    return f"was killed by {name}, {_sender(run, process, name)}"


def _sender(run: Run, process: RunProcess, name: str) -> str:
    """Says whose signal ended a process. gilscope sends the one that it received itself, or else SIGTERM."""
    reason = run.end_reasons[process.trace]
    if process.told_to_end is not None and reason is None:  # the trace was cut short
        return "after the job was told to end"
    if process.told_to_end is None or name not in (reason, "SIGTERM"):
        return "which gilscope did not send"
    if name == reason:
        return "which gilscope received too, and passes on"
    is_command = parent_of(run.processes, process) is None
    return "which gilscope sent" if is_command else "which gilscope or the job sent, to end the job"


def _named(processes: Sequence[RunProcess]) -> str:
    return listed(map(process_phrase, processes), 3)
