"""What a timeline shows: which stretch of time, which threads, and which moments are marked."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import numpy.typing as npt

from ....base.errors import GilscopeError
from ....tracefile.events import Type
from ....tracefile.recording import Table
from ...findings.finding import Finding
from ...model import Run, RunThread
from ...naming import own_name
from ...words import duration, listed, safe
from .legend import SEVERITY_COLORS, TEXT_COLOR

MAX_LANES = 256
MAX_LABEL_DEPTH = 3
MAX_PLOTTED_PROCESSES = 24  # a picture can't be scrolled, as the page can


@dataclass(frozen=True, slots=True)
class Marker:
    """The moment of a finding or of finalization, and the lanes on which it is drawn."""

    time: int
    label: str
    color: str
    processes: tuple[int, ...]
    threads: tuple[int, ...] = ()
    summary: str = ""


def has_timeline(run: Run) -> bool:
    recorded = any(header.level is not None for header in run.headers)
    return recorded and bool(run.threads) and run.duration_ns > run.start


def choose_stretch(run: Run, start: float | None, end: float | None) -> tuple[int, int]:
    """Returns the stretch to show on the Run's clock, from seconds as users give them."""
    first, last = run.start / 1e9, run.duration_ns / 1e9
    low = run.watched[0] / 1e9 if start is None else start
    high = run.watched[1] / 1e9 if end is None else end
    if math.isfinite(low) and math.isfinite(high):
        stretch = round(min(max(low, first), last) * 1e9), round(min(max(high, first), last) * 1e9)
        if stretch[0] < stretch[1]:
            return stretch
    raise GilscopeError(
        f"The trace has no time from {low:g} s to {high:g} s.",
        f"It runs from {first:g} s to {last:g} s. Give a start and a later end within that.",
    )


def choose_threads(run: Run, wanted: Sequence[str] | None) -> list[RunThread]:
    """Returns the threads that match any name, glob or thread id in `wanted`, or all if it is empty."""
    chosen: set[int] = set()
    for name in [wanted] if isinstance(wanted, str) else wanted or ():
        found = {t.id for t in run.threads if name in (t.name, str(t.tid))}
        found = found or {t.id for t in run.threads if fnmatchcase(t.name, name)}
        if not found:
            names = listed(map(safe, dict.fromkeys(thread.name for thread in run.threads)), 40)
            raise GilscopeError(
                f"The trace has no thread named {safe(name)}.",
                f"Give a name, a glob or a thread id. Its threads are {names}.",
            )
        chosen |= found
    return [thread for thread in run.threads if not wanted or thread.id in chosen]


def choose_lanes(
    threads: Sequence[RunThread], findings: Sequence[Finding], max_processes: int = MAX_LANES
) -> list[RunThread]:
    """Returns at most MAX_LANES threads, of at most `max_processes` processes, ordered by process.

    Threads in findings are chosen first, then those that waited or held the GIL most.
    """
    involved = {thread for finding in findings for thread in finding.threads}

    def interest(thread: RunThread) -> tuple[bool, int]:
        return thread.id in involved, sum(
            ns or 0 for ns in (thread.gil_wait_ns, thread.lock_wait_ns, thread.gil_hold_ns)
        )

    ranked = sorted(threads, key=interest, reverse=True)
    processes = set(list(dict.fromkeys(thread.process for thread in ranked))[:max_processes])
    kept = [thread for thread in ranked if thread.process in processes][:MAX_LANES]
    return sorted(kept, key=lambda thread: (thread.process, thread.start, thread.id))


def choose_labels(run: Run, lanes: Sequence[RunThread], start: int, end: int, limit: int) -> Table:
    """Returns the longest of the labels that these lanes have in a stretch, in order of start."""
    spans = run.labels[(run.labels["end"] > start) & (run.labels["start"] < end)]
    spans = spans[(lane_numbers(run, lanes)[spans["thread"]] >= 0) & (spans["depth"] <= MAX_LABEL_DEPTH)]
    longest: Table = spans[np.sort(np.argsort(spans["start"] - spans["end"], kind="stable")[:limit])]
    return longest


def lane_numbers(run: Run, lanes: Sequence[RunThread]) -> npt.NDArray[np.int64]:
    """Returns the lane of each thread of the run, or -1 where it has none."""
    numbers = np.full(len(run.threads), -1, np.int64)
    numbers[[thread.id for thread in lanes]] = np.arange(len(lanes))
    return numbers


def distinct_names(run: Run) -> dict[int, str]:
    """Returns each thread's name, with its thread id where another of its process has that name too."""
    names = [(thread, own_name(run.processes[thread.process], thread)) for thread in run.threads]
    uses = Counter((thread.process, name) for thread, name in names)
    return {t.id: name if uses[t.process, name] == 1 else f"{name} ({t.tid})" for t, name in names}


def process_title(run: Run, process: int) -> str:
    return f"{run.processes[process].label}: {run.processes[process].name}"


def markers(run: Run, findings: Sequence[Finding]) -> list[Marker]:
    """Returns the markers by importance: errors and warnings, and then each process's finalization."""
    found = [
        Marker(
            finding.time,
            f"{number} {finding.kind}",
            SEVERITY_COLORS[finding.severity],
            # The time is that of the evidence, which comes from one of the finding's processes.
            tuple({evidence.process for evidence in finding.evidence} or finding.processes),
            finding.threads,
            finding.summary,
        )
        for number, finding in enumerate(findings, 1)
        if finding.time is not None and finding.severity != "info"
    ]
    return found + [
        Marker(event.time, "finalization", TEXT_COLOR, (run.threads[event.thread].process,))
        for event in run.rare_events
        if event.type == Type.FINALIZE
    ]


def summed_notes(run: Run) -> list[str]:
    """Returns a sentence on the waits that have no intervals, if there are any."""
    summed_ns = sum(lock.summed_ns for lock in run.locks)
    note = f"{duration(summed_ns)} of short waits for the GIL were only summed, so timelines lack them."
    return [note] * bool(summed_ns)


def caveats(run: Run) -> list[str]:
    """Returns what a reader must know before trusting the picture."""
    notes = [] if run.complete else ["The trace is incomplete."]
    if run.lost_events:
        notes.append(f"{run.lost_events:,} events were lost.")
    if any(process.problem for process in run.processes):
        notes.append("An interpreter could not be probed.")
    notes += summed_notes(run)
    if run.start:
        notes.append(f"The first {duration(run.start)} were not kept.")
    return notes
