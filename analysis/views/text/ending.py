"""Says how a launched job was told to end, how it then ended, and what gilscope killed."""

from __future__ import annotations

import signal
from collections.abc import Iterator

from ....tracefile.records import KillReason
from ...model import Run, RunProcess
from ...words import duration, listed

_WHY_KILLED = {
    KillReason.GRACE: "when the time of --grace was up",
    KillReason.INTERRUPTED: "at Ctrl-C, without waiting any longer",
    KillReason.DEADLOCKED: "without waiting, since no Python handler can run while the GIL is deadlocked",
    KillReason.REFUSED: "before it had run any Python",
}


def sentences(run: Run) -> Iterator[str]:
    for trace, reason in enumerate(run.end_reasons):
        told = [p for p in run.processes if p.trace == trace and p.told_to_end is not None and not p.execed]
        if not told:
            continue
        first = next((process for process in told if process.python), told[0])
        when = first.told_to_end or 0
        text = f"At {duration(when)}, {_how_told(reason)}."
        if first.exit is not None and not first.killed:
            text += f" {duration(max(0, first.end - when))} later, {_named(first)} {_how_ended(first.exit)}."
        yield text
    for why, words in _WHY_KILLED.items():
        if killed := [process for process in run.processes if process.killed == why]:
            yield f"gilscope killed {listed(map(_named, killed), 3)} with SIGKILL, {words}."


def _how_told(reason: str | None) -> str:
    if reason is None:
        return "the job was told to end"
    if reason.startswith("SIG"):
        return f"{reason} told the job to end"
    return f"gilscope told the job to end, because of {'--duration' if reason == 'duration' else '--stop-on'}"


def _how_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"died of {names.get(-status, f'signal {-status}')}"


def _named(process: RunProcess) -> str:
    return f"{process.name} ({process.label})"
