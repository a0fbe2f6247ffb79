"""Decides which processes crashed: they died of a signal that dumps core, which gilscope did not pass on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ...tracefile.events import Flag, Type
from ..model import Held, RareEvent, Run
from ..naming import lock_phrase
from .describe import evidence
from .finding import Evidence

# Linux's numbers, since a trace may be read on another system.
SIGNALS = {
    3: "SIGQUIT", 4: "SIGILL", 5: "SIGTRAP", 6: "SIGABRT", 7: "SIGBUS",
    8: "SIGFPE", 11: "SIGSEGV", 24: "SIGXCPU", 25: "SIGXFSZ", 31: "SIGSYS",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Crash:
    """One process's death by a signal."""

    process: int
    signal: str
    time: int
    delivery: RareEvent | None  # None if only the exit status was seen
    gave_up: RareEvent | None = None  # the aborting thread's last timed wait for a lock during finalization
    holder: Held | None = None  # of that lock, which it never released, if the hold was seen


def find_crashes(run: Run) -> list[Crash]:
    """Returns at most one crash for each process."""
    signals: dict[int, list[RareEvent]] = defaultdict(list)
    for event in run.rare_events:
        if event.type == Type.SIGNAL:
            signals[run.threads[event.thread].process].append(event)
    crashes = []
    for process in run.processes:
        own = signals[process.id]
        fatal = next((event for event in own if event.flags & Flag.FATAL), None)
        number = fatal.arg if fatal else -(process.exit or 0)
        obeyed = process.told_to_end is not None and SIGNALS.get(number) == run.end_reasons[process.trace]
        if not fatal and (number not in SIGNALS or obeyed):
            continue
        # A handler such as faulthandler's raises the signal again, from a stack that is only its own.
        handled = [
            m for m in own if m.arg == number and m is not fatal and (not fatal or m.thread == fatal.thread)
        ]
        delivery = max(handled, key=lambda event: event.last, default=fatal)
        time = delivery.last if delivery else process.end
        name = SIGNALS.get(number, f"signal {number}")
        aborter = delivery.thread if delivery and name == "SIGABRT" else None
        crashes.append(Crash(process.id, name, time, delivery, *_wait_given_up(run, aborter)))
    return crashes


def _wait_given_up(run: Run, thread: int | None) -> tuple[RareEvent | None, Held | None]:
    """Returns a thread's last timed wait during finalization and the lock's hold, unless it got the lock."""
    waits = (event for event in run.rare_events if event.type == Type.WAIT and event.thread == thread)
    if (wait := max(waits, key=lambda event: event.last, default=None)) is None or wait.lock is None:
        return None, None
    holder = next((h for h in run.open_holds if h.lock == wait.lock and h.thread != thread), None)
    # Where no hold of that lock was seen, it can't be told whether the thread got it.
    return (wait, holder) if holder or not run.locks[wait.lock].acquisitions else (None, None)


def given_up(run: Run, crash: Crash) -> str:
    """Names the lock that a crashing thread had waited for in vain."""
    assert crash.gave_up and crash.gave_up.lock is not None
    return lock_phrase(run.locks[crash.gave_up.lock])


def crash_evidence(run: Run, crash: Crash, side: int = 0) -> Iterator[Evidence]:
    """Yields where the crashing thread took each lock that it held, and where it got the signal."""
    if event := crash.delivery:
        # For an abort, the innermost frame is only libc raising the signal.
        fault = run.sites[event.site].frames[: crash.signal != "SIGABRT"]
        for held in event.held:
            role = f"took {lock_phrase(run.locks[held.lock])}"
            yield evidence(run, event.thread, role, held.site, held.since, side)
        if wait := crash.gave_up:
            role = f"waited for {given_up(run, crash)}, with a timeout"
            yield evidence(run, event.thread, role, wait.site, wait.last, side)
        yield evidence(run, event.thread, f"got {crash.signal}", event.site, crash.time, side, also=fault)
