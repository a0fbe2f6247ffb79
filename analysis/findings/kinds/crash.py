"""crash: a process died of a signal that dumps core."""

from __future__ import annotations

from collections.abc import Iterator

from ....tracefile.events import Flag
from ... import stacks
from ...model import Run
from ...naming import lock_phrase
from ...words import listed
from ..crashes import crash_evidence, given_up
from ..describe import evidence, place
from ..detector import Context, Detector
from ..finding import Finding, make_id

KIND = "crash"
_ADVICE = {
    "SIGABRT": "The program gave up by itself, and its last lines on stderr should say why.",
    "SIGQUIT": "This signal usually comes from outside: Ctrl-\\, kill or a supervisor.",
    "SIGXCPU": "It ran past its limit of CPU time: see ulimit -t.",
    "SIGXFSZ": "It wrote past its limit of file size: see ulimit -f.",
    "SIGSYS": "A seccomp filter probably forbids the system call that it made.",
}
_USUAL_ADVICE = (
    "Start at the innermost frame outside the interpreter and libc. A core dump (ulimit -c unlimited) has "
    "the values that a trace leaves out."
)
_HELD_AT_EXIT_ADVICE = (
    "Stop and join that thread before the program ends. If it has to block in {} until then, let it use the "
    "file without its buffer, as os.read and os.write do."
)


def find(run: Run, context: Context) -> Iterator[Finding]:
    for crash in context.crashes:
        event, process = crash.delivery, run.processes[crash.process]
        locks = [run.locks[held.lock] for held in event.held] if event else []
        summary = f"{process.name} (pid {process.pid}) died of {crash.signal}"
        if event:
            held = ["the GIL"] * bool(event.flags & Flag.HOLDS_GIL) + [lock_phrase(lock) for lock in locks]
            summary += f" in thread {run.threads[event.thread].name}, at {place(run, event.site)}"
            summary += f", holding {listed(held)}" if held else ""
        shown, advice = list(crash_evidence(run, crash)), _ADVICE.get(crash.signal, _USUAL_ADVICE)
        if hold := crash.holder:
            name, holder = given_up(run, crash), run.threads[hold.thread].name
            summary += f". The interpreter was exiting, and had waited for {name}, which {holder} held"
            shown.insert(0, evidence(run, hold.thread, f"took {name}", hold.site, hold.since, 1))
            advice = _HELD_AT_EXIT_ADVICE.format(place(run, hold.site))
        yield Finding(
            id=make_id(KIND, crash.signal, stacks.signature(run.sites[event.site].frames) if event else ""),
            kind=KIND,
            severity="error",
            job_state="crashed",
            summary=f"{summary}.",
            advice=advice,
            locks=tuple(lock.name for lock in locks),
            evidence=tuple(shown),
            time=crash.time,
            processes=(crash.process,),
            notes=() if event else ("Only its exit status was seen, so there is no stack.",),
            lock_ids=tuple(lock.id for lock in locks),
        )


DETECTOR = Detector(kind=KIND, find=find)
