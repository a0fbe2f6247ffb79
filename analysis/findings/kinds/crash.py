"""crash: a process died of a signal that dumps core."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ....tracefile.events import Flag, Type
from ... import stacks
from ...model import RareEvent, Run
from ...naming import lock_phrase
from ...words import listed
from ..describe import evidence, place
from ..finding import Evidence, Finding, make_id

KIND = "crash"
# Linux's numbers, since a trace may be read on another system.
SIGNALS = {
    3: "SIGQUIT", 4: "SIGILL", 5: "SIGTRAP", 6: "SIGABRT", 7: "SIGBUS",
    8: "SIGFPE", 11: "SIGSEGV", 24: "SIGXCPU", 25: "SIGXFSZ", 31: "SIGSYS",
}  # fmt: skip
_ADVICE = {
    "SIGABRT": "The program gave up by itself, and its last lines on stderr should say why.",
    "SIGQUIT": "This signal usually comes from outside: Ctrl-\\, kill or a supervisor.",
    "SIGXCPU": "It ran past its limit of CPU time: see ulimit -t.",
    "SIGXFSZ": "It wrote past its limit of file size: see ulimit -f.",
    "SIGSYS": "A seccomp filter probably forbids the system call that it made.",
}


@dataclass(frozen=True, slots=True)
class Crash:
    process: int
    signal: str
    time: int
    delivery: RareEvent | None  # None if only the exit status was seen


def find_crashes(run: Run) -> list[Crash]:
    signals: dict[int, list[RareEvent]] = defaultdict(list)
    for mark in run.rare_events:
        if mark.type == Type.SIGNAL:
            signals[run.threads[mark.thread].process].append(mark)
    crashes = []
    for process in run.processes:
        own = signals[process.id]
        fatal = next((mark for mark in own if mark.flags & Flag.FATAL), None)
        number = fatal.arg if fatal else -(process.exit or 0)
        obeyed = process.told_to_end is not None and SIGNALS.get(number) == run.end_reasons[process.trace]
        if not fatal and (number not in SIGNALS or obeyed):
            continue
        # A handler such as faulthandler's raises the signal again, from a stack that is only its own.
        handled = [
            m for m in own if m.arg == number and m is not fatal and (not fatal or m.thread == fatal.thread)
        ]
        delivery = max(handled, key=lambda mark: mark.last, default=fatal)
        time = delivery.last if delivery else process.end
        crashes.append(Crash(process.id, SIGNALS.get(number, f"signal {number}"), time, delivery))
    return crashes


def crash_evidence(run: Run, crash: Crash, side: int = 0) -> Iterator[Evidence]:
    if mark := crash.delivery:
        # For an abort, the innermost frame is only libc raising the signal.
        fault = run.sites[mark.site].frames[: crash.signal != "SIGABRT"]
        for held in mark.held:
            role = f"took {lock_phrase(run.locks[held.lock])}"
            yield evidence(run, mark.thread, role, held.site, held.since, side)
        yield evidence(run, mark.thread, f"got {crash.signal}", mark.site, crash.time, side, also=fault)


def find(run: Run, crashes: Iterable[Crash]) -> Iterator[Finding]:
    for crash in crashes:
        mark, process = crash.delivery, run.processes[crash.process]
        locks = [run.locks[held.lock] for held in mark.held] if mark else []
        summary = f"{process.name} (pid {process.pid}) died of {crash.signal}"
        if mark:
            held = ["the GIL"] * bool(mark.flags & Flag.HOLDS_GIL) + [lock_phrase(lock) for lock in locks]
            summary += f" in thread {run.threads[mark.thread].name}, at {place(run, mark.site)}"
            summary += f", holding {listed(held)}" if held else ""
        yield Finding(
            make_id(KIND, crash.signal, stacks.signature(run.sites[mark.site].frames) if mark else ""),
            KIND,
            "error",
            f"{summary}.",
            _ADVICE.get(
                crash.signal,
                "Start at the innermost frame outside the interpreter and libc. A core dump (ulimit -c "
                "unlimited) has the values that a trace leaves out.",
            ),
            tuple(lock.name for lock in locks),
            tuple(crash_evidence(run, crash)),
            crash.time,
            (crash.process,),
            notes=() if mark else ("Only its exit status was seen, so there is no stack.",),
            lock_ids=tuple(lock.id for lock in locks),
        )
