"""What every detector returns. Its strings may hold names from the target, so print them with words.safe."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Literal

from ...tracefile.records import Frame

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")  # the worst last
JobState = Literal["hung", "crashed", "stalled", "limited", "healthy", "unknown"]


@dataclass(frozen=True, slots=True)
class Evidence:
    """One thread's part in a finding."""

    process: int  # the id of a process of the Run
    thread_id: int | None  # the id of a thread of the Run; None for a thread that was never seen
    tid: int | None
    thread: str
    role: str  # continues a sentence that starts with the thread's name: "took m, holding the GIL"
    stack: tuple[Frame, ...] = ()  # innermost first; empty if it was not seen
    cut: bool = False  # outer frames are missing
    time: int | None = None  # on the Run's clock
    side: int = 0  # evidence with the same number belongs together; in a cycle, the index of its Edge
    marked: tuple[int, ...] = ()  # indexes of the frames that the finding is about
    label: str | None = None  # the innermost gilscope.label that was active; under pytest, the test


@dataclass(frozen=True, slots=True)
class Edge:
    """`thread` holds `held` and asks for `wanted`, which the next edge of the cycle holds."""

    thread: str
    held: str
    wanted: str


@dataclass(frozen=True, slots=True)
class Finding:
    """One bug, however often and in however many processes it occurred."""

    id: str  # the same from run to run
    kind: str
    severity: Severity
    summary: str
    advice: str
    locks: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    time: int | None = None  # when it first showed, on the Run's clock
    processes: tuple[int, ...] = ()  # all that it occurred in; the evidence is from one of them
    cycle: tuple[Edge, ...] = ()
    notes: tuple[str, ...] = ()  # sentences on how sure it is, and on what it led to
    count: int = 1  # occurrences, at least
    cost_ns: int | None = None  # how long other threads waited because of it
    lock_ids: tuple[int, ...] = ()  # the Run's locks behind `locks`
    job_state: JobState | None = None  # what it shows that the job is; None if it is about what could happen
    limited_by: str = "the GIL"  # completes "The job is held up by", where `job_state` is "limited"
    proven: bool | None = None  # for a hang: False if it rests on inference
    # For a hang that a thread which runs on could still end: for how long it had lasted. It ends no job.
    doubtful_for_ns: int | None = None
    merged_ids: tuple[str, ...] = ()  # of the findings with the same cause that this one stands for
    unrated: str = ""  # why it may be an error though it isn't rated as one, as in "a stack was lost"
    also_kinds: tuple[str, ...] = ()  # those of the findings that it takes the place of, for --fail-on

    @property
    def threads(self) -> tuple[int, ...]:
        """The ids of the Run's threads that take part."""
        return tuple(dict.fromkeys(e.thread_id for e in self.evidence if e.thread_id is not None))

    @property
    def rank(self) -> int:
        """The severity as a number, where higher is worse."""
        return SEVERITIES.index(self.severity)


def make_id(kind: str, *parts: str) -> str:
    """Returns a finding's id. `parts` must hold no address, tid, line number or thread name."""
    digest = hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()
    return f"{kind}-{digest[:8]}"
